"""Running a cut model against the record of the original, op by op, to find where they part."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from thinner.core.batches import failing_module
from thinner.core.errors import brief
from thinner.core.torch_private import OpOverload
from thinner.graph import Call, Cut, Op, Trace
from thinner.graph.intercept import Interceptor, defaults, execute
from thinner.graph.trace import TRANSPARENT, Site, flatten, is_templated, storage_of


class Divergence(Exception):
    """A cut model does not do what the graph predicts, from this op on."""

    def __init__(self, op: Op, why: str, call: Call | None = None) -> None:
        super().__init__(why)
        self.op, self.why = op, why
        self.call = call or op.call
        """The call whose code is at fault."""


class Replay(Interceptor):
    """A run that pairs each op with the recorded one, and holds decisions drawn from data to the record.

    A cut changes values, and with them which boxes pass a threshold or which expert takes a token.
    Holding those fixed keeps runs comparable. Ops that make constants may come and go, since code caches such
    things as a grid for the last shape that it saw.
    """

    def __init__(self, trace: Trace, cut: Cut) -> None:
        super().__init__()
        self.trace, self.cut, self.position = trace, cut, 0
        self._varying = WeakIdKeyDictionary()
        """The storages of this run that depend on the values of an input or a parameter."""
        self._unrecorded = WeakIdKeyDictionary()
        """The views of those that the record does not have. Code may only take their shapes."""

    def step(self, op: Op, args: dict[str, Any]) -> Any:
        """Run the recorded `op` on the live `args`."""
        raise NotImplementedError

    def hand_on(self, function: OpOverload, name: str, args: dict[str, Any]) -> Any:
        """Run an op that the record need not have."""
        return function(**args)

    def run_unrecorded(self, function: OpOverload, args: dict[str, Any]) -> Any:
        """Run a step towards a constant that the recorded run took from a cache."""
        return execute(function, args)

    def play(self, model: nn.Module) -> Any:
        """Run the model on the recorded batch. Any failure is a `Divergence`."""
        steps, batch = self.trace.steps, self.trace.batch.map(Tensor.clone)
        self._mark_varying([*batch.tensors, *model.parameters()])
        try:
            output = self.run(model, batch, training=self.trace.training)
        except Divergence:
            raise
        except Exception as error:
            raise self._blame(model, error) from error
        if not self.trace.constants.issuperset(steps[self.position :]):
            raise Divergence(steps[self.position], "the code takes another path")
        return output

    def _blame(self, model: nn.Module, error: Exception) -> Divergence:
        """Find the call that raised, which may be before the next op's module is entered."""
        culprit = failing_module(model, error)
        around = self.trace.steps[max(0, self.position - 1) : self.position + 1]
        for op in reversed(around):
            call: Call | None = op.call
            while call and call.module != culprit:
                call = call.parent
            if call:
                return Divergence(op, brief(error), call)
        return Divergence(around[-1], brief(error))

    def handle(self, function: OpOverload, name: str, args: dict[str, Any]) -> Any:
        read = [] if is_templated(name) else flatten(list(args.values()))
        varies = any(storage_of(tensor) in self._varying for tensor in read)
        unrecorded = any(tensor in self._unrecorded for tensor in read)
        if name in TRANSPARENT:
            result = self.hand_on(function, name, args)
        elif not unrecorded and (op := self._next(function, args, varies)):
            result = self.step(op, args)
            self.position += 1
            if op.decision is not None and all(self.cut.shape(value) == value.shape for value in op.outputs):
                result = _hold(result, op.decision)
        elif not varies or function.is_view:
            result, unrecorded = self.run_unrecorded(function, args), varies
        else:
            steps = self.trace.steps
            raise Divergence(steps[min(self.position, len(steps) - 1)], "the code takes another path")
        if varies:
            self._mark_varying(flatten(result))
        if unrecorded:
            self._unrecorded.update((tensor, True) for tensor in flatten(result))
        return result

    def _mark_varying(self, tensors: list[Tensor]) -> None:
        self._varying.update((storage_of(tensor), True) for tensor in tensors)

    def _next(self, function: OpOverload, args: dict[str, Any], varies: bool) -> Op | None:
        """Return the op of the record that this one is, if any."""
        steps = self.trace.steps
        while self.position < len(steps) and self._was_cached(steps[self.position], function, args, varies):
            self.position += 1
        if self.position == len(steps) or (op := steps[self.position]).function is not function:
            return None
        return op if varies or op in self.trace.constants or self._has_shapes_of(op, args) else None

    def _was_cached(self, op: Op, function: OpOverload, args: dict[str, Any], varies: bool) -> bool:
        """Return whether the code skipped `op`, a step towards a constant that it now takes from a cache."""
        if op not in self.trace.constants:
            return False
        ranks = [tensor.ndim for tensor in flatten(list(args.values()))]
        if op.function is not function or ranks != [value.ndim for value in op.inputs]:
            return True
        return varies and not self._has_shapes_of(op, args)

    def _has_shapes_of(self, op: Op, args: dict[str, Any]) -> bool:
        """Return whether the live arguments have the shapes that the graph predicts for those of `op`."""
        shapes = [tensor.shape for tensor in flatten(list(args.values()))]
        return shapes in (
            [value.shape for value in op.inputs],
            [self.cut.shape(value) for value in op.inputs],
        )

    def sizes(self, op: Op) -> dict[str, Any]:
        """Return the values that the op's size arguments must have after the cut."""
        wanted: dict[str, Any] = {}
        for name, axes in self.cut.graph.facts[op].sizes.items():
            if isinstance(axes, list):
                pairs = zip(axes, op.args[name], strict=True)
                wanted[name] = [old if axis is None else self.cut.length(axis) for axis, old in pairs]
            elif axes is not None:
                wanted[name] = self.cut.length(axes)
        return wanted


def _hold(result: Any, decision: Any) -> Any:
    if isinstance(decision, tuple | list):
        return type(result)(map(_hold, result, decision))
    if isinstance(decision, Tensor):
        return result if result.is_floating_point() and result.shape == decision.shape else decision.clone()
    return decision


@dataclass(frozen=True)
class Stale:
    """A size argument that did not follow the cut."""

    op: Op
    site: Site | None
    given: list[int]
    wanted: list[int]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Each wrong number with the right one."""
        return [(old, new) for old, new in zip(self.given, self.wanted, strict=True) if old != new]


class Audit(Replay):
    """A replay that checks every shape and scalar argument, and corrects stale sizes to find them all.

    Making one runs the cut model, as far as it gets.
    """

    def __init__(self, model: nn.Module, trace: Trace, cut: Cut) -> None:
        super().__init__(trace, cut)
        self.stale: list[Stale] = []
        self.changed: list[Divergence] = []
        """Arguments that are no sizes and yet changed, such as a scale derived from a width."""
        self.sites: dict[Op, Site | None] = {}
        self.stop: Divergence | None = None
        try:
            self.play(model)
        except Divergence as divergence:
            self.stop = divergence

    def step(self, op: Op, args: dict[str, Any]) -> Any:
        self.sites[op] = self.site
        wanted, stated = self.sizes(op), self.cut.graph.facts[op].sizes
        for name, given in (defaults(op.function) | args).items():
            if name in wanted:
                old, new = flatten(given, int), flatten(wanted[name], int)
                if len(old) != len(new):
                    raise Divergence(op, f"its argument {name} changes length")
                if old != new:
                    self.stale.append(Stale(op, self.site, old, new))
            elif name not in stated and not _same(given, op.args[name]):
                self.changed.append(Divergence(op, f"its argument {name} follows a width"))
                args = args | {name: op.args[name]}
        result = execute(op.function, args | wanted)
        shapes = [tensor.shape for tensor in flatten(result)]
        if op.decision is None and shapes != [self.cut.shape(value) for value in op.outputs]:
            raise Divergence(op, "its output takes another shape than the graph predicts")
        return result


def _same(given: Any, recorded: Any) -> bool:
    if isinstance(given, list | tuple):
        return isinstance(recorded, list) and len(given) == len(recorded) and all(map(_same, given, recorded))
    if not isinstance(given, int | float):
        return True
    return given == recorded or (given != given and recorded != recorded)  # or both are NaN
