import pytest
import torch
from torch import nn

from thinner.compression.parts import PrunableParts
from thinner.core.batches import Batch
from thinner.graph import Graph
from thinner.transforms.config import CompressionConfig
from thinner.transforms.lowrank import LowRank, Rank, TableRank


@pytest.mark.parametrize(("width", "factorized"), [(8, 0), (16, 0), (24, 2)])
def test_a_rank_that_the_cut_reaches_is_dropped(width, factorized):
    model, tokens = nn.Sequential(nn.Embedding(200, 48), nn.Linear(48, 40)), torch.randint(200, (2, 5))
    parts = PrunableParts.of(Graph(model, Batch((tokens,))))
    linear, table = parts["rank"]
    ranks = {table: Rank(TableRank, 16), linear: Rank(LowRank, 16)}
    sliced = parts.slice(
        lambda: CompressionConfig({"channels": {parts["channels"][0]: width}, "rank": ranks})
    )
    assert len(sliced.config["rank"]) == factorized and parts.mock(sliced)(tokens).shape == (2, 5, 40)
