"""Fitting each layer's weights and bias with the rounding in place, from the front of a graph to its back.

The float graph and the rounded one run in lockstep. A layer's weights first move towards those that map its
rounded inputs to the float outputs, which makes up for the errors so far. They are then rounded with error
feedback, and the bias takes what is left of the mean error.

Ranges are chosen by damage, so huge values that the answer does not depend on are clipped hard, as at padding
or at a separator token. Those errors would rule the fit, so a position counts for less if its error is
unusual.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import ceil

import torch
from torch import Tensor

from thinner.calibration.taps import input_rows, output_rows
from thinner.core.linalg import ridge_solve
from thinner.core.progress import track
from thinner.graph.layers import WIDEST
from thinner.quantization.precision import Precision
from thinner.quantization.qdq.graph import Feed, OnnxGraph
from thinner.quantization.qdq.layers import Layer, find_layers
from thinner.quantization.qdq.ops import padded
from thinner.quantization.rounding import round_with_feedback

_ROWS, _ROWS_PER_INPUT = 8192, 2
"""A layer is fitted on so many rows of its input, and two more for each of its columns."""
_GROUPED_ROWS = 2048
"""A grouped layer has few columns and many groups, each of which takes this many."""
_DAMPING = 0.01
_REFIT_ROWS = 8
"""The refit goes half-way with this many rows for each column, and further with more."""
_USUAL = 2.0
"""A position counts in full if its error is at most so many times the median."""
_CHOICES = ("TopK", "ArgMax")


def fit_layers(
    graph: OnnxGraph, feeds: Sequence[Feed], precisions: Mapping[str, Precision], sparse: Collection[str]
) -> None:
    """Put the weights that `precisions` names on their grids, in place. `sparse` ones keep their zeros."""
    exact, layers, generator = graph.copy(), find_layers(graph), torch.Generator().manual_seed(0)
    exact.rewrite(
        lambda n: [replace(n, op="Identity", inputs=n.inputs[:1], attributes={})] if n.op == "Round" else None
    )
    ours, theirs = ([dict(feed) for feed in feeds] for _ in range(2))
    for node, twin in track(list(zip(graph.nodes, exact.nodes, strict=True)), "Rounding weights"):
        for values in theirs:
            exact.step(twin, values)
        layer = layers.get(node)
        if not layer or node.inputs[1] not in precisions:
            for values, exact_values in zip(ours, theirs, strict=True):
                graph.step(node, values)
                if node.op in _CHOICES:  # or the two graphs' rows would stand for different things
                    values[node.outputs[-1]] = exact_values[node.outputs[-1]]
            continue
        wanted = [values[node.output] for values in theirs]
        if layer.can_change and layer.weight[0].numel() <= WIDEST:
            x, y = _rows(layer, [values[node.inputs[0]] for values in ours], wanted, generator)
            if x.numel():
                _fit_weight(layer, x, y, precisions[node.inputs[1]], node.inputs[1] in sparse)
        for values in ours:
            graph.step(node, values)
        if layer.bias is not None:
            _correct_bias(layer, [values[node.output] for values in ours], wanted)


def _rows(
    layer: Layer, xs: list[Tensor], ys: list[Tensor], generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Draw positions, and return what the layer reads and should write there, as (groups, rows, width)."""
    counts = [y.numel() // len(layer.weight) for y in ys]
    least = _ROWS if layer.groups == 1 else _GROUPED_ROWS
    share = (least + _ROWS_PER_INPUT * layer.weight[0].numel()) / max(sum(counts), 1)
    inputs, outputs = [], []
    for x, y, count in zip(xs, ys, counts, strict=True):
        rows = torch.randperm(count, generator=generator)[: ceil(share * count)].sort().values
        inputs.append(input_rows(layer, padded(x, layer.node.attributes.get("pads", ())), rows))
        outputs.append(output_rows(layer, y, rows))
    x, y = torch.cat(inputs), torch.cat(outputs)
    if not (finite := (x.sum(1) + y.sum(1)).isfinite()).all():
        x, y = x[finite], y[finite]
    x, y = (rows.unflatten(1, (layer.groups, -1)).transpose(0, 1).contiguous() for rows in (x, y))
    return x, y


def _fit_weight(layer: Layer, x: Tensor, y: Tensor, precision: Precision, keep_zeros: bool) -> None:
    weight, (_, rows, columns) = layer.matrices().flatten(2), x.shape
    errors = y - x @ weight.mT
    if layer.bias is not None:
        errors -= errors.median(1, keepdim=True).values
    trust = _trust(errors.square().sum((0, 2)))[:, None]
    if layer.bias is not None:
        x, errors = (each - (trust * each).sum(1, keepdim=True) / trust.sum() for each in (x, errors))
    # From few rows, correlations are mostly chance, so the covariance is shrunk towards its diagonal.
    covariance = x.mT @ x
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    typical = diagonal.median(1, keepdim=True).values + 1e-6 * diagonal.mean(1, keepdim=True)
    diagonal += (diagonal + typical) * (_DAMPING + min(columns / (4 * rows + 1), 1.0)) + 1e-20
    if rows >= _REFIT_ROWS * columns / 4 and not keep_zeros:
        correction = ridge_solve(covariance, x.mT @ (trust * errors)).mT
        weight = weight + rows / (rows + _REFIT_ROWS * columns) * correction.nan_to_num(0, 0, 0)
    layer.set_weight(round_with_feedback(weight, covariance, precision, keep_zeros=keep_zeros))


def _correct_bias(layer: Layer, got: list[Tensor], wanted: list[Tensor]) -> None:
    """Shift the bias by the mean error, and with it the outputs that were just computed."""
    assert layer.bias is not None
    errors = [(b - a).movedim(layer.axis, -1).flatten(0, -2) for a, b in zip(got, wanted, strict=True)]
    trust = _trust(torch.cat([each.square().sum(1) for each in errors]))
    shares = (trust / trust.sum()).split([len(each) for each in errors])
    shift = torch.stack([w @ each for w, each in zip(shares, errors, strict=True)]).sum(0).nan_to_num(0, 0, 0)
    layer.set_bias(layer.bias + shift)
    for y in got:
        y.movedim(layer.axis, -1).add_(shift)


def _trust(squared_errors: Tensor) -> Tensor:
    """Return each position's weight in the fit, from 0 to 1."""
    usual = _USUAL**2 * squared_errors.nanmedian()
    return torch.where(squared_errors <= usual, 1.0, (usual / squared_errors).square())
