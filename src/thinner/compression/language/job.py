"""One run of `compress` for a runtime that reads packed weights: the checks, the stages and the report."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinner.backends.language.families import HEAD
from thinner.backends.measure import Measurement, Speedup, latency_of
from thinner.calibration.metrics.score import PERPLEXITY, Score
from thinner.compression.budget import Budget
from thinner.compression.language import prompts
from thinner.compression.language.design import Cuts, Design
from thinner.compression.language.limits import check_room
from thinner.compression.language.lockstep import Lockstep
from thinner.compression.language.planner import Plan, Planner, Space
from thinner.compression.language.result import PackedResult
from thinner.compression.language.scores import Examples, Passage, agreement_of, scores_on
from thinner.compression.language.speed import DecodingTimer
from thinner.compression.language.stages import Stages
from thinner.compression.language.study import study
from thinner.compression.language.texts import CHAT, EVAL_DATA, PROSE, Texts, requests
from thinner.core.batches import Batch
from thinner.core.digests import digest_of, digest_tensors, digest_weights
from thinner.core.errors import BudgetError
from thinner.core.products import fast_products
from thinner.core.timing import ratio_of
from thinner.report import Part, Report, Scores
from thinner.report.findings import TextScores
from thinner.report.result import Result, versions_for


@dataclass
class LanguageJob:
    """Meets budgets of bytes or speed. Without one, every matrix takes the one format that is allowed."""

    space: Space
    texts: Texts
    tokenizer: Any
    checkpoint: str | Path | None

    def __post_init__(self) -> None:
        self.decoder, self.backend, self.timer = (
            self.space.decoder,
            self.space.backend,
            DecodingTimer(self.space),
        )

    def run(self, budgets: Sequence[Budget | None]) -> list[Result]:
        """Return a result for each budget. All are checked before the long work."""
        self._check(budgets)
        with fast_products(self.decoder.device):
            self.texts.add_own(self.decoder.model, self.tokenizer)
        if "vocabulary" in self.space.ways:  # which has grown
            self._check(budgets)
        cuts, stages = self._start(), Stages(self.checkpoint, self._digest(budgets))
        with fast_products(self.decoder.device):
            findings = study(self.decoder, self.texts.fitting, self.space.uncut_formats(), stages)
            planner, results = Planner(self.space, findings), list[Result]()
            for budget in budgets:
                plan = self._kept_plan(budget, planner, cuts, stages)
                texts = [
                    *self.texts.fitting,
                    *(text for each in self.texts.held_out.values() for text in each),
                ]
                lockstep = Lockstep(self.decoder, plan.design, findings, texts, len(self.texts.fitting))
                lockstep.run(stages, _name_of(plan.design))
                results.append(self._result(lockstep, plan, budget))
        stages.remove()
        return results

    def _start(self) -> Cuts:
        """Return the cut of the vocabulary, if one was asked for."""
        if "vocabulary" not in self.space.ways:
            return Cuts()
        return Cuts(
            tokens=tuple(self.backend.tokens_for(self.decoder.model, self.tokenizer, self.texts.used))
        )

    def _check(self, budgets: Sequence[Budget | None]) -> None:
        cuts = self._start()
        smallest = self.space.cheapest("bytes", self.space.most_cuts(cuts))
        floor, sizes = self.space.total("bytes", smallest) + self._overhead(cuts), []
        for budget in budgets:
            if budget and budget.name == "speedup":
                self.timer.check_reach(budget.value, cuts)
            elif budget and budget.value < floor:
                uncut = self.space.total("bytes", self.space.cheapest("bytes", cuts)) + self._overhead(cuts)
                cutting = f", and {uncut:,.0f} with every unit and block" if uncut > floor else ""
                raise BudgetError(
                    f"{budget} cannot be met: the smallest file within reach takes {floor:,.0f} bytes"
                    f"{cutting}. Ask for that or more. The options ignore, using and precision narrow that."
                )
            sizes.append(budget.value if budget and budget.name == "max_bytes" else math.inf)
        largest = min(max(sizes), self.space.total("bytes", self.space.plain()))
        tokens = sum(map(len, self.texts.fitting)) + max(self.texts.lacking, 0)
        size = int(largest if max(sizes) < math.inf else largest / 2)
        check_room(self.decoder, tokens, size, Stages.home(self.checkpoint))

    def _overhead(self, cuts: Cuts) -> float:
        """Return the bytes of a file besides its matrices, which no further cut makes more."""
        design = self.space.cheapest("bytes", cuts)
        return self.backend.size(design.build(self.decoder), self.tokenizer) - self.space.total(
            "bytes", design
        )

    def _digest(self, budgets: Sequence[Budget | None]) -> str:
        model, formats = self.decoder.model, self.space.uncut_formats()
        names = {layer: [each.name for each in its] for layer, its in formats.items()}
        options = [self.backend.name, names, sorted(self.space.ways), list(map(str, budgets))]
        texts = digest_tensors(self.texts.fitting)
        return digest_of([digest_weights(model), model.config.to_json_string(), texts, options])

    def _kept_plan(self, budget: Budget | None, planner: Planner, cuts: Cuts, stages: Stages) -> Plan:
        """Timings do not repeat, so the time that a speed allows is kept for a run that resumes."""
        if budget is None:
            return planner.best("bytes", math.inf, cuts)
        if budget.name == "max_bytes":
            return planner.best("bytes", budget.value - self._overhead(cuts), cuts)

        def allowed() -> dict[str, torch.Tensor]:
            return {
                "time": torch.tensor(self.timer.time_for(budget.value, planner, cuts), dtype=torch.float64)
            }

        return planner.best("time", float(stages.kept(f"time-{budget.value}", allowed)["time"]), cuts)

    def _result(self, lockstep: Lockstep, plan: Plan, budget: Budget | None) -> PackedResult:
        model, design, scores = lockstep.model, plan.design, list(self._scores(lockstep))
        before, after = (
            self._measured(self.space.plain(), self.timer.plain_model),
            self._measured(design, model),
        )
        speedup, untimed = None, self.timer.why_untimed()
        if not untimed:
            times = self.timer.times(model)
            low, median, high = ratio_of(*times)
            doubt = self.backend.contention.doubt
            speedup = Speedup(median=median, low=low / doubt, high=high * doubt)
            for measured, seconds in zip((before, after), times, strict=True):
                measured.latency = latency = latency_of(seconds, self.backend, model)
                latency.tokens_per_second = 1000 / latency.median_ms
        main = next((each for each in scores if each.kind == EVAL_DATA), scores[0])
        perplexities = (
            Score(name=PERPLEXITY, value=value, higher_is_better=False) for value in main.perplexity
        )
        report = Report(
            before=before,
            after=after,
            speedup=speedup,
            agreement=agreement_of(main),
            metric=Scores(
                before=next(perplexities),
                after=next(perplexities),
                on="eval_data" if main.kind == EVAL_DATA else "held-out samples",
            ),
            texts=scores,
            answers=self._examples.beside(model),
            weight_types={name: format.name for name, format in design.formats.items()},
            parts=list(self._parts(design.cuts)),
            requested=budget.value if budget and budget.name == "speedup" else None,
            versions=versions_for(self.backend),
            notes=[*self._notes(untimed, design.cuts)],
        )
        example = Batch(kwargs={"input_ids": self.texts.held_out[PROSE][0][None, :8]})
        most = budget.value if budget and budget.name == "max_bytes" else None
        return PackedResult(
            model, report, example, backend=self.backend, tokenizer=self.tokenizer, most_bytes=most
        )

    @cached_property
    def _examples(self) -> Examples:
        return Examples(self.decoder.model, self.tokenizer, self.texts.held_out[PROSE])

    def _scores(self, lockstep: Lockstep) -> Iterator[TextScores]:
        """Of a chat, only the answer counts."""
        rows = islice(
            zip(lockstep.texts, lockstep.exact, lockstep.rounded, strict=True), lockstep.fitted, None
        )
        for kind, texts in self.texts.held_out.items():
            starts: Iterable[int] = [1] * len(texts)
            if kind == CHAT:
                starts = (
                    min(len(r), len(t) - 1)
                    for r, t in zip(requests(self.tokenizer, prompts.HELD_OUT), texts, strict=True)
                )
            passages = [Passage(*next(rows), start) for start in starts]
            yield scores_on(kind, passages, self.decoder, lockstep.model.get_submodule(HEAD))

    def _measured(self, design: Design, model: nn.Module) -> Measurement:
        """The MACs are those of the matrices, for one token."""
        sizes = {name: rows * columns for name, rows, columns in design.cuts.shapes(self.decoder)}
        others = sum(values.numel() for values in model.parameters() if values.is_floating_point())
        looked_up = 0 if self.decoder.is_tied else sizes[self.decoder.family.table]
        size = self.backend.size(model, self.tokenizer)
        return Measurement(
            parameters=sum(sizes.values()) + others,
            macs=sum(sizes.values()) - looked_up,
            bytes=size,
            latency=None,
        )

    def _parts(self, cuts: Cuts) -> Iterator[Part]:
        decoder = self.decoder
        for branch in decoder.family.branches:
            if count := cuts.units.get(branch.kind):
                name = f"{decoder.family.blocks}.*.{branch.body}"
                yield Part(name=name, way="channels", before=decoder.units(branch), after=count)
        for block in sorted(cuts.blocks):
            yield Part(name=f"{decoder.family.blocks}.{block}", way="block", before=1, after=0)
        if cuts.tokens:
            rows = decoder.config.vocab_size
            yield Part(name=decoder.family.table, way="vocabulary", before=rows, after=len(cuts.tokens))

    def _notes(self, untimed: str, cuts: Cuts) -> Iterator[str]:
        threads = self.backend.threads
        yield (
            untimed or f"Latency is that of one token, on the CPU with {threads} thread{'s' * (threads > 1)}."
        )
        yield from () if untimed else self.backend.contention.notes()
        yield "Size and speed are beside the 16-bit file's. The file's weights were scored in PyTorch."
        yield f"The model was calibrated on {sum(map(len, self.texts.fitting)):,} tokens."
        yield from self.texts.notes
        if cuts.tokens:
            yield (
                "The vocabulary was cut to the tokens of these texts, so the scores flatter: other words "
                "take more tokens, in spellings that the model has rarely seen."
            )
        if self.tokenizer is None:
            yield (
                "There was no tokenizer, so a chat model was not calibrated on its own answers, and the "
                "bytes are an estimate. Pass tokenizer= to compress, or else to export."
            )


def _name_of(design: Design) -> str:
    cuts, formats = design.cuts, {name: format.name for name, format in design.formats.items()}
    return digest_of([dict(cuts.units), sorted(cuts.blocks), str(cuts.tokens), formats])
