"""Choose a table's input and label columns, and read its rows from Parquet, a few row groups at a time."""

import io
import json
import os
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from thinner.core.errors import DataError, brief, require, suggest
from thinner.sources.files import path_beside
from thinner.sources.loaded import MediaSource
from thinner.sources.options import DataOptions, split_names

MESSAGES = "messages"
"""The column of conversations."""
_NEVER_INPUTS = ("id", "idx", "index")
CACHE_BYTES = 512 * 2**20


@dataclass(frozen=True)
class ColumnNames:
    """The usual names of a kind of table's columns, best first. A plus joins the names of a pair."""

    inputs: str
    labels: str


PLAIN = ColumnNames(
    "image img sentence1+sentence2 question1+question2 premise+hypothesis question+sentence "
    f"{MESSAGES} text sentence review content query+passage query+document",
    "label labels class target sentiment category",
)
REGRESSION = ColumnNames(PLAIN.inputs, "label labels target targets score rating")
PAIRS = ColumnNames(
    f"source src source_text input input_text prompt question document article {MESSAGES} text sentence",
    "target tgt target_text output completion answer summary highlights translation reference",
)
AUDIO = ColumnNames(
    "audio file_name filename file path audio_filepath",
    "text transcript transcription sentence label class category",
)


@dataclass(frozen=True)
class Columns:
    """The chosen columns, as the file spells their names."""

    inputs: tuple[str, ...]
    labels: tuple[str, ...]


def choose_columns(
    header: Sequence[str], options: DataOptions, layout: ColumnNames, file: Path | str
) -> Columns:
    """Choose the columns that the options name, else those with a usual name, else the only one left."""
    names = [name for name in header if name.strip()]
    keys = list(map(column_key, names))

    def find(name: str) -> str:
        if keys.count(column_key(name)) > 1:
            raise DataError(f"{file} has several columns called {name!r}. Rename all but one.")
        if column_key(name) not in keys:
            raise DataError(f"{file} has no column {name!r}.{suggest(name, names)}")
        return names[keys.index(column_key(name))]

    taken = set(map(column_key, options.input_column or ()))
    labels = [name for name in layout.labels.split() if name in set(keys) - taken][:1]
    if stated := options.label_column:
        labels = [stated] if column_key(stated) in keys else split_names(stated)
    others = [name for name in names if column_key(name) not in (*map(column_key, labels), *_NEVER_INPUTS)]
    usual = (choice.split("+") for choice in layout.inputs.split())
    found = next((inputs for inputs in usual if set(inputs) <= set(map(column_key, others))), None)
    inputs = options.input_column or found or (others if len(others) == 1 and labels else None)
    if not inputs:
        expected = "'text' or 'image'" if layout.inputs == PLAIN.inputs else repr(layout.inputs.split()[0])
        raise DataError(
            f"{file} has no column called {expected}; its header reads {str(names[:10])[:300]}. Name the "
            "columns with --input-column and --label-column. If that is not the header, add one or remove "
            "the rows above it. If it is not split into its names, state the --delimiter."
        )
    return Columns(tuple(map(find, inputs)), tuple(map(find, labels)))


def column_key(name: str) -> str:
    """Normalize a column's name, so that letter case and the way its words are joined do not matter."""
    return "_".join(name.casefold().replace("-", " ").split())


class ParquetTable:
    """The input and label columns of some Parquet files, as one sequence of rows."""

    def __init__(self, files: Sequence[Path], options: DataOptions, layout: ColumnNames = PLAIN) -> None:
        self._groups: list[tuple[Path, int, Columns]] = []
        self._cache: OrderedDict[int, Any] = OrderedDict()
        self.labels: list[Any] = []
        self.label_names: list[str] = []
        self.inputs: tuple[str, ...] = ()
        sizes = [size for file in files for size in self._add(file, options, layout)]
        self._starts = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, numbers: list[int]) -> list[tuple[Any, ...]]:
        """Read the input cells of some rows. Each row group is read at most once."""
        found = {}
        for number in sorted(numbers):
            group = bisect_right(self._starts, number) - 1
            found[number] = tuple(cells[number - self._starts[group]].as_py() for cells in self._read(group))
        return [found[number] for number in numbers]

    def all_rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield the input cells of every row, in order."""
        for group in range(len(self._groups)):
            yield from zip(*(cells.to_pylist() for cells in self._read(group)), strict=True)

    def where(self, number: int) -> str:
        """Name a row's place, for a message."""
        group = bisect_right(self._starts, number) - 1
        file, within, _ = self._groups[group]
        return f"row {number - self._starts[group - within] + 1} of {file}"

    def file_of(self, number: int) -> Path:
        """Return the file that holds a row."""
        return self._groups[bisect_right(self._starts, number) - 1][0]

    def source(self, number: int, cell: Any) -> MediaSource:
        """Find the image or recording in a cell: bytes, a path, or the `{bytes, path}` of `datasets`."""
        content = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
        if isinstance(content, bytes):
            return io.BytesIO(content), self.where(number)
        if not isinstance(content, str):
            raise DataError(f"There is no file's content or path in {self.where(number)}. Correct that row.")
        beside = path_beside(self.file_of(number), content)
        path = next(filter(os.path.isfile, (beside, Path(content))), None)
        if not path:
            raise DataError(
                f"There is no file {str(beside)[:300]}, which {self.where(number)} names. Correct that row."
            )
        return path, str(path)

    def _add(self, file: Path, options: DataOptions, layout: ColumnNames) -> list[int]:
        """Note a file's row groups and labels, and return the groups' sizes."""
        with _opened(file) as parquet:
            columns = choose_columns(parquet.schema_arrow.names, options, layout, file)
            self.inputs = columns.inputs
            groups = range(parquet.num_row_groups)
            self._groups += [(file, group, columns) for group in groups]
            labels = parquet.read(list(columns.labels))
            cells = [labels.column(name).to_pylist() for name in columns.labels]
            if len(cells) > 1:
                self.labels += map(list, zip(*cells, strict=True))
            elif cells:
                self.labels += cells[0]
                self._name_labels(_label_names(parquet.schema_arrow.metadata, columns.labels[0]), file)
            else:
                self.labels += [None] * parquet.metadata.num_rows
            return [parquet.metadata.row_group(group).num_rows for group in groups]

    def _name_labels(self, names: list[str], file: Path) -> None:
        if names and self.label_names and names != self.label_names:
            raise DataError(f"{file} names its classes otherwise than the files before it. Pass one of them.")
        self.label_names = names or self.label_names

    def _read(self, group: int) -> list[Any]:
        file, within, columns = self._groups[group]
        if group not in self._cache:
            while sum(table.nbytes for table in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
            with _opened(file) as parquet:
                self._cache[group] = parquet.read_row_group(within, list(columns.inputs))
        return [self._cache[group].column(name) for name in columns.inputs]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "vision"), require("pyarrow.parquet", "vision")
    try:
        with file.open("rb") as stream:
            yield parquet.ParquetFile(stream)
    except (arrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise DataError(f"{file} cannot be read as Parquet ({brief(error)}). Is it complete?") from error


def _label_names(metadata: dict[bytes, bytes] | None, column: str) -> list[str]:
    """Read the class names that the `datasets` library keeps in a file's metadata."""
    described = json.loads((metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features", {}).get(column, {}).get("names", [])
