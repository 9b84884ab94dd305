"""The options that decide how data files become a model's input. `--help` reads them, so no torch here."""

import re
import shlex
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from thinner.core.errors import ThinnerError

MAX_CLASSES, MAX_SIDE = 1_000_000, 8192


def split_numbers(value: Any) -> Any:
    """Read `1,2`, `1 2`, `1x2` or `[1, 2]` as a list."""
    if isinstance(value, str):
        return re.split(r"[,x\s]+", value.strip("[](), "))
    return [value] if isinstance(value, int | float) else value


def split_names(value: Any) -> Any:
    """Read `a,b` as a list. A whole number is a name too."""
    if isinstance(value, str | int):
        return [name.strip() for name in str(value).split(",")]
    return [str(name) for name in value] if isinstance(value, list) else value


def _character(value: Any) -> Any:
    return {"tab": "\t", r"\t": "\t", "none": ""}.get(value, value) if isinstance(value, str) else value


def _check_classes(names: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """Limit a single number, which stands for that many classes."""
    if names and len(names) == 1 and names[0].isdecimal() and float(names[0]) > MAX_CLASSES:
        raise ValueError(f"the limit is {MAX_CLASSES:,} classes")
    return names


def _check_size(sides: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if sides and max(sides) > MAX_SIDE:
        raise ValueError(f"the limit is {MAX_SIDE:,} pixels a side")
    return sides


def _option(help: str, **constraints: Any) -> Any:
    return Field(default=None, description=help, **constraints)


_Metric = Literal["top-1", "perplexity", "map", "miou", "psnr", "wer", "cosine", "r2", "spearman"]
_Numbers, _Names, _Character = map(BeforeValidator, (split_numbers, split_names, _character))


class DataOptions(BaseModel):
    """Everything that decides which tensors the files give, and so the figure that a model scores.

    Each field is an option of the command line. `None` leaves the choice to the model or the file.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    mean: Annotated[tuple[FiniteFloat, ...] | None, _Numbers] = _option(
        "Subtracted from pixels in the range 0 to 1, per channel: 0.485,0.456,0.406."
    )
    std: Annotated[tuple[PositiveFloat, ...] | None, _Numbers] = _option(
        "What pixels are then divided by: 0.229,0.224,0.225."
    )
    size: Annotated[tuple[PositiveInt, ...] | None, _Numbers, AfterValidator(_check_size)] = _option(
        "Scale and centre-crop images: 224, or HEIGHTxWIDTH.", max_length=2
    )
    sample_rate: PositiveInt | None = _option("The samples a second that your own audio model takes: 16000.")
    prefix: str | None = _option("Put before each text or source: 'translate English to German: '.")
    max_length: int | None = _option(
        "Tokens in a window of plain text (256), or at which to cut a row (512).", ge=2
    )
    classes: Annotated[tuple[str, ...] | None, _Names, AfterValidator(_check_classes)] = _option(
        "Class names in the order of the outputs: cat,dog, or a file with one a line."
    )
    input_column: Annotated[tuple[str, ...] | None, _Names] = _option(
        "The column of inputs; a,b for a pair of texts.", max_length=2
    )
    label_column: str | None = _option("The column of labels, targets or transcripts.")
    delimiter: Annotated[str | None, _Character] = _option(
        "What separates a table's cells: ';' or tab.", min_length=1, max_length=1
    )
    quote: Annotated[str | None, _Character] = _option("What quotes a table's cells, or none.", max_length=1)
    encoding: str | None = _option("The encoding of text files (UTF-8): cp1252, utf-16.")
    batch_size: PositiveInt | None = _option("Samples in a batch (32, or fewer of large ones).")
    limit: NonNegativeInt | None = _option("Evaluate on only this many samples; 0 for all.")
    metric: _Metric | None = _option(f"One of {', '.join(get_args(_Metric))}; by default as suits the model.")

    @classmethod
    def parse(cls, **values: Any) -> Self:
        """Validate what the user typed."""
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise ThinnerError(f"{flag(name)} {values[name]!r}: {problem['msg']}.") from error

    @property
    def stated(self) -> dict[str, Any]:
        """The options that have a value."""
        return self.model_dump(exclude_none=True)

    def __str__(self) -> str:
        words = []
        for name, value in self.stated.items():
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            words += [flag(name), text if len(text) < 60 else f"{text[:57]}..."]
        return shlex.join(words)


def flag(name: str) -> str:
    """Spell a Python option as on the command line: `max_drop` is `--max-drop`."""
    return f"--{name.replace('_', '-')}"
