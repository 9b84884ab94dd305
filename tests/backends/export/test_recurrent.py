"""Recurrent layers take sequences of any length, packed ones too."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import thinner
from tests.backends.export.files import answers, both_formats, opened

LAYERS = {
    "lstm": partial(nn.LSTM, num_layers=2, bidirectional=True, batch_first=True),
    "gru": partial(nn.GRU, bidirectional=True, batch_first=True),
    "tanh": partial(nn.RNN, num_layers=2, bias=False),
    "relu": partial(nn.RNN, nonlinearity="relu", batch_first=True),
}


class Packed(nn.Module):
    def __init__(self, layer, whole):
        super().__init__()
        self.layer, self.whole = layer, whole

    def forward(self, x, lengths):
        y, states = self.layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        total = x.shape[1] if self.whole else None
        return *pad_packed_sequence(y, True, -1.0, total), *tree_leaves(states)


@both_formats
@pytest.mark.parametrize("kind", LAYERS)
def test_time_is_free(tmp_path, suffix, kind):
    layer = LAYERS[kind](4, 6).eval()
    exported = thinner.export(layer, torch.randn(2, 5, 4), path := tmp_path / f"model{suffix}")
    assert exported.inputs == {"input": [None, None, 4]} and b"thinner.recurrent" not in path.read_bytes()
    for x in (torch.randn(3, 17, 4), torch.randn(1, 1, 4)):
        assert answers(opened(path), lambda x: tree_leaves(layer(x)), x)


@both_formats
@pytest.mark.parametrize(("kind", "whole"), [("lstm", False), ("gru", True)])
def test_packed_sequences(tmp_path, suffix, kind, whole):
    model = Packed(LAYERS[kind](4, 6), whole).eval()
    thinner.export(model, (torch.randn(1, 5, 4), torch.tensor([5])), path := tmp_path / f"model{suffix}")
    assert answers(opened(path), model, torch.randn(4, 19, 4), torch.tensor([3, 16, 1, 9]))


def test_a_state_that_is_passed_in(tmp_path):
    layer = nn.GRU(4, 6, batch_first=True)
    thinner.export(layer, (torch.randn(2, 5, 4), torch.zeros(1, 2, 6)), path := tmp_path / "model.onnx")
    assert answers(opened(path), layer, torch.randn(2, 9, 4), torch.randn(1, 2, 6))
