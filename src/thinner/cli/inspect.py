"""The command `thinner inspect`, which runs `measure` and `analyze`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import thinner
from thinner.cli.command import CommandOutput
from thinner.sources.model_source import ModelSource

log = logging.getLogger(__name__)


def inspect(
    source: ModelSource,
    data: Annotated[Path | None, Option(help="Data to take one sample from.")] = None,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Show a model's size and speed, what can be pruned, and what cannot and why."""
    from thinner.sources.example import example_and_data
    from thinner.sources.saved import has_artifact

    loaded = source.open()
    example, _ = example_and_data(loaded, data, shape)
    if has_artifact(source.model):
        log.info("But these figures are the float model's. Those of the file are in the saved report.")
    timing = {name: options.pop(name, None) for name in ("runtime", "threads")}
    measurement = thinner.measure(loaded.model, example, **timing)
    analysis = thinner.analyze(loaded.model, example, **options)
    return CommandOutput(analysis.to_dict() | {"measurement": measurement.to_dict()}, [measurement, analysis])
