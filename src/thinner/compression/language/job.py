"""One run of `compress` for a runtime that reads packed weights: its checks and its stages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from thinner.compression.budget import Budget
from thinner.compression.language.design import Cuts, Design
from thinner.compression.language.limits import check_room
from thinner.compression.language.lockstep import Lockstep
from thinner.compression.language.planner import Planner, Space
from thinner.compression.language.reporting import Reporter
from thinner.compression.language.result import PackedResult
from thinner.compression.language.speed import DecodingTimer
from thinner.compression.language.stages import Stages, Tensors
from thinner.compression.language.study import study
from thinner.compression.language.texts import PROSE, Texts
from thinner.core.batches import Batch
from thinner.core.digests import digest_of, digest_tensors, digest_weights
from thinner.core.errors import BudgetError
from thinner.core.products import fast_products
from thinner.report.result import Result

_EXAMPLE_TOKENS = 8


@dataclass
class LanguageJob:
    """Meets budgets of bytes or speed."""

    space: Space
    texts: Texts
    tokenizer: Any
    checkpoint: str | Path | None

    def __post_init__(self) -> None:
        self.decoder, self.backend = self.space.decoder, self.space.backend
        self.timer = DecodingTimer(self.space)

    def run(self, budgets: Sequence[Budget]) -> list[Result]:
        """Return a result for each budget. All are checked before the long work."""
        self._check(budgets)
        self.timer.start()
        with fast_products(self.decoder.device):
            self.texts.add_own(self.decoder.model, self.tokenizer)
            if "vocabulary" in self.space.ways:  # which has grown
                self._check(budgets)
            reporter = Reporter(self.space, self.timer, self.texts, self.tokenizer)
        stages = Stages(self.checkpoint, self._digest(budgets))
        with stages.working(), fast_products(self.decoder.device):
            findings = study(self.decoder, self.texts.fitting, self.space.uncut_formats(), stages)
            planner = Planner(self.space, findings)
            return [self._meet(budget, planner, stages, reporter) for budget in budgets]

    def _meet(self, budget: Budget, planner: Planner, stages: Stages, reporter: Reporter) -> Result:
        design, fitting = self._design(budget, planner, stages), self.texts.fitting
        texts = [*fitting, *chain.from_iterable(self.texts.held_out.values())]
        lockstep = Lockstep(self.decoder, design, planner.findings, texts, len(fitting), stages)
        lockstep.run(_name_of(design))
        is_speed = budget.name == "speedup"
        return PackedResult(
            lockstep.model,
            reporter.report(lockstep, budget.value if is_speed else None),
            Batch(kwargs={"input_ids": self.texts.held_out[PROSE][0][None, :_EXAMPLE_TOKENS]}),
            backend=self.backend,
            tokenizer=self.tokenizer,
            most_bytes=math.inf if is_speed else budget.value,
        )

    def _design(self, budget: Budget, planner: Planner, stages: Stages) -> Design:
        cuts = self._first_cuts()
        if budget.name == "max_bytes":
            return planner.best("bytes", budget.value - self._overhead(cuts), cuts).design

        def timed() -> Tensors:
            """Timings do not repeat, so their outcome is kept for a run that resumes."""
            time = self.timer.time_for(budget.value, planner, cuts)
            return {"time": torch.tensor(time, dtype=torch.float64)}

        return planner.best("time", float(stages.kept(f"time-{budget.value}", timed)["time"]), cuts).design

    def _first_cuts(self) -> Cuts:
        """Return the cut of the vocabulary, if one was asked for."""
        if "vocabulary" not in self.space.ways:
            return Cuts()
        tokens = self.backend.tokens_for(self.decoder.model, self.tokenizer, self.texts.used)
        return Cuts(tokens=tuple(tokens))

    def _check(self, budgets: Sequence[Budget]) -> None:
        space, cuts, values = self.space, self._first_cuts(), [budget.value for budget in budgets]
        largest = space.total("bytes", space.plain())
        if budgets[0].name == "speedup":
            self.timer.check_reach(max(values), cuts)
        else:
            overhead = self._overhead(cuts)
            uncut, least = (space.least("bytes", each) + overhead for each in (cuts, space.most_cuts(cuts)))
            if min(values) < least:
                whole = f", and {uncut:,.0f} with every unit and block" if uncut > least else ""
                raise BudgetError(
                    f"max_bytes={min(values):.0f} cannot be met: the smallest file within reach takes "
                    f"{least:,.0f} bytes{whole}. Ask for that or more. The options ignore, using and "
                    "precision narrow what can go."
                )
            largest = min(largest, max(values)) if max(values) < math.inf else uncut
        tokens = sum(map(len, self.texts.fitting)) + max(self.texts.lacking, 0)
        check_room(self.decoder, tokens, int(largest), Stages.home(self.checkpoint))

    def _overhead(self, cuts: Cuts) -> float:
        """Return the bytes of a file besides its matrices, which no further cut makes more."""
        model = self.space.cheapest("bytes", cuts).build(self.decoder)
        return self.backend.size(model, self.tokenizer) - self.space.least("bytes", cuts)

    def _digest(self, budgets: Sequence[Budget]) -> str:
        model, formats = self.decoder.model, self.space.uncut_formats()
        names = {layer: [each.name for each in its] for layer, its in formats.items()}
        options = [self.backend.name, names, sorted(self.space.ways), list(map(str, budgets))]
        texts = digest_tensors(self.texts.fitting)
        return digest_of([digest_weights(model), model.config.to_json_string(), texts, options])


def _name_of(design: Design) -> str:
    cuts, formats = design.cuts, {name: format.name for name, format in design.formats.items()}
    return digest_of([dict(cuts.units), sorted(cuts.blocks), str(cuts.tokens), formats])
