"""Choosing which features of a student and a teacher to compare, from a trace of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import TypeAlias

from thinner.core.errors import ThinnerError, suggest
from thinner.core.torch_private import COMPILED_CHILD
from thinner.distillation.taps import Tap
from thinner.graph import Call, Trace, Value
from thinner.graph.features import channel_axis, feature_of, has_weights, in_flight, is_activation
from thinner.graph.trace import TRANSPARENT

TapSpec: TypeAlias = str | Sequence[str | Tap] | Mapping[str | Tap, str | Tap]
"""Modules that both models have, or the teacher's module for each of the student's."""

_WRAPPERS = ("module", COMPILED_CHILD)
_PICKS = {"select", "slice", "index"}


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
