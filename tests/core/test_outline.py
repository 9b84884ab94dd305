import pytest
import torch
from torch import nn

from thinner.batches import Batch
from thinner.graph import Graph
from thinner.lowrank import LowRank, TableRank
from thinner.shrinking import Design, Menu, Outline, Rank


@pytest.mark.parametrize(("width", "factorized"), [(8, 0), (16, 0), (24, 2)])
def test_a_rank_that_the_cut_reaches_is_dropped(width, factorized):
    model, tokens = nn.Sequential(nn.Embedding(200, 48), nn.Linear(48, 40)), torch.randint(200, (2, 5))
    menu = Menu.of(graph := Graph(model, Batch((tokens,))))
    linear, table = menu.factorable
    design = Design({menu.groups[0]: width}, {table: Rank(TableRank, 16), linear: Rank(LowRank, 16)})
    outline = Outline.of(graph, lambda: design)
    assert len(outline.design.ranks) == factorized and outline.mock()(tokens).shape == (2, 5, 40)
