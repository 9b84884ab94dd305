"""Comparing models whose outputs are picked by a threshold, top-k or NMS.

Two detectors pick different boxes, and a pick has no gradient. So a model's decisions are pinned to the
original's, which pairs their boxes, and the scores that it would have decided on count as an output too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.core.batches import Batch
from thinner.core.nests import walk
from thinner.core.outputs import CANDIDATES, joined
from thinner.core.torch_private import tree_map_only
from thinner.graph import Trace, Value
from thinner.graph.trace import flatten, is_templated

_PICKS = {"index", "index_select", "masked_select", "gather"}
_KEEPS_ROWS = {"cat", "stack", "unbind", "select", "slice", "view", "reshape", "to", "clone"}
_RESCALES = {"clamp", "mul", "div"}
_RANKINGS = {"topk", "sort", "argsort"}
_THRESHOLDS = {"gt", "ge", "__gt__", "__ge__"}


def picks_outputs(trace: Trace) -> bool:
    """Return whether the rows of an output are chosen by their values."""
    return any(value.dtype.is_floating_point and _is_picked(value) for value in trace.outputs)


def _is_picked(value: Value) -> bool:
    if not (op := value.producer):
        return False
    if op.name in _PICKS and any(v.from_data and not v.dtype.is_floating_point for v in op.inputs[1:]):
        return True
    return op.name in _KEEPS_ROWS | _RESCALES and bool(op.inputs) and _is_picked(op.inputs[0])


@dataclass(frozen=True)
class PinnedBatch(Batch):
    """A batch on which any model decides as `original` does, and returns one flat dict for all the images."""

    original: nn.Module = field(kw_only=True, repr=False)

    @classmethod
    def to_match(cls, original: nn.Module, batch: Batch) -> "PinnedBatch":
        """Pin a plain batch to the decisions of `original`."""
        return cls(batch.args, batch.kwargs, batch.labels, original=original)

    @property
    def plain(self) -> Batch:
        return Batch(self.args, self.kwargs, self.labels)

    def feed(self, model: Callable[..., Any]) -> dict[str, Tensor]:
        leader = _Decisions()
        if model is not self.original:
            with torch.no_grad(), leader:
                self.plain.run(self.original)
        with _Decisions(iter(leader.taken)) as decisions:
            output = super().feed(model)
        found = joined(output) if isinstance(output, list) else dict(walk(output))
        seen = {CANDIDATES: decisions.scores, "proposed_boxes": decisions.regions}
        return {name: torch.cat(parts)[None] for name, parts in seen.items() if parts} | found


@dataclass(frozen=True)
class _Decision:
    result: Any
    shape: torch.Size
    """The shape of the values that it was taken on."""
    as_scores: Callable[[Tensor], Tensor] | None
    """The function that turns those values into probabilities, if they are scores."""


class _Decisions(TorchFunctionMode):
    """A mode that notes each call that turns floats into indices or truth values, or repeats given ones."""

    def __init__(self, given: Iterator[_Decision] | None = None) -> None:
        super().__init__()
        self.given = given or iter(())
        self.taken: list[_Decision] = []
        self.scores: list[Tensor] = []
        self.regions: list[Tensor] = []
        """The boxes from which a second stage reads features. No gradient would reach them through it."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, result = getattr(function, "__name__", ""), function(*args, **kwargs or {})
        x = args[0] if args else None
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return result
        if "roi_" in name:
            self.regions.append(args[1][:, -4:])
        if is_templated(name) or all(t.is_floating_point() for t in flatten(result)):
            return result
        given = next(self.given, None)
        if given is None or given.shape != x.shape:
            copied = tree_map_only(Tensor, lambda t: t.detach().clone(), result)
            given = _Decision(copied, x.shape, _as_scores(name, x))
            self.taken.append(given)
        elif isinstance(result, tuple):
            pairs = zip(result, given.result, strict=True)
            result = type(result)([own if own.is_floating_point() else pinned for own, pinned in pairs])
        else:
            result = given.result
        if given.as_scores:
            self.scores.append(given.as_scores(x).flatten())
        return result


def _as_scores(function: str, x: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Return how x becomes probabilities, if it is ranked or meets a threshold and is no size of a box."""
    if function not in _RANKINGS | _THRESHOLDS or not x.numel():
        return None
    if x.min() < 0:
        return torch.sigmoid
    return torch.clone if x.max() <= 1 else None
