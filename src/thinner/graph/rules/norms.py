"""Rules for reductions and normalisations."""

import numpy as np

from thinner.graph.flow import Flow
from thinner.graph.labels import Axis
from thinner.graph.rules.table import POINTWISE, RULES, op_rule


@op_rule("sum nansum mean amax amin prod var std var_mean std_mean logsumexp norm linalg_vector_norm")
def reduction(flow: Flow) -> None:
    dims = flow.dims("dim")
    flow.reduces(flow.x, *dims, statistic=flow.op.name != "sum")
    flow.emit(_reduced(flow, dims))


@op_rule("max min argmax argmin any all median")
def choice(flow: Flow) -> None:
    """A reduction that tells where, so its axis is frozen if anything reads the index."""
    if flow["other"] is not None:
        return RULES[POINTWISE](flow)
    indices = [value for value in flow.op.outputs if not value.dtype.is_floating_point]
    if any(value.readers or value.returned for value in indices) or indices == flow.op.outputs:
        flow.freeze(*(flow.axes()[dim] for dim in flow.dims("dim")))
    reduction(flow)


def _reduced(flow: Flow, dims: list[int]) -> list[Axis | None]:
    return [
        None if d in dims else axis for d, axis in enumerate(flow.axes()) if d not in dims or flow["keepdim"]
    ]


@op_rule("batch_norm instance_norm")
def batch_norm(flow: Flow) -> None:
    axes = flow.axes()
    flow.tie(axes[1], *(flow.axes(value)[0] for value in flow.op.inputs[1:]))
    if flow["training"]:
        flow.reduces(flow.x, 0, statistic=True)
    if flow["training"] or flow["use_input_stats"]:
        flow.reduces(flow.x, *range(2, len(axes)), statistic=True)
    flow.emit(axes)


@op_rule("layer_norm rms_norm")
def layer_norm(flow: Flow) -> None:
    count = len(flow["normalized_shape"])
    axes = flow.broadcast(*map(flow.axes, flow.op.inputs))
    flow.reduces(flow.x, *range(-count, 0), statistic=True)
    flow.sized("normalized_shape", axes[-count:])
    flow.emit(axes)


@op_rule("group_norm")
def group_norm(flow: Flow) -> None:
    """Each group loses the same positions, unless a group is one channel."""
    batch_norm(flow)
    channels, groups = flow.axes()[1], flow["num_groups"]
    if groups == len(channels):
        flow.sized("num_groups", channels)
    else:
        flow.tie(channels, np.tile(channels[: len(channels) // groups], groups))
        flow.reduces(flow.x, 1, statistic=True)
    flow.reduces(flow.x, *range(2, flow.x.ndim), statistic=True)


@op_rule("_weight_norm")
def weight_norm(flow: Flow) -> None:
    v, kept = flow["v"], flow["dim"]
    flow.reduces(v, *(dim for dim in range(v.ndim) if dim != kept), statistic=True)
    flow.emit(flow.broadcast(flow.axes(v), flow.axes(flow["g"])))
