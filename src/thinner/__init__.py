"""Make trained PyTorch models smaller and faster, and report truthfully what you got."""

import importlib
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `thinner --help` need not import torch.
_HOMES = {
    "Batch": "thinner.core.batches",
    "Distiller": "thinner.distillation",
    "Generate": "thinner.backends.workload",
    "Hook": "thinner.training",
    "MeanAveragePrecision": "thinner.calibration.metrics",
    "PeakSignalNoiseRatio": "thinner.calibration.metrics",
    "WordErrorRate": "thinner.calibration.metrics",
    "Pruner": "thinner.structured",
    "Run": "thinner.training",
    "Sparsifier": "thinner.sparsity",
    "Tap": "thinner.distillation",
    "Tasks": "thinner.multitask",
    "train_jointly": "thinner.multitask",
    "ThinnerError": "thinner.core.errors",
    "explain": "thinner.explanations.explain",
    "export": "thinner.backends.export.verb",
    "methods": "thinner.registry",
    "analyze": "thinner.compression.analyze",
    "compile_sparse": "thinner.sparsity.compile_sparse",
    "compress": "thinner.compression.compress",
    "distill": "thinner.distillation.distill",
    "make_elastic": "thinner.elastic.make_elastic",
    "maximize": "thinner.evolution",
    "make_adaptive": "thinner.dynamic.make_adaptive",
    "recalibrate": "thinner.dynamic.make_adaptive",
    "measure": "thinner.backends.measure",
    "evaluate": "thinner.calibration.metrics",
    "save": "thinner.graph.saving.store",
    "load": "thinner.graph.saving.store",
    "Result": "thinner.report.result",
    "op_rule": "thinner.graph",
    "profile": "thinner.compression.profile",
    "prune": "thinner.pruning.prune",
    "run": "thinner.recipes",
    "autogrow": "thinner.morphism.autogrow",
    "deepen": "thinner.morphism.morph",
    "morph": "thinner.morphism.morph",
    "widen": "thinner.morphism.morph",
    "search_front": "thinner.search.search_front",
    "show_progress": "thinner.core.progress",
    "sparsify": "thinner.sparsity.sparsify",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from thinner.backends.export.verb import export as export
    from thinner.backends.measure import measure as measure
    from thinner.backends.workload import Generate as Generate
    from thinner.calibration.metrics import MeanAveragePrecision as MeanAveragePrecision
    from thinner.calibration.metrics import PeakSignalNoiseRatio as PeakSignalNoiseRatio
    from thinner.calibration.metrics import WordErrorRate as WordErrorRate
    from thinner.calibration.metrics import evaluate as evaluate
    from thinner.compression.analyze import analyze as analyze
    from thinner.compression.compress import compress as compress
    from thinner.compression.profile import profile as profile
    from thinner.core.batches import Batch as Batch
    from thinner.core.errors import ThinnerError as ThinnerError
    from thinner.core.progress import show_progress as show_progress
    from thinner.distillation import Distiller as Distiller
    from thinner.distillation import Tap as Tap
    from thinner.distillation.distill import distill as distill
    from thinner.dynamic.make_adaptive import make_adaptive as make_adaptive
    from thinner.dynamic.make_adaptive import recalibrate as recalibrate
    from thinner.elastic.make_elastic import make_elastic as make_elastic
    from thinner.evolution import maximize as maximize
    from thinner.explanations.explain import explain as explain
    from thinner.graph import op_rule as op_rule
    from thinner.graph.saving.store import load as load
    from thinner.graph.saving.store import save as save
    from thinner.morphism.autogrow import autogrow as autogrow
    from thinner.morphism.morph import deepen as deepen
    from thinner.morphism.morph import morph as morph
    from thinner.morphism.morph import widen as widen
    from thinner.multitask import Tasks as Tasks
    from thinner.multitask import train_jointly as train_jointly
    from thinner.pruning.prune import prune as prune
    from thinner.recipes import run as run
    from thinner.registry import methods as methods
    from thinner.report.result import Result as Result
    from thinner.search.search_front import search_front as search_front
    from thinner.sparsity import Sparsifier as Sparsifier
    from thinner.sparsity.compile_sparse import compile_sparse as compile_sparse
    from thinner.sparsity.sparsify import sparsify as sparsify
    from thinner.structured import Pruner as Pruner
    from thinner.training import Hook as Hook
    from thinner.training import Run as Run


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'thinner' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
