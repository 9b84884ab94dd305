"""Compiling a model for its zeros: whether to at all, folding its norms, and what came of it."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from thinner.core.batches import MASK, Batch
from thinner.core.outputs import outputs_on
from thinner.core.state import device_of, dtype_of
from thinner.graph import record
from thinner.graph.edits.folding import fold_norms
from thinner.graph.runs import variants_of
from thinner.kernels.layer import Layer
from thinner.kernels.native.installer import FEW_ZEROS, Installer
from thinner.kernels.native.tuning import Timing, Tuner
from thinner.kernels.regions import weighted_modules
from thinner.nn.sparse import is_compiled


@dataclass(frozen=True)
class Outcome:
    """If `why` gives a reason, the result is the original. If not, they share their other weights."""

    original: nn.Module
    result: nn.Module
    batches: list[Batch]
    """The inputs on which the two were compared."""
    zeros: dict[str, float]
    """Each module that applies a weight, with the share of zeros in that."""
    why: str = ""
    timings: dict[str, tuple[Layer, Timing]] = field(default_factory=dict)
    """For each layer that is compiled."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a module is left as it was."""

    def undone(self, why: str) -> "Outcome":
        """With nothing compiled."""
        return replace(self, result=self.original, why=why, timings={}, reasons={})


def compile_model(
    model: nn.Module,
    example: Batch,
    tuner: Tuner,
    alter: Callable[[Layer], Layer] | None = None,
    *,
    protected: Collection[str] = (),
    dense_too: bool = False,
) -> Outcome:
    """Compile a model in eval mode, but for the modules that hold a `protected` tensor."""
    outcome = Outcome(model, model, [example], weighted_modules(model, record(model, example)))
    dense_too = dense_too or bool(tuner.kernel)
    if why := _obstacle(model):
        return outcome.undone(why)
    if max(outcome.zeros.values(), default=0) < FEW_ZEROS and not dense_too:
        return outcome.undone("its weights have next to no zeros, which thinner.sparsify makes")
    batches = [example, *_unlike(model, example)]
    installer = Installer(fold_norms(model, batches, protected), batches, tuner, alter, dense_too)
    outcome = replace(outcome, batches=batches, reasons=installer.reasons)
    if (result := installer.run(protected)) is None:
        return replace(outcome, why="no layer gains from its zeros")
    return replace(outcome, result=result, timings=installer.timings)


def _obstacle(model: nn.Module) -> str:
    if is_compiled(model):
        return "it is compiled already"
    if (device := device_of(model)).type != "cpu":
        return f"the kernels run on the CPU and it is on {device}"
    if (
        all(tensor.dtype != torch.float32 for tensor in model.parameters())
        and dtype_of(model) != torch.float32
    ):
        return f"the kernels take float32 and it is in {str(dtype_of(model)).removeprefix('torch.')}"
    return ""


def _unlike(model: nn.Module, example: Batch) -> list[Batch]:
    """The batch that the model takes and that differs most from the example in its sizes, if there is one."""
    for variant in variants_of(example, takes_mask=MASK in inspect.signature(model.forward).parameters):
        with suppress(Exception):
            outputs_on(model, [variant])
            return [variant]
    return []
