"""The second item of a pair, where `forward` has an optional second argument."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinner
from thinner.core.batches import read_batches

X, CLASSES = torch.linspace(-1, 1, 24).view(4, 6), torch.tensor([0, 2, 1, 2])


class Optional(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x, extra=None):
        return x if extra is None else self.use(x, extra)


class Flagged(nn.Module):
    def forward(self, x, return_features=False):
        return x[:, :2] if return_features else x


class Variadic(nn.Module):
    def forward(self, x, *more):
        return sum(more, x)


@pytest.mark.parametrize(
    ("model", "second"),
    [
        (Optional(torch.add), X),
        (Optional(torch.mul), torch.ones(4, 6)),
        (Optional(lambda x, group: x + F.one_hot(group, 6)), CLASSES),
        (Optional(lambda x, extra: (x, extra.sum(1))), X),
        (Optional(lambda x, extra: x + extra["shift"]), {"shift": X}),
        (Optional(torch.mul), 2.0),
        (Variadic(), X),
    ],
    ids=["features", "a mask of ones", "indices", "a further output", "a mapping", "a number", "*args"],
)
def test_what_could_be_an_input_is_refused(model, second):
    with pytest.raises(thinner.ThinnerError, match=r"ambiguous.*forward also takes it as '(extra|more)'"):
        next(read_batches(model, [(X, second)]))


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (Optional(torch.add), 4),
        (Optional(lambda x, labels: x), 4),
        (Optional(F.cross_entropy), 4),
        (Optional(lambda x, labels: (F.cross_entropy(x, labels), x)), 4),
        (Flagged(), 1),
    ],
    ids=["rejected", "unused", "a loss", "a loss and the output", "a flag"],
)
def test_what_can_only_be_labels_is_labels(model, rows):
    (batch,) = read_batches(model, [(X[:rows], labels := CLASSES[-rows:])])
    assert batch.labels is labels and len(batch.args) == 1


def test_labels_do_not_vouch_for_later_data_of_another_kind():
    next(read_batches(model := Optional(torch.add), [(X, CLASSES)]))
    with pytest.raises(thinner.ThinnerError, match="ambiguous"):
        next(read_batches(model, [(X, X)]))


def test_named_inputs_are_not_ambiguous():
    (batch,) = read_batches(model := Optional(torch.add), [{"x": X, "extra": X}])
    assert torch.equal(batch.run(model), 2 * X) and batch.labels is None
