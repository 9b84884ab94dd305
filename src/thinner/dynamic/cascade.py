"""A cascade: cheaper copies of a classifier answer first, and pass on the inputs that they are unsure of."""

import glob
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from thinner.calibration.sample import some_of
from thinner.core.digests import digest_bytes, digest_weights
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import BudgetError, ThinnerError
from thinner.core.outputs import outputs_on
from thinner.dynamic.builder import NoPlaceError, RouterBuilder
from thinner.dynamic.deployment import Deployment
from thinner.dynamic.method import AdaptiveMethod, RouterTraining
from thinner.dynamic.tradeoff import share_for, time_each
from thinner.graph.edits.plan import graft, plan_of
from thinner.graph.saving.manifest import is_saved
from thinner.graph.saving.store import load, save
from thinner.nn.routers.base import NAME
from thinner.nn.routers.exits import MOST_STAGES, Cascade, scores_in, uncertainty
from thinner.registry import register
from thinner.report.result import Result
from thinner.training import TrainingSummary

_USUAL_SHARES = [0.55, 0.72, 0.88]
_COMPARED = 512
"""About how many held-out inputs the copies are compared on."""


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


@dataclass
class CascadeStages:
    """Makes the cheap stages of a cascade with `compress`, which has all of its arguments but a budget.

    `model` is the original with its norms folded.
    Copies are kept beside a `checkpoint` until its training is over, as timing again would give others.
    """

    model: nn.Module
    deployment: Deployment
    compress: Callable[..., list[Result]]
    checkpoint: Path | None
    _kept: list[Path] = field(default_factory=list)

    def costing(self, shares: Sequence[float]) -> nn.Module:
        """Return the best copy that costs about one of these shares of the budget."""
        if not self.checkpoint:
            return self._best(shares)
        request = f"{digest_weights(self.model)} {self.deployment.budget} {shares}"
        folder = Path(f"{self.checkpoint}.{digest_bytes(request, 12)}")
        self._kept.append(folder)
        # Without a checkpoint, nothing shows that a copy was made from this data.
        stages = self.checkpoint.parent.glob(f"{glob.escape(self.checkpoint.name)}.[0-9]*")
        if not broadcast(is_saved(folder) and any(file.is_file() for file in stages)):
            save(self._best(shares), folder, overwrite=True)
        return load(folder, self.model)

    def remove(self) -> None:
        for folder in set(self._kept) if is_main() else ():
            shutil.rmtree(folder)

    def _best(self, shares: Sequence[float]) -> nn.Module:
        """Pick the copy with the least regret, when the rest of the budget pays for the inputs passed on."""
        budget, copies = self._copies(sorted(shares, reverse=True))
        if len(copies) == 1:
            return next(iter(copies.values()))
        batches = some_of(self.deployment.inputs(self.deployment.context.sample.held_out), _COMPARED)
        want, *answers = (
            torch.cat(list(map(scores_in, outputs_on(model, batches))))
            for model in (self.model, *copies.values())
        )
        regrets = [regret(got, want, budget - cost) for cost, got in zip(copies, answers, strict=True)]
        return list(copies.values())[broadcast(regrets.index(min(regrets)))]

    def _copies(self, shares: Sequence[float]) -> tuple[float, dict[float, nn.Module]]:
        """Return the budget, and a copy for each cost that can be reached, as shares of the model's cost.

        As for the whole cascade, a speed that is out of reach is taken to mean MACs.
        """
        deployment, aim = self.deployment, share_for(self.deployment.budget)
        budgets = {"macs": aim}
        if deployment.budget and deployment.budget.name != "macs":
            original, example = deployment.context.original, deployment.context.example
            given, folded = time_each(deployment.runtime, [original, self.model], [example])[:, 0]
            budgets = {"speedup": min(aim * given / folded, 1)} | budgets
        for (name, budget), count in product(budgets.items(), range(len(shares), 0, -1)):
            costs = [budget * share for share in shares[:count]]
            with suppress(BudgetError):
                results = self.compress(**{name: costs if name == "macs" else [1 / cost for cost in costs]})
                return budget, {cost: result.model for cost, result in zip(costs, results, strict=True)}
        raise NoPlaceError(
            f"{deployment.budget} cannot be met by a cascade: its first stage would keep "
            f"{aim * shares[0]:.2g} of the MACs, and no compressed copy of the model is so small.",
            "Ask for less, or use compress.",
        )
