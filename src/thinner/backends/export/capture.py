"""Capturing a model as a program of tensors in and tensors out."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from thinner.backends.export.axes import Axes
from thinner.backends.export.recurrent import whole_sequences
from thinner.backends.export.stand_ins import FourAxisAttention, branchless_nms
from thinner.backends.export.values import resampled
from thinner.core.batches import Batch
from thinner.core.nests import walk
from thinner.core.state import sandbox
from thinner.core.torch_private import tree_flatten, tree_unflatten

_MOST_TERMS = 300
"""The most terms that the distinct formulas of a model's sizes may have between them."""


@dataclass(frozen=True)
class Captured:
    """A program, with a name for each of its inputs and outputs."""

    program: ExportedProgram
    inputs: list[str]
    outputs: list[str]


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
        outputs = tuple(tensor for _, tensor in walk(self.batch_of(tensors).feed(self.model)))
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
    with sandbox(model), branchless_nms():
        return torch.export.export(traced.eval(), tuple(tensors), dynamic_shapes=(tuple(shapes),))


class _Traced(FlatModel):
    limited = True

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        with (
            _SizeLimit() if self.limited else nullcontext(),
            FourAxisAttention(),
            whole_sequences(self.model),
        ):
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


def _names_in(name: str, value: object) -> list[str]:
    count = len(Batch((value,)).tensors)
    return [name] if count == 1 else [f"{name}_{index}" for index in range(count)]
