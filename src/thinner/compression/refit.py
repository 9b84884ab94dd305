"""Refitting a shrunken model, and keeping the refit only where it helps."""

from math import inf
from typing import NamedTuple

from torch import nn

from thinner.calibration.agreement import Agreement, agreements
from thinner.calibration.refit import refit
from thinner.compression.shrinker import Shrinker, Shrunk
from thinner.core.distributed import broadcast
from thinner.core.errors import ThinnerError, brief
from thinner.core.state import clone, named_tensors
from thinner.training.replicas import copy_from_main


class Refitted(NamedTuple):
    """A finished model, and how it follows the original on the held-out samples."""

    model: nn.Module
    agreement: Agreement
    notes: list[str]


def refit_if_better(shrinker: Shrinker, shrunk: Shrunk) -> Refitted:
    """The model as it is, or refitted."""
    graph, sample, models, notes = shrinker.graph, shrinker.sample, [shrunk.model], []
    if shrinker.repaired and shrunk.pairs:
        try:
            twin = clone(shrunk.model)
            refit(shrinker.backward, twin, shrunk.pairs, graph.traces[0], sample.fitting, shrinker.seed)
            models.append(twin)
        except RuntimeError as error:  # as when forward keeps one call's tensors on the module
            notes.append(f"The final refit was left out: batches cannot run in turns ({brief(error)}).")
    found = agreements(graph.model, models, sample.held_out, shrinker.outputs)
    finite = [index for index, agreement in enumerate(found) if agreement.damage < inf]
    if not finite:
        raise ThinnerError(
            "The smaller model gives NaN or infinity. Raise the budget, or compress in float32."
        )
    best = broadcast(min(finite, key=lambda index: found[index].softened))
    copy_from_main(named_tensors(models[best]).values())
    return Refitted(models[best], found[best], notes)
