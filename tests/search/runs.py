"""A tiny search. As a script it is one process of several."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thinner
from tests.backends.clocks import by_flops
from thinner.core.digests import digest_weights
from thinner.core.state import seeded
from thinner.search import Lemonade


def mlp():
    with seeded(0):
        return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


def loader(seed=0):
    """Its order depends on how often it has been read."""
    x = torch.randn(48, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 16, shuffle=True, generator=torch.Generator())


def search(folder, **changes):
    options = {"model": mlp(), "data": loader(), "eval_data": list(loader(1)), "trials": 4, "steps": 2}
    options |= {"method": Lemonade(children=2, proposals=3, mutations=1), "runtime": by_flops, "samples": 16}
    return thinner.search_front(folder=folder, **options | changes)


def outcome(front):
    """All that must repeat."""
    trials = front.report.trials
    return [(t.model_dump(exclude={"seconds"}), t.error or digest_weights(front.load(t))) for t in trials]


if __name__ == "__main__":
    search(sys.argv[1], times=Path(sys.argv[2]), runtime="eager")
