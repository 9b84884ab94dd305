"""Choosing the method of `make_adaptive`, and verifying that its router leaves the model working."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, brief
from thinner.core.nests import walk
from thinner.core.outputs import are_close, outputs_on, same_outputs
from thinner.dynamic.aig import InferenceGraph
from thinner.dynamic.builder import NoPlaceError, RouterBuilder
from thinner.dynamic.cascade import BoostedCascade
from thinner.dynamic.exits import MultiExit, exit_modules, reads_tokens
from thinner.dynamic.method import AdaptiveMethod
from thinner.dynamic.threshold import with_setting
from thinner.nn.routers import router_of
from thinner.registry import id_of, make_method


def read_method(
    method: str | AdaptiveMethod | None, options: Mapping[str, Any] | None, steps: int
) -> AdaptiveMethod | None:
    """Return the method that the caller named, or None to leave the choice to `attach`."""
    if method is None and options:
        raise ThinnerError("options belong to one method. Name it, as in method='aig'.")
    if method is None:
        return None if steps else BoostedCascade()
    method = make_method(method, AdaptiveMethod, "dynamic", options=options)
    if method.needs_steps and not steps:
        raise ThinnerError(
            f"method={id_of(method)!r} has to be trained. Pass steps=, such as 800, or choose 'cascade'."
        )
    return method


def attach(method: AdaptiveMethod | None, builder: RouterBuilder, original: nn.Module) -> AdaptiveMethod:
    """Give the model the method's router, or else that of the first default method that fits it."""
    reasons = []
    for candidate in [method] if method else _default_methods(builder):
        try:
            candidate.attach(builder)
        except NoPlaceError as error:
            reasons.append(error)
        else:
            _verify(builder, original, id_of(candidate))
            return candidate
    if method:
        raise reasons[0]
    raise NoPlaceError(" ".join(dict.fromkeys(reason.args[0] for reason in reasons)))


def _default_methods(builder: RouterBuilder) -> list[AdaptiveMethod]:
    """List the default methods, the best first. A model with no block and no exit gets no cascade."""
    exits = [MultiExit()]
    others = [BoostedCascade(), InferenceGraph()] if _is_deep(builder) else [InferenceGraph()]
    return [*exits, *others] if reads_tokens(builder.batch) else [*others, *exits]


def _is_deep(builder: RouterBuilder) -> bool:
    with suppress(NoPlaceError):
        return bool(builder.residual or exit_modules(builder, 1))
    return False


def _verify(builder: RouterBuilder, original: nn.Module, name: str) -> None:
    """Check that the model runs with all skipped, and equals the original in every row that skips nothing."""
    batches = [*builder.graph.batches, builder.batch.rows([0, -1, 0])]
    want = outputs_on(original, batches)
    try:
        outputs_on(with_setting(builder.model, 1), batches)
        sound = same_outputs(outputs_on(builder.model, batches), want) and _spares_first_row(
            builder.model, batches[-1], want[-1]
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
