import pytest
import torch
from torch import nn

from thinner.backends import Backend
from thinner.kernels.native import installer, tuning
from thinner.nn.sparse import Compiled


@pytest.fixture
def no_clock(clock, monkeypatch):
    """The first of our kernels is the fastest, a program beats its module, and a compiled model its own."""

    def seconds(self, model, example, device):
        return 1.0 if any(isinstance(module, Compiled) for module in model.modules()) else 2.0

    monkeypatch.setattr(
        tuning, "quickest", lambda works, *_, **__: [1e-3 * (n + 1) for n in range(len(works))]
    )
    monkeypatch.setattr(installer, "quickest", lambda *_: [2.0, 1.0])
    monkeypatch.setattr(Backend, "_time", seconds)


@pytest.fixture
def thin():
    """Zero the smallest weights of each layer, in place."""

    @torch.no_grad()
    def thin(model, sparsity=0.8):
        for name, weight in model.named_parameters():
            if weight.ndim in (2, 4) and "embed" not in name and name.endswith("weight"):
                weight.mul_(weight.abs() > weight.abs().quantile(sparsity))
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.running_mean.normal_(std=0.1)
                norm.weight.uniform_(0.5, 2)
        return model.eval()

    torch.manual_seed(0)
    return thin
