"""Fitting weights behind a rounding that clips."""

import pytest
import torch

pytest.importorskip("onnxruntime")

from tests.quantization.graphs import Sketch, error, simulated
from thinner.quantization.int8 import INT8
from thinner.quantization.qdq.fit import fit_layers


def test_a_few_positions_that_are_clipped_hard_do_not_spoil_the_others():
    net = Sketch()
    net.linear("layer", net.op("Round", "rounded", "x", torch.tensor(1 / 32), low=-128, high=127), 16, 8)
    graph, x = net.graph(16), torch.randn(1024, 16)
    usual, want = x.clone(), x @ net.constants["layer.1"].T + net.constants["layer.2"]
    x[::16, :4] = 500
    graph.trace({"x": x[:1]})
    fit_layers(graph, [{"x": x}], {"layer.1": INT8}, ())
    assert error(simulated(graph, usual), want) < 1e-3
