"""Which batches are varied in recovery, and when."""

import itertools

import pytest
import torch
from torch import nn

from thinner.core.batches import Batch
from thinner.training.augment import augmented
from thinner.training.stream import endless


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 20, 64), (2, 100)])
def test_images_and_signals_change_within_their_range_and_lose_their_labels(shape):
    torch.manual_seed(0)
    x = torch.rand(8, *shape) + 1
    new = augmented(Batch((x,), {}, torch.arange(8)))
    (y,) = new.tensors
    assert y.shape == x.shape and not torch.equal(y, x) and new.labels is None
    assert x.min() - 1e-5 <= y.min() and y.max() <= x.max() + 1e-5


def test_a_signal_is_never_reversed():
    torch.manual_seed(0)
    (y,) = augmented(Batch((torch.arange(64.0).expand(8, 1, 64),))).tensors
    assert (y.diff() == 1).float().mean() > 0.9


@pytest.mark.parametrize(
    "inputs",
    [
        (torch.rand(4, 32),),
        (torch.ones(4, 3, 32, dtype=torch.long),),
        (torch.rand(4, 3, 32, 32), torch.rand(4, 8)),
        (torch.rand(4, 3, 32, 32), torch.ones(4, 32, 32).tril().long()),
    ],
    ids=["table", "tokens", "a second input", "padding"],
)
def test_what_cannot_be_varied_safely_stays(inputs):
    batch = Batch(inputs)
    assert augmented(batch) is batch


def test_only_a_batch_that_comes_again_is_varied_and_the_stream_repeats():
    data = list(torch.rand(2, 4, 3, 16, 16))

    def stream():
        batches = endless(nn.Conv2d(3, 3, 1), data, seed=0, vary=augmented)
        return [batch.tensors[0] for batch, _ in itertools.islice(batches, 4)]

    assert [any(torch.equal(x, old) for old in data) for x in stream()] == [True, True, False, False]
    assert all(map(torch.equal, stream(), stream()))
