"""A cascade: cheaper copies of a classifier answer first, and pass on the inputs that they are unsure of."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt
from torch import Tensor

from thinner.core.errors import ThinnerError
from thinner.dynamic.builder import RouterBuilder
from thinner.dynamic.method import AdaptiveMethod, RouterTraining
from thinner.graph.edits.plan import graft, plan_of
from thinner.nn.routers.base import NAME
from thinner.nn.routers.exits import MOST_STAGES, Cascade, uncertainty
from thinner.registry import register
from thinner.training import TrainingSummary

_USUAL_SHARES = [0.55, 0.72, 0.88]


@register(
    "cascade",
    "dynamic",
    paper="Rapid Object Detection using a Boosted Cascade of Simple Features, Viola 2001",
    needs=("data",),
)
class BoostedCascade(AdaptiveMethod):
    """Cheap classifiers run first and pass on only what they are unsure of. The last is the model, unchanged.

    The mean cost is the sum of each stage's cost times the chance of reaching it. Here a stage is what
    `compress` makes of the model, trained to copy it if there are steps, and one threshold on confidence
    serves all. In the paper only rejections leave early: name their class in `only` for that.
    """

    stages: list[Annotated[float, Field(gt=0, lt=1)]] = Field(default=[], max_length=MOST_STAGES)
    """Each cheap stage's cost, as a share of the budget. By default there is one, the best of three sizes."""
    only: list[NonNegativeInt] = Field(default=[])
    """The classes that may be answered early. By default, all."""

    needs_steps: ClassVar[bool] = False

    def attach(self, builder: RouterBuilder) -> None:
        if max(self.only, default=0) >= (classes := builder.classes()):
            raise ThinnerError(f"only={self.only} is out of range: the classes are 0 to {classes - 1}.")
        choices = [[share] for share in sorted(self.stages)] or [_USUAL_SHARES]
        copies, shared = list(map(builder.shrink, choices)), len(plan_of(builder.model).edits)
        builder.route(Cascade, [], copies=len(copies), only=self.only)
        for number, copy in enumerate(copies):
            graft(builder.model, f"{NAME}.stages.{number}", copy, shared)

    def train(self, training: RouterTraining) -> TrainingSummary:
        stages, options, runs = training.router.stages, training.trainer.options, []
        for number, stage in enumerate(stages):
            steps = max(1, (options.steps + number) // len(stages))
            file = options.checkpoint and Path(f"{options.checkpoint}.{number}")
            trainer = training.trainer.with_options(steps=steps, checkpoint=file)
            runs.append(replace(training, model=stage, trainer=trainer).distill())
        totals = {key: sum(getattr(run, key) for run in runs) for key in ("steps", "seconds", "kept_step")}
        return runs[-1].model_copy(update=totals)


def regret(stage: Tensor, model: Tensor, passed: float) -> float:
    """Estimate how much less probable the model finds a stage's answers than its own.

    `stage` and `model` are logits, and the least certain share `passed` of the inputs goes on to the model.
    """
    chances = model.float().softmax(1)
    lost = chances.amax(1) - chances.gather(1, stage.argmax(1, keepdim=True))[:, 0]
    return float(lost[uncertainty(stage).argsort()[: round(len(lost) * (1 - passed))]].sum() / len(lost))
