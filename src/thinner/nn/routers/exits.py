"""Routers that take a cheap look first, and do the costly work only where that leaves doubt.

The look is a head part of the way through the model, a cheaper model, or coarse layers over an image.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.state import clone
from thinner.core.torch_private import tree_leaves, tree_map
from thinner.nn.routers.base import FAR, CallState, PendingCall, RoutedModule, Router, count_of
from thinner.nn.routers.gates import Scorer, zeroed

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


class Capacity(Router):
    """Replaces the routed modules, which are the fine layers, by coarse ones on all but a few tiles.

    The model runs twice: on the coarse map, whose gradient says which tiles matter, and on the refined one.
    """

    fixed_share = True

    def __init__(
        self,
        model: nn.Module,
        routed_modules: Sequence[RoutedModule],
        widths: Sequence[int],
        stride: int,
        grid: int,
        margin: int,
    ) -> None:
        super().__init__(model, routed_modules)
        self.stride, self.grid, self.margin = stride, grid, margin
        inputs, width, outputs = widths
        self.coarse = nn.Sequential()
        for step in [2] * (stride.bit_length() - 1) + [1, 1]:
            conv = nn.Conv2d(inputs, width, 3, step, 1)
            self.coarse.extend([conv, nn.ReLU()])
            nn.init.kaiming_normal_(conv.weight)
            inputs = width
        self.coarse.append(nn.Conv2d(width, outputs, 1))

    def run_model(self, call: PendingCall) -> Any:
        if (density := self.threshold.density) >= 1 or not (state := self.state):
            return call()
        state.values["model"] = call.module
        if density > 0:
            state.values["saliency"] = self._saliency(call, state.values)
        return call()

    def run_module(self, index: int, call: PendingCall) -> Tensor:
        values = self.state.values if self.state else {}
        if "model" not in values:
            return call()
        if index:
            return call.x
        if "saliency" in values:
            return self._refined(call.x, values)
        size = [-(-n // self.stride) for n in call.x.shape[2:]]
        values["coarse"] = coarse = F.adaptive_avg_pool2d(self.coarse(call.x.detach()), (size[0], size[1]))
        if torch.is_grad_enabled():
            coarse.requires_grad_()
        return coarse.clone()  # an in-place op may follow

    def _saliency(self, call: PendingCall, values: dict[Any, Any]) -> Tensor:
        """Return, at each position, the norm of the gradient of the output's entropy by the coarse vector."""
        with torch.inference_mode(False), torch.enable_grad():
            logs = scores_in(Batch(call.args, call.kwargs).run(call.forward)).float().log_softmax(-1)
            return torch.autograd.grad(-(logs.exp() * logs).sum(), values["coarse"])[0].norm(dim=1)

    def _refined(self, x: Tensor, values: dict[Any, Any]) -> Tensor:
        coarse = values["coarse"]
        down, across = (_Tiles(n, self.grid, self.margin, x.device) for n in coarse.shape[2:])
        tiles = down.of[:, None] * across.count + across.of
        saliency = values["saliency"][:, None]
        totals = F.avg_pool2d(saliency, (down.size, across.size), ceil_mode=True).flatten(1)
        chosen = totals.topk(count_of(totals.shape[1], self.threshold.density)).indices
        rows = torch.arange(len(x), device=x.device)[:, None, None]
        ys = down.window(chosen // across.count, self.stride, x.shape[2])[..., :, None]
        xs = across.window(chosen % across.count, self.stride, x.shape[3])[..., None, :]
        patches = x[rows[..., None], :, ys, xs].flatten(0, 1).permute(0, 3, 1, 2).contiguous()
        model = values.pop("model")  # so that the fine layers run as they are
        for routed in self.routed_modules:
            patches = model.get_submodule(routed.module)(patches)
        values["model"] = model
        refined, slot = (chosen[..., None, None] == tiles).max(1)
        fine = patches.unflatten(0, chosen.shape)[rows, slot, :, down.offset[:, None], across.offset]
        values["refined"], values["fine"] = refined, fine.permute(0, 3, 1, 2).to(coarse.dtype)
        return values["fine"].where(refined[:, None], coarse).contiguous()


class _Tiles:
    """One side of the coarse map, cut into tiles. Each has a window, with its margin, that stays inside."""

    def __init__(self, length: int, grid: int, margin: int, device: torch.device) -> None:
        self.size = math.ceil(length / grid)
        self.count, self.span = math.ceil(length / self.size), min(length, self.size + 2 * margin)
        positions = torch.arange(length, device=device)
        self.starts = (positions[:: self.size] - margin).clamp(0, length - self.span)
        self.of = positions // self.size
        self.offset = positions - self.starts[self.of]

    def window(self, tiles: Tensor, stride: int, length: int) -> Tensor:
        """Return the positions of the input that the tiles' windows cover."""
        steps = torch.arange(min(length, self.span * stride), device=tiles.device)
        return (self.starts[tiles][..., None] * stride + steps).clamp(max=length - 1)
