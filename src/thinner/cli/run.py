"""The command `thinner run`, which runs a recipe."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import thinner
from thinner.cli.command import CommandOutput
from thinner.cli.options import OUT_FLAGS


def run(
    recipe: Annotated[Path, Argument(metavar="RECIPE", help="A TOML file, or a saved result to make again.")],
    out: Annotated[Path | None, Option(*OUT_FLAGS, help="The folder to write, if not the recipe's.")] = None,
    check: Annotated[bool, Option("--check", help="Check the recipe and its files, and do no step.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace results whose options or files have changed.")
    ] = False,
) -> CommandOutput:
    """Do the steps of a recipe, or those that an earlier run left undone."""
    outcomes = thinner.run(recipe, out=out, overwrite=overwrite, check=check)
    shown = [f"{recipe} is ready to run."] if check else [f"{outcome}\n" for outcome in outcomes]
    return CommandOutput([outcome.to_dict() for outcome in outcomes], shown)
