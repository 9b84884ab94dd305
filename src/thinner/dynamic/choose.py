"""Choosing a method, and proving that its router leaves the model working."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, brief
from thinner.core.outputs import are_close, outputs_on, same_outputs, walk
from thinner.dynamic.aig import InferenceGraph
from thinner.dynamic.cascade import BoostedCascade
from thinner.dynamic.exit_points import exit_stations
from thinner.dynamic.exits import MultiExit, reads_tokens
from thinner.dynamic.method import Method
from thinner.dynamic.site import NoPlaceError, Site
from thinner.dynamic.threshold import with_setting
from thinner.nn.routers import router_of
from thinner.registry import lookup, methods


def read_method(method: str | Method | None, options: Mapping[str, Any] | None, steps: int) -> Method | None:
    """The method of that id, with these options. None leaves the choice to `attach`."""
    if method is None and options:
        raise ThinnerError("options belong to one method. Name it, as in method='aig'.")
    if method is None:
        return None if steps else BoostedCascade()
    if not isinstance(method, Method):
        method = lookup(method, "dynamic").implementation()
    if method.needs_steps and not steps:
        raise ThinnerError(
            f"method={id_of(method)!r} has to be trained. Pass steps=, such as 800, or choose 'cascade'."
        )
    return type(method)(**dict(method) | dict(options or {}))


def id_of(method: Method) -> str:
    """Its name in the catalogue."""
    kind = type(method)
    return next((entry.id for entry in methods("dynamic") if entry.implementation is kind), kind.__name__)


def attach(method: Method | None, site: Site, original: nn.Module) -> Method:
    """Give the site's model a router: the method's, or else that of the first usual one that fits."""
    reasons = []
    for candidate in [method] if method else _usual(site):
        try:
            candidate.attach(site)
        except NoPlaceError as error:
            reasons.append(error)
        else:
            _verify(site, original, id_of(candidate))
            return candidate
    if method:
        raise reasons[0]
    raise NoPlaceError(" ".join(dict.fromkeys(reason.args[0] for reason in reasons)))


def _usual(site: Site) -> list[Method]:
    """The best first. A model with neither a block nor a place for an exit is too shallow for a cascade."""
    exits, others = [MultiExit()], [*[BoostedCascade()] * _is_deep(site), InferenceGraph()]
    return [*exits, *others] if reads_tokens(site.batch) else [*others, *exits]


def _is_deep(site: Site) -> bool:
    with suppress(NoPlaceError):
        return bool(site.residual or exit_stations(site, 1))
    return False


def _verify(site: Site, original: nn.Module, name: str) -> None:
    """The model must be the original while all runs, also in a row whose neighbours skip, and run on less."""
    batches = [*site.graph.batches, site.batch.rows([0, -1, 0])]
    want = outputs_on(original, batches)
    try:
        outputs_on(with_setting(site.model, 1), batches)
        sound = same_outputs(outputs_on(site.model, batches), want) and _spares_first_row(
            site.model, batches[-1], want[-1]
        )
        why = "its output changes"
    except Exception as error:
        sound, why = False, brief(error)
    if not sound:
        raise ThinnerError(
            f"The model's code does not work with method={name!r} ({why}). Choose another, or use compress."
        )


def _spares_first_row(model: nn.Module, batch: Batch, want: Any) -> bool:
    def all_but_second(module: nn.Module, args: Any, runs: Tensor) -> Tensor:
        return runs.index_fill(0, torch.arange(len(runs), device=runs.device)[1:2], False)

    with router_of(model).threshold.register_forward_hook(all_but_second):
        got = dict(walk(outputs_on(model, [batch])[0]))
    return all(are_close(got[name][:1], tensor[:1]) for name, tensor in walk(want) if tensor.ndim)
