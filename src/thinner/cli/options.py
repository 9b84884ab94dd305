"""The options that several commands share, and how their text is read."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinner.core.errors import ThinnerError
from thinner.sources.options import split_names, split_numbers


def _timing(help: str) -> Any:
    return Option(help=help, rich_help_panel="Timing")


Data = Annotated[Path | None, Option(help="Data to take one sample from.")]
Ignore = Annotated[
    list[str] | None, Option(help="Modules to leave whole, such as 'layer1.*'. May be repeated.")
]
Shape = Annotated[
    str | None, Option(help="The shape of one input or of a batch: 3,32,32, or 8,64 for 64 tokens.")
]
Out = Annotated[
    Path | None, Option("--out", "--output", "-o", help="The folder to write (a new thinner-out).")
]
EvalData = Annotated[Path | None, Option(help="Data to score on, before and after.")]
Outputs = Annotated[list[str] | None, Option(help="The model's outputs to preserve, by name.")]
Seed = Annotated[int, Option(help="The same seed gives the same model.")]
Resume = Annotated[Path | None, Option(help="A file from which interrupted training resumes.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the result in --out.")]
Runtime = Annotated[
    str | None,
    _timing("eager (the default), compile, sparse, onnxruntime or its provider; for compress, a table."),
]
Precision = Annotated[str | None, _timing("int8 also quantizes, for onnxruntime.")]
Threads = Annotated[int | None, _timing("The threads to time with (as many as torch uses).")]


def read_shape(shape: str | None) -> list[int]:
    """The sizes of `--shape`, if it was given."""
    words = split_numbers(shape) if shape else []
    if not all(word.isdecimal() and int(word) for word in words):
        raise ThinnerError(f"--shape {shape!r} is not a list of sizes. Write it as 3,32,32.")
    return [int(word) for word in words]


def read_names(values: list[str] | None) -> list[str] | None:
    """Read both `--using a --using b` and `--using a,b`."""
    return split_names(",".join(values)) if values else None
