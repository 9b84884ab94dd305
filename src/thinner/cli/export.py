"""`thinner export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinner.cli.options import Shape, read_shape
from thinner.cli.running import Answer
from thinner.core.errors import ThinnerError
from thinner.sources.opener import Opener
from thinner.sources.options import split_names, split_numbers


def export(
    opener: Opener,
    out: Annotated[Path, Option("--out", "--output", "-o", help="The file to write: NAME.onnx or NAME.pt2.")],
    data: Annotated[
        Path | None, Option(help="Data to take the example from, and to check the file on.")
    ] = None,
    shape: Shape = None,
    free_axes: Annotated[
        list[str] | None, Option(help="Axes that must be free: 2,3, or x:2,3 for one input. May be repeated.")
    ] = None,
    fixed_axes: Annotated[list[str] | None, Option(help="Axes to fix, written in the same way.")] = None,
    opset: Annotated[int | None, Option(help="The ONNX opset.")] = None,
    input_names: Annotated[str | None, Option(help="Names for the inputs: a,b.")] = None,
    output_names: Annotated[str | None, Option(help="Names for the outputs.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file.")] = False,
) -> Answer:
    """Write a model or a saved result as ONNX or .pt2, and check the file against it."""
    from thinner.sources.export import export_named, open_for_export

    inputs, outputs = (split_names(names) if names else None for names in (input_names, output_names))
    options: dict[str, Any] = {"opset": opset, "input_names": inputs, "output_names": outputs}
    options["free_axes"] = _read_axes("--free-axes", free_axes)
    options["fixed_axes"] = _read_axes("--fixed-axes", fixed_axes)
    exported = export_named(
        opener.model,
        lambda: open_for_export(opener, data, read_shape(shape)),
        out,
        overwrite=overwrite,
        **options,
    )
    return Answer(exported.to_dict(), [exported])


def _read_axes(flag: str, values: list[str] | None) -> list[int] | dict[str, list[int]] | None:
    """The axes of all inputs, or of each by name."""
    found: dict[str, list[int]] = {}
    for value in values or []:
        name, _, axes = value.rpartition(":")
        words = split_numbers(axes)
        if not words or not all(word.removeprefix("-").isdecimal() for word in words):
            raise ThinnerError(f"{flag} {value!r} is not a list of axes. Write it as 2,3 or as x:2,3.")
        found.setdefault(name, []).extend(map(int, words))
    if "" in found and len(found) > 1:
        raise ThinnerError(f"{flag} names an input only in some places. Name one in each, as in x:2,3.")
    return found.get("") or found or None
