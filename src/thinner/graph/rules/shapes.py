"""Rules for ops that rearrange a tensor."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from thinner.graph.flow import Flow
from thinner.graph.labels import Axis, is_fixed
from thinner.graph.rules.table import op_rule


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


@op_rule("view_as_complex view_as_real")
def complex_pairs(flow: Flow) -> None:
    flow.einsum("..._->..." if flow.out.ndim < flow.x.ndim else "...->..._")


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
