"""Which columns of a table are the input and which is the label."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from thinner.core.errors import DataError, suggest
from thinner.sources.options import Options, split_names

MESSAGES = "messages"
"""The column of conversations."""
_NEVER_INPUTS = ("id", "idx", "index")


@dataclass(frozen=True)
class Layout:
    """The usual names of a kind of table's columns, best first. A plus joins the names of a pair."""

    inputs: str
    labels: str


PLAIN = Layout(
    "image img sentence1+sentence2 question1+question2 premise+hypothesis question+sentence "
    f"{MESSAGES} text sentence review content query+passage query+document",
    "label labels class target sentiment category",
)
SCORED = Layout(PLAIN.inputs, "label labels target targets score rating")
PAIRS = Layout(
    f"source src source_text input input_text prompt question document article {MESSAGES} text sentence",
    "target tgt target_text output completion answer summary highlights translation reference",
)
CLIPS = Layout(
    "audio file_name filename file path audio_filepath",
    "text transcript transcription sentence label class category",
)


@dataclass(frozen=True)
class Columns:
    """Names, as the file spells them."""

    inputs: tuple[str, ...]
    labels: tuple[str, ...]


def choose_columns(header: Sequence[str], options: Options, layout: Layout, file: Path | str) -> Columns:
    """The columns that the options name, else those with a usual name, else the only one left."""
    names = [name for name in header if name.strip()]
    keys = list(map(key_of, names))

    def find(name: str) -> str:
        if keys.count(key_of(name)) > 1:
            raise DataError(f"{file} has several columns called {name!r}. Rename all but one.")
        if key_of(name) not in keys:
            raise DataError(f"{file} has no column {name!r}.{suggest(name, names)}")
        return names[keys.index(key_of(name))]

    taken = set(map(key_of, options.input_column or ()))
    labels = [name for name in layout.labels.split() if name in set(keys) - taken][:1]
    if stated := options.label_column:
        labels = [stated] if key_of(stated) in keys else split_names(stated)
    others = [name for name in names if key_of(name) not in (*map(key_of, labels), *_NEVER_INPUTS)]
    usual = (choice.split("+") for choice in layout.inputs.split())
    found = next((inputs for inputs in usual if set(inputs) <= set(map(key_of, others))), None)
    inputs = options.input_column or found or (others if len(others) == 1 and labels else None)
    if not inputs:
        expected = "'text' or 'image'" if layout.inputs == PLAIN.inputs else repr(layout.inputs.split()[0])
        raise DataError(
            f"{file} has no column called {expected}; its header reads {str(names[:10])[:300]}. Name the "
            "columns with --input-column and --label-column. If that is not the header, add one or remove "
            "the rows above it. If it is not split into its names, state the --delimiter."
        )
    return Columns(tuple(map(find, inputs)), tuple(map(find, labels)))


def is_input(name: str, options: Options, layout: Layout) -> bool:
    """Whether a column of this name would be taken for the input."""
    return key_of(name) in map(key_of, options.input_column or layout.inputs.split())


def key_of(name: str) -> str:
    """A column's name, whatever its letter case and however its words are joined."""
    return "_".join(name.casefold().replace("-", " ").split())
