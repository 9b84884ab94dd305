"""The refit: correcting a shrunken model's layers by least squares, to give what the original's gave.

Every batch runs up to a layer and pauses there. The layer is fitted on all of them, and they go on, so each
layer is fitted on the inputs that it will really get, at the cost of a few passes over the data.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from thinner.calibration.backward import Backward, Probe
from thinner.calibration.moments import Gram
from thinner.calibration.statistics import rows_wanted
from thinner.calibration.taps import Taps, choose_rows, input_rows, output_rows, positions
from thinner.core.batches import Batch
from thinner.core.linalg import damp, definite, ridge_solve
from thinner.core.progress import track
from thinner.core.state import differentiating, evaluating, observing, sandbox, seeded
from thinner.core.torch_private import tree_leaves
from thinner.core.weights import named_tensors
from thinner.graph import Op, Trace, Value
from thinner.graph.layers import Layer, sole_reader
from thinner.graph.zeros import sparse_weights

_LIVE_VALUES = 2**28
"""Batches are left out until the widest activation of all of them together has at most this many values."""
_TARGET_VALUES = 2**29
"""Fewer rows are sampled until all the layers' targets together have at most this many values."""
_EVEN = 0.3
"""The share of the rows' weight that is spread evenly. The rest follows the gradient, as in calibration."""
_RIDGE = 2.0
"""The ridge, as a share of each input's variance, when there are as many rows as inputs."""
_ITERATIONS = 40


class Boundary(NamedTuple):
    """The first tensor that goes into a module, or comes out of it."""

    module: str
    entering: bool


class NormAndResidual(NamedTuple):
    """The steps by which a layer's output y becomes norm(y) + skip. Either may be absent."""

    norm: Op | None
    skip: Boundary | None
    """Where the other operand of the sum can be seen before the layer runs."""

    @classmethod
    def of(cls, layer: Layer, trace: Trace, modules: Container[str]) -> "NormAndResidual":
        """Follow the layer's output for as long as only one op reads it. Only `modules` can be watched."""
        (op,) = layer.ops
        norm, reader = None, sole_reader(op.outputs[0])
        if reader and layer.mean:
            norm, reader = reader, sole_reader(reader.outputs[0])
        return cls(norm, _skip(layer, reader, norm or op, trace, modules) if reader else None)

    def affine(self, model: nn.Module, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift that the norm applies to each column of `like`."""
        if not self.norm:
            return torch.ones_like(like[0]), torch.zeros_like(like[0])
        tensors, args = named_tensors(model), self.norm.args
        mean, variance, scale, shift = (
            tensors[args[key].name].detach().to(like) if args[key] and args[key].name else default
            for key, default in (("running_mean", 0.0), ("running_var", 1.0), ("weight", 1.0), ("bias", 0.0))
        )
        scale = scale / (variance + args["eps"]) ** 0.5
        return torch.as_tensor(scale), torch.as_tensor(shift - scale * mean)


def _skip(layer: Layer, add: Op, branch: Op, trace: Trace, modules: Container[str]) -> Boundary | None:
    """Find a module boundary at which the other operand of `add` can be seen before the layer runs."""
    if add.name != "add" or add.args.get("alpha") != 1 or len(add.inputs) != 2:
        return None
    a, b = add.inputs
    other = b if _comes_from(a, branch) else a
    shape = layer.ops[0].outputs[0].shape
    if a.shape != b.shape or (a.shape != shape if layer.window.kernel else a.shape[-1] != shape[-1]):
        return None
    now = trace.ops.index(layer.ops[0])
    for call in (call for call in trace.calls if call.module in modules):
        for entering, values, moment in ((True, call.inputs, call.start), (False, call.outputs, call.stop)):
            if moment <= now and values[:1] == [other] and trace.call_counts[call.module] == 1:
                return Boundary(call.module, entering)
    return None


def _comes_from(value: Value, op: Op) -> bool:
    while value.producer and value.producer is not op and len(value.producer.inputs) == 1:
        value = value.producer.inputs[0]
    return value.producer is op


@dataclass(frozen=True, eq=False)
class Pair:
    """A layer of the original, and the layer of the small model that now makes its output."""

    original: Layer
    small: Layer
    kept: Tensor
    """The indices of the original's outputs that the small layer still has."""


@dataclass
class _Target:
    """What one layer of the original gave for one batch, at some `rows` of its `count` positions."""

    count: int
    rows: Tensor
    values: Tensor
    """The outputs, taken after the norm and the residual sum."""
    weights: Tensor
    """How much each row matters."""


def refit(
    backward: Backward,
    small: nn.Module,
    pairs: Sequence[Pair],
    trace: Trace,
    batches: Sequence[Batch],
    seed: int,
) -> None:
    """Correct each layer of `small`, in place, for its own change and for the errors that reach it.

    `backward` and `trace` belong to the original. A layer that is sparse in the original keeps its zeros.
    """
    batches, modules = _affordable(batches, trace), dict(small.named_modules(remove_duplicate=False))
    after = {
        pair: NormAndResidual.of(pair.original, trace, modules)
        for pair in pairs
        if len(pair.original.ops) == 1
    }
    with seeded(seed):
        targets = _targets(backward, after, batches, torch.Generator().manual_seed(seed))
        _fit(small, after, batches, targets, sparse_weights(backward.model))


def _affordable(batches: Sequence[Batch], trace: Trace) -> list[Batch]:
    """Return the first batches, as many as can be paused in memory together."""
    widest = max(torch.Size(v.shape).numel() for op in trace.ops for v in op.inputs if v.from_input)
    growth = widest / sum(t.numel() for t in trace.batch.tensors)
    live = torch.tensor([growth * sum(t.numel() for t in batch.tensors) for batch in batches]).cumsum(0)
    return list(batches[: max(1, int((live <= _LIVE_VALUES).sum()))])


def _targets(
    backward: Backward, after: dict[Pair, NormAndResidual], batches: list[Batch], generator: torch.Generator
) -> list[dict[Pair, _Target]]:
    """Record the original's values at some rows of each layer, weighted by the size of the gradient there."""
    model, outputs = backward.model, backward.outputs
    pair_of, samples = {pair.original: pair for pair in after}, sum(batch.size for batch in batches)
    most_rows = _TARGET_VALUES // max(1, sum(len(pair.kept) for pair in after))
    targets: list[dict[Pair, _Target]] = [{} for _ in batches]

    def watch(batch: Batch, found: dict[Pair, _Target], layer: Layer, x: Tensor, y: Tensor) -> None:
        pair = pair_of[layer]
        count, wanted = positions(layer, y), min(rows_wanted(pair.small), most_rows) * batch.size / samples
        rows = choose_rows(count, wanted, batch.mask, generator)
        values = _outcome(model, layer, after[pair], y, skips.pop((getcurrent(), pair), None), rows)
        found[pair] = _Target(count, rows, values[:, pair.kept], torch.ones_like(values[:, 0]))
        if y.requires_grad:
            y.register_hook(partial(_weigh, layer, found[pair]))

    with observing(model), differentiating(model, ()), _watch_skips(model, after) as skips:
        probe = Probe(outputs, outputs.select(batches[0].run(model), batches[0]))
        backward = replace(backward, layers=list(pair_of))
        for batch, found in zip(track(batches, "Recording targets"), targets, strict=True):
            project = partial(probe.project, generator=generator)
            backward.gradients(batch, project, watch=partial(watch, batch, found))
    return targets


def _weigh(layer: Layer, target: _Target, gradient: Tensor) -> None:
    energy = output_rows(layer, gradient, target.rows).square().sum(1)
    target.weights = _EVEN + (1 - _EVEN) * (energy / energy.mean()).nan_to_num(1.0)


def _fit(
    model: nn.Module,
    after: dict[Pair, NormAndResidual],
    batches: list[Batch],
    targets: list[dict[Pair, _Target]],
    sparse: set[str],
) -> None:
    """Run each batch in a greenlet, which pauses at each layer until that layer has been fitted."""
    pair_of, scheduler = {pair.small: pair for pair in after}, getcurrent()

    def tap(found: dict[Pair, _Target], layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        pair = pair_of[layer]
        target, skip = found.pop(pair, None), skips.pop((getcurrent(), pair), None)
        y = compute()
        if not target or positions(layer, y) != target.count:
            return y
        miss = target.values - _outcome(model, layer, after[pair], y, skip, target.rows)
        del y  # a paused batch keeps as little as it can
        scheduler.switch((pair, input_rows(layer, x, target.rows), miss, target.weights))
        return compute()  # again, with the fitted weight

    def run(batch: Batch, found: dict[Pair, _Target]) -> None:
        with Taps(model, pair_of, partial(tap, found)):
            batch.run(model)

    last = next(reversed(after), None)  # what follows it, such as a vocabulary's logits, need not run
    runs = [greenlet(partial(run, *job)) for job in zip(batches, targets, strict=True)]
    with sandbox(model, keep_buffers=True), evaluating(model), _watch_skips(model, after) as skips:
        try:
            paused = {run: run.switch() for run in runs}
            for pair in track(after, "Refitting layers"):
                if waiting := [run for run, state in paused.items() if state and state[0] is pair]:
                    columns = zip(*(paused.pop(run)[1:] for run in waiting), strict=True)
                    is_sparse = pair.small.weight in sparse
                    _correct(model, pair.small, after[pair], map(torch.cat, columns), is_sparse)
                    paused |= {run: run.switch() for run in waiting if pair is not last}
        finally:
            for unfinished in filter(None, runs):
                unfinished.throw()


def _correct(
    model: nn.Module, layer: Layer, after: NormAndResidual, rows: Iterable[Tensor], is_sparse: bool
) -> None:
    x, miss, weights = rows
    live = layer.matrix(model) != 0 if is_sparse else None
    change, shift = correction(x, miss, weights, shiftable=layer.shiftable, live=live)
    scale, _ = after.affine(model, miss)
    # Undo the norm, except in channels that it all but silences.
    undo = scale / (scale.square() + 1e-4 * scale.square().mean() + 1e-30)
    layer.set_matrix(model, layer.matrix(model) + undo[:, None] * change)
    layer.shift(model, undo * shift)


def _outcome(
    model: nn.Module, layer: Layer, after: NormAndResidual, y: Tensor, skip: Tensor | None, rows: Tensor
) -> Tensor:
    """Return some rows of a layer's output y, as they are after the norm and the residual sum."""
    values = output_rows(layer, y, rows)
    scale, shift = after.affine(model, values)
    values = torch.addcmul(shift, values, scale)
    if skip is not None and skip.numel() == y.numel():
        return values + output_rows(layer, skip, rows)
    return values


@contextmanager
def _watch_skips(
    model: nn.Module, after: dict[Pair, NormAndResidual]
) -> Iterator[dict[tuple[greenlet, Pair], Tensor]]:
    """Keep, for each running batch, the tensor that will be added to each layer's output."""
    skips = {}

    def hold(pair: Pair, entering: bool, _: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        leaves = tree_leaves((args, kwargs) if entering else output)
        skips[getcurrent(), pair] = next(leaf for leaf in leaves if isinstance(leaf, Tensor))

    with ExitStack() as hooks:
        for pair, following in after.items():
            if skip := following.skip:
                module = model.get_submodule(skip.module)
                register = module.register_forward_pre_hook if skip.entering else module.register_forward_hook
                hooks.enter_context(register(partial(hold, pair, skip.entering), with_kwargs=True))
        yield skips


def correction(
    x: Tensor, miss: Tensor, weights: Tensor, *, shiftable: bool, live: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the D and d for which x D^T + d is closest to `miss` on weighted rows, under a ridge on D.

    The shift d is zero unless the layer is `shiftable`. With a mask `live`, D is zero outside the mask.
    """
    weights = (weights / weights.sum())[:, None]
    gram = Gram(x.shape[1], x)
    gram.add(x * weights.sqrt(), 1.0, ones=weights.sqrt()[:, 0])
    mean, covariance = gram.scatter(centred=shiftable)
    ridge = _RIDGE * x.shape[1] / len(x) + 1e-3
    covariance = definite(damp(covariance, ridge, ridge / 10 + 1e-3))
    shift = (weights * miss).sum(0) if shiftable else torch.zeros_like(miss[0])
    change = ridge_solve(covariance.double(), x.T @ (weights * (miss - shift))).to(x.dtype)
    if live is not None:
        change = closest_on(live, change.T, covariance).T
    return change.T, shift - mean @ change


def closest_on(live: Tensor, target: Tensor, covariance: Tensor, start: Tensor | None = None) -> Tensor:
    """Return the matrix, zero outside `live`, that best mimics `target` on inputs of this covariance.

    Each row is a problem of its own, and all take steps of preconditioned conjugate gradients together. No
    step adds to a row's error, so the result is at least as close as `start`, by default zeros.
    """
    found = torch.zeros_like(target) if start is None else start * live
    scale = live / covariance.diagonal()
    residual = (target - found) @ covariance
    direction = residual * scale
    size = (residual * direction).sum(1, keepdim=True)
    for _ in range(_ITERATIONS):
        bent = direction @ covariance
        step = (size / (direction * bent).sum(1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)
        found, residual = found + step * direction, residual - step * bent
        before, size = size, (residual.square() * scale).sum(1, keepdim=True)
        direction = residual * scale + (size / before).nan_to_num(0.0, 0.0, 0.0) * direction
    return found.where(live, 0)
