"""The router that runs the costly layers only on the parts of an image that matter most."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.nn.routers.base import Router, count_of
from thinner.nn.routers.exits import scores_in
from thinner.nn.routers.routed import PendingCall, RoutedModule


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
        totals = F.avg_pool2d(values["saliency"][:, None], (down.size, across.size), ceil_mode=True).flatten(
            1
        )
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
