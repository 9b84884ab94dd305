"""The ONNX files that one job exports. Tracing is slow, so what it finds is kept."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from thinner.backends.export.capture import named_inputs
from thinner.backends.export.verb import Writer
from thinner.core.batches import Batch
from thinner.core.digests import digest_model
from thinner.core.progress import stage


class Exports:
    """Exports models, for one back end or for several that share it. `rigid` files take only the example."""

    def __init__(self, *, rigid: bool = False) -> None:
        self._is_rigid = rigid
        self._fixed_axes: dict[str, Any] = {}
        """For each shape of example, the axes that the first checked file fixed."""
        self._keeper: ExitStack | None = None
        self._kept: dict[str, Path] = {}

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Export each model only once inside this block."""
        try:
            with ExitStack() as self._keeper:
                yield
        finally:
            self._keeper, self._kept = None, {}

    @contextmanager
    def file_of(self, model: nn.Module, example: Batch, *, check: bool) -> Iterator[Path]:
        """Yield a model's file. The weights of a large one lie beside it."""
        key = f"{digest_model(model)} {example.shapes} {check}" if self._keeper else ""
        with ExitStack() as own:
            if not (path := self._kept.get(key)):
                path = Path((self._keeper or own).enter_context(tempfile.TemporaryDirectory()), "model.onnx")
                self._write(model, example, path, check)
            if key:
                self._kept[key] = path
            yield path

    def _write(self, model: nn.Module, example: Batch, path: Path, check: bool) -> None:
        """Export a model, with the same axes fixed as before, since finding them takes many traces."""
        known = self._fixed_axes.get(example.shapes)
        if self._is_rigid:
            known = {name: list(range(tensor.ndim)) for name, tensor in named_inputs(model, example).items()}
        with stage("Exporting"):
            written = Writer(model, example, fixed_axes=known, check=check).write(path)
        if check and known is None:
            self._fixed_axes[example.shapes] = {
                name: [axis for axis, size in enumerate(shape) if size is not None]
                for name, shape in written.inputs.items()
            }
