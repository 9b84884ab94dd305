"""The report on a packed model: its scores on each kind of text, its size, its speed and a few answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import nn

from thinner.backends.language.families import HEAD
from thinner.backends.measure import Measurement, Speedup, latency_of
from thinner.calibration.metrics.score import PERPLEXITY, Score
from thinner.compression.language import prompts
from thinner.compression.language.design import Cuts, Design
from thinner.compression.language.lockstep import Lockstep
from thinner.compression.language.planner import Space
from thinner.compression.language.scores import Examples, Passage, agreement_of, scores_on
from thinner.compression.language.speed import DecodingTimer
from thinner.compression.language.texts import CHAT, EVAL_DATA, PROSE, Texts, requests
from thinner.report import Part, Report, Scores
from thinner.report.findings import TextScores
from thinner.report.result import versions_for
from thinner.report.wording import plural


@dataclass
class Reporter:
    """Measures the packed models of one job beside the 16-bit original."""

    space: Space
    timer: DecodingTimer
    texts: Texts
    tokenizer: Any

    def __post_init__(self) -> None:
        """The original answers now, so that it need not be in memory whole beside a result."""
        self._examples = Examples(self.space.decoder.model, self.tokenizer, self.texts.held_out[PROSE])

    def report(self, lockstep: Lockstep, requested: float | None) -> Report:
        """Return the report on a model that has been rounded."""
        model, design, scores = lockstep.model, lockstep.design, list(self._scores(lockstep))
        main = next((each for each in scores if each.kind == EVAL_DATA), scores[0])
        first, last = (
            Score(name=PERPLEXITY, value=value, higher_is_better=False) for value in main.perplexity
        )
        before = self._measured(self.space.plain(), self.timer.plain_model)
        after, untimed = self._measured(design, model), self.timer.why_untimed
        return Report(
            speedup=None if untimed else self._timed(model, before, after),
            before=before,
            after=after,
            agreement=agreement_of(main),
            metric=Scores(
                before=first, after=last, on="eval_data" if main.kind == EVAL_DATA else "held-out samples"
            ),
            texts=scores,
            answers=self._examples.beside(model),
            weight_types={name: format.name for name, format in design.formats.items()},
            parts=list(self._parts(design.cuts)),
            requested=requested,
            versions=versions_for(self.space.backend),
            notes=[*self._notes(untimed, design.cuts)],
        )

    def _scores(self, lockstep: Lockstep) -> Iterator[TextScores]:
        every = zip(lockstep.texts, lockstep.exact, lockstep.rounded, strict=True)
        held_out = islice(every, lockstep.fitted, None)
        for kind, texts in self.texts.held_out.items():
            passages = [Passage(*row) for row in islice(held_out, len(texts))]
            if kind == CHAT:  # only the answer counts
                pairs = zip(passages, requests(self.tokenizer, prompts.HELD_OUT), strict=True)
                passages = [one._replace(start=min(len(request), len(one.ids) - 1)) for one, request in pairs]
            yield scores_on(kind, passages, self.space.decoder, lockstep.model.get_submodule(HEAD))

    def _measured(self, design: Design, model: nn.Module) -> Measurement:
        """The MACs are those of the matrices, for one token."""
        decoder = self.space.decoder
        sizes = {name: rows * columns for name, rows, columns in design.cuts.shapes(decoder)}
        others = sum(values.numel() for values in model.parameters() if values.is_floating_point())
        return Measurement(
            parameters=sum(sizes.values()) + others,
            macs=sum(sizes.values()) - (0 if decoder.is_tied else sizes[decoder.family.table]),
            bytes=self.space.backend.size(model, self.tokenizer),
            latency=None,
        )

    def _timed(self, model: nn.Module, before: Measurement, after: Measurement) -> Speedup:
        """Give both measurements their latency, and return the ratio."""
        times, backend = self.timer.times(model), self.space.backend
        for measured, seconds in zip((before, after), times, strict=True):
            measured.latency = latency_of(seconds, backend, model)
            measured.latency.tokens_per_second = 1000 / measured.latency.median_ms
        return Speedup.of(times, self.timer.doubt)

    def _parts(self, cuts: Cuts) -> Iterator[Part]:
        decoder, family = self.space.decoder, self.space.decoder.family
        for branch in family.branches:
            if count := cuts.units.get(branch.kind):
                name = f"{family.blocks}.*.{branch.body}"
                yield Part(name=name, way="channels", before=decoder.units(branch), after=count)
        for block in sorted(cuts.blocks):
            yield Part(name=f"{family.blocks}.{block}", way="block", before=1, after=0)
        if cuts.tokens:
            rows = decoder.config.vocab_size
            yield Part(name=family.table, way="vocabulary", before=rows, after=len(cuts.tokens))

    def _notes(self, untimed: str, cuts: Cuts) -> Iterator[str]:
        backend = self.space.backend
        yield untimed or f"Latency is that of one token, on the CPU with {plural(backend.threads, 'thread')}."
        yield from () if untimed else self.timer.notes()
        yield "Size and speed are beside the 16-bit file's. The scores are simulated in PyTorch."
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
