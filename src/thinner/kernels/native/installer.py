"""Compiling a model for its zeros: programs take the place of modules, where that is right and faster."""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import MASK, Batch
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.timing import quickest
from thinner.core.weights import device_of, dtype_of
from thinner.graph import record
from thinner.graph.edits import apply_edits
from thinner.graph.edits.primitives import Compile
from thinner.graph.edits.substitutions import fold_norms
from thinner.graph.runs import variants_of
from thinner.kernels.images import Shape
from thinner.kernels.layer import SparseLayer, fill
from thinner.kernels.native.tuning import CPU, StepTiming, Tuner, likeness
from thinner.kernels.regions import Region, find_regions, is_within, stays_inside, weighted_modules
from thinner.nn.sparse import Compiled, is_compiled

_FEW_ZEROS = 0.1
"""A layer with a smaller share of zeros counts as dense."""
_MOST_DENSE = 2**23
"""A dense layer is held twice once it is compiled, which is too much for the head of a language model."""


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
    if max(outcome.zeros.values(), default=0) < _FEW_ZEROS and not dense_too:
        return outcome.undone("its weights have next to no zeros, which thinner.sparsify makes")
    batches = [example, *_unlike(model, example)]
    outcome = replace(outcome, batches=batches)
    installer = Installer(fold_norms(model, batches, protected), batches, tuner, alter, dense_too, outcome)
    if (result := installer.run(protected)) is None:
        return replace(outcome, why="no layer gains from its zeros")
    return replace(outcome, result=result)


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


@dataclass
class Installer:
    """Replaces modules with programs. The first batch is the example; `alter` changes a step's weights."""

    model: nn.Module
    batches: Sequence[Batch]
    tuner: Tuner
    alter: Callable[[SparseLayer], SparseLayer] | None
    dense_too: bool
    """Whether linear layers without zeros are tried. Convolutions always are, to spare changes of layout."""
    outcome: CompileOutcome
    """Gets the reasons and the timings."""

    def __post_init__(self) -> None:
        self.trace = record(self.model, self.batches[0])
        self._channels_last: set[str] = set()
        self._gains: dict[Any, bool] = {}
        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(self._note_layout, name)))
            self._wanted = outputs_on(self.model, self.batches[:1])
        self._wanted += outputs_on(self.model, self.batches[1:])

    def run(self, protected: Collection[str]) -> nn.Module | None:
        """Return a compiled model that shares the other weights, or None if no program is worth having."""
        names = (name for name, _ in self.model.named_modules())
        barred = {name: "it is ignored" for name in names if any(is_within(each, name) for each in protected)}
        while True:
            regions, reasons = find_regions(self.model, self.trace, barred)
            self.outcome.reasons.update(reasons)
            tuned = list(filter(None, map(self._tune, regions)))
            if not tuned:
                return None
            exact, altered = map(list, zip(*tuned, strict=True))
            if compiled := self._verified(exact):
                break
            barred |= dict.fromkeys(self._culprits(exact), "other code needs its module as it is")
        for region in altered:
            for layer, shape in zip(region.layers, _shapes(region), strict=True):
                self.outcome.timings[layer.step.layer] = layer, self.tuner.time(layer, shape)
        return self._install(altered) if self.alter else compiled

    def _tune(self, region: Region) -> tuple[Region, Region] | None:
        """Choose a region's kernels, and return it before and after `alter`. None if it is not worth it."""
        has_zeros = any(layer.density < 1 - _FEW_ZEROS for layer in region.layers)
        is_small = all(layer.step.size <= _MOST_DENSE for layer in region.layers)
        if not (has_zeros or region.spatial or (self.dense_too and is_small)):
            self.outcome.reasons[region.name] = "it has too few zeros"
            return None
        altered = replace(region, layers=list(map(self.alter, region.layers))) if self.alter else region
        choices = self.tuner.choose(altered.program(self._layout(region)), altered.layers, _shapes(region))
        exact, altered = region.choosing(choices), altered.choosing(choices)
        if self.tuner.kernel or self._is_faster(altered):
            return exact, altered
        self.outcome.reasons[region.name] = "it is faster as it is"
        return None

    def _is_faster(self, region: Region) -> bool:
        """Return whether a program beats its module, changes of layout and the call's cost included."""
        module, shapes = self.model.get_submodule(region.name), [x.shape for x in region.calls[0].inputs]
        key = type(module), *shapes, *map(likeness, region.layers)
        if key not in self._gains:
            program = region.program(self._layout(region))
            compiled = Compiled(program).eval()
            fill(compiled, region.layers)
            form = torch.channels_last if program.layout == "channels_last" else torch.contiguous_format
            inputs = [torch.ones(size, dtype=torch.float32).contiguous(memory_format=form) for size in shapes]
            before, after = quickest([partial(each, *inputs) for each in (module, compiled)], CPU)
            self._gains[key] = after < before
        return self._gains[key]

    def _install(self, regions: list[Region]) -> nn.Module:
        compiled = clone(self.model, share_weights=True)
        edits = []
        for region in regions:
            layout = "kept" if stays_inside(region, regions) else self._layout(region)
            edits.append(Compile(module=region.name, program=region.program(layout)))
        apply_edits(compiled, [*edits])
        for region in regions:
            fill(compiled.get_submodule(region.name), region.layers)  # type: ignore[arg-type]
        return compiled

    def _verified(self, regions: list[Region]) -> nn.Module | None:
        compiled = self._install(regions)
        try:
            return compiled if same_outputs(outputs_on(compiled, self.batches), self._wanted) else None
        except Exception:  # the model's code reads a module's weight, or needs its type or its parts
            return None

    def _culprits(self, regions: list[Region]) -> list[str]:
        """Return, of regions that fail together, those that fail alone, or else all."""
        halves = (regions[: len(regions) // 2], regions[len(regions) // 2 :]) if len(regions) > 1 else ()
        found = [name for half in halves if not self._verified(half) for name in self._culprits(half)]
        return found or [region.name for region in regions]

    def _layout(self, region: Region) -> str:
        return "channels_last" if region.spatial and region.name in self._channels_last else "plain"

    def _note_layout(self, name: str, module: nn.Module, args: Any, y: Any) -> None:
        is_image = isinstance(y, Tensor) and y.layout == torch.strided and y.ndim == 4
        if is_image and y.is_contiguous(memory_format=torch.channels_last) and not y.is_contiguous():
            self._channels_last.add(name)


def _shapes(region: Region) -> list[Shape]:
    """What each step reads, as a batch of images."""
    return [shape if region.spatial else (1, shape[-1], 1, prod(shape[:-1])) for shape in region.reads]
