"""Routers that answer early: from a head part of the way through the model, or from a cheaper model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.state import clone
from thinner.core.torch_private import tree_leaves, tree_map
from thinner.nn.routers.base import FAR, CallState, Router
from thinner.nn.routers.routed import PendingCall, RoutedModule
from thinner.nn.routers.scorer import Scorer, zeroed

MOST_STAGES = 4


def uncertainty(logits: Tensor) -> Tensor:
    """Return minus the log of each row's highest probability."""
    return -logits.float().log_softmax(-1).amax(-1)


def scores_in(output: Any) -> Tensor:
    """Return the class scores in a classifier's output."""
    return next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.ndim == 2)


class Exits(Router):
    """A head reads the output of some routed modules. A row that a head is sure of skips the rest.

    The last module, which gives the class scores, hands on the head's in their place. So the model's own
    code builds its usual output.
    """

    def __init__(
        self, model: nn.Module, routed_modules: Sequence[RoutedModule], width: int, classes: int
    ) -> None:
        super().__init__(model, routed_modules)
        self.places = [index for index, routed in enumerate(routed_modules) if routed.reads]
        self.heads: Any = nn.ModuleList(
            Scorer(routed_modules[at].reads, width, classes) for at in self.places
        )
        self.relays = nn.ModuleList(zeroed(nn.Linear(classes, classes, bias=False)) for _ in self.places[1:])

    def answer(self, number: int, pooled: Tensor, earlier: Tensor | None) -> Tensor:
        """Return a head's logits, which build on those of the head before it."""
        logits = self.heads[number].score(pooled)
        return logits if earlier is None else logits + self.relays[number - 1](earlier.detach())

    def run_module(self, index: int, call: PendingCall) -> Any:
        if not (state := self.state):
            return call()
        undecided = state.values.get("undecided")
        output = call() if undecided is None else call.only(undecided)
        if call.routed.reads:
            self._ask(self.places.index(index), call.routed.unpack(output), state)
        elif index == len(self.routed_modules) - 1 and undecided is not None:
            return output.where(undecided[:, None], state.values["logits"].to(output.dtype))
        return output

    def _ask(self, number: int, y: Tensor, state: CallState) -> None:
        values, pool, mask = state.values, self.heads[number].pool, state.mask
        undecided = values.get("undecided")
        if undecided is None or undecided.all():
            values["logits"] = self.answer(number, pool(y, mask), values.get("logits"))
            values["undecided"] = self.threshold(uncertainty(values["logits"]))
        elif undecided.any():
            pooled = pool(y[undecided], None if mask is None else mask[undecided])
            logits = self.answer(number, pooled, values["logits"][undecided])
            values["logits"] = values["logits"].index_put((undecided,), logits)
            values["undecided"] = undecided.index_put((undecided,), self.threshold(uncertainty(logits)))


class Cascade(Router):
    """Cheaper copies of the model run first, and pass on only the rows that they are unsure of.

    With `only`, a copy may answer with those classes and no others.
    """

    def __init__(
        self, model: nn.Module, routed_modules: Sequence[RoutedModule], copies: int, only: Sequence[int] = ()
    ) -> None:
        super().__init__(model, routed_modules)
        if copies > MOST_STAGES:
            raise ValueError(f"a cascade has at most {MOST_STAGES} stages before the model")
        self.stages = nn.ModuleList(clone(model) for _ in range(copies))
        self.only = list(only)

    def run_model(self, call: PendingCall, level: int = 0) -> Any:
        if level == len(self.stages):
            return call()
        output = Batch(call.args, call.kwargs).run(self.stages[level])
        if not all(leaf.ndim for leaf in tree_leaves(output) if isinstance(leaf, Tensor)):
            raise ThinnerError("A cascade cannot return a loss for the whole batch. Call it without labels.")
        undecided = self.threshold(self._uncertainty(scores_in(output)))
        if not undecided.any():
            return output

        def merged(ours: Any, later: Any) -> Any:
            if not isinstance(ours, Tensor):
                return ours
            return ours.index_put((undecided,), later) if ours.shape[1:] == later.shape[1:] else None

        return tree_map(merged, output, self.run_model(call.rows(undecided), level + 1))

    def _uncertainty(self, logits: Tensor) -> Tensor:
        if not self.only:
            return uncertainty(logits)
        allowed = torch.isin(logits.argmax(-1), torch.tensor(self.only, device=logits.device))
        return uncertainty(logits).where(allowed, 2 * FAR)
