"""Finding where a model can be left early, and which modules are then skipped."""

from collections.abc import Iterator

import numpy as np

from thinner.dynamic.builder import NoPlaceError, RouterBuilder
from thinner.graph import Call, Value
from thinner.graph.features import in_flight, is_activation
from thinner.nn.routers import Station

_FIRST, _LAST = 0.25, 0.85
"""Exits are spread between these shares of the MACs."""
_EDGE = 0.05


def exit_modules(builder: RouterBuilder, count: int) -> list[Station]:
    """List the modules from the first exit to the class scores. Up to `count` of them get a head."""
    classes, points = builder.classes(), _points(builder)
    aims = np.linspace(_FIRST, _LAST, count) if count > 1 else [0.5]
    nearest = {min(points, key=lambda share: abs(share - aim)) for aim in aims} if points else set()
    exits = {points[share] for share in nearest}
    calls = list(_cover(builder, builder.trace.calls[0], exits))
    first = next((index for index, call in enumerate(calls) if call.outputs[0] in exits), len(calls))
    if first + 1 >= len(calls) or not _gives_scores(builder, calls[-1], classes):
        raise NoPlaceError(
            "The model has no place for an exit. That takes a module, part of the way through, whose output "
            "is all that the rest needs, and a last module that alone gives the class scores."
        )
    routed_modules = []
    for call in calls[first:]:
        routed = builder.routed_modules[call.module]
        if call.outputs[0] in exits:
            routed = routed._replace(reads=builder.features(call.module, image=True))
        routed_modules.append(routed if any(routed.zeros or ()) else routed._replace(zeros=None))
    return routed_modules


def _points(builder: RouterBuilder) -> dict[float, Value]:
    """Find the outputs that alone carry the rest of the run, keyed by the share of the MACs before them."""
    waiting, points = in_flight(builder.trace), {}
    for name in sorted(builder.routed_modules, key=lambda name: builder.calls[name].stop):
        call = builder.calls[name]
        share = builder.spent[call.stop] / max(builder.spent[-1], 1)
        inside = any(block.ops.start < call.stop < block.ops.stop for block in builder.residual)
        if _EDGE < share < 1 - _EDGE and waiting[call.stop] == 1 and not inside:
            points[share] = call.outputs[0]
    return points


def _cover(builder: RouterBuilder, parent: Call, exits: set[Value]) -> Iterator[Call]:
    """Yield the largest modules that have MACs or end in an exit, and have no exit within."""
    for call in builder.trace.calls:
        if call.parent is not parent or call.start == call.stop:
            continue
        made = {value for op in builder.trace.ops[call.start : call.stop] for value in op.outputs} & exits
        if call.module not in builder.routed_modules or made - {call.outputs[0]}:
            yield from _cover(builder, call, exits)
        elif made or builder.macs(call.module):
            yield call


def _gives_scores(builder: RouterBuilder, last: Call, classes: int) -> bool:
    """Whether the model's output is made from this module's alone."""
    derived = {last.outputs[0]}
    for op in builder.trace.ops[last.stop :]:
        if sources := {value for value in op.inputs if is_activation(value)}:
            derived.update(op.outputs if sources <= derived else ())
    return last.outputs[0].shape[1:] == (classes,) and derived.issuperset(builder.trace.outputs)
