"""The command `thinner profile`, which writes a latency table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import thinner
from thinner.cli.command import CommandOutput
from thinner.cli.options import OUT_FLAGS
from thinner.sources.model_source import ModelSource


def profile(
    source: ModelSource,
    out: Annotated[Path, Option(*OUT_FLAGS, help="The file to write: NAME.json.")],
    data: Annotated[Path | None, Option(help="Data to take one sample from.")] = None,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Time a model's layers on the machine that will serve it, for `compress --runtime FILE` on another."""
    from thinner.sources.example import example_and_data

    loaded = source.open()
    example, _ = example_and_data(loaded, data, shape)
    table = thinner.profile(loaded.model, example, out, **options)
    summary = f"Wrote {out}: {len(table.kernels):,} times in {table.runtime} on {table.machine}."
    return CommandOutput(table.model_dump(mode="json", exclude={"kernels"}) | {"file": str(out)}, [summary])
