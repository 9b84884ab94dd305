"""Read the header and the rows of a CSV or TSV file."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from thinner.core.errors import DataError, require
from thinner.sources.columns import ColumnNames, is_input
from thinner.sources.files import LONGEST_LINE, read_lines
from thinner.sources.options import DataOptions

log = logging.getLogger(__name__)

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


def read_delimited(file: Path, options: DataOptions, layout: ColumnNames) -> Iterator[Cells]:
    """Yield the header, and then the rows below it that are not empty.

    The header is the first row. Only a title can stand above it, which fills one cell where the table
    has several columns.
    """
    first_line = next(filter(None, map(str.strip, read_lines(file, options.encoding))), "")
    if not first_line:
        return
    one_column = is_input(first_line, options, layout)  # which leaves no delimiter to be found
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
