"""`thinner search`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import thinner
from thinner.cli.making import eval_command
from thinner.cli.options import Ignore, Outputs, Runtime, Shape, Threads, read_names, read_shape
from thinner.cli.running import Answer
from thinner.core.errors import BudgetError
from thinner.sources.opener import Opener


def search(
    opener: Opener,
    data: Annotated[Path, Option(help="Samples to train on; labels are optional.")],
    eval_data: Annotated[Path, Option(help="Data to score each trial on; without labels, by damage.")],
    out: Annotated[
        Path, Option("--out", "--output", "-o", help="A new folder, or that of a search to resume.")
    ],
    trials: Annotated[int | None, Option(help="The most models to train, earlier runs included.")] = None,
    minutes: Annotated[float | None, Option(help="The time after which no trial starts.")] = None,
    steps: Annotated[int, Option(help="Optimizer steps for each trial.")] = 100,
    method: Annotated[str, Option(help="lemonade, or neuro-cell, which only grows.")] = "lemonade",
    runtime: Runtime = None,
    threads: Threads = None,
    times: Annotated[Path | None, Option(help="A file of measured times that searches share.")] = None,
    shape: Shape = None,
    ignore: Ignore = None,
    samples: Annotated[int, Option(help="The most samples of --data to fit a child to.")] = 1024,
    outputs: Outputs = None,
    seed: Annotated[int, Option(help="With the same --times, the same seed gives the same search.")] = 0,
) -> Answer:
    """Evolve a model's architecture, and save the Pareto front of metric, size and measured time."""
    if trials is None and minutes is None:
        raise BudgetError("A search needs a limit. Pass --trials 40, --minutes 30, or both.")
    sizes = read_shape(shape)

    from thinner.graph.saving import store
    from thinner.sources.data import files_of, open_data, warn_of_overlap
    from thinner.sources.example import example_from
    from thinner.sources.files import find_files
    from thinner.sources.saved import save_result
    from thinner.sources.tasks import labels_of, metric_for

    fitting, scoring = find_files(data, "fitting"), find_files(eval_data, "evaluation")
    loaded = opener.open()
    batches = open_data(fitting, loaded, "fitting", seed=seed)
    scored = open_data(scoring, loaded, "evaluation")
    warn_of_overlap(files_of(batches), files_of(scored))
    by_damage = not loaded.options.metric and labels_of(scored) is None

    def save(model: Any, folder: Path) -> None:
        save_result(model, loaded, folder, overwrite=True)

    front = thinner.search_front(
        loaded.model,
        batches,
        out,
        eval_data=scored,
        trials=trials,
        minutes=minutes,
        steps=steps,
        method=method,
        metric=None if by_damage else metric_for(loaded, scored),
        runtime=runtime,
        threads=threads,
        times=times,
        example=example_from(batches, loaded, sizes) if sizes else None,
        ignore=ignore or (),
        outputs=read_names(outputs),
        samples=samples,
        seed=seed,
        save=save,
    )
    scoring_it = eval_command(front.journal.path(front.trials[-1].number), loaded.spec, "DATA")
    shown = [front.report, f"\nThe plots are in {out / store.PAGE}. To score a model:\n  {scoring_it}"]
    return Answer(front.report.to_dict(), shown)
