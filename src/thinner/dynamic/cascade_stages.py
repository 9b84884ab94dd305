"""The compressed copies of a model that answer before it in a cascade."""

import glob
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import torch
from torch import nn

from thinner.calibration.sample import some_of
from thinner.core.digests import digest_bytes, digest_weights
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import BudgetError
from thinner.core.outputs import outputs_on
from thinner.dynamic.builder import NoPlaceError
from thinner.dynamic.cascade import regret
from thinner.dynamic.deployment import Deployment
from thinner.dynamic.tradeoff import share_for, time_each
from thinner.graph.saving.manifest import is_saved
from thinner.graph.saving.store import load, save
from thinner.nn.routers.exits import scores_in
from thinner.report.result import Result

_COMPARED = 512
"""About how many held-out inputs the copies are compared on."""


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
        """Delete the copies that were kept."""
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
