"""Taps: choosing which features of a student and a teacher to compare, and reading them as a model runs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.core.errors import ThinnerError, suggest
from thinner.core.nests import walk
from thinner.core.torch_private import COMPILED_CHILD
from thinner.core.weights import at_least_float32
from thinner.graph import Call, Trace, Value
from thinner.graph.features import channel_axis, feature_of, has_weights, in_flight, is_activation
from thinner.graph.trace import TRANSPARENT

_RELUS = {"relu", "relu_", "relu6", "hardtanh", "hardtanh_"}
_WRAPPERS = ("module", COMPILED_CHILD)
_PICKS = {"select", "slice", "index"}


@dataclass(frozen=True)
class Tap:
    """Names a feature to compare in distillation: the first floating-point output of a module.

    >>> Tap("blocks.3", call=1)
    Tap(module='blocks.3', call=1, axis=None)
    """

    module: str
    call: int | None = None
    """Which call, from 0, of a module that runs several times in one forward pass."""
    axis: int | None = None
    """The axis that holds the channels. By default the graph tells."""


TapSpec: TypeAlias = str | Sequence[str | Tap] | Mapping[str | Tap, str | Tap]
"""Modules that both models have, or the teacher's module for each of the student's."""


class FeatureTaps:
    """Holds the tapped features of a model's latest forward pass for which `listening()` was true."""

    def __init__(self, model: nn.Module, taps: Sequence[Tap], *, before_relu: bool = False) -> None:
        self.model, self.taps, self.before_relu = model, list(taps), before_relu
        self.listening: Callable[[], bool] = lambda: True
        self._found: dict[Tap, Tensor] = {}
        self._calls: Counter[str] = Counter()
        self._watchers: dict[str, _LastRelu] = {}
        self._active = False

    def attach(self) -> ExitStack:
        """Start listening. Closing the result removes every hook."""
        stack = ExitStack()
        stack.enter_context(self.model.register_forward_pre_hook(_only(self.model, self._begin)))
        for name in {tap.module for tap in self.taps}:
            module = self.model.get_submodule(name)
            enter, leave = (_only(module, partial(hook, name)) for hook in (self._enter, self._leave))
            if self.before_relu:
                stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        stack.enter_context(self.model.register_forward_hook(_only(self.model, self._end), always_call=True))
        stack.callback(self._found.clear)
        return stack

    def take(self) -> list[Tensor]:
        """Hand the features over as (samples, channels, *positions), in at least float32."""
        for tap in self.taps:
            if tap not in self._found:
                raise ThinnerError(
                    f"The tap {tap.module!r} did not run in this forward pass. "
                    "Name modules that always run, with taps=."
                )
        features = [_channels_first(self._found[tap], tap.axis) for tap in self.taps]
        self._found.clear()
        return features

    def _begin(self, args: Any) -> None:
        self._active = self.listening()
        if self._active:
            self._calls.clear()
            self._found.clear()

    def _end(self, args: Any, output: Any) -> None:
        self._active = False

    def _enter(self, name: str, args: Any) -> None:
        if self._active:
            self._watchers[name] = _LastRelu().__enter__()

    def _leave(self, name: str, args: Any, output: Any) -> None:
        watcher = self._watchers.pop(name, None)
        if watcher:
            watcher.__exit__(None, None, None)
        feature = next((t for _, t in walk(output) if t.is_floating_point()), None)
        if not self._active or feature is None:
            return
        for tap in self.taps:
            if tap.module == name and (tap.call or 0) == self._calls[name]:
                # A copy, because an in-place operation may follow.
                self._found[tap] = watcher.before if watcher and watcher.after is feature else feature.clone()
        self._calls[name] += 1


class _LastRelu(TorchFunctionMode):
    """Remembers the input and the output of the latest ReLU, be it a module or a function."""

    before: Any = None
    after: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _RELUS or not args:
            return func(*args, **(kwargs or {}))
        self.before = args[0].clone()
        self.after = func(*args, **(kwargs or {}))
        return self.after


def _only(module: nn.Module, hook: Callable[..., None]) -> Callable[..., None]:
    """Wrap a hook so that a deep copy of the module, such as a moving average, does not trigger it."""
    return lambda called, *arguments: hook(*arguments) if called is module else None


def _channels_first(feature: Tensor, axis: int | None) -> Tensor:
    feature = at_least_float32(feature)
    return feature.movedim(axis or 1, 1) if feature.ndim > 2 else feature.reshape(len(feature), -1, 1)


@dataclass(frozen=True)
class _Candidate:
    """The end of a module call, through which everything that the model knows of its input passes."""

    tap: Tap
    value: Value
    depth: int
    """The number of weight matrices before it."""

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(n for axis, n in enumerate(self.value.shape) if axis not in (0, self.tap.axis) and n > 1)


def choose_taps(student: Trace, teacher: Trace, *, only_last: bool) -> list[tuple[Tap, Tap]]:
    """Pair the last features of both models, or the ends of their stages, from the output backwards."""
    ours, theirs = ((_last if only_last else _stage_ends)(_trunk(trace)) for trace in (student, teacher))
    return [(s.tap, t.tap) for s, t in zip(ours[::-1], theirs[::-1], strict=False)][::-1]


def shared_stages(student: Trace, teacher: Trace) -> list[Tap]:
    """Return the ends of the teacher's stages, where the student runs a module of the same name."""
    calls = {(call.module, call.index) for call in student.calls if feature_of(call)}
    return [end.tap for end in _stage_ends(_trunk(teacher)) if (end.tap.module, end.tap.call) in calls]


def named_taps(student: Trace, teacher: Trace, spec: TapSpec) -> list[tuple[Tap, Tap]]:
    """Pair the taps that the caller named, and check them against the traces."""
    names = [spec] if isinstance(spec, str | Tap) else spec
    pairs = spec.items() if isinstance(spec, Mapping) else zip(names, names, strict=True)
    return [(_resolve(student, s, "student"), _resolve(teacher, t, "teacher")) for s, t in pairs]


def _resolve(trace: Trace, wanted: str | Tap, whose: str) -> Tap:
    wanted = Tap(wanted) if isinstance(wanted, str) else wanted
    name, known = wanted.module, {call.module for call in trace.calls if call.module and feature_of(call)}
    while name not in known and name.partition(".")[0] in _WRAPPERS:
        name = name.partition(".")[2]
    if name not in known:
        raise ThinnerError(
            f"The tap {wanted.module!r} matches no module of the {whose} that runs and returns features."
            + suggest(wanted.module, known)
        )
    calls = [call for call in trace.calls if call.module == name]
    index = 0 if wanted.call is None and len(calls) == 1 else wanted.call
    if index is None or not 0 <= index < len(calls):
        raise ThinnerError(
            f"The {whose}'s {name!r} runs {len(calls)} times. Say which call to tap, "
            f"as in thinner.Tap({name!r}, call={len(calls) - 1})."
        )
    return Tap(name, index, wanted.axis or channel_axis(trace, calls[index]))


def _trunk(trace: Trace) -> list[_Candidate]:
    """List in order the hidden features that the fewest other tensors bypass."""
    depths = [0, *accumulate(map(has_weights, trace.ops))]
    ops_done = {value: index + 1 for index, op in enumerate(trace.ops) for value in op.outputs}
    waiting = in_flight(trace)
    found: dict[int, tuple[Call, Value]] = {}
    for call in sorted(trace.calls, key=lambda call: -call.module.count(".")):  # the outermost wins
        value = feature_of(call)
        if value and _computes(trace, call, value) and 0 < depths[ops_done[value]] < depths[-1]:
            found[ops_done[value]] = call, value
    fewest = min((waiting[done] for done in found), default=0)
    return [
        _Candidate(Tap(call.module, call.index, channel_axis(trace, call)), value, depths[done])
        for done, (call, value) in sorted(found.items())
        if waiting[done] == fewest
    ]


def _computes(trace: Trace, call: Call, value: Value) -> bool:
    """Tell whether the call, which is neither the whole model nor a dropout, makes per-sample features."""
    ops = trace.ops[call.start : call.stop]
    if not call.module or not is_activation(value) or value.shape[0] != trace.batch.size:
        return False
    return value.producer in ops and any(op.name not in TRANSPARENT for op in ops)


def _last(points: list[_Candidate]) -> list[_Candidate]:
    """Pick the last map, unless the model reads only a part of it, as it does a class token."""
    maps = [point for point in points if point.positions]
    if maps and not all(op.name in _PICKS for op in maps[-1].value.readers):
        return maps[-1:]
    return points[-1:]


def _stage_ends(points: list[_Candidate]) -> list[_Candidate]:
    """Pick the last point at each resolution after the stem or, with one resolution, three spaced points."""
    points = [point for point in points if point.positions] or points
    ends = [_end_of(list(stage)) for _, stage in groupby(points, key=lambda point: point.positions)]
    ends = [next(same) for depth, same in groupby(ends, key=lambda end: end.depth) if depth > 1]
    if len(ends) > 1:
        return ends
    levels = list({point.depth: point for point in points}.values())
    thirds = sorted({(len(levels) * third - 1) // 3 for third in (1, 2, 3)})
    return [levels[index] for index in thirds] if levels else []


def _end_of(stage: list[_Candidate]) -> _Candidate:
    """Pick the outermost of a stage's later points. The very last may lie inside the next stage."""
    later = [point for point in stage if 2 * point.depth >= stage[0].depth + stage[-1].depth]
    return min(reversed(later), key=lambda point: point.tap.module.count("."))
