"""The command `thinner search`, which runs `search_front` on a named model and data files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import thinner
from thinner.cli.command import CommandOutput
from thinner.cli.options import OUT_FLAGS
from thinner.cli.results import eval_command
from thinner.core.errors import BudgetError
from thinner.sources.model_source import ModelSource


def search(
    source: ModelSource,
    out: Annotated[Path, Option(*OUT_FLAGS, help="A new folder, or that of a search to resume.")],
    data: Path,
    eval_data: Path,
    shape: Sequence[int] = (),
    **options: Any,
) -> CommandOutput:
    """Search for architectures, and save the Pareto front of metric, size and measured time.

    Give --trials, --minutes or both. --method takes lemonade, or neuro-cell, which only grows.
    """
    if "trials" not in options and "minutes" not in options:  # said before the model is loaded
        raise BudgetError("A search needs a limit. Pass --trials 40, --minutes 30, or both.")

    from thinner.graph.saving.manifest import PAGE
    from thinner.sources.data import files_of, open_data, warn_of_overlap
    from thinner.sources.example import example_from
    from thinner.sources.files import find_files
    from thinner.sources.saved import save_result
    from thinner.sources.tasks import labels_of, metric_for

    fitting, scoring = find_files(data, "fitting"), find_files(eval_data, "evaluation")
    loaded = source.open()
    batches = open_data(fitting, loaded, "fitting", seed=options["seed"])
    scored = open_data(scoring, loaded, "evaluation")
    warn_of_overlap(files_of(batches), files_of(scored))
    by_damage = not loaded.options.metric and labels_of(scored) is None
    front = thinner.search_front(
        loaded.model,
        batches,
        out,
        eval_data=scored,
        metric=None if by_damage else metric_for(loaded, scored),
        example=example_from(batches, loaded, shape) if shape else None,
        save=lambda model, folder: save_result(model, loaded, folder, overwrite=True),
        **options,
    )
    command = eval_command(front.journal.path(front.trials[-1].number), loaded.spec, "DATA")
    shown = [front.report, f"\nThe plots are in {out / PAGE}. To score a model:\n  {command}"]
    return CommandOutput(front.report.to_dict(), shown)
