"""The verb `run`, which checks a whole recipe and then does its unfinished steps."""

import logging
import os
import shlex
from functools import cache, partial
from pathlib import Path

from thinner.core import distributed
from thinner.core.errors import OutputExistsError
from thinner.core.files import check_free, check_writable
from thinner.core.state import seeded
from thinner.graph.saving import store
from thinner.graph.saving.manifest import RECIPE
from thinner.recipes.journal import RecipeJournal, StepOutcome, forget_changed_modules
from thinner.recipes.recipe import Recipe, locating_errors
from thinner.recipes.step import RecipeStep, arguments_of, execute
from thinner.sources.model_source import ModelSource

log = logging.getLogger(__name__)


def run(
    path: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    check: bool = False,
) -> list[StepOutcome]:
    r"""Check a whole recipe, then do the steps that no earlier run has finished. Return each step's outcome.

    Args:
        path: A TOML file, or a saved result, which holds one. It runs the Python files that it names.
        out: The folder for the results, in place of the recipe's own.
        overwrite: Whether to replace what an earlier run made with other options or from other files.
        check: Stop before the first step, and return the outcomes of those that are finished.

    Example:
        >>> import tempfile, thinner
        >>> folder = Path(tempfile.mkdtemp())
        >>> code = "from torch.nn import *; net = Sequential(Linear(4, 8), ReLU(), Linear(8, 2))"
        >>> _ = (folder / "tiny.py").write_text(code)
        >>> recipe = 'model = "tiny.py:net"\nshape = [4]\nstep = [{ verb = "prune", ratio = 0.5 }]'
        >>> _ = (folder / "recipe.toml").write_text(recipe)
        >>> [(outcome.step, outcome.report["parameters"]) for outcome in thinner.run(folder / "recipe.toml")]
        [('1-prune', 30)]
    """
    file = Path(path, RECIPE) if os.path.isdir(path) else Path(path)
    forget_changed_modules()
    with seeded(0):  # the recipe's files may draw random numbers as they are imported
        recipe = Recipe.read(file, Path(out) if out else None)
        with locating_errors(file):
            check_writable(recipe.out / "step")
            journal = RecipeJournal(recipe.out)
        outcomes = distributed.broadcast(_finished(recipe, journal))
        pending = [step for step in recipe.steps if step.name not in outcomes]
        replacing = {step.name: overwrite or journal.was_interrupted(step) for step in pending}
        for step in pending:
            with locating_errors(file, step.name):
                _check_targets(step, replacing[step.name])
        _try_inputs(recipe, pending)
        if check:
            return list(outcomes.values())
        for step in pending:
            log.info(f"Step {step.name}")
            work = partial(run_step, step, shlex.join(["thinner", "run", str(file)]), replacing[step.name])
            with locating_errors(file, step.name):
                outcomes[step.name] = journal.record(step, work)
    return [outcomes[step.name] for step in recipe.steps]


def _finished(recipe: Recipe, journal: RecipeJournal) -> dict[str, StepOutcome]:
    """Collect the earlier outcomes that still hold. None does after a model that must be made again."""
    outcomes = {}
    for step in recipe.steps:
        with locating_errors(recipe.file, step.name):
            outcome = journal.finished(step)
        if outcome:
            outcomes[step.name] = outcome
        elif step.verb.makes_model:
            break
    return outcomes


def _check_targets(step: RecipeStep, overwrite: bool) -> None:
    for target in step.targets:
        if target.exists() and not overwrite:
            raise OutputExistsError(
                f"{target} already exists, and does not come from this recipe and its files as they are now. "
                "Choose another place, or ask to overwrite it."
            )
        if step.verb.makes_model:
            store.check_destination(target, overwrite, step.names)
        else:
            check_free(target, overwrite)


def _try_inputs(recipe: Recipe, pending: list[RecipeStep]) -> None:
    """Open each model and try it on its data. A model yet to be made takes what its original takes."""
    opened, origins = cache(ModelSource.open), dict[str, ModelSource]()
    for step in recipe.steps:
        origin = origins.get(step.source.model, step.source)
        origins[str(step.out)] = origin
        if step in pending:
            with locating_errors(recipe.file, step.name):
                arguments_of(step, opened(origin, as_stored=step.packs_weights))
                if step.teacher:
                    opened(step.teacher)


def run_step(step: RecipeStep, command: str, overwrite: bool) -> StepOutcome:
    """Execute a step, and describe its outcome."""
    reports = execute(step, command, overwrite)
    data = [report.model_dump(mode="json") for report in reports]
    saved = [f"Saved in {folder}." for folder in step.targets if step.verb.makes_model]
    text = "\n".join([*map(str, reports), *saved])
    return StepOutcome(
        step=step.name, paths=step.targets, report=data if len(data) > 1 else data[0], text=text
    )
