"""Rules for ops that make tensors, treat each element alone, reduce or normalise."""

import numpy as np

from thinner.graph.flow import POINTWISE, Flow, op_rule
from thinner.graph.trace import TRANSPARENT


@op_rule(POINTWISE, "copy fill zero masked_fill bernoulli normal uniform floor_divide rsub")
@op_rule("relu relu6 gelu silu mish hardswish hardsigmoid hardtanh leaky_relu elu celu selu softplus")
@op_rule("threshold log_sigmoid softshrink hardshrink isfinite __and__ __or__ __iand__ __ior__")
def pointwise(flow: Flow) -> None:
    flow.emit(flow.broadcast(*map(flow.axes, flow.op.inputs)))


@op_rule(*TRANSPARENT, "zeros_like ones_like full_like empty_like rand_like randn_like")
def like_first(flow: Flow) -> None:
    flow.emit(flow.axes())


@op_rule("prelu")
def prelu(flow: Flow) -> None:
    flow.einsum("bc...,c->bc..." if flow.x.ndim > 1 else "c,_->c")


@op_rule("zeros ones full empty rand randn new_zeros new_ones new_full new_empty")
def factory(flow: Flow) -> None:
    """The new tensor takes whatever size its later use needs, and its template is only a dtype."""
    axes = [flow.labels.fresh(size) for size in flow.out.shape]
    flow.labels.copies += axes
    flow.sized("size", axes)
    flow.emit(axes)


@op_rule("arange linspace eye scalar_tensor randperm randint")
def counted(flow: Flow) -> None:
    """The values depend on the length, so it stays."""
    flow.emit([None] * flow.out.ndim)


@op_rule("is_floating_point is_complex is_same_size result_type _has_compatible_shallow_copy_type")
@op_rule("sym_size sym_numel sym_stride sym_storage_offset _assert_tensor_metadata")
def metadata(flow: Flow) -> None:
    """No value is read."""


@op_rule("sum nansum mean amax amin prod var std var_mean std_mean logsumexp norm linalg_vector_norm")
def reduction(flow: Flow) -> None:
    dims = flow.dims("dim")
    flow.reduces(flow.x, *dims, statistic=flow.op.name != "sum")
    axes = [None if dim in dims else axis for dim, axis in enumerate(flow.axes())]
    flow.emit(axes if flow["keepdim"] else [axis for axis in axes if axis is not None])


@op_rule("max min argmax argmin any all median")
def choice(flow: Flow) -> None:
    """A reduction that tells where, so its axis is frozen if anything reads the index."""
    if flow["other"] is not None:
        return pointwise(flow)
    indices = [value for value in flow.op.outputs if not value.dtype.is_floating_point]
    if any(value.readers or value.returned for value in indices) or indices == flow.op.outputs:
        flow.freeze(*(flow.axes()[dim] for dim in flow.dims("dim")))
    reduction(flow)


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
