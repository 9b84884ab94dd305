"""Export a model that the user named, which may be a quantized result with a file of its own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from thinner.backends.export.verb import ROWS, Exported, export
from thinner.backends.saved import read_artifact
from thinner.calibration.decoder_targets import with_targets
from thinner.core.batches import Batch
from thinner.sources.saved import has_artifact


def export_source(
    spec: str, open_model: Callable[[], tuple[Any, Any, Any]], path: Path, **options: Any
) -> Exported:
    """Write a saved result's own file, or else export the model, example and data from `open_model`."""
    if has_artifact(spec):
        backend, content, _ = read_artifact(spec)
        return backend.export_file(content, path, **options)
    model, example, data = open_model()
    return export(model, example, path, data=None if data is None else _as_served(model, data), **options)


def _as_served(model: nn.Module, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Prepare batches as the example is: without labels, and with the targets that a decoder needs."""
    for batch in batches:
        kwargs = {key: value for key, value in batch.kwargs.items() if key != "labels"}
        yield with_targets(model, replace(batch, kwargs=kwargs).rows(slice(ROWS)))
