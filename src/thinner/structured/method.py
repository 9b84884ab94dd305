"""The two halves of a structured method: options that `compress` can run, and a hook that trains."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from math import ceil
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.calibration.sample import some_of
from thinner.compression.parts import PrunableParts
from thinner.core.batches import Batch
from thinner.core.weights import named_tensors
from thinner.distillation import Distiller
from thinner.distillation.features import Recovery
from thinner.graph import Group
from thinner.graph.layers import Layer
from thinner.registry import Need
from thinner.strategies import Proposal, Strategy, StrategyContext
from thinner.strategies.offer import Offer
from thinner.structured.channels import CandidateUnits, contributions, readers
from thinner.training import Hook, Run

NEEDS: tuple[Need, ...] = ("data", "steps")
_AVERAGED = 128
"""The mean output of the units that go is taken over so many samples."""


class Structured(Strategy):
    """Trains a model so that it can do without some channels. Its fields are its options."""

    ramp: float = Field(default=0.8, gt=0, le=1)
    """The share of the method's steps by which the budget is reached. In the rest, the model settles."""

    def hook(self, channels: CandidateUnits) -> "PruningHook":
        """Build the hook that applies the method to these channels."""
        raise NotImplementedError

    def suits(self, parts: PrunableParts, group: Group) -> bool:
        """Tell whether the method can work on a group. Most need weights that read it."""
        return bool(group.with_role("consumes"))

    def begin(self, offer: Offer, share: float) -> "PruningHook":
        """Build the hook for all the groups on offer that the method can work on."""
        groups = [group for group in offer.whole if self.suits(offer.space.parts, group)]
        return self.hook(CandidateUnits(offer, groups, share))

    def prepare(self, model: nn.Module, protected: Collection[str]) -> None:
        """Make the cut model ready for further training, in place."""

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        hook, sample = self.begin(context.offer, share), context.shrinker.sample
        self.search(context, hook, checkpoint=context.checkpoint, keep_checkpoint=True, channels_last=None)
        return hook.proposal(some_of(sample.fitting, _AVERAGED))

    def search(self, context: StrategyContext, hook: "PruningHook", **options: Any) -> None:
        """Train a copy of the original under the hook, on the loss of recovery."""
        example, outputs = context.shrinker.sample.largest_batch, context.shrinker.outputs
        teacher = Distiller(context.graph.model, example, Recovery(), outputs=outputs)
        context.train(context.trainable_copy(), context.steps, [hook], teacher=teacher, **options)


class PruningHook(Hook):
    """Chooses the units to remove when the ramp ends. They fade out over half of the remaining steps."""

    saved: ClassVar[tuple[str, ...]] = ("removed",)
    """The attributes that a checkpoint holds."""

    def __init__(self, method: Structured, channels: CandidateUnits) -> None:
        self.method, self.channels = method, channels
        self.removed: Tensor | None = None
        self.may_gain_bias: list[Layer] = []
        self.attached = ExitStack()

    def setup(self, run: Run) -> None:
        self.run, self.model, self.tensors = run, run.model, named_tensors(run.model)
        self.ramp_steps = ceil(self.method.ramp * run.steps)
        self.faded_step = (self.ramp_steps + run.steps) // 2

    def scores(self) -> Tensor:
        """Score each unit, comparably across groups. The lowest are removed."""
        raise NotImplementedError

    def choose(self) -> Tensor:
        """Return the mask of the units to remove. The first call fixes it."""
        if self.removed is None:
            self.removed = self.channels.choose(self.scores())
        return self.removed

    def proposal(self, batches: Sequence[Batch]) -> Proposal:
        """Return the cut that the run has prepared, with the mean output of the removed units."""
        channels, removed = self.channels, self.choose()
        found = readers(channels, channels.consumer_slices())
        found = [r for r in found if r.layer.shiftable or r.layer in self.may_gain_bias]
        scores = channels.split((~removed).cpu().float())
        shifts = contributions(self.model, found, removed, batches)
        return Proposal(channels.kept(removed), scores, named_tensors(self.model), shifts)

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.saved}
        return {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in state.items()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if isinstance(getattr(self, name), Tensor) and value is not None:
                getattr(self, name).copy_(value)  # in place, since the scales and the optimizer hold some
            elif isinstance(value, Tensor):
                setattr(self, name, value.to(self.channels.device, copy=True))
            else:
                setattr(self, name, value)

    def finish(self) -> None:
        self.attached.close()

    def __repr__(self) -> str:
        return f"{self.method!r} to {self.channels.share:.6g} of {self.channels.count} units' cost"
