"""Compiling a whole model for its zeros, and recording what came of it."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from thinner.core.batches import MASK, Batch
from thinner.core.outputs import outputs_on
from thinner.core.weights import device_of, dtype_of
from thinner.graph import record
from thinner.graph.edits.folding import fold_norms
from thinner.graph.runs import variants_of
from thinner.kernels.layer import SparseLayer
from thinner.kernels.native.installer import FEW_ZEROS, Installer
from thinner.kernels.native.tuning import StepTiming, Tuner
from thinner.kernels.regions import weighted_modules
from thinner.nn.sparse import is_compiled


@dataclass(frozen=True)
class CompileOutcome:
    """A compiled model beside its original, with which it shares its other weights."""

    original: nn.Module
    result: nn.Module
    batches: list[Batch]
    """The inputs on which the two were compared."""
    zeros: dict[str, float]
    """Each module that applies a weight, with the share of zeros in that."""
    why: str = ""
    """Why nothing was compiled, in which case the result is the original."""
    timings: dict[str, tuple[SparseLayer, StepTiming]] = field(default_factory=dict)
    """For each layer that is compiled."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a module is left as it was."""

    def undone(self, why: str) -> "CompileOutcome":
        """Return an outcome in which nothing is compiled, for this reason."""
        return replace(self, result=self.original, why=why, timings={}, reasons={})


def compile_model(
    model: nn.Module,
    example: Batch,
    tuner: Tuner,
    alter: Callable[[SparseLayer], SparseLayer] | None = None,
    *,
    protected: Collection[str] = (),
    dense_too: bool = False,
) -> CompileOutcome:
    """Compile a model in eval mode, but for the modules that hold a `protected` tensor."""
    outcome = CompileOutcome(model, model, [example], weighted_modules(model, record(model, example)))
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
    if torch.float32 not in {dtype_of(model), *(tensor.dtype for tensor in model.parameters())}:
        return f"the kernels take float32 and it is in {str(dtype_of(model)).removeprefix('torch.')}"
    return ""


def _unlike(model: nn.Module, example: Batch) -> list[Batch]:
    """Return a batch that the model takes and whose sizes differ most from the example's, if any."""
    for variant in variants_of(example, takes_mask=MASK in inspect.signature(model.forward).parameters):
        with suppress(Exception):
            outputs_on(model, [variant])
            return [variant]
    return []
