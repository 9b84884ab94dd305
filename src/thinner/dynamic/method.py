"""The shape of a method: it gives a model a router, and then trains the two."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from thinner.calibration.sample import Sample
from thinner.core.outputs import Outputs
from thinner.distillation import Distiller
from thinner.distillation import Method as Recipe
from thinner.distillation.features import Recovery
from thinner.distillation.teach import largest_batch
from thinner.dynamic.site import Site
from thinner.nn.routers import router_of
from thinner.nn.routers.station import Pending
from thinner.stochastic import st_gumbel
from thinner.training import Hook, Run, Soap, TrainingOptions, TrainingSummary, fit
from thinner.training.layout import takes_channels_last
from thinner.training.optimizer import FRESH_RATE, TUNING_RATE
from thinner.training.options import Options
from thinner.training.rate_scale import LearningRateScale

OPEN = 0.85
"""A gate starts with this chance of being open."""
SOFT_WEIGHT = 0.03
"""The factor on a loss between logits, beside the relative error of the last features."""

_RAMP, _SETTLED, _LEAST_NOISE = 0.3, 0.7, 0.05


class Rates(NamedTuple):
    """The learning rates of the model's own weights, and of a router's new ones."""

    own: float
    fresh: float


USUAL = Rates(TUNING_RATE, FRESH_RATE)
BOLD = Rates(2 * TUNING_RATE, 3 * TUNING_RATE)
"""For a model that has to learn to do without whole blocks or channels, under gates that move calmly."""


class Method(Options):
    """A way to make a model adaptive. Its fields are its options."""

    skips: ClassVar[bool] = True
    """Whether it can save any work."""
    needs_steps: ClassVar[bool] = True
    """Whether its router is of no use before training."""

    def attach(self, site: Site) -> None:
        """Give the site's model a router that leaves its function as it is, or raise a NoPlaceError."""
        raise NotImplementedError

    def train(self, course: "RouterTraining") -> TrainingSummary:
        """Train the course's model in place."""
        raise NotImplementedError


@dataclass(frozen=True)
class RouterTraining:
    """The training of a model with a router. The original's outputs stand in for labels."""

    model: nn.Module
    original: nn.Module
    data: Iterable[Any]
    sample: Sample
    outputs: Outputs
    options: TrainingOptions
    rate: float
    """The share of the work that the router could skip which it should leave to be done."""
    costs: list[int]
    """The MACs of each station."""

    def distiller(self, recipe: Recipe | None = None) -> Distiller:
        """The hook that makes a model copy the original."""
        recipe = recipe or Recovery(soft_weight=SOFT_WEIGHT)
        return Distiller(self.original, largest_batch(self.sample), recipe, outputs=self.outputs)

    def teach(
        self,
        *hooks: Hook,
        recipe: Recipe | None = None,
        fresh: Sequence[nn.Parameter] = (),
        rates: Rates = USUAL,
    ) -> TrainingSummary:
        """Run the shared loop, with dropout off. The last weights stand, as the first skip nothing."""
        hooks = self.distiller(recipe), *hooks
        unseen = self.sample.unseen
        return fit(
            self.model,
            self.data,
            self.tuning(fresh, rates),
            hooks=hooks,
            loss=None,
            held_out=unseen,
            train_mode=False,
            origin=self.original,
        )

    def tuning(self, fresh: Sequence[nn.Parameter] = (), rates: Rates = USUAL) -> TrainingOptions:
        """The options, with what suits a trained model where the caller has set nothing."""
        example = self.sample.example
        stride = LearningRateScale.of(self.original, self.data, example)
        if given := self.options.learning_rate:
            rates = Rates(given, given * rates.fresh / rates.own)
        else:
            rates = rates._replace(own=rates.own * stride.share)
        defaults = {
            "optimizer": partial(_optimizer, rates, stride.longest, set(fresh)),
            "channels_last": all(takes_channels_last(m, example) for m in (self.model, self.original)),
        }
        unset = {name: value for name, value in defaults.items() if getattr(self.options, name) is None}
        return self.options.model_copy(update=unset)


def _optimizer(rates: Rates, longest: int, fresh: set[nn.Parameter], parameters: list[nn.Parameter]) -> Soap:
    own, new = ([p for p in parameters if (p in fresh) == is_new] for is_new in (False, True))
    return Soap([{"params": own, "lr": rates.own}, {"params": new, "lr": rates.fresh}], longest=longest)


class GateHook(Hook):
    """Takes a router's place in training passes, with a form of it that gradients pass through."""

    def __init__(self, method: Any, course: RouterTraining) -> None:
        self.method, self.course, self.target = method, course, course.rate
        self.router = router_of(course.model)
        self.seen: dict[int, Tensor] = {}
        """What each station's latest visit has left for the loss."""

    def relaxed(self, index: int, call: Pending) -> Any:
        """Answer a call of one station."""
        return self.router.visit(index, call)

    @property
    def active(self) -> bool:
        """Whether the pass that is under way is a training pass."""
        return self.run.listening

    def rate(self, start: float = OPEN) -> float:
        """The share of the work to do by now. It falls to the target early in the run."""
        return self.target + max(start - self.target, 0) * max(1 - self.run.progress / _RAMP, 0)

    @property
    def noise(self) -> float:
        """The scale of the Gumbel noise. It fades, so that the run ends with the gates that will serve."""
        return max(1 - self.run.progress / _SETTLED, _LEAST_NOISE)

    def draw(self, logits: Tensor) -> Tensor:
        """`st-gumbel` over the last axis, at temperature 1 and with the noise of the moment."""
        return st_gumbel(logits.float() / self.noise, 1 / self.noise)

    def setup(self, run: Run) -> None:
        self.run = run
        self.router.tutor = lambda index, call: (self.relaxed if self.active else self.router.visit)(
            index, call
        )

    def finish(self) -> None:
        self.router.tutor = None

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.target}  # it may come from a timing, which does not repeat

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.target = state["target"]

    def __repr__(self) -> str:
        return repr(self.method)


def blend(call: Pending, keep: Tensor) -> Any:
    """Run a block on every row, and take its output where `keep` is 1 and skip it where that is 0."""
    y = call.station.unpack(call())
    keep = keep.to(y.dtype).view(-1, *[1] * (y.ndim - 1))
    return call.station.pack(call.skipped().to(y.dtype).lerp(y, keep))
