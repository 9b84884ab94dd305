"""Reports as data that prints as tables, in a terminal or a notebook."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import rich.table
from pydantic import BaseModel
from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType
from rich.measure import Measurement
from rich.text import Text


class Printable(BaseModel):
    """The base class of reports: pydantic data that prints as tables and converts to JSON."""

    def sections(self) -> Iterator[RenderableType]:
        """Yield the report's tables and paragraphs, in order."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain Python values."""
        return self.model_dump(mode="json")

    def to_json(self) -> str:
        """Return the report as JSON text."""
        return self.model_dump_json(indent=2)

    def __rich__(self) -> RenderableType:
        return Group(*self.sections())

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=110, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class PrintedTable:
    """A table of plain text, for a terminal or a page. A header that starts with ">" aligns to the right."""

    def __init__(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self.columns = [(h.removeprefix(">"), "right" if h.startswith(">") else "left") for h in headers]
        self.rows = [[str(cell) for cell in row] for row in rows]

    def __rich__(self) -> RenderableType:
        made = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for title, align in self.columns:
            made.add_column(Text(title), justify=cast(JustifyMethod, align), overflow="fold")
        for row in self.rows:
            made.add_row(*map(_Cell, row))
        return made


class _Cell:
    """Text that also breaks after the dots and underscores in a name, where rich would break anywhere."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, Text(self.text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        def broken(name: re.Match[str]) -> str:
            lines = [""]
            for word in re.findall(r"[^._]+[._]*|[._]+", name[0]):
                if lines[-1] and cell_len(lines[-1] + word) > options.max_width:
                    lines.append("")
                lines[-1] += word
            return "\n".join(lines)

        yield Text(re.sub(r"\S+", broken, self.text))
