"""Models that keep a grid for the last shape that they saw."""

import pytest
import torch
from torch import nn

import thinner


def anchors(x):
    height, width = x.shape[2:]
    ys, xs = (torch.arange(n, dtype=x.dtype, device=x.device) + 0.5 for n in (height, width))
    grid = torch.stack(torch.meshgrid(ys, xs, indexing="ij"), -1).view(-1, 2)
    return torch.cat([grid, grid * torch.full((height * width, 1), 8.0)], 1).transpose(0, 1)


def waves(x):
    return (x.new_ones(4, x.shape[2] * x.shape[3]).cumsum(1) * 3.3).sin()


def counts(x):
    return torch.ones_like(x[0, :4]).flatten(1).cumsum(1).to(x.dtype) / 7


class Head(nn.Module):
    def __init__(self, make, key):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 24, 1), nn.ReLU())
        self.boxes, self.mix = nn.Conv2d(24, 4, 1), nn.Conv1d(4, 4, 1)
        self.make, self.key, self.seen, self.grid = make, key, None, torch.empty(0)

    def forward(self, images):
        boxes = self.boxes(features := self.body(images))
        if self.seen != (key := self.key(features)):
            self.grid, self.seen = self.make(boxes), key
        return self.mix(self.grid.unsqueeze(0) + boxes.flatten(2))


KEYS = {
    "shape": lambda x: x.shape,
    "batch and size": lambda x: (len(x), *x.shape[2:]),
    "size": lambda x: x.shape[2:],
}


@torch.no_grad()
@pytest.mark.parametrize("used", [False, True], ids=["fresh", "used"])
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("make", [anchors, waves, counts])
def test_a_cached_grid_freezes_nothing(make, key, used):
    model, data = Head(make, key).eval(), list(torch.randn(32, 3, 6, 6).split(8))
    if used:
        model(data[0])
    assert {group.name for group in thinner.analyze(model, data[0]).groups} >= {"body.0", "body.2"}
    small = thinner.compress(model, data, macs=0.6, using="channels").model
    for x in (data[0], torch.randn(3, 3, 5, 7)):
        assert torch.dist(small(x), want := model(x)) < 0.8 * torch.dist(want, want.mean(0))
    assert small.body[2].weight.numel() < 0.6 * model.body[2].weight.numel()


@pytest.mark.parametrize("step", [lambda x: x.clamp(max=1e6), lambda x: x[:100]], ids=["op", "view"])
def test_a_step_on_the_data_that_follows_a_width_still_freezes(step):
    class Branching(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            return self[1](hidden if hidden.shape[1] == 16 else step(hidden))

    (group, _) = thinner.analyze(Branching(nn.Linear(4, 16), nn.Linear(16, 2)), torch.randn(2, 4)).frozen
    assert "another path" in str(group.frozen)
