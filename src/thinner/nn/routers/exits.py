"""Answering early: from a head part of the way through the model, or from a cheaper model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.state import clone
from thinner.core.torch_private import tree_leaves, tree_map
from thinner.nn.routers.base import FAR, Router, Trip
from thinner.nn.routers.reader import Reader, zeroed
from thinner.nn.routers.station import Pending, Station

MOST_STAGES = 4


def doubt(logits: Tensor) -> Tensor:
    """Minus the log of the highest probability."""
    return -logits.float().log_softmax(-1).amax(-1)


def scores_in(output: Any) -> Tensor:
    """The class scores in a classifier's output."""
    return next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.ndim == 2)


class Exits(Router):
    """A head reads the output of some stations. A row that a head is sure of skips all later ones.

    The last station, which gives the class scores, hands on the head's in their place. So the model's own
    code builds its usual output.
    """

    def __init__(self, model: nn.Module, stations: Sequence[Station], width: int, classes: int) -> None:
        super().__init__(model, stations)
        self.places = [index for index, station in enumerate(stations) if station.reads]
        self.heads: Any = nn.ModuleList(Reader(stations[at].reads, width, classes) for at in self.places)
        self.relays = nn.ModuleList(zeroed(nn.Linear(classes, classes, bias=False)) for _ in self.places[1:])

    def answer(self, number: int, pooled: Tensor, earlier: Tensor | None) -> Tensor:
        """A head's logits, which build on those of the head before it."""
        logits = self.heads[number].score(pooled)
        return logits if earlier is None else logits + self.relays[number - 1](earlier.detach())

    def visit(self, index: int, call: Pending) -> Any:
        if not (trip := self.trip):
            return call()
        going = trip.notes.get("going")
        output = call() if going is None else call.only(going)
        if call.station.reads:
            self._ask(self.places.index(index), call.station.unpack(output), trip)
        elif index == len(self.stations) - 1 and going is not None:
            return output.where(going[:, None], trip.notes["logits"].to(output.dtype))
        return output

    def _ask(self, number: int, y: Tensor, trip: Trip) -> None:
        notes, pool, mask = trip.notes, self.heads[number].pool, trip.mask
        going = notes.get("going")
        if going is None or going.all():
            notes["logits"] = self.answer(number, pool(y, mask), notes.get("logits"))
            notes["going"] = self.threshold(doubt(notes["logits"]))
        elif going.any():
            pooled = pool(y[going], None if mask is None else mask[going])
            logits = self.answer(number, pooled, notes["logits"][going])
            notes["logits"] = notes["logits"].index_put((going,), logits)
            notes["going"] = going.index_put((going,), self.threshold(doubt(logits)))


class Cascade(Router):
    """Cheaper copies of the model run first, and pass on only the rows that they are unsure of.

    With `only`, no other class may be a copy's last word.
    """

    def __init__(
        self, model: nn.Module, stations: Sequence[Station], copies: int, only: Sequence[int] = ()
    ) -> None:
        super().__init__(model, stations)
        if copies > MOST_STAGES:
            raise ValueError(f"a cascade has at most {MOST_STAGES} stages before the model")
        self.stages = nn.ModuleList(clone(model) for _ in range(copies))
        self.only = list(only)

    def run(self, call: Pending, level: int = 0) -> Any:
        if level == len(self.stages):
            return call()
        output = Batch(call.args, call.kwargs).run(self.stages[level])
        if not all(leaf.ndim for leaf in tree_leaves(output) if isinstance(leaf, Tensor)):
            raise ThinnerError("A cascade cannot return a loss for the whole batch. Call it without labels.")
        going = self.threshold(self._doubt(scores_in(output)))
        if not going.any():
            return output

        def merged(ours: Any, later: Any) -> Any:
            if not isinstance(ours, Tensor):
                return ours
            return ours.index_put((going,), later) if ours.shape[1:] == later.shape[1:] else None

        return tree_map(merged, output, self.run(call.rows(going), level + 1))

    def _doubt(self, logits: Tensor) -> Tensor:
        if not self.only:
            return doubt(logits)
        allowed = torch.isin(logits.argmax(-1), torch.tensor(self.only, device=logits.device))
        return doubt(logits).where(allowed, 2 * FAR)
