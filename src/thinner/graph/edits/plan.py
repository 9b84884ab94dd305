"""The plan: every structural change to a model, as data that can be replayed without running the model.

Each change is an edit, with an `apply(model)`. A model carries its plan, and `apply_edits` extends it. To
load a saved model is to replay its plan on the original architecture, and then to put the weights in.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, TypeAlias

from pydantic import Field, NonNegativeInt
from torch import nn

from thinner.core.errors import ThinnerError
from thinner.graph.edits.adaptive import Downscale, MakeElastic, Route
from thinner.graph.edits.base import Strict
from thinner.graph.edits.growing import Growing
from thinner.graph.edits.packed import Pack
from thinner.graph.edits.positions import Positions
from thinner.graph.edits.primitives import Replacing, Resizing, Slice
from thinner.nn.switch import refuse_elastic

_ATTRIBUTE, _SHAPES, _CHANGE = "_thinner_plan", "_thinner_shapes", "_thinner_change"
"""A model carries its plan, the shapes that the last edit left, and any change made outside the plan."""

Edit: TypeAlias = Annotated[
    Resizing | Replacing | Growing | Positions | Pack | MakeElastic | Downscale | Route,
    Field(discriminator="edit"),
]


class Plan(Strict):
    """The edits that lead from an original architecture to a model, in order."""

    original: dict[str, Annotated[list[NonNegativeInt], Field(max_length=64)]]
    """The shape of each of the original's parameters."""
    edits: list[Edit] = Field(default_factory=list)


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
    if planned and (difference := _shape_difference(json.loads(planned), shapes_of(model))):
        name, was, now = difference
        return f"{name!r} was {was} and is {now}"
    return vars(model).get(_CHANGE)


@contextmanager
def by_edits_only(model: nn.Module, transform: str) -> Iterator[None]:
    """Refuse a change that a transform makes meanwhile to a model's shapes, outside its plan."""
    if _SHAPES not in vars(model):
        set_plan(model, plan_of(model))
    earlier = unplanned_change(model)
    yield
    if not earlier and (change := unplanned_change(model)):
        raise ThinnerError(
            f"The transform {transform!r} changed the model's structure by itself, so the result would not "
            f"load: {change}. Make that change with apply_edits."
        )


def apply_edits(model: nn.Module, edits: Iterable[Edit]) -> None:
    """Apply edits to a model in place, and add them to its plan."""
    plan, applied = plan_to_extend(model), []
    for edit in edits:
        refuse_elastic(model)
        edit.apply(model)
        applied.append(edit)
    set_plan(model, Plan(original=plan.original, edits=plan.edits + applied))


def edits_left(plan: Plan, model: nn.Module) -> list[Edit]:
    """Return the plan's edits, without the first ones if the model has had those already."""
    own = plan_of(model)
    if own.original == plan.original and own.edits and own.edits == plan.edits[: len(own.edits)]:
        return plan.edits[len(own.edits) :]
    check_shapes(plan.original, shapes_of(model))
    return plan.edits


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


def check_shapes(saved: dict[str, list[int]], given: dict[str, list[int]]) -> None:
    """Refuse shapes that are not the saved ones."""
    if difference := _shape_difference(saved, given):
        name, was, now = difference
        raise ThinnerError(f"{name!r} was {was} there and is {now} here")


def _shape_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    """Return the first name under which two sets of shapes differ, with the shape in each or "absent"."""
    name = next((name for name in (*first, *second) if first.get(name) != second.get(name)), None)
    return None if name is None else (name, first.get(name, "absent"), second.get(name, "absent"))
