"""The command `thinner export`, which writes an ONNX or .pt2 file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinner.cli.command import CommandOutput
from thinner.cli.options import OUT_FLAGS
from thinner.sources.model_source import ModelSource


def export(
    source: ModelSource,
    out: Annotated[Path, Option(*OUT_FLAGS, help="The file to write: NAME.onnx or NAME.pt2.")],
    data: Annotated[Path | None, Option(help="Data to take the example from, and to check on.")] = None,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Write a model or a saved result as ONNX or .pt2, and check the file against it."""
    from thinner.sources.example import example_and_data
    from thinner.sources.export import export_source

    def open_model() -> tuple[Any, Any, Any]:
        loaded = source.open()
        return loaded.model, *example_and_data(loaded, data, shape)

    exported = export_source(source.model, open_model, out, **options)
    return CommandOutput(exported.to_dict(), [exported])
