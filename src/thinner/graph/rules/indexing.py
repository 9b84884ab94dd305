"""Rules for ops that pick positions, or work along an axis by position."""

import torch

from thinner.graph.flow import Flow
from thinner.graph.labels import Axis
from thinner.graph.rules.table import op_rule
from thinner.graph.trace import Value


@op_rule("slice")
def slice_(flow: Flow) -> None:
    axes, (dim,) = flow.axes(), flow.dims("dim")
    whole = axes[dim]
    start, stop, step = slice(flow["start"], flow["end"], flow["step"]).indices(len(whole))
    axes[dim] = whole[start:stop:step]
    flow.emit(axes)
    if step != 1:
        flow.freeze(whole)
        return
    # Bounds may follow the input, as in table[:length], so no part is free unless all are.
    flow.labels.all_or_none.append(whole)
    for name, at in (("start", start), ("end", stop)):
        flow.sized(name, whole[:at] if 0 < (flow[name] or 0) < len(whole) else None)


@op_rule("select unbind")
def select(flow: Flow) -> None:
    axes, (dim,) = flow.axes(), flow.dims("dim")
    picked = axes.pop(dim)
    if any(value.readers or value.returned for value in flow.op.outputs):  # else only its shape matters
        flow.freeze(picked)
    flow.emit(axes)


@op_rule("softmax _softmax log_softmax _log_softmax cumsum cumprod logcumsumexp flip roll")
@op_rule("sort argsort topk index_select _fft_r2c _fft_c2c _fft_c2r")
def along(flow: Flow) -> None:
    _pass_except(flow, flow.dims("dim", "dims"))


@op_rule("tril triu")
def triangle(flow: Flow) -> None:
    flow.einsum("...__->...__")


@op_rule("unfold")
def windows(flow: Flow) -> None:
    axes, (dim,) = flow.axes(), flow.dims("dimension")
    flow.freeze(axes[dim])
    flow.emit([*axes[:dim], None, *axes[dim + 1 :], None])


@op_rule("gather scatter scatter_add scatter_reduce index_add index_copy")
def gather(flow: Flow) -> None:
    """The index and the source line up with the input on every other axis."""
    (dim,), axes = flow.dims("dim"), flow.axes()
    aligned = [value for value in flow.op.inputs[1:] if value.ndim == flow.x.ndim]
    ragged = [d for d in range(len(axes)) if any(value.shape[d] != len(axes[d]) for value in aligned)]
    for value in aligned:
        for d, axis in enumerate(flow.axes(value)):
            if d != dim and d not in ragged:
                flow.tie(axes[d], axis)
    _pass_except(flow, [dim, *ragged], aligned)


def _pass_except(flow: Flow, dims: list[int], aligned: list[Value] | None = None) -> None:
    for value in flow.op.inputs:
        lined_up = value is flow.x or value in (aligned or [])
        flow.freeze(*(axis for d, axis in enumerate(flow.axes(value)) if d in dims or not lined_up))
    flow.emit([None if d in dims else axis for d, axis in enumerate(flow.axes())])


@op_rule("embedding")
def embedding(flow: Flow) -> None:
    flow.einsum("_c,...->...c")
    flow.facts.sources.append((flow["weight"], 1))


@op_rule("embedding_bag")
def embedding_bag(flow: Flow) -> None:
    rows, channels = flow.axes()
    flow.freeze(rows, *(axis for value in flow.op.inputs[1:] for axis in flow.axes(value)))
    flow.facts.sources.append((flow.x, 1))
    flow.emit([None, channels], to=[flow.out])


@op_rule("nonzero histc bincount _unique2 nll_loss_forward torchvision::nms")
def opaque(flow: Flow) -> None:
    """Every position matters."""
    flow.freeze_inputs()


@op_rule("index _unsafe_index")
def index(flow: Flow) -> None:
    flow.emit(_indexed(flow))


@op_rule("index_put _index_put_impl")
def index_put(flow: Flow) -> None:
    mask, *others = flow["indices"]
    if mask and mask.dtype == torch.bool and not others and not flow["values"].ndim:  # x[mask] = number
        flow.broadcast(flow.axes()[: mask.ndim], flow.axes(mask))
        return flow.emit(flow.axes())
    target = _indexed(flow)
    for axis, goal in zip(flow.axes(flow["values"])[::-1], target[::-1], strict=False):
        if goal is None:
            flow.freeze(axis)
        elif len(axis) == len(goal):
            flow.tie(axis, goal)
    flow.emit(flow.axes())


def _indexed(flow: Flow) -> list[Axis | None]:
    """Freeze the axes that tensors index, and return the axes of `x[indices]`."""
    axes, rank, dim = flow.axes(), 0, 0
    dims: list[int] = []
    for index in flow["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        span = index.ndim if is_mask else 1
        if index is not None:
            flow.freeze(*flow.axes(index), *axes[dim : dim + span])
            dims += range(dim, dim + span)
            rank = max(rank, 1 if is_mask else index.ndim)
        dim += span
    rest: list[Axis | None] = [axis for d, axis in enumerate(axes) if d not in dims]
    at = dims[0] if dims and dims[-1] - dims[0] == len(dims) - 1 else 0
    return [*rest[:at], *[None] * rank, *rest[at:]]
