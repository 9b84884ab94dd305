"""`profile`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.backends import BuildOptions
from thinner.backends.harness import LatencyHarness
from thinner.backends.resolve import PrecisionSpec, RuntimeSpec, read_target
from thinner.backends.table import LatencyTable
from thinner.compression.choose import choose
from thinner.compression.config import CompressionConfig
from thinner.compression.parts import PrunableParts
from thinner.compression.sliced import SlicedModel
from thinner.compression.space import SearchSpace, whole_of
from thinner.core.batches import as_example
from thinner.core.distributed import is_main
from thinner.core.errors import ThinnerError
from thinner.core.files import check_free, write_file
from thinner.core.state import check_weights, clone, seeded
from thinner.graph import Graph
from thinner.graph.edits import freeze_unsafe
from thinner.graph.edits.folding import fold_norms
from thinner.graph.edits.plain_weights import fold_parametrizations

_SHARES = 0.75, 0.5, 0.3, 0.15


def profile(
    model: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    runtime: RuntimeSpec = None,
    precision: PrecisionSpec = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> LatencyTable:
    """Write the latency table of a model on this machine, for `compress(runtime=path)` on another.

    It holds the time of each layer at many widths, and of the whole model at a few sizes. No data is needed,
    and the weights' values do not matter.
    """
    path = Path(path)
    backend, precision, remote_table = read_target(runtime, precision, threads)
    if remote_table or backend.has_own_clock or path.suffix.lower() != ".json":
        raise ThinnerError("A table is measured in a runtime that has a name, and goes into a .json file.")
    check_free(path, overwrite)
    with seeded(0), torch.inference_mode(False), torch.no_grad():
        model = clone(model).eval()
        check_weights(model)
        model = fold_parametrizations(model, [example := as_example(model, example)])
        graph = Graph(model, example)
        freeze_unsafe(graph)
        fold = partial(fold_norms, batches=graph.batches)
        harness = LatencyHarness(backend, model, example, BuildOptions(precision), fold=fold)
        space = SearchSpace(PrunableParts.of(graph), harness.cost(graph))
        original, uncut = harness.baseline_seconds
        anchors = {1.0: uncut}
        for share in _SHARES:
            outline = SlicedModel.of(graph, partial(_even, space, share))
            if (kept := space.share(outline.design)) < 0.99 * min(anchors):
                anchors[kept] = original / harness.speedup_of(outline.mock())
    harness.kernel_times.save()
    found_here = {
        "kernels": harness.kernel_times.used,
        "original": original,
        "anchors": list(anchors.items()),
        "precision": precision.name if precision else None,
    }
    table = harness.kernel_times.table.model_copy(update=found_here)
    if is_main():
        write_file(path, table.model_dump_json(indent=1).encode(), overwrite=overwrite)
    return table


def _even(space: SearchSpace, share: float) -> CompressionConfig:
    """A design that keeps about a share of the cost, taking alike from every part."""
    damage: dict[Any, Any] = {
        group: (1 - widths / group.width) ** 2 for group, widths in space.widths.items()
    }
    for layer, options in space.ranks.items():
        whole = whole_of(layer)
        kept = [
            option.form.weights(whole, option.rank) / whole.weights if option else 1 for option in options
        ]
        damage[layer] = (1 - np.array(kept)) ** 2 / 2
    return choose(space, damage, {}, share)
