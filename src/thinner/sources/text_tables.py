"""Read CSV, TSV, JSON Lines and lines of text, through a temporary Parquet file for random access."""

import csv
import json
import logging
import math
import re
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, dropwhile, islice
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, TypeAlias

from thinner.core.errors import DataError, brief, require
from thinner.sources.files import LONGEST_LINE, kind_of, read_lines
from thinner.sources.labels import as_number
from thinner.sources.options import DataOptions
from thinner.sources.parquet import (
    MESSAGES,
    PLAIN,
    ColumnNames,
    Columns,
    ParquetTable,
    choose_columns,
    column_key,
)

log = logging.getLogger(__name__)

Row: TypeAlias = dict[str, Any]
"""A row's `place` and `label`, then its `text` and perhaps a `pair`, or its `messages` as JSON."""

_CHUNK = 4096
_TOTALS = ("total", "totals", "grand total", "sum")
Cells: TypeAlias = tuple[str, list[str]]
"""A row's place, for a message, and its cells without the empty ones at its end."""

_TITLE_ROWS = 50
_FENCE = "```"
"""What ends a table that was copied from Markdown."""
_HELP = "Put such text in double quotes, or state the file's --delimiter and --quote."
_SNIFF = (
    "SELECT Delimiter, Quote, Escape FROM sniff_csv($file, all_varchar = true, comment = '', skip = 0, "
    "ignore_errors = true, sample_size = -1, max_line_size = $longest, buffer_size = $longest * 2{stated})"
)
_ONE_CELL = re.compile(r"""("[^"]*"|[^,;|\t]*)\s*""")
"""A line that says nothing of the delimiter, such as a title."""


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


def read_delimited(file: Path, options: DataOptions, layout: ColumnNames) -> Iterator[Cells]:
    """Yield the header, and then the rows below it that are not empty.

    The header is the first row. Only a title can stand above it, which fills one cell where the table
    has several columns.
    """
    first_line = next(filter(None, map(str.strip, read_lines(file, options.encoding))), "")
    if not first_line:
        return
    inputs = map(column_key, options.input_column or layout.inputs.split())
    one_column = column_key(first_line) in inputs  # which leaves no delimiter to be found
    usual = "\t" if file.suffix.lower() == ".tsv" else ","
    rows = _cells(file, options, options.delimiter or (usual if one_column else None))
    top = list(islice(rows, 1 if one_column else _TITLE_ROWS + 1))
    start = next((index for index, (_, cells) in enumerate(top) if len(cells) > 1), 0)
    if not top:
        return
    if start:
        log.info(f"Left out the title above {top[start][0]}.")
    yield top[start]
    place, header = top[start]
    for where, cells in chain(top[start + 1 :], rows):
        if len(cells) > len(header):
            raise DataError(
                f"There are more cells in {where} than in the header. {_HELP} If {place} is not the "
                "header, remove the rows above the header."
            )
        if cells != header:  # joined files repeat it
            yield where, cells


def _cells(file: Path, options: DataOptions, delimiter: str | None) -> Iterator[Cells]:
    """Yield each row that is not empty.

    DuckDB finds the dialect but does not read the rows: it would silently drop all those above
    the last change in the number of cells, taking them for a title.
    """
    dialect = _dialect(file, options, delimiter)
    csv.field_size_limit(LONGEST_LINE)
    reader = csv.reader(read_lines(file, options.encoding), strict=True, skipinitialspace=True, **dialect)
    line = 1
    try:
        for row in reader:
            where, cells = f"line {line} of {file}", [cell.strip() for cell in row]
            if options.quote is None and any("\t" in cell and "\n" in cell for cell in cells):
                raise DataError(
                    f"A quotation mark in {where} closes on a later line, so that several rows may have been "
                    "read as one. If quotation marks are just text, pass --quote none; if not, --quote '\"'."
                )
            while cells and not cells[-1]:
                cells.pop()
            if cells and cells != [_FENCE]:
                yield where, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"Cannot read line {line} of {file} ({error}). {_HELP}") from error


def _dialect(file: Path, options: DataOptions, delimiter: str | None) -> dict[str, Any]:
    """Return the arguments of `csv.reader`: those that are stated, and the others as DuckDB finds them."""
    duckdb = require("duckdb", "text")
    with TemporaryDirectory(prefix="thinner-") as scratch, duckdb.connect(config={"threads": 1}) as database:
        copy = Path(scratch, "table.csv")
        with copy.open("w", encoding="utf-8", newline="\n") as stream:
            lines = filter(str.strip, read_lines(file, options.encoding))
            stream.writelines(lines if delimiter else dropwhile(_ONE_CELL.fullmatch, lines))
        longest = min(copy.stat().st_size + 2**10, 4 * LONGEST_LINE)  # in bytes
        values = {"file": str(copy), "longest": longest} | ({"delimiter": delimiter} if delimiter else {})
        query = _SNIFF.format(stated=", delim = $delimiter" if delimiter else "")
        try:
            delimiter, quote, escape = database.execute(query, values).fetchone()
        except duckdb.Error as error:
            raise DataError(
                f"The delimiter of {file} cannot be found, or a cell has over {LONGEST_LINE:,} characters. "
                f"{_HELP}"
            ) from error
    found = '"' if quote in ('"', "'") else ""  # in prose, single quotes are apostrophes
    quote = found if options.quote is None else options.quote
    quoting = {"quotechar": quote} if quote else {"quoting": csv.QUOTE_NONE}
    return {"delimiter": delimiter, "escapechar": escape if quote and escape == "\\" else None, **quoting}
