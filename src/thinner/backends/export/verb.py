"""The verb `export`, and its report of what it wrote and checked."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text
from torch import nn

from thinner.backends.export import Written, format_of, write
from thinner.backends.export.axes import StatedAxes
from thinner.core.batches import as_example, read_batches
from thinner.core.errors import ThinnerError
from thinner.core.files import check_free, publish
from thinner.core.printable import Printable, PrintedTable
from thinner.core.state import clone, unwrap
from thinner.core.verbs import verb
from thinner.core.weights import check_weights
from thinner.nn.sparse import is_compiled

BATCHES, ROWS = 4, 8
"""The number of batches of the data that are checked, and of the samples in each."""
_SHOWN = 6


class Exported(Printable):
    """The report on an exported file: what it takes and gives, and how it was checked."""

    files: list[str]
    bytes: int
    inputs: dict[str, list[int | None]]
    """The shape of each input, in order. None is a free axis."""
    conditions: list[str]
    """What the free axes must meet, as Python expressions. The file fails on other sizes."""
    outputs: list[str]
    checked: list[str]
    """The inputs on which the file was compared with the model. Empty for a back end's own file."""
    error: float
    """The largest relative error of an output in those comparisons."""
    notes: list[str]
    """Which axes had to be fixed and why, and whether the file refuses some of the data."""

    def sections(self) -> Iterator[RenderableType]:
        yield Text(f"Wrote {' and '.join(self.files)} ({decimal(self.bytes)}).", style="bold")
        free = "free" if self.conditions else "any"
        shapes = (
            [name, " x ".join(str(free if size is None else size) for size in shape)]
            for name, shape in self.inputs.items()
        )
        yield PrintedTable(["input", "shape"], shapes)
        if self.conditions:
            yield Text(f"The file fails unless {_some(self.conditions)}.")
        yield from map(Text, self.notes)
        yield Text(f"Outputs: {', '.join(self.outputs)}.")
        if self.checked:
            yield Text(f"It matches the model to {self.error:.1g} on {_some(self.checked)}.")


def _some(items: list[str]) -> str:
    rest = f"; and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return "; ".join(items[:_SHOWN]) + rest


@verb
@torch.no_grad()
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

    Args:
        model: Any module. It is left as it was.
        example: An input of the model.
        path: The file to write, whose ending chooses the format.
        data: Batches on which to check the file too.
        free_axes: Axes that must take any length: a list for all inputs, or a list for each by name.
        fixed_axes: Axes that keep the example's length, in the same form.
        opset: The version of ONNX's operators.
        input_names: Names for the file's inputs, in place of those of `forward`'s parameters.
        output_names: Names for the file's outputs.
        overwrite: Whether to replace an existing file.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export(nn.Linear(4, 2), torch.ones(3, 4), f"{folder}/model.pt2").inputs
    {'input': [None, 4]}
    """
    path = Path(path)
    format_of(path)
    check_free(path, overwrite)
    if path.suffix.lower() == ".onnx" and is_compiled(unwrap(model)):
        raise ThinnerError(
            "ONNX has no sparse kernels. Use save or .pt2, or export a model that is not compiled."
        )
    twin = clone(model).eval()
    check_weights(twin)
    batch = as_example(twin, example)
    batches = () if data is None else islice(read_batches(twin, data), BATCHES)
    samples = [sample.rows(slice(ROWS)) for sample in batches]
    axes: dict[str, Any] = {"free_axes": free_axes, "fixed_axes": fixed_axes}
    names: dict[str, Any] = {"input_names": input_names, "output_names": output_names}
    write_draft = partial(write, twin, batch, samples=samples, opset=opset, **axes, **names)
    return export_with(write_draft, path, overwrite)


def export_with(write: Callable[[Path], Written], path: Path, overwrite: bool) -> Exported:
    """Put in place the file that a function writes, and describe it."""
    files, written = publish(path, write, overwrite)
    size = sum(file.stat().st_size for file in files)
    return Exported(files=list(map(str, files)), bytes=size, **written._asdict())
