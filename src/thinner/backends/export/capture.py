"""Capturing a model as a program of tensors in and tensors out, with stand-ins for what cannot be traced."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from thinner.backends.export.guards import Axes
from thinner.backends.export.recurrent import whole_sequences
from thinner.core.batches import Batch
from thinner.core.nests import tensors_in
from thinner.core.state import sandbox
from thinner.core.torch_private import tree_flatten, tree_unflatten

_MOST_TERMS = 300
"""The most terms that the distinct formulas of a model's sizes may have between them."""


class FlatModel(nn.Module):
    """Wraps a model to take and return plain tensors in order. The batch's other arguments are fixed."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__()
        self.model = model
        leaves, self.structure = tree_flatten((batch.args, batch.kwargs))
        self.leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def batch_of(self, tensors: Sequence[Tensor]) -> Batch:
        """Return the model's arguments with these tensors in the place of the batch's."""
        given = iter(tensors)
        leaves = [next(given) if leaf is Tensor else leaf for leaf in self.leaves]
        return Batch(*tree_unflatten(leaves, self.structure))

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = tuple(tensors_in(self.batch_of(tensors).feed(self.model)))
        return outputs[0] if len(outputs) == 1 else outputs


def capture(model: nn.Module, batch: Batch, free: Axes, *, limited: bool) -> ExportedProgram:
    """Trace a model that is in eval mode, with those axes free unless its code fixes them.

    If it is `limited`, the trace is given up once its sizes become too intricate.
    """
    tensors, shapes = [], []
    for index, tensor in enumerate(batch.tensors):
        axes = [axis for axis in range(tensor.ndim) if (index, axis) in free]
        # The tracer takes a length of 1 for fixed.
        shape = [max(n, 2) if axis in axes else n for axis, n in enumerate(tensor.shape)]
        tensors.append(resampled(tensor, shape))
        shapes.append(dict.fromkeys(axes, Dim.AUTO))
    traced = _Traced(model, batch)
    traced.limited = limited
    with sandbox(model), _branchless_nms():
        return torch.export.export(traced.eval(), tuple(tensors), dynamic_shapes=(tuple(shapes),))


def resampled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Stretch a tensor to another shape, keeping both ends of each axis."""
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if new != old:
            index = torch.arange(new, device=tensor.device) * (old - 1) // max(new - 1, 1)
            tensor = tensor.index_select(axis, index)
    return tensor.clone(memory_format=torch.contiguous_format)


class _Traced(FlatModel):
    limited = True

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        limit = _SizeLimit() if self.limited else nullcontext()
        with limit, _FourAxisAttention(), whole_sequences(self.model):
            return super().forward(*tensors)


class _SizeLimit(TorchFunctionMode):
    """Stops a trace whose sizes nest ever deeper, as those of padded windows do, and would take minutes.

    It counts terms and not seconds, so that a model gives the same file on every machine.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[sympy.Expr] = set()
        self.terms = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        sizes: Sequence[Any] = result.shape if isinstance(result, Tensor) else ()
        for formula in {size.node.expr for size in sizes if isinstance(size, torch.SymInt)} - self.seen:
            self.seen.add(formula)
            self.terms += sum(1 for _ in sympy.preorder_traversal(formula))
        if self.terms > _MOST_TERMS:
            raise OverflowError("the formulas of the model's sizes grow too long to trace")
        return result


def input_names(model: nn.Module, batch: Batch) -> list[str]:
    """Name a batch's tensors after `forward`'s parameters, with numbers where one takes several."""
    names = []
    for name, value in inspect.signature(model.forward).bind_partial(*batch.args).arguments.items():
        names += _names_in(name, value)
    return names + [found for name, value in batch.kwargs.items() for found in _names_in(name, value)]


def named_inputs(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    return dict(zip(input_names(model, batch), batch.tensors, strict=True))


def _names_in(name: str, value: object) -> list[str]:
    count = len(Batch((value,)).tensors)
    return [name] if count == 1 else [f"{name}_{index}" for index in range(count)]


class _FourAxisAttention(TorchFunctionMode):
    """Gives `scaled_dot_product_attention` the four axes that the ONNX exporter insists on."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = _attend if func is F.scaled_dot_product_attention else func
        return call(*args, **(kwargs or {}))


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if query.ndim == 4 or not query.ndim == key.ndim == value.ndim:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    leading = query.shape[:-3]

    def merged(tensor: Tensor) -> Tensor:
        tensor = tensor[(None,) * (max(query.ndim, 4) - tensor.ndim)]
        return tensor.expand(*leading, -1, -1, -1).flatten(0, -4) if leading else tensor

    mask = None if attn_mask is None else merged(attn_mask)
    output = F.scaled_dot_product_attention(merged(query), merged(key), merged(value), mask, *args, **kwargs)
    return output.unflatten(0, leading) if leading else output[(0,) * (4 - query.ndim)]


@contextmanager
def _branchless_nms() -> Iterator[None]:
    """Have torchvision's `batched_nms`, if it is in use, take one path for any number of boxes."""
    owners = list(filter(None, map(sys.modules.get, ("torchvision.ops", "torchvision.ops.boxes"))))
    originals = [owner.batched_nms for owner in owners]
    try:
        for owner in owners:
            vars(owner)["batched_nms"] = _batched_nms
        yield
    finally:
        for owner, original in zip(owners, originals, strict=True):
            vars(owner)["batched_nms"] = original


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Move each class's boxes to a place of their own, so that classes do not suppress each other."""
    extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    return torch.ops.torchvision.nms(boxes + (idxs.to(boxes) * extent)[:, None], scores, iou_threshold)
