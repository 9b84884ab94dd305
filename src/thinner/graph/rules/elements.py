"""Rules for ops that treat each element alone, and for ops that make tensors."""

from thinner.graph.flow import Flow
from thinner.graph.rules.table import POINTWISE, op_rule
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
