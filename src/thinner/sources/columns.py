"""Decide which columns of a table are the input and which are the labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from thinner.core.errors import DataError, suggest
from thinner.sources.options import DataOptions, split_names

MESSAGES = "messages"
"""The column of conversations."""
_NEVER_INPUTS = ("id", "idx", "index")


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


def is_input(name: str, options: DataOptions, layout: ColumnNames) -> bool:
    """Tell whether a column of this name would be taken for the input."""
    return column_key(name) in map(column_key, options.input_column or layout.inputs.split())


def column_key(name: str) -> str:
    """Normalize a column's name, so that letter case and the way its words are joined do not matter."""
    return "_".join(name.casefold().replace("-", " ").split())
