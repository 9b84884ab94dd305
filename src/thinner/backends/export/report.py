"""What an export wrote and checked."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

from thinner.core.printable import Printable, Table

_SHOWN = 6


class Exported(Printable):
    """A file that gave the model's outputs."""

    files: list[str]
    bytes: int
    inputs: dict[str, list[int | None]]
    """The shape of each input, in order. None is a free axis."""
    conditions: list[str]
    """What the free axes must meet, as Python expressions. The file fails on other sizes."""
    outputs: list[str]
    checked: list[str]
    """The inputs on which the file was compared with the model. None for int8: see the result's report."""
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
        yield Table(["input", "shape"], shapes)
        if self.conditions:
            yield Text(f"The file fails unless {_some(self.conditions)}.")
        yield from map(Text, self.notes)
        yield Text(f"Outputs: {', '.join(self.outputs)}.")
        if self.checked:
            yield Text(f"It matches the model to {self.error:.1g} on {_some(self.checked)}.")


def _some(items: list[str]) -> str:
    rest = f"; and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return "; ".join(items[:_SHOWN]) + rest
