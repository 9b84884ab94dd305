"""The plan: every structural change to a model, as data that replays without running it."""

import math
from collections.abc import Iterable, Iterator
from itertools import dropwhile
from typing import Annotated, TypeAlias

from pydantic import Field, NonNegativeInt
from torch import nn

from thinner.edits.base import Strict
from thinner.edits.compiled import Compile
from thinner.edits.elastic import Downscale, Switchable
from thinner.edits.growing import Append, Growing
from thinner.edits.heads import MOST_WEIGHTS, NewHead
from thinner.edits.parametrized import Unparametrize
from thinner.edits.primitives import (
    AddBias,
    Configure,
    Delete,
    Drop,
    Factorize,
    FactorizeTable,
    Fold,
    SetShim,
    SetSize,
    Slice,
)
from thinner.edits.routing import Route
from thinner.errors import ThinnerError
from thinner.nn.switch import refuse_elastic

_ATTRIBUTE = "_thinner_plan"

MOST_EDITS, MOST_DEPTH, MOST_GROWTH = 100_000, 64, 32
"""Limits on a saved plan: its edits, the depth of the modules that it replaces, new weights per old one."""
MOST_MODULES = 2**16
"""And on the modules that it adds by copying blocks."""
_TOO_MANY = f"the new layers hold over {MOST_GROWTH} times the original's weights"


class MakeElastic(Switchable):
    """Let a model run as any subnet of a layout, and without the last blocks of its stages."""

    stages: list[list[Drop]]


Edit: TypeAlias = Annotated[
    Slice
    | SetSize
    | SetShim
    | Factorize
    | FactorizeTable
    | Drop
    | NewHead
    | AddBias
    | Fold
    | Unparametrize
    | Delete
    | Configure
    | Compile
    | Growing
    | MakeElastic
    | Downscale
    | Route,
    Field(discriminator="edit"),
]


class Plan(Strict):
    """The edits that lead from an original architecture to a model."""

    original: dict[str, Annotated[list[NonNegativeInt], Field(max_length=64)]]
    """The shape of each of the original's parameters."""
    edits: list[Edit] = Field(default_factory=list)

    def check_limits(self) -> None:
        """Refuse what no real use needs, and what could exhaust a machine that replays it."""
        if len(self.edits) > MOST_EDITS:
            raise ValueError(f"there are {len(self.edits):,} edits, and the limit is {MOST_EDITS:,}")
        factorizations = [edit for edit in self.edits if isinstance(edit, Factorize)]
        growing = [edit for edit in self.edits if isinstance(edit, Growing)]
        if any(getattr(edit, "module", "").count(".") >= MOST_DEPTH for edit in (*factorizations, *growing)):
            raise ValueError(f"modules are nested more than {MOST_DEPTH} deep")
        heads = sum(edit.layer.size for edit in self.edits if isinstance(edit, NewHead))
        if heads > MOST_WEIGHTS:
            raise ValueError(f"the heads hold over {MOST_WEIGHTS:,} weights")
        routed = list(dropwhile(lambda edit: not isinstance(edit, Route), self.edits))
        if any(isinstance(edit, Route | Append) for edit in routed[1:]):  # either would copy the router
            raise ValueError("a router is followed by another, or by a new block")
        made = sum(factor.size for edit in factorizations for factor in edit.factors)
        made += sum(edit.size for edit in self.edits if isinstance(edit, Growing | Compile))
        if made + heads * bool(routed) > self.room:  # a router's own limit follows the model's size
            raise ValueError(_TOO_MANY)

    @property
    def room(self) -> int:
        """How many weights its new layers may hold."""
        return MOST_GROWTH * sum(map(math.prod, self.original.values()))


def plan_of(model: nn.Module) -> Plan:
    """The plan that travels on a model. A model that was never edited has an empty one."""
    if text := vars(model).get(_ATTRIBUTE):
        return Plan.model_validate_json(text)
    return Plan(original=shapes_of(model))


def set_plan(model: nn.Module, plan: Plan) -> None:
    """Put a plan on a model, as text, so that copies and pickles carry it without needing us."""
    vars(model)[_ATTRIBUTE] = plan.model_dump_json()


def apply_edits(model: nn.Module, edits: Iterable[Edit]) -> None:
    """Change a model in place and extend its plan."""
    plan, applied = plan_of(model), []
    for edit in edits:
        refuse_elastic(model)
        edit.apply(model)
        applied.append(edit)
    set_plan(model, Plan(original=plan.original, edits=plan.edits + applied))


def graft(model: nn.Module, name: str, made: nn.Module, shared: int) -> None:
    """Turn the module `name` into a copy of a shrunken model, whose first `shared` edits it has had."""
    apply_edits(model, [_under(name, edit) for edit in plan_of(made).edits[shared:]])
    model.get_submodule(name).load_state_dict(made.state_dict())


def _under(prefix: str, edit: Edit) -> Edit:
    if isinstance(edit, Slice):
        return edit.model_copy(update={"axes": [(f"{prefix}.{name}", axis) for name, axis in edit.axes]})
    paths = {key: value for key, value in edit if key in ("module", "weight", "layer", "norm")}
    return edit.model_copy(update={key: f"{prefix}.{path}".rstrip(".") for key, path in paths.items()})


def within_limits(model: nn.Module, edits: list[Edit], room: int) -> Iterator[Edit]:
    """A saved plan's edits, to be applied one by one, held to the limits that only the model can show."""
    most = len(list(model.modules())) + MOST_MODULES
    for edit in edits:
        if isinstance(edit, FactorizeTable):
            room -= 2 * edit.rank * model.get_parameter(edit.weight).shape[-1]
        if room < 0:
            raise ThinnerError(_TOO_MANY)
        yield edit
        if isinstance(edit, FactorizeTable | Append) and len(list(model.modules())) > most:
            raise ThinnerError(f"the plan adds over {MOST_MODULES:,} modules")


def shapes_of(model: nn.Module) -> dict[str, list[int]]:
    """The shape of each parameter, under each of its names."""
    return {name: list(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
