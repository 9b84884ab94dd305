"""Rules for ops that rearrange a tensor, pick positions, or work along an axis by position."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np
import torch

from thinner.graph.flow import Flow, einsum_rule, op_rule
from thinner.graph.labels import Axis, is_fixed
from thinner.graph.trace import Value

einsum_rule("view_as_complex", "..._->...")
einsum_rule("view_as_real", "...->..._")
einsum_rule("tril triu", "...__->...__")


@op_rule("permute")
def permute(flow: Flow) -> None:
    axes = flow.axes()
    flow.emit([axes[dim] for dim in flow["dims"]])


@op_rule("transpose t")
def transpose(flow: Flow) -> None:
    axes = flow.axes()
    if len(axes) > 1:
        a, b = flow.dims("dim0", "dim1")
        axes[a], axes[b] = axes[b], axes[a]
    flow.emit(axes)


@op_rule("view reshape _unsafe_view flatten unflatten squeeze unsqueeze")
def reshape(flow: Flow) -> None:
    """Axes that merge or split form a grid, of which one factor will carry the cut."""
    if flow["dtype"] is not None or 0 in flow.x.shape:
        flow.freeze(*flow.axes())
        flow.emit([None] * flow.out.ndim)
        return
    made = (axis for old, new in _blocks(flow.axes(), flow.out.shape) for axis in _regroup(flow, old, new))
    axes = [next(made) if size > 1 else flow.fixed(1) for size in flow.out.shape]
    flow.emit(axes)
    for name in ("size", "shape", "sizes"):
        if (sizes := flow[name]) is not None:
            start = flow["dim"] % flow.x.ndim if name == "sizes" else 0
            flow.sized(name, [None if size == -1 else axes[start + i] for i, size in enumerate(sizes)])


def _blocks(axes: list[Axis], shape: Sequence[int]) -> Iterator[tuple[list[Axis], list[int]]]:
    """Yield the shortest runs of old axes and new sizes that hold the same elements, skipping length 1."""
    old, new = [axis for axis in axes if len(axis) > 1], [size for size in shape if size > 1]
    while old:
        taken, sizes = [old.pop(0)], [new.pop(0)]
        while (elements := prod(map(len, taken))) != prod(sizes):
            if elements < prod(sizes):
                taken.append(old.pop(0))
            else:
                sizes.append(new.pop(0))
        yield taken, sizes


def _regroup(flow: Flow, old: list[Axis], sizes: list[int]) -> list[Axis]:
    if len(old) == len(sizes) == 1:
        return old
    if all(map(is_fixed, old)):
        return [np.broadcast_to(old[0][0], size) for size in sizes]
    reason = flow.reason("another factor of the reshaped axis carries the cut")
    flat = old[0]
    if len(old) > 1:
        flat = flow.labels.fresh(prod(sizes))
        flow.labels.grid(flat, old, reason)
    if len(sizes) == 1:
        return [flat]
    new = [flow.labels.fresh(size) for size in sizes]
    flow.labels.grid(flat, new, reason)
    return new


@op_rule("expand broadcast_to repeat")
def expand(flow: Flow) -> None:
    """An axis of length 1 grows to whatever its later use needs. A longer one is tiled."""
    old = [flow.fixed(1)] * (flow.out.ndim - flow.x.ndim) + flow.axes()
    axes, grown = [], []
    for axis, size in zip(old, flow.out.shape, strict=True):
        grown.append(len(axis) == 1 and size != 1)
        if grown[-1]:
            axes.append(flow.labels.fresh(size))
            flow.labels.copies.append(axes[-1])
        else:
            axes.append(axis if size == len(axis) else np.resize(axis, size))
    flow.emit(axes)
    name = "repeats" if flow.op.name == "repeat" else "size"
    stated = grown if name == "repeats" else [size != -1 for size in flow[name]]
    flow.sized(name, [axis if is_stated else None for axis, is_stated in zip(axes, stated, strict=True)])


@op_rule("cat concat concatenate")
def cat(flow: Flow) -> None:
    dim = flow["dim"] % flow.out.ndim
    parts = [flow.axes(value) for value in flow["tensors"] if value.ndim == flow.out.ndim]
    along = [axes.pop(dim) for axes in parts]
    axes = flow.broadcast(*parts)
    joined = flow.fixed(flow.out.shape[dim]) if all(map(is_fixed, along)) else np.concatenate(along)
    flow.emit([*axes[:dim], joined, *axes[dim:]])


@op_rule("stack")
def stack(flow: Flow) -> None:
    dim = flow["dim"] % flow.out.ndim
    axes = flow.broadcast(*map(flow.axes, flow["tensors"]))
    flow.emit([*axes[:dim], None, *axes[dim:]])


@op_rule("chunk unsafe_chunk split unsafe_split split_with_sizes unsafe_split_with_sizes tensor_split")
def split(flow: Flow) -> None:
    """Parts of one length stay of one length, since one number in the model's code often states them all."""
    axes, (dim,) = flow.axes(), flow.dims("dim")
    bounds = accumulate((value.shape[dim] for value in flow.op.outputs), initial=0)
    parts = [axes[dim][start:stop] for start, stop in pairwise(bounds)]
    first: dict[int, Axis] = {}
    for value, part in zip(flow.op.outputs, parts, strict=True):
        flow.tie(first.setdefault(len(part), part), part)
        flow.emit([*axes[:dim], part, *axes[dim + 1 :]], to=[value])
    name = "split_sizes" if flow["split_sizes"] else "split_size"
    if isinstance(flow[name], list):
        flow.sized(name, parts)
    elif len(first) > 1 or len(flow.op.inputs) > 1 or flow["indices"]:
        flow.freeze(axes[dim], why="it is split into unequal parts")
    elif flow[name] == len(parts[0]):
        flow.sized(name, parts[0])


@op_rule("glu")
def glu(flow: Flow) -> None:
    axes, (dim,) = flow.axes(), flow.dims("dim")
    axes[dim], gate = np.split(axes[dim], 2)
    flow.tie(axes[dim], gate)
    flow.emit(axes)


@op_rule("pad constant_pad_nd")
def pad(flow: Flow) -> None:
    """Constant padding adds channels that can go like any other."""
    axes: list[Axis | None] = list(flow.axes())
    stated: list[Axis | None] = [None] * len(flow["pad"])
    for i in range(0, len(stated), 2):
        amounts, dim = flow["pad"][i : i + 2], -1 - i // 2
        axis = flow.axes()[dim]
        if not any(amounts):
            continue
        if is_fixed(axis) or min(amounts) < 0 or flow["mode"] not in (None, "constant"):
            flow.freeze(axis)
            axes[dim] = None
            continue
        stated[i : i + 2] = before, after = [flow.labels.fresh(amount) for amount in amounts]
        if len(before) == len(after):
            flow.tie(before, after)
        axes[dim] = np.concatenate([before, axis, after])
    flow.sized("pad", stated)
    flow.emit(axes)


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
