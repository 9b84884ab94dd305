"""The verb `profile`: measuring a model's latency table on the machine where it will be served."""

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
from thinner.compression.parts import PrunableParts
from thinner.compression.precisions import choose_precision
from thinner.compression.space import SearchSpace
from thinner.core.batches import as_example
from thinner.core.distributed import is_main
from thinner.core.errors import ThinnerError
from thinner.core.files import check_free, write_file
from thinner.core.state import clone
from thinner.core.verbs import verb
from thinner.core.weights import check_weights
from thinner.graph import Graph
from thinner.graph.edits import freeze_unsafe
from thinner.graph.edits.substitutions import fold_norms, fold_parametrizations
from thinner.transforms.config import CompressionConfig
from thinner.transforms.lowrank import stage_of

_SHARES = 0.75, 0.5, 0.3, 0.15


@verb
@torch.no_grad()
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

    Args:
        model: Any module. It is left as it was.
        example: An input of the shape that will be served.
        path: The .json file to write.
        runtime: The runtime to time in, as for `compress`.
        precision: The precision to time in, such as "int8". With "auto", the fastest.
        threads: The threads to time with. By default, as many as torch uses.
        overwrite: Whether to replace a file that is there.

    Example:
        >>> import tempfile, thinner
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     thinner.profile(nn.Linear(8, 4), torch.randn(1, 8), f"{folder}/board.json").runtime
        'eager'
    """
    path = Path(path)
    backend, precisions, remote_table = read_target(runtime, precision, threads)
    if remote_table or backend.has_own_clock or path.suffix.lower() != ".json":
        raise ThinnerError("A table is measured in a runtime that has a name, and goes into a .json file.")
    check_free(path, overwrite)
    model = clone(model).eval()
    check_weights(model)
    example = as_example(model, example)
    model = fold_parametrizations(model, [example])
    graph = Graph(model, example)
    freeze_unsafe(graph)
    fold = partial(fold_norms, batches=graph.batches)
    harness = LatencyHarness(backend, model, example, BuildOptions(next(iter(precisions), None)), fold=fold)
    harness.check()
    if precisions:
        choose_precision(harness, precisions)
    precision = harness.precision
    space = SearchSpace(PrunableParts.of(graph), harness.cost(graph))
    original, uncut = harness.baseline_seconds
    anchors = {1.0: uncut}
    for share in _SHARES:
        sliced = space.parts.slice(partial(_even, space, share))
        kept = space.share(sliced.config)
        if kept < 0.99 * min(anchors):
            anchors[kept] = original / harness.speedup_of(space.parts.mock(sliced))
    harness.kernel_times.save()
    found_here = {
        "kernels": harness.kernel_times.used,
        "original": original,
        "anchors": list(anchors.items()),
        "precision": precision.name if precision else None,
        "float_type": precision.float_type if precision else "float32",
        "floats": sorted(harness.options.floats),
    }
    table = harness.kernel_times.table.model_copy(update=found_here)
    if is_main():
        write_file(path, table.model_dump_json(indent=1).encode(), overwrite=overwrite)
    return table


def _even(space: SearchSpace, share: float) -> CompressionConfig:
    """Return a config that keeps about a share of the cost, and takes alike from every part."""
    damage = {}
    for group, variable in space.offered("channels").items():
        damage[variable] = (1 - variable.options[None] / group.width) ** 2
    for layer, variable in space.offered("rank").items():
        whole = stage_of(layer)
        kept = [1, *(form.weights(whole, rank) / whole.weights for form, rank in variable.options[1:])]
        damage[variable] = (1 - np.array([kept])) ** 2 / 2
    return choose(space, damage, {}, share)
