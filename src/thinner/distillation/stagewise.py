"""Recovery that tunes a model block by block, and then whole.

From few samples, a loss at the end of a model says little about its early layers. So at first each stage
learns to give what the original's stage gave, and no gradient passes from one stage into the one before.
"""

from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.torch_private import tree_map_only
from thinner.distillation.distiller import Distiller
from thinner.distillation.features import Recovery
from thinner.distillation.method import PairedBatch
from thinner.distillation.taps import Tap, shared_stages
from thinner.graph import Trace
from thinner.training import Run

_BY_STAGE = 1 / 3
"""The share of the steps in which the stages learn apart."""


class StagewiseRecovery(Recovery):
    """Compares the stages' features at first, and then the last features, which are the last pair."""

    def feature_loss(self, paired: PairedBatch, adapters: nn.ModuleList) -> Tensor:
        by_stage = paired.progress < _BY_STAGE and len(paired.pairs) > 1
        some = slice(-1) if by_stage else slice(-1, None)
        return torch.stack(list(map(self.compare, paired.pairs[some], adapters[some]))).sum()


class StagewiseDistiller(Distiller):
    """Runs `StagewiseRecovery` for a student that has its teacher's modules and positions."""

    def setup(self, run: Run) -> None:
        super().setup(run)

        def detach(module: nn.Module, args: Any, output: Any) -> Any:
            if run.listening and run.progress < _BY_STAGE:
                return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), output)
            return None

        for name in dict.fromkeys(tap.module for tap, _ in self.taps[:-1]):
            self._attached.enter_context(run.model.get_submodule(name).register_forward_hook(detach))

    def _pair_taps(self, ours: Trace, theirs: Trace) -> list[tuple[Tap, Tap]]:
        last = super()._pair_taps(ours, theirs)
        return last and [*((tap, tap) for tap in shared_stages(ours, theirs)), *last]
