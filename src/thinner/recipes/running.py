"""`run`."""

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
from thinner.recipes.code import forget_changed_modules
from thinner.recipes.journal import Journal, Outcome
from thinner.recipes.recipe import Recipe, blaming
from thinner.recipes.step import Step
from thinner.recipes.work import arguments_of, perform
from thinner.sources.opener import Opener

log = logging.getLogger(__name__)


def run(
    path: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    check: bool = False,
) -> list[Outcome]:
    """Check a whole recipe, then do the steps that no earlier run has finished. Returns each step's outcome.

    Args:
        path: A TOML file, or a saved result, which holds one. It runs the Python files that it names.
        out: The folder for the results, in place of the recipe's own.
        overwrite: Whether to replace what an earlier run made with other options or from other files.
        check: Stop before the first step, and return the outcomes of those that are finished.
    """
    file = Path(path, store.RECIPE) if os.path.isdir(path) else Path(path)
    forget_changed_modules()
    with seeded(0):  # the recipe's files may draw random numbers as they are imported
        recipe = Recipe.read(file, Path(out) if out else None)
        with blaming(file):
            check_writable(recipe.out / "step")
            journal = Journal(recipe.out)
        outcomes = distributed.broadcast(_finished(recipe, journal))
        pending = [step for step in recipe.steps if step.name not in outcomes]
        replacing = {step.name: overwrite or journal.was_cut_short(step) for step in pending}
        for step in pending:
            with blaming(file, step.name):
                _check_targets(step, replacing[step.name])
        _try_inputs(recipe, pending)
        for step in () if check else pending:
            log.info(f"Step {step.name}")
            work = partial(perform, step, shlex.join(["thinner", "run", str(file)]), replacing[step.name])
            with blaming(file, step.name):
                outcomes[step.name] = journal.record(step, work)
    return [outcomes[step.name] for step in recipe.steps if step.name in outcomes]


def _finished(recipe: Recipe, journal: Journal) -> dict[str, Outcome]:
    """The outcomes that still hold. None does after a model that must be made again."""
    outcomes = {}
    for step in recipe.steps:
        with blaming(recipe.file, step.name):
            outcome = journal.finished(step)
        if outcome:
            outcomes[step.name] = outcome
        elif step.verb.makes_model:
            break
    return outcomes


def _check_targets(step: Step, overwrite: bool) -> None:
    for target in step.targets:
        if target.exists() and not overwrite:
            raise OutputExistsError(
                f"{target} already exists, and does not come from this recipe and its files as they are now. "
                "Choose another place, or ask to overwrite it."
            )
        (store.check_destination if step.verb.makes_model else check_free)(target, overwrite)


def _try_inputs(recipe: Recipe, pending: list[Step]) -> None:
    """Open each model and try it on its data. A model yet to be made takes what its original takes."""
    opened, origins = cache(Opener.open), dict[str, Opener]()
    for step in recipe.steps:
        origin = origins.get(step.opener.model, step.opener)
        origins[str(step.out)] = origin
        if step in pending:
            with blaming(recipe.file, step.name):
                arguments_of(step, opened(origin))
                if step.teacher:
                    opened(step.teacher)
