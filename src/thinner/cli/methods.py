"""The command `thinner methods`, which prints the registry of published methods."""

from typing import Annotated, Any

import typer
from rich.table import Column, Table
from rich.text import Text

from thinner import registry
from thinner.cli.command import CommandOutput


def methods(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A method's id.")] = None,
) -> CommandOutput:
    """List the methods, or describe one."""
    if id:
        method = registry.lookup(id)
        needs = ", ".join(method.needs) or "nothing but the model"
        heading = f"{method.id} ({method.kind})\n{method.paper}\nNeeds: {needs}\n"
        return CommandOutput(
            _describe(method) | {"description": method.description}, [heading, method.description]
        )
    table = Table(Column("id", no_wrap=True), Column("kind", no_wrap=True), "what it does", box=None)
    for method in registry.methods():
        table.add_row(*map(Text, (method.id, method.kind, method.summary)))
    return CommandOutput([_describe(method) for method in registry.methods()], [table])


def _describe(method: registry.Method) -> dict[str, Any]:
    return {name: getattr(method, name) for name in ("id", "kind", "summary", "needs", "paper")}
