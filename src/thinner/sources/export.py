"""Exporting a model by its name, which may be that of an int8 result."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from thinner.backends.export.report import Exported
from thinner.backends.export.verb import ROWS, export
from thinner.backends.onnxruntime.quantized import Quantized
from thinner.calibration.targets import completed
from thinner.core.batches import Batch
from thinner.sources.data import open_data
from thinner.sources.example import example_from, make_example
from thinner.sources.opener import Opener
from thinner.sources.saved import read_quantized


def export_named(spec: str, opened: Callable[[], tuple[Any, ...]], path: Path, **options: Any) -> Exported:
    """Write an int8 result's own file, or else export the model, example and any data that `opened` gives."""
    if quantized := read_quantized(spec):
        return Quantized(quantized).export(path, **options)
    model, example, *data = opened()
    return export(model, example, path, data=_as_served(model, *data) if data else None, **options)


def open_for_export(opener: Opener, data: Path | None, shape: list[int]) -> tuple[Any, ...]:
    """The model and an example, and the data to check on if there is some."""
    loaded = opener.open()
    if not data:
        return loaded.model, make_example(loaded, shape)
    batches = open_data(data, loaded, "inspection")
    return loaded.model, example_from(batches, loaded, shape), batches


def _as_served(model: nn.Module, batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches as the example is made: without labels, and with the targets that a decoder needs."""
    for batch in batches:
        kwargs = {key: value for key, value in batch.kwargs.items() if key != "labels"}
        yield completed(model, replace(batch, kwargs=kwargs).rows(slice(ROWS)))
