import pytest
import torch
from torch import nn

from thinner.compression.config import CompressionConfig, Rank
from thinner.compression.parts import PrunableParts
from thinner.compression.sliced import SlicedModel
from thinner.core.batches import Batch
from thinner.graph import Graph
from thinner.transforms.lowrank import LowRank, TableRank


@pytest.mark.parametrize(("width", "factorized"), [(8, 0), (16, 0), (24, 2)])
def test_a_rank_that_the_cut_reaches_is_dropped(width, factorized):
    model, tokens = nn.Sequential(nn.Embedding(200, 48), nn.Linear(48, 40)), torch.randint(200, (2, 5))
    menu = PrunableParts.of(graph := Graph(model, Batch((tokens,))))
    linear, table = menu.factorable
    design = CompressionConfig(
        {menu.groups[0]: width}, {table: Rank(TableRank, 16), linear: Rank(LowRank, 16)}
    )
    outline = SlicedModel.of(graph, lambda: design)
    assert len(outline.design.ranks) == factorized and outline.mock()(tokens).shape == (2, 5, 40)
