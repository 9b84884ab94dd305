"""The command `thinner eval`, which scores a model on data files."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

import thinner
from thinner.cli.command import CommandOutput
from thinner.core.errors import DataError
from thinner.sources.model_source import ModelSource


def evaluate(
    source: ModelSource,
    data: Annotated[Path, Option("--data", "--eval-data", help="Data to score on; a folder's test split.")],
    original: Annotated[
        str | None, Option(help="For data without labels: the MODEL whose predictions stand in for them.")
    ] = None,
    original_weights: Annotated[Path | None, Option(help="The checkpoint of --original.")] = None,
) -> CommandOutput:
    """Score a model or a saved result against labels, or by its agreement with the original."""
    from thinner.graph.saving.manifest import is_saved
    from thinner.sources.data import open_data
    from thinner.sources.files import find_files
    from thinner.sources.saved import as_served
    from thinner.sources.tasks import labels_of, metric_for

    files = find_files(data, "evaluation")
    loaded = source.open()
    batches = open_data(files, loaded, "evaluation")
    metric, reference = metric_for(loaded, batches), None
    if labels_of(batches) is None and metric != "perplexity":
        if not original:
            raise DataError(
                f"{files.root} has no labels to score against. Add them, name their column with "
                "--label-column, or pass the --original model to score the agreement with it."
            )
        architecture = source.architecture if is_saved(original) else None
        other = replace(
            source,
            model=original,
            weights=original_weights,
            architecture=architecture,
            options=loaded.options,
        )
        reference = other.open().model
    score = thinner.evaluate(as_served(source.model, loaded, batches), batches, metric, original=reference)
    return CommandOutput(score.model_dump(mode="json"), [str(score)])
