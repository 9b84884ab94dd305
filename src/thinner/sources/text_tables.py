"""Read CSV, TSV, JSON Lines and lines of text, through a temporary Parquet file for random access."""

import json
import logging
import math
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any, TypeAlias

from thinner.core.errors import DataError, brief, require
from thinner.sources.columns import MESSAGES, PLAIN, ColumnNames, Columns, choose_columns, column_key
from thinner.sources.delimited import Cells, read_delimited
from thinner.sources.files import kind_of, read_lines
from thinner.sources.options import DataOptions
from thinner.sources.parquet import ParquetTable
from thinner.sources.quantities import as_number

log = logging.getLogger(__name__)

Row: TypeAlias = dict[str, Any]
"""A row's `place` and `label`, then its `text` and perhaps a `pair`, or its `messages` as JSON."""

_CHUNK = 4096
_TOTALS = ("total", "totals", "grand total", "sum")


class TextTable(ParquetTable):
    """The input and label columns of some text files, as one sequence of rows."""

    def __init__(self, files: Sequence[Path], options: DataOptions, layout: ColumnNames = PLAIN) -> None:
        scratch = Path(mkdtemp(prefix="thinner-"))
        weakref.finalize(self, rmtree, scratch, ignore_errors=True)
        self._copy = scratch / "rows.parquet"
        self._sources: list[Path] = []
        labels: list[Any] = []

        def rows() -> Iterator[Row]:
            for file in files:
                for row in _rows(file, options, layout):
                    self._sources.append(file)
                    labels.append(row.pop("label"))
                    yield row

        names = _write(rows(), self._copy)
        if not names:
            raise DataError(f"{files[0]} holds no samples. Pass a file with some rows of data.")
        super().__init__([self._copy], DataOptions(input_column=names[1:]))
        self.labels = labels

    @cached_property
    def _places(self) -> ParquetTable:
        return ParquetTable([self._copy], DataOptions(input_column=("place",)))

    def where(self, number: int) -> str:
        return self._places.rows([number])[0][0]

    def file_of(self, number: int) -> Path:
        return self._sources[number]


def _write(rows: Iterator[Row], file: Path) -> tuple[str, ...]:
    """Write the rows, if there are any, and return the names of their columns."""
    arrow, parquet = require("pyarrow", "text"), require("pyarrow.parquet", "text")
    first = next(rows, None)
    if first is None:
        return ()
    schema = arrow.schema([(name, arrow.large_string()) for name in first])
    rows = chain([first], rows)
    with parquet.ParquetWriter(file, schema) as writer:
        while chunk := list(islice(rows, _CHUNK)):
            if other := next((row for row in chunk if row.keys() != first.keys()), None):
                raise DataError(
                    f"The inputs in {other['place']} are of another kind than those in {first['place']}. "
                    "Give every row one text, a pair of texts, or a conversation."
                )
            writer.write_table(arrow.Table.from_pylist(chunk, schema))
    return tuple(first)


def _rows(file: Path, options: DataOptions, layout: ColumnNames) -> Iterator[Row]:
    if kind_of(file) == "text":
        lines = enumerate(map(str.strip, read_lines(file, options.encoding)), 1)
        return ({"place": f"line {n} of {file}", "label": "", "text": line} for n, line in lines if line)
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        return _json_rows(file, options, layout)
    return _csv_rows(file, options, layout)


def _row(record: dict[str, Any], columns: Columns, where: str) -> Row:
    texts = [record.get(name) for name in columns.inputs]
    if isinstance(texts[0], list) and all(isinstance(message, dict) for message in texts[0]):
        return {"place": where, "label": "", MESSAGES: json.dumps(texts[0])}
    if any(isinstance(text, list | dict) for text in texts):
        raise DataError(f"In {where}, {columns.inputs[0]!r} is not text. Name another with --input-column.")
    cells = list(map(_as_text, texts))
    if not any(cells):
        raise DataError(f"There is no text in {where}. Fill in or remove that row.")
    labels = [cell if isinstance(cell, list) else _as_text(cell) for cell in map(record.get, columns.labels)]
    label = labels if len(labels) > 1 else next(iter(labels), "")
    first = MESSAGES if column_key(columns.inputs[0]) == MESSAGES else "text"
    return dict(zip(("place", "label", first, "pair"), (where, label, *cells), strict=False))


def _as_text(cell: Any) -> str:
    """Convert a cell to text without half surrogate pairs, which JSON can hold and no tokenizer takes."""
    return "" if cell is None else str(cell).strip().encode(errors="replace").decode()


def _json_rows(file: Path, options: DataOptions, layout: ColumnNames) -> Iterator[Row]:
    for number, line in enumerate(read_lines(file, options.encoding), 1):
        if not line.strip():
            continue
        where = f"line {number} of {file}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DataError(f"Cannot read {where} ({brief(error)}). Write one JSON object a line.") from error
        if not isinstance(record, dict):
            raise DataError(f'There is no object in {where}. Write each line as {{"text": "..."}}.')
        yield _row(record, choose_columns(list(record), options, layout, where), where)


def _csv_rows(file: Path, options: DataOptions, layout: ColumnNames) -> Iterator[Row]:
    rows = read_delimited(file, options, layout)
    for _, header in islice(rows, 1):
        columns = choose_columns(header, options, layout, file)
        for where, cells in _without_total(rows, [header.index(name) for name in columns.labels]):
            yield _row(dict(zip(header, cells, strict=False)), columns, where)


def _without_total(rows: Iterator[Cells], labels: list[int]) -> Iterator[Cells]:
    """Leave out a spreadsheet's last row, which reads "Total" and has no label or the sum of all labels."""

    def label(row: Cells) -> str:
        return next((row[1][column] for column in labels if column < len(row[1])), "")

    last, total = next(rows, None), 0.0
    if not last:
        return
    for row in rows:
        yield last
        last, total = row, total + as_number(label(last))
    where, cells = last
    is_named = next(filter(None, cells)).casefold().rstrip(":") in _TOTALS
    if is_named and (not label(last) or math.isclose(as_number(label(last)), total, abs_tol=0.01)):
        log.warning(f"Left out {where}, which is a total. If it is a sample, move it up.")
    else:
        yield last
