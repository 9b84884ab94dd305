"""Finding regions, the largest modules whose whole work can become one program, and lowering their ops."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from thinner.core.forward import has_own_forward
from thinner.core.torch_private import has_forward_hooks, schema_of, tree_map_only
from thinner.core.weights import named_tensors
from thinner.graph import Call, Op, Trace, Value
from thinner.graph.intercept import execute, is_random
from thinner.graph.layers import VIEWS, Product, read_product, sole_reader
from thinner.graph.trace import TRANSPARENT, flatten
from thinner.kernels.layer import ACTIVATIONS, SparseLayer
from thinner.nn.sparse import Choice, Program, Step


class NotCompilable(Exception):
    """Raised with the reason why a module's call cannot become a program."""


@dataclass(frozen=True)
class Draft:
    """A step that still names its operands, and its weights, by their recorded values."""

    fields: dict[str, Any]
    source: Value
    residual: Value | None = None
    product: Product | None = None
    transposed: bool = False


@dataclass
class Lowering:
    """Follows a call's ops, and fuses each sum and activation into the step before it where it can."""

    trace: Trace
    call: Call
    drafts: dict[Value, Draft] = field(default_factory=dict)
    """By their results, in the order in which they run."""
    same: dict[Value, Value] = field(default_factory=dict)
    borders: dict[Value, Op] = field(default_factory=dict)
    spatial: bool = False

    def __post_init__(self) -> None:
        call, ops = self.call, self.trace.ops[self.call.start : self.call.stop]
        if not call.plain or not call.inputs or len(set(call.inputs)) < len(call.inputs):
            raise NotCompilable("its module takes or returns more than plain tensors")
        kinds = {op.name in ("conv2d", "max_pool2d") for op in ops if _is_layer(op)}
        if len(kinds) != 1:
            raise NotCompilable("it is no 2-d convolution or linear layer")
        self.spatial = kinds.pop()
        for op in ops:
            self._check(op)
            if any(value.from_input for value in op.inputs):
                self._follow(op)
        if not self.drafts or self._operand(call.outputs[0]) is not next(reversed(self.drafts)):
            raise NotCompilable("its module returns something other than its last result")

    def steps(self) -> list[Step]:
        """Return the steps, with their operands numbered."""
        numbers: dict[Any, int] = {value: n for n, value in enumerate([*self.call.inputs, *self.drafts])}
        try:
            return [
                Step(source=numbers[d.source], residual=numbers.get(d.residual), **d.fields)
                for d in self.drafts.values()
            ]
        except ValidationError as error:
            raise NotCompilable("its window is too large") from error

    def layers(self, tensors: Mapping[str, Tensor]) -> list[SparseLayer]:
        """Return the steps with their weights."""
        layers = []
        for step, draft in zip(self.steps(), self.drafts.values(), strict=True):
            weight, bias = torch.ones(step.shape, dtype=torch.float32), None
            if product := draft.product:
                weight = evaluate(product.weight, tensors)
                if not weight.is_cpu:
                    raise NotCompilable("the kernels only run on the CPU")
                weight = (weight.T if draft.transposed else weight).reshape(step.shape)
                bias = evaluate(product.bias, tensors).clone() if product.bias else None
            layers.append(SparseLayer.of(step, weight, bias))
        return layers

    def _check(self, op: Op) -> None:
        """An op must leave no trace outside the call, and be the same for inputs of any shape."""
        call = self.call
        for value in op.outputs:
            read_outside = any(not call.start <= reader.index < call.stop for reader in value.readers)
            if value is not call.outputs[0] and (value.returned or read_outside):
                raise NotCompilable("other code reads what its module leaves behind")
        if schema_of(op.function).is_mutable and self.same.get(op.inputs[0], op.inputs[0]) not in self.drafts:
            raise NotCompilable("its module writes into its input or its state")
        if is_random(op.function) and op.args.get("train", True):
            raise NotCompilable("its module draws random numbers")
        if any(value.from_input and value.dtype != torch.float32 for value in (*op.inputs, *op.outputs)):
            raise NotCompilable("the kernels only take float32")

    def _follow(self, op: Op) -> None:
        shapes = [value.shape for value in op.inputs]
        if op.name in TRANSPARENT or (op.name in VIEWS and _is_flat_linear(self.trace, op.call)):
            self.same[op.outputs[0]] = self._operand(op.inputs[0])
        elif op.name == "pad" and (reader := sole_reader(op.outputs[0])) and reader.name == "conv2d":
            self.borders[reader.args["input"]] = op
        elif op.name == "max_pool2d":
            self._pool(op)
        elif _is_layer(op) and (product := read_product(op)):
            self._product(op, product)
        elif op.name == "add" and op.args["alpha"] == 1 and shapes == [op.outputs[0].shape] * 2:
            self._add(op)
        elif activation := _activation(op):
            x = self._operand(op.inputs[0])
            draft = self.drafts.pop(x) if self._is_open(x, op) else self._identity(x)
            self.drafts[op.outputs[0]] = replace(draft, fields=draft.fields | activation)
        else:
            raise NotCompilable(f"its module also runs {op.name}")

    def _product(self, op: Op, product: Product) -> None:
        x, window, outputs = product.x, product.window, self._channels(op.outputs[0])
        if product.bias and product.bias.shape != (outputs,):
            raise NotCompilable("its bias is not one number for each output")
        fields = {"layer": op.module or "model", "inputs": self._channels(x), "outputs": outputs}
        if self.spatial:
            padding = [(margin, margin) for margin in window.padding]
            if border := self.borders.get(x):
                x, margins = border.inputs[0], border.args["pad"]
                if len(margins) != 4 or border.args["value"] or any(window.padding) or min(margins) < 0:
                    raise NotCompilable("its module pads in a way that the kernels do not")
                padding, fields["border"] = [tuple(margins[2:]), tuple(margins[:2])], border.args["mode"]
            fields |= window._asdict() | {"padding": padding, "groups": product.groups}
        transposed = op.name in ("addmm", "matmul")
        self.drafts[op.outputs[0]] = Draft(fields, self._operand(x), product=product, transposed=transposed)

    def _pool(self, op: Op) -> None:
        """Repeating the edge never changes a window's maximum."""
        sizes = op.args["kernel_size"], op.args["stride"] or op.args["kernel_size"], op.args["padding"] or 0
        kernel, stride, padding = map(_pair, sizes)
        if op.args["ceil_mode"] or _pair(op.args["dilation"]) != [1, 1]:
            raise NotCompilable("its module pools in a way that the kernels do not")
        draft = self._identity(self._operand(op.inputs[0]))
        fields = {"kernel": kernel, "stride": stride, "padding": [(margin, margin) for margin in padding]}
        draft.fields.update(fields, pools=True, border="replicate")
        self.drafts[op.outputs[0]] = draft

    def _add(self, op: Op) -> None:
        first, second = map(self._operand, op.inputs)
        for x, other in (first, second), (second, first):
            if self._is_open(x, op) and not self.drafts[x].residual and "pools" not in self.drafts[x].fields:
                self.drafts[op.outputs[0]] = replace(self.drafts.pop(x), residual=other)
                return
        self.drafts[op.outputs[0]] = replace(self._identity(first), residual=second)

    def _is_open(self, x: Value, op: Op) -> bool:
        """Whether only `op` reads a step's result, and the step has no activation yet."""
        return x in self.drafts and sole_reader(x) is op and "activation" not in self.drafts[x].fields

    def _identity(self, x: Value) -> Draft:
        return Draft(dict.fromkeys(("inputs", "outputs", "groups"), self._channels(x)), x)

    def _channels(self, x: Value) -> int:
        if (x.ndim != 4 if self.spatial else not x.ndim) or 0 in x.shape:
            raise NotCompilable("its input is empty, or has no batch axis")
        return x.shape[1 if self.spatial else -1]

    def _operand(self, value: Value) -> Value:
        value = self.same.get(value, value)
        if value not in self.drafts and value not in self.call.inputs:
            raise NotCompilable("its module reads a tensor that is neither its input nor a layer's weight")
        return value


def _is_layer(op: Op) -> bool:
    """Return whether an op is a product or a pooling of the kinds that the kernels cover."""
    return op.name == "max_pool2d" or (op.name not in ("conv1d", "conv3d") and read_product(op) is not None)


def _is_flat_linear(trace: Trace, call: Call) -> bool:
    """Return whether a call only reads shapes to flatten its rows for one product, and to undo that."""
    ops: Sequence[Op] = trace.ops[call.start : call.stop]
    rest = [op.name for op in ops if op.name not in VIEWS]
    return (
        rest == ["addmm"]
        and len(call.inputs) == len(call.outputs) == 1
        and call.inputs[0].shape[:-1] == call.outputs[0].shape[:-1]
        and all(op.inputs[0].shape[-1:] == op.outputs[0].shape[-1:] for op in ops if op.name in VIEWS)
    )


def _pair(size: Any) -> list[int]:
    return (flatten(size, int) * 2)[:2]


def _activation(op: Op) -> dict[str, Any] | None:
    if op.name == "hardtanh" and (op.args["min_val"], op.args["max_val"]) == (0, 6):
        return {"activation": "relu6"}
    if op.name == "leaky_relu":
        return {"activation": op.name, "slope": op.args["negative_slope"]}
    name = "gelu_tanh" if op.args.get("approximate") == "tanh" else op.name
    return {"activation": name} if name in ACTIVATIONS else None


def evaluate(value: Value, tensors: Mapping[str, Tensor]) -> Tensor:
    """Return a weight, which the model may compute from its tensors, as when it applies a mask."""
    if value.name:
        return tensors[value.name].detach()
    op = value.producer
    if not op or value.from_input or is_random(op.function) or schema_of(op.function).is_mutable:
        raise NotCompilable("its weight is no parameter or buffer")
    result = execute(op.function, tree_map_only(Value, lambda each: evaluate(each, tensors), op.args))
    return flatten(result)[op.outputs.index(value)]


@dataclass(frozen=True, eq=False)
class Region:
    """A module, as steps with their weights."""

    name: str
    calls: list[Call]
    spatial: bool
    layers: list[SparseLayer]
    reads: list[tuple[int, ...]]
    """The shape of each step's source in the first call."""

    def program(self, layout: Any) -> Program:
        """Return the steps without their weights."""
        steps, int8 = tuple(layer.step for layer in self.layers), self.layers[0].scales is not None
        arity = len(self.calls[0].inputs)
        return Program(arity=arity, spatial=self.spatial, steps=steps, layout=layout, int8=int8)

    def choosing(self, choices: Iterable[Choice]) -> Self:
        """Return the region with these kernels for its steps."""
        pairs = zip(self.layers, choices, strict=True)
        return replace(self, layers=[layer.changed(choice=choice) for layer, choice in pairs])


def find_regions(
    model: nn.Module, trace: Trace, barred: Mapping[str, str]
) -> tuple[list[Region], dict[str, str]]:
    """Return the regions in the order in which they run, and why each other module is in none.

    A module's code is only replaced if it never asks for a shape, so its ops hold for inputs of any size.
    """
    calls: dict[str, list[Call]] = defaultdict(list)
    for call in trace.calls:
        calls[call.module].append(call)
    regions: list[Region] = []
    reasons = dict(barred)
    tensors = named_tensors(model)
    for name in sorted(calls, key=len):
        if name not in barred and not any(is_within(name, region.name) for region in regions):
            try:
                regions.append(_region(model, trace, calls[name], tensors))
            except NotCompilable as error:
                reasons[name] = str(error)
    return sorted(regions, key=lambda region: region.calls[0].start), reasons


def is_within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _region(model: nn.Module, trace: Trace, calls: list[Call], tensors: dict[str, torch.Tensor]) -> Region:
    name, first = calls[0].module, calls[0]
    module = model.get_submodule(name)
    lowering, *others = (Lowering(trace, call) for call in calls)
    inside = [
        c for c in trace.calls if first.start <= c.start and c.stop <= first.stop and _is_under(c, first)
    ]
    if any(call.measures and not _is_flat_linear(trace, call) for call in inside):
        raise NotCompilable("its module's code depends on the shape of its input")
    if any(has_forward_hooks(part) or has_own_forward(part) for part in module.modules()):
        raise NotCompilable("its module has hooks")
    parameters = list(inspect.signature(module.forward).parameters)
    if len(parameters) != len(first.inputs) or (not name and parameters != ["input"]):
        raise NotCompilable("its module can be called in other ways")
    if any(other.steps() != lowering.steps() for other in others):
        raise NotCompilable("its module does not do the same in each call")
    reads = [draft.source.shape for draft in lowering.drafts.values()]
    return Region(name, calls, lowering.spatial, lowering.layers(tensors), reads)


def _is_under(call: Call | None, outer: Call) -> bool:
    return call is not None and (call is outer or _is_under(call.parent, outer))


def stays_inside(region: Region, regions: Iterable[Region]) -> bool:
    """Return whether only programs and elementwise ops, which take any strides, read a region's results."""
    spans = [range(call.start, call.stop) for each in regions for call in each.calls]
    waiting: list[Value] = [call.outputs[0] for call in region.calls]
    seen = set(waiting)
    while waiting:
        if (value := waiting.pop()).returned:
            return False
        for op in (op for op in value.readers if not any(op.index in span for span in spans)):
            if op.name not in TRANSPARENT and torch.Tag.pointwise not in op.function.tags:
                return False
            waiting += set(op.outputs) - seen
            seen.update(op.outputs)
    return True


def weighted_modules(model: nn.Module, trace: Trace) -> dict[str, float]:
    """Return each module that applies a weight, with the share of zeros in that weight."""
    tensors, shares = named_tensors(model), {}
    for op in trace.ops:
        if product := read_product(op):
            with suppress(NotCompilable):
                shares[op.module] = float((evaluate(product.weight, tensors) == 0).float().mean())
    return shares
