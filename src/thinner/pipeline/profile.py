"""`profile`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.batches import as_example
from thinner.edits import freeze_unsafe
from thinner.edits.folding import fold_norms
from thinner.edits.plain_weights import fold_parametrizations
from thinner.errors import ThinnerError
from thinner.files import check_free, write_file
from thinner.graph import Graph
from thinner.pipeline.venue import Venue
from thinner.ranks import is_main
from thinner.runtimes import LatencyTable, read_runtime
from thinner.shrinking import Design, Menu, Outline, Space
from thinner.shrinking.choose import choose
from thinner.shrinking.space import whole_of
from thinner.state import check_weights, clone, seeded

_SHARES = 0.75, 0.5, 0.3, 0.15


def profile(
    model: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    runtime: str | None = None,
    precision: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> LatencyTable:
    """Write the latency table of a model on this machine, for `compress(runtime=path)` on another.

    It holds the time of each layer at many widths, and of the whole model at a few sizes. No data is needed,
    and the weights' values do not matter.
    """
    path, (found, foreign) = Path(path), read_runtime(runtime, precision, threads)
    if foreign or callable(runtime) or path.suffix.lower() != ".json":
        raise ThinnerError("A table is measured in a runtime that has a name, and goes into a .json file.")
    check_free(path, overwrite)
    with seeded(0), torch.inference_mode(False), torch.no_grad():
        model = clone(model).eval()
        check_weights(model)
        model = fold_parametrizations(model, [example := as_example(model, example)])
        graph = Graph(model, example)
        freeze_unsafe(graph)
        venue = Venue(found, model, example, fold=partial(fold_norms, batches=graph.batches))
        space, (original, uncut) = Space(Menu.of(graph), venue.cost(graph)), venue.uncut
        anchors = {1.0: uncut}
        for share in _SHARES:
            outline = Outline.of(graph, partial(_even, space, share))
            if (kept := space.share(outline.design)) < 0.99 * min(anchors):
                anchors[kept] = original / venue.speedup_of(outline.mock())
    venue.lookup.keep()
    found_here = {"kernels": venue.lookup.used, "original": original, "anchors": list(anchors.items())}
    table = venue.lookup.table.model_copy(update=found_here)
    if is_main():
        write_file(path, table.model_dump_json(indent=1).encode(), overwrite=overwrite)
    return table


def _even(space: Space, share: float) -> Design:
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
