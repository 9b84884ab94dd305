"""Routers that skip residual blocks."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from thinner.nn.routers.base import Router
from thinner.nn.routers.routed import PendingCall, RoutedModule
from thinner.nn.routers.scorer import Scorer


class BlockGates(Router):
    """Before each block, a gate reads its input and gives the log-odds of running it."""

    def __init__(self, model: nn.Module, routed_modules: Sequence[RoutedModule], width: int) -> None:
        super().__init__(model, routed_modules)
        self.gates = nn.ModuleList(Scorer(routed.reads, width, 1) for routed in routed_modules)

    def run_module(self, index: int, call: PendingCall) -> Any:
        return call.only(self.threshold(self.gates[index](call.x, self.mask)[:, 0]))


class BlockPolicy(Router):
    """One policy reads the first block's input and gives the log-odds of running each block."""

    def __init__(self, model: nn.Module, routed_modules: Sequence[RoutedModule], width: int) -> None:
        super().__init__(model, routed_modules)
        self.policy = Scorer(routed_modules[0].reads, width, len(routed_modules))

    def run_module(self, index: int, call: PendingCall) -> Any:
        if not (state := self.state):
            return call()
        if index == 0:
            state.values.update(enumerate(self.threshold(self.policy(call.x, state.mask)).unbind(1)))
        return call.only(state.values[index])
