"""The interface of an adaptive method, which gives a model a router and then trains the two together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from thinner.calibration.sample import Sample
from thinner.core.outputs import Outputs
from thinner.distillation import Distiller
from thinner.distillation.distiller import HeldOutScore
from thinner.distillation.features import Recovery
from thinner.dynamic.builder import RouterBuilder
from thinner.nn.routers import router_of
from thinner.nn.routers.base import PendingCall
from thinner.stochastic import st_gumbel
from thinner.training import Hook, Run, Trainer, TrainingSummary
from thinner.training.optimizer import FRESH_RATE, TUNING_RATE
from thinner.training.options import Options

OPEN = 0.85
"""A gate starts with this chance of being open."""
SOFT_WEIGHT = 0.03
"""The factor on a loss between logits, beside the relative error of the last features."""

_RAMP, _SETTLED, _LEAST_NOISE = 0.3, 0.7, 0.05


class AdaptiveMethod(Options):
    """A way to make a model adaptive. The fields are the method's options."""

    skips: ClassVar[bool] = True
    """Whether the method can save any work."""
    needs_steps: ClassVar[bool] = True
    """Whether its router is of no use before training."""

    def attach(self, builder: RouterBuilder) -> None:
        """Give the builder's model a router that leaves its function unchanged, or raise a NoPlaceError."""
        raise NotImplementedError

    def train(self, training: "RouterTraining") -> TrainingSummary:
        """Train the model and its router in place."""
        raise NotImplementedError


@dataclass(frozen=True)
class RouterTraining:
    """The training of a model with a router. The original's outputs stand in for labels."""

    model: nn.Module
    trainer: Trainer
    outputs: Outputs
    rate: float
    """The share of the skippable work that the router should still do."""
    costs: list[int]
    """The MACs of each routed module."""

    @property
    def router(self) -> Any:
        return router_of(self.model)

    @property
    def sample(self) -> Sample:
        """The calibration sample, on the device that trains."""
        assert self.trainer.sample
        return self.trainer.sample

    def distiller(self, method: Any = None) -> Distiller:
        """Make the hook by which the model copies the original, by default its last features and outputs."""
        method = method or Recovery(soft_weight=SOFT_WEIGHT)
        return Distiller(self.trainer.original, self.sample.largest_batch, method, outputs=self.outputs)

    def distill(
        self,
        *hooks: Hook,
        method: Any = None,
        fresh: Iterable[nn.Parameter] = (),
        boldly: bool = False,
    ) -> TrainingSummary:
        """Train the model to copy the original, with dropout off and its own rate for the `fresh` parameters.

        Under `hooks` the last weights are kept, since the first score best only because they skip nothing.
        `boldly` suits a model that must learn to do without whole blocks or channels as gates change slowly.
        """
        trainer, distiller = self.trainer, self.distiller(method)
        own, new = (2 * TUNING_RATE, 3 * TUNING_RATE) if boldly else (TUNING_RATE, FRESH_RATE)
        given = trainer.options.learning_rate
        return trainer.train(
            self.model,
            [distiller, *hooks],
            rate=own * trainer.scale.share,
            rates=dict.fromkeys(fresh, given * new / own if given else new),
            longest=trainer.scale.longest,
            score=None if hooks else HeldOutScore(distiller, self.sample.held_out),
        )


class GateHook(Hook):
    """Replaces a router's hard choices, in training passes, by a relaxation that gradients pass through."""

    def __init__(self, method: Any, training: RouterTraining) -> None:
        self.method, self.training, self.target = method, training, training.rate
        self.router = training.router
        self.seen: dict[int, Tensor] = {}
        """What the latest call of each routed module has left for the loss."""

    def relaxed(self, index: int, call: PendingCall) -> Any:
        """Answer a call of one routed module in a training pass."""
        raise NotImplementedError

    @property
    def active(self) -> bool:
        """Whether the pass that is under way is a training pass."""
        return self.run.listening

    def rate(self, start: float = OPEN) -> float:
        """Return the share of the work to do at this step. It falls to the target early in the run."""
        return self.target + max(start - self.target, 0) * max(1 - self.run.progress / _RAMP, 0)

    @property
    def noise(self) -> float:
        """The scale of the Gumbel noise. It fades, so that the run ends with the gates that will serve."""
        return max(1 - self.run.progress / _SETTLED, _LEAST_NOISE)

    def draw(self, logits: Tensor) -> Tensor:
        """Draw straight-through Gumbel samples over the last axis, at temperature 1 and the current noise."""
        return st_gumbel(logits.float() / self.noise, 1 / self.noise)

    def setup(self, run: Run) -> None:
        self.run = run
        self.router.override = self._answer

    def _answer(self, index: int, call: PendingCall) -> Any:
        return self.relaxed(index, call) if self.active else self.router.run_module(index, call)

    def finish(self) -> None:
        self.router.override = None

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.target}  # it may come from a timing, which does not repeat

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.target = state["target"]

    def __repr__(self) -> str:
        return repr(self.method)


def blend(call: PendingCall, keep: Tensor) -> Any:
    """Run a block on every row, and take its output where `keep` is 1 and skip it where that is 0."""
    y = call.routed.unpack(call())
    keep = keep.to(y.dtype).view(-1, *[1] * (y.ndim - 1))
    return call.routed.pack(call.skipped().to(y.dtype).lerp(y, keep))
