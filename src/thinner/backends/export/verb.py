"""`export`."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinner.backends.export import Written, format_of, write
from thinner.backends.export.axes import StatedAxes
from thinner.backends.export.report import Exported
from thinner.core.batches import as_example, read_batches
from thinner.core.errors import ThinnerError
from thinner.core.files import publish
from thinner.core.state import check_weights, clone, seeded, unwrap
from thinner.nn.sparse import is_compiled

BATCHES, ROWS = 4, 8
"""So many batches of the data are checked, and so many samples of each."""


def export(
    model: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    data: Iterable[Any] | None = None,
    free_axes: StatedAxes = None,
    fixed_axes: StatedAxes = None,
    opset: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write the model's eval mode as ".onnx" or ".pt2", with axes free wherever its code allows.

    The file takes the example's tensors in order and returns the output's tensors in order, without
    caches. It is put in place only once it has matched the model, on the example, on the first batches
    of `data`, on fresh values and at other sizes. At sizes for which it does not hold, it fails.
    `free_axes` and `fixed_axes` are lists of axes, for all inputs or for each by name.
    """
    format_of(Path(path))
    if Path(path).suffix.lower() == ".onnx" and is_compiled(unwrap(model)):
        raise ThinnerError(
            "ONNX has no sparse kernels. Use save or .pt2, or export a model that is not compiled."
        )

    def write_copy(draft: Path) -> Written:
        with seeded(0), torch.inference_mode(False), torch.no_grad():
            twin = clone(model).eval()
            check_weights(twin)
            batch = as_example(twin, example)
            batches = () if data is None else islice(read_batches(twin, data), BATCHES)
            return write(
                twin,
                batch,
                draft,
                samples=[sample.rows(slice(ROWS)) for sample in batches],
                free_axes=free_axes,
                fixed_axes=fixed_axes,
                opset=opset,
                input_names=input_names,
                output_names=output_names,
            )

    return export_with(write_copy, Path(path), overwrite)


def export_with(write: Callable[[Path], Written], path: Path, overwrite: bool) -> Exported:
    """Put in place the file that a function writes, and describe it."""
    files, written = publish(path, write, overwrite)
    size = sum(file.stat().st_size for file in files)
    return Exported(files=list(map(str, files)), bytes=size, **written._asdict())
