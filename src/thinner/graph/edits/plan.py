"""The plan: every structural change to a model, as data that can be replayed without running the model.

Each change is an edit, with an `apply(model)`. A model carries its plan, and `apply_edits` extends it. To
load a saved model is to replay its plan on the original architecture, and then to put the weights in.
"""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import dropwhile
from typing import Annotated, Any, TypeAlias

from pydantic import Field, NonNegativeInt
from torch import nn

from thinner.graph.edits.base import Strict
from thinner.graph.edits.elastic import Downscale, MakeElastic
from thinner.graph.edits.growing import Append, Growing
from thinner.graph.edits.parametrized import Unparametrize
from thinner.graph.edits.primitives import (
    MOST_WEIGHTS,
    AddBias,
    Compile,
    Configure,
    Delete,
    Drop,
    Factorize,
    FactorizeTable,
    Fold,
    NewHead,
    SetShim,
    SetSize,
    Slice,
)
from thinner.graph.edits.routing import Route
from thinner.nn.switch import refuse_elastic

_ATTRIBUTE, _SHAPES, _CHANGE = "_thinner_plan", "_thinner_shapes", "_thinner_change"
"""A model carries its plan, the shapes that the last edit left, and any change made outside the plan."""

MOST_EDITS, MOST_DEPTH, MOST_GROWTH = 100_000, 64, 32
"""Limits on a saved plan: its edits, the depth of the modules that it replaces, new weights per old one."""
TOO_MANY = f"the new layers hold over {MOST_GROWTH} times the original's weights"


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
    """The edits that lead from an original architecture to a model, in order."""

    original: dict[str, Annotated[list[NonNegativeInt], Field(max_length=64)]]
    """The shape of each of the original's parameters."""
    edits: list[Edit] = Field(default_factory=list)

    def check_limits(self) -> None:
        """Refuse what no real use needs, and what could exhaust a machine that replays it."""
        check_edit_count(len(self.edits))
        nesting = [edit for edit in self.edits if isinstance(edit, Factorize | FactorizeTable | Growing)]
        names = (
            edit.weight if isinstance(edit, FactorizeTable) else getattr(edit, "module", "")
            for edit in nesting
        )
        if any(name.count(".") >= MOST_DEPTH for name in names):
            raise ValueError(f"modules are nested more than {MOST_DEPTH} deep")
        heads = sum(edit.layer.size for edit in self.edits if isinstance(edit, NewHead))
        if heads > MOST_WEIGHTS:
            raise ValueError(f"the heads hold over {MOST_WEIGHTS:,} weights")
        routed = list(dropwhile(lambda edit: not isinstance(edit, Route), self.edits))
        if any(isinstance(edit, Route | Append) for edit in routed[1:]):  # either would copy the router
            raise ValueError("a router is followed by another, or by a new block")
        if (
            self.added_weights + (heads if routed else 0) > self.most_added_weights
        ):  # a cascade would copy the heads
            raise ValueError(TOO_MANY)

    @property
    def added_weights(self) -> int:
        """The number of weights that the edits state that they add."""
        factors = [factor for edit in self.edits if isinstance(edit, Factorize) for factor in edit.factors]
        others = [edit for edit in self.edits if isinstance(edit, Growing | Compile)]
        return sum(factor.size for factor in factors) + sum(edit.size for edit in others)

    @property
    def most_added_weights(self) -> int:
        """The number of weights that the new layers may hold."""
        return MOST_GROWTH * sum(map(math.prod, self.original.values()))


def check_edit_count(count: int) -> None:
    """Raise a ValueError if a plan cannot have so many edits."""
    if count > MOST_EDITS:
        raise ValueError(f"there are {count:,} edits, and the limit is {MOST_EDITS:,}")


def plan_of(model: nn.Module) -> Plan:
    """Return the plan that a model carries. A model that was never edited has an empty one."""
    if text := vars(model).get(_ATTRIBUTE):
        return Plan.model_validate_json(text)
    return Plan(original=shapes_of(model))


def set_plan(model: nn.Module, plan: Plan) -> None:
    """Put a plan on a model, as text, so that copies and pickles carry it without needing thinner."""
    vars(model)[_ATTRIBUTE] = plan.model_dump_json()
    vars(model)[_SHAPES] = json.dumps(shapes_of(model))


def plan_to_extend(model: nn.Module) -> Plan:
    """Return the plan of a model that is about to be edited, first noting any change made outside it."""
    if change := unplanned_change(model):
        vars(model)[_CHANGE] = change
    return plan_of(model)


def unplanned_change(model: nn.Module) -> str | None:
    """Say how an edited model's parameters differ from those that its plan builds, if they do."""
    planned = vars(model).get(_SHAPES)
    if planned and (difference := shape_difference(json.loads(planned), shapes_of(model))):
        name, was, now = difference
        return f"{name!r} was {was} and is {now}"
    return vars(model).get(_CHANGE)


def apply_edits(model: nn.Module, edits: Iterable[Edit]) -> None:
    """Apply edits to a model in place, and add them to its plan."""
    plan, applied = plan_to_extend(model), []
    for edit in edits:
        refuse_elastic(model)
        edit.apply(model)
        applied.append(edit)
    set_plan(model, Plan(original=plan.original, edits=plan.edits + applied))


def graft(model: nn.Module, name: str, made: nn.Module, shared: int) -> None:
    """Turn the submodule `name` into a copy of the model `made`, whose first `shared` edits it has had."""
    apply_edits(model, [_under(name, edit) for edit in plan_of(made).edits[shared:]])
    model.get_submodule(name).load_state_dict(made.state_dict())


def _under(prefix: str, edit: Edit) -> Edit:
    """Return an edit with its paths moved under the submodule `prefix`."""
    if isinstance(edit, Slice):
        return edit.model_copy(update={"axes": [(f"{prefix}.{name}", axis) for name, axis in edit.axes]})
    paths = {key: value for key, value in edit if key in ("module", "weight", "layer", "norm")}
    return edit.model_copy(update={key: f"{prefix}.{path}".rstrip(".") for key, path in paths.items()})


def shapes_of(model: nn.Module) -> dict[str, list[int]]:
    """Return the shape of each parameter, under each of its names."""
    return {name: list(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}


def shape_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    """Return the first name under which two sets of shapes differ, with the shape in each or "absent"."""
    name = next((name for name in (*first, *second) if first.get(name) != second.get(name)), None)
    return None if name is None else (name, first.get(name, "absent"), second.get(name, "absent"))
