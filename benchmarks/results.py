"""Rows of results that outlive a run, and Markdown tables of them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]


class Results:
    """Rows identified by their `keys` fields. With a path, they are merged into that JSON file."""

    def __init__(self, path: Path | None, keys: Sequence[str]) -> None:
        self.path, self.keys = path, keys
        self.rows: list[Row] = []
        self._reload()

    def find(self, **fields: Any) -> list[Row]:
        """The rows that have these values."""
        return [row for row in self.rows if fields.items() <= row.items()]

    def add(self, **row: Any) -> None:
        """Keep a row, in place of any with the same keys. The file is written at once."""
        self._replace({key: row[key] for key in self.keys}, [row])

    def remove(self, **fields: Any) -> None:
        """Forget the rows that have these values."""
        self._replace(fields, [])

    def _replace(self, fields: Row, new: list[Row]) -> None:
        self._reload()
        stale = self.find(**fields)
        self.rows = [*(old for old in self.rows if old not in stale), *new]
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_name(f"{self.path.name}.part")
            draft.write_text(json.dumps(self.rows, indent=1), encoding="utf-8")
            draft.replace(self.path)

    def _reload(self) -> None:
        if self.path and self.path.exists():
            self.rows = json.loads(self.path.read_text(encoding="utf-8"))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table whose columns also line up as plain text."""
    cells = [[str(cell).replace("|", r"\|") for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def cell(row: Row, field: str, template: str) -> str:
    """A field in that format, or nothing where the row has no value for it."""
    return template.format(row[field]) if row.get(field) is not None else ""
