"""Numerical proof of a cut: the small model equals the original with the removed channels absent."""

import zlib
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import product
from math import inf, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from thinner.core.nests import tensors_in
from thinner.core.torch_private import OpOverload, schema_of, tree_map_only
from thinner.core.weights import at_least_float32, named_tensors
from thinner.graph import Axis, Cut, Op, Trace, Value
from thinner.graph.edits.replay import Divergence, Replay
from thinner.graph.intercept import defaults, is_random
from thinner.graph.trace import flatten

_TOLERANCE, _PRECISE_TOLERANCE = 1e-4, 1e-7
"""The relative error allowed in the model's own precision, and in float64."""


def verify(small: nn.Module, cut: Cut) -> Iterator[Divergence]:
    """Compare at every product, decision and output, with random weights and with the real ones.

    Real weights can hide a fault behind a zero or a saturated unit; random ones in float64 cannot.
    A later run is checked, with random weights, if it does something to cut channels that no earlier one did.
    """
    covered: Counter[tuple[str, str]] = Counter()
    for trace in cut.graph.traces:
        uses = Counter((op.module, op.name) for op in trace.steps if cut.groups_in([*op.inputs, *op.outputs]))
        if uses <= covered:
            continue
        try:
            _compare(small, cut, trace, precise=True, random=True)
            if not covered:
                try:
                    _compare(small, cut, trace, precise=False, random=False)
                except Divergence:  # rounding may be to blame, so float64 decides
                    _compare(small, cut, trace, precise=True, random=False)
        except Divergence as divergence:
            yield divergence
        covered |= uses


def _compare(small: nn.Module, cut: Cut, trace: Trace, *, precise: bool, random: bool) -> None:
    original = _OriginalRun(trace, cut, precise, random)
    wanted = original.outputs(cut.graph.model)
    checked = _CutRun(trace, cut, precise, random)
    checked.products = original.products
    for got, want in zip(checked.outputs(small), wanted, strict=True):
        checked.compare(trace.steps[-1], got, want)


class _Run(Replay):
    """A run without dropout, in the model's precision or in float64, with its weights or random ones."""

    def __init__(self, trace: Trace, cut: Cut, precise: bool, random: bool) -> None:
        super().__init__(trace, cut)
        self.precise, self.random = precise, random
        self.names: dict[int, str] = {}
        self.dtypes = WeakTensorKeyDictionary()
        self.products: dict[Op, tuple[Tensor, float]] = {}
        """What the original had at each product or decision, and the scale with which it went on."""

    def outputs(self, model: nn.Module) -> list[Tensor]:
        self.names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        return [tensor for tensor in tensors_in(self.play(model)) if tensor.is_floating_point()]

    def dtype(self, tensor: Tensor) -> torch.dtype:
        """Return the recorded dtype, since code may branch on it or compare it with that of a weight."""
        return self.dtypes.get(tensor, tensor.dtype)

    def hand_on(self, function: OpOverload, name: str, args: dict[str, Any]) -> Any:
        first = next(iter(args.values()))
        if "dropout" in name:
            return first
        if not self.precise:
            return function(**args)
        result = _run_in_float64(function, name, self.prepared(args))
        dtype = args.get("dtype") or self.dtype(args.get("other", first))
        if self.dtype(result) != dtype:  # a cast may hand on its argument, which keeps its own dtype
            result = result.view_as(result) if result is first else result
            self.dtypes[result] = dtype
        return result

    def run_unrecorded(self, function: OpOverload, args: dict[str, Any]) -> Any:
        """Run the op in the model's own precision, in which its cached result was made."""
        return function(**tree_map_only(Tensor, lambda tensor: tensor.to(self.dtype(tensor)), args))

    def step(self, op: Op, args: dict[str, Any]) -> Any:
        args = self.prepared(args)
        x = next(iter(args.values()), None)
        if op.decision is not None and isinstance(x, Tensor) and x.is_floating_point():
            self.deciding(op, x)  # the decision is held to the record, and would hide a fault before it
        result = self.compute(op, args)
        for tensor, value in zip(flatten(result), op.outputs, strict=False):
            if tensor.dtype != value.dtype:
                self.dtypes[tensor] = value.dtype
        if self.cut.graph.facts[op].macs:
            if op.outputs[0].dtype.is_floating_point:
                self.product(op, flatten(result)[0])
        elif is_random(op.function) and self.cut.groups_in(op.outputs):
            flatten(result)[0].fill_(0.5)  # noise of two shapes cannot be paired
        return result

    def product(self, op: Op, result: Tensor) -> None:
        raise NotImplementedError

    def deciding(self, op: Op, x: Tensor) -> None:
        raise NotImplementedError

    def compute(self, op: Op, args: dict[str, Any]) -> Any:
        args = args | {name: 0.0 for name in ("dropout", "dropout_p") if name in args}
        return _run_in_float64(op.function, op.name, args) if self.precise else op.function(**args)

    def prepared(self, nest: Any) -> Any:
        """Return the arguments in this run's precision, and with its stand-ins for the weights."""
        if isinstance(nest, dict):
            return {name: self.prepared(arg) for name, arg in nest.items()}
        if isinstance(nest, list | tuple):
            return [self.prepared(item) for item in nest]
        if self.random and id(nest) in self.names:
            nest = self.randomised(nest, self.names[id(nest)])
        return _promote(nest) if self.precise else nest

    def randomised(self, tensor: Tensor, name: str) -> Tensor:
        """Return noise in place of a parameter, or of a buffer that the cut slices."""
        axes, learned = self.cut.graph.tensors[name], isinstance(tensor, nn.Parameter)
        if tensor.is_floating_point() and (learned or any(self.cut.kept(axis) is not None for axis in axes)):
            return self.stand_in(_noise(name, axes, positive=not learned), axes).to(tensor.device)
        return tensor

    def stand_in(self, noise: Tensor, axes: list[Axis]) -> Tensor:
        return noise


class _OriginalRun(_Run):
    """A run of the original in which removed channels feed no sum and no statistic."""

    def product(self, op: Op, result: Tensor) -> None:
        """Keep the survivors. With random weights, scale to unit size, lest values overflow or saturate."""
        kept = self.survivors(result, op.outputs[0])
        size = float(kept.norm()) / max(1, kept.numel()) ** 0.5 if self.random else 1.0
        scale = 1 / size if 1e-6 < size < inf else 1.0
        self.products[op] = kept.clone() if kept is result else kept, scale
        if scale != 1:
            result.mul_(scale)

    def deciding(self, op: Op, x: Tensor) -> None:
        self.products[op] = self.survivors(x, op.inputs[0]).clone(), 1.0

    def compute(self, op: Op, args: dict[str, Any]) -> Any:
        axes, facts = self.cut.graph.axes, self.cut.graph.facts[op]
        sinks = [s for s in facts.sinks if self.cut.shape(s.value)[s.dim] < s.value.shape[s.dim]]
        if any(sink.statistic for sink in sinks):
            narrow = {name: _zip_map(self.survivors, arg, op.args[name]) for name, arg in args.items()}
            result = super().compute(op, narrow | self.sizes(op))
            return _zip_map(self.widened, result, op.outputs if isinstance(result, tuple) else op.outputs[0])
        if op.name == "linear" or op.name.startswith("conv"):
            sinks = sinks[:1]  # zeros in the input suffice, and weights are large

        def silenced(tensor: Tensor, value: Value) -> Tensor:
            for dim in (sink.dim for sink in sinks if sink.value is value):
                gone = torch.ones(tensor.shape[dim], dtype=torch.bool, device=tensor.device)
                gone[self.cut.kept(axes[value][dim])] = False
                tensor = tensor.masked_fill(gone.view(-1, *[1] * (tensor.ndim - dim - 1)), 0)
            return tensor

        args = {name: _zip_map(silenced, arg, op.args[name]) for name, arg in args.items()}
        return super().compute(op, args)

    def survivors(self, tensor: Tensor, value: Value) -> Tensor:
        return _take(tensor, self.cut.graph.axes[value], self.cut)

    def widened(self, tensor: Tensor, value: Value) -> Tensor:
        for dim, axis in enumerate(self.cut.graph.axes[value]):
            if (kept := self.cut.kept(axis)) is not None:
                whole = tensor.new_zeros(*tensor.shape[:dim], len(axis), *tensor.shape[dim + 1 :])
                tensor = whole.index_copy_(dim, torch.as_tensor(kept, device=tensor.device), tensor)
        return tensor


class _CutRun(_Run):
    """A run of the cut model that goes on from the original's products, so that rounding cannot grow."""

    def stand_in(self, noise: Tensor, axes: list[Axis]) -> Tensor:
        return self.cut.adjust(_take(noise, axes, self.cut), axes)

    def product(self, op: Op, result: Tensor) -> None:
        want, scale = self.products.pop(op)
        self.compare(op, result, want)
        torch.mul(want, scale, out=result)

    def deciding(self, op: Op, x: Tensor) -> None:
        self.compare(op, x, self.products.pop(op)[0])

    def compare(self, op: Op, got: Tensor, want: Tensor) -> None:
        if got.shape == want.shape:
            got, want = at_least_float32(got), at_least_float32(want)
            if not (size := want.norm()).isfinite():
                got, want = got[want.isfinite()], want[want.isfinite()]
                size = want.norm()
            if torch.dist(got, want) <= (_PRECISE_TOLERANCE if self.precise else _TOLERANCE) * size + 1e-11:
                return
        raise Divergence(op, "the cut model's values differ from the original's")


def _zip_map(function: Any, live: Any, recorded: Any) -> Any:
    """Apply `function` to each tensor of an argument together with its recorded value."""
    if isinstance(live, list | tuple):
        return type(live)(_zip_map(function, item, value) for item, value in zip(live, recorded, strict=True))
    return function(live, recorded) if isinstance(live, Tensor) else live


def _take(tensor: Tensor, axes: list[Axis], cut: Cut) -> Tensor:
    for dim, axis in enumerate(axes):
        if (kept := cut.kept(axis)) is not None:
            tensor = tensor.index_select(dim, torch.as_tensor(kept, device=tensor.device))
    return tensor


@cache
def _pool() -> Tensor:
    """Return noise of prime length, so that no two rows of a matrix filled from it are alike."""
    return torch.randn(100_003, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))


def _noise(name: str, axes: list[Axis], *, positive: bool) -> Tensor:
    """Return values that depend on the name alone, scaled to keep activations in range."""
    shape = [len(axis) for axis in axes]
    count, pool = prod(shape), _pool()
    start = zlib.crc32(name.encode()) % len(pool)
    pieces = [pool[start : start + count], *[pool] * ((start + count) // len(pool))]
    values = torch.cat(pieces)[:count].view(shape)
    if positive or sum(size > 1 for size in shape) < 2:
        return values.abs_().mul_(0.5).add_(0.25)
    return values.mul_((count // shape[0]) ** -0.5)


def _promote(item: Any) -> Any:
    """Return a floating-point tensor or dtype in float64, and anything else as it is."""
    if isinstance(item, Tensor) and item.is_floating_point():
        return item.double()
    return torch.float64 if isinstance(item, torch.dtype) and item.is_floating_point else item


def _run_in_float64(function: OpOverload, name: str, args: dict[str, Any]) -> Any:
    """Run an op whose arguments are promoted, and promote what it makes from nothing."""
    if name == "conv2d" and _is_plain_depthwise(args):
        return _depthwise(**defaults(function) | args)
    if name == "_grouped_mm" and (args["self"].ndim, args["mat2"].ndim) == (2, 3):
        return _grouped(args["self"], args["mat2"], args["offs"])
    try:
        return _promote(function(**args))
    except (RuntimeError, TypeError):
        if schema_of(function).is_mutable:
            raise
    # The op may have no kernel for float64.
    demoted = tree_map_only(Tensor, lambda t: t.float() if t.dtype == torch.float64 else t, args)
    return tree_map_only(Tensor, _promote, function(**demoted))


def _grouped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    *parts, rest = rows.tensor_split(ends.tolist())
    return F.pad(torch.cat(list(map(torch.matmul, parts, matrices))), (0, 0, 0, len(rest)))


def _is_plain_depthwise(args: dict[str, Any]) -> bool:
    weight, groups = args["weight"], args.get("groups", 1)
    return groups > 1 and weight.shape[:2] == (groups, 1) and not isinstance(args["padding"], str)


def _depthwise(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """Convolve as a sum of shifted maps. In float64, torch's own depthwise kernel is slow."""
    (sy, sx), (py, px), (dy, dx) = ((pair * 2)[:2] for pair in (stride, padding, dilation))
    rows, columns = weight.shape[2:]
    windows = (
        F.pad(input, (px, px, py, py))
        .unfold(-2, dy * (rows - 1) + 1, sy)
        .unfold(-2, dx * (columns - 1) + 1, sx)
    )
    out = input.new_zeros(windows.shape[:-2])
    for i, j in product(range(rows), range(columns)):
        out.addcmul_(windows[..., i * dy, j * dx], weight[:, :, i, j, None])
    return out if bias is None else out.add_(bias[:, None, None])
