"""Cheaper copies of a classifier that answer before it."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt
from torch import Tensor

from thinner.core.errors import ThinnerError
from thinner.distillation.teach import teach
from thinner.dynamic.method import Method, RouterTraining
from thinner.dynamic.site import Site
from thinner.graph.edits.plan import graft, plan_of
from thinner.nn.routers import Cascade, router_of
from thinner.nn.routers.base import NAME
from thinner.nn.routers.exits import MOST_STAGES, doubt
from thinner.registry import register
from thinner.training import TrainingSummary

_USUAL_SHARES = [0.55, 0.72, 0.88]


@register(
    "cascade",
    "dynamic",
    paper="Rapid Object Detection using a Boosted Cascade of Simple Features, Viola 2001",
    needs=("data",),
)
class BoostedCascade(Method):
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

    def attach(self, site: Site) -> None:
        if max(self.only, default=0) >= (classes := site.classes()):
            raise ThinnerError(f"only={self.only} is out of range: the classes are 0 to {classes - 1}.")
        choices = [[share] for share in sorted(self.stages)] or [_USUAL_SHARES]
        copies, shared = list(map(site.shrink, choices)), len(plan_of(site.model).edits)
        site.route(Cascade, [], copies=len(copies), only=self.only)
        for number, copy in enumerate(copies):
            graft(site.model, f"{NAME}.stages.{number}", copy, shared)

    def train(self, course: RouterTraining) -> TrainingSummary:
        stages, options, runs = router_of(course.model).stages, course.options, []
        for number, stage in enumerate(stages):
            steps = max(1, (options.steps + number) // len(stages))
            file = options.checkpoint and Path(f"{options.checkpoint}.{number}")
            own = options.model_copy(update={"steps": steps, "checkpoint": file})
            lesson = stage, course.data, course.sample, replace(course, model=stage, options=own).tuning()
            runs.append(teach(course.distiller(), *lesson, loss=None, train_mode=False))
        totals = {key: sum(getattr(run, key) for run in runs) for key in ("steps", "seconds", "kept_step")}
        return runs[-1].model_copy(update=totals)


def regret(stage: Tensor, model: Tensor, passed: float) -> float:
    """How much less probable the model finds a stage's answers than its own, if this share is passed on."""
    chances = model.float().softmax(1)
    lost = chances.amax(1) - chances.gather(1, stage.argmax(1, keepdim=True))[:, 0]
    return float(lost[doubt(stage).argsort()[: round(len(lost) * (1 - passed))]].sum() / len(lost))
