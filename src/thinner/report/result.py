"""The result of a verb, and the measurements of a new model beside its original that make its report."""

import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinner.backends import Artifact, Backend, read_backend
from thinner.backends.export.capture import input_names
from thinner.backends.export.verb import Exported, export
from thinner.backends.harness import LatencyHarness
from thinner.backends.measure import Speedup, latency_of, size_of
from thinner.backends.saved import artifact_files
from thinner.calibration.agreement import Agreement, agreements
from thinner.calibration.context import ModelContext
from thinner.calibration.data_check import are_placeholders
from thinner.calibration.metrics import Evaluator
from thinner.calibration.metrics.classes import is_meaningful
from thinner.calibration.metrics.score import TOP1
from thinner.calibration.sample import Sample
from thinner.core.batches import Batch
from thinner.core.errors import DataError, MissingExtraError, ThinnerError
from thinner.core.outputs import Outputs
from thinner.core.state import set_modes
from thinner.core.timing import Times
from thinner.graph.saving import store
from thinner.graph.saving.companions import Companions, has_config
from thinner.graph.saving.manifest import PAGE, REPORT
from thinner.report.findings import Scores
from thinner.report.lengths import figures_by_length
from thinner.report.serving import Preprocessing, write_serving
from thinner.report.summary import Report
from thinner.report.wording import plural

_CHECKED = 8
"""How many samples of each held-out batch a result keeps, to check an export on."""
_ONE_SIDED = "The held-out samples are nearly all of one class, so the agreement is on the fitted ones too."


@dataclass(frozen=True, repr=False)
class Result:
    """A new model with its report, as `compress` and most other verbs return it. Printing shows the report.

    >>> import tempfile, thinner
    >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    >>> result = thinner.compress(model, [torch.randn(32, 8)], params=0.5)
    >>> result.report.after.parameters <= result.report.before.parameters / 2
    True
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result.save(f"{folder}/small")
    """

    model: nn.Module
    report: Report
    example: Batch
    """The input on which the report's MACs and latency were taken."""
    artifact: Artifact | None = None
    """The back end's file that the report is about, such as a quantized one. None if it is about `model`."""
    samples: Sequence[Batch] = ()
    """A few of the held-out samples, on which an export is checked."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing, kw_only=True)
    """How the program in a saved folder makes its inputs, and what it calls the classes."""

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model and the report to a new folder."""
        store.save(self, folder, overwrite=overwrite)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *processors: Any, overwrite: bool = False
    ) -> None:
        """Save so that `from_pretrained` loads the folder too, with any tokenizer or processor."""
        if not (self.report.portable and has_config(self.model)):
            raise ThinnerError(
                "from_pretrained rebuilds a model from its config, so this takes a model of transformers "
                "that was compressed with portable=True. Otherwise use save or export."
            )
        companions = Companions(getattr(self.model, "name_or_path", ""))
        store.save(self, folder, overwrite=overwrite, beside=[self.model, *processors, companions])

    def files(self) -> dict[str, bytes]:
        """Return the files that are saved beside the model, by name."""
        files = {REPORT: self.report.to_json().encode(), PAGE: self.report.to_html().encode()}
        return files | artifact_files(self.artifact) if self.artifact else files

    def write_served(self, folder: Path) -> None:
        """Add to the draft of a saved folder what serves the model without thinner."""
        write_serving(folder, self.report, self.example, self.artifact, self.export, self.preprocessing)

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> Exported:
        """Write the back end's file, or else the model as `thinner.export` does, with its options."""
        if self.artifact:
            return self.artifact.save(path, overwrite=overwrite, **options)
        options.setdefault("data", self.samples or None)
        return export(self.model, self.example, path, overwrite=overwrite, **options)

    def __repr__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def compare(
    harness: LatencyHarness,
    small: nn.Module,
    sample: Sample,
    outputs: Outputs,
    *,
    artifact: Artifact | None = None,
    times: Times | None = None,
    agreement: Agreement | None = None,
    metric: Scores | None = None,
    notes: list[str] | None = None,
    by_length: bool = False,
    **fields: Any,
) -> Result:
    """Measure the model `small` beside the harness's original, and return it with its report.

    With an `artifact`, that is what is timed and scored. `times`, `agreement` and `metric` are measured here
    unless they are given, the last two on the held-out samples. `by_length` adds figures for each size of
    input. `fields` are further fields of the Report.
    """
    notes, sample = notes or [], sample.with_reserved
    original, example, backend = harness.model, harness.example, harness.backend
    timed = cache(lambda: artifact or harness.build(small))
    times = harness.time_pair(timed(), precise=False) if times is None else times
    speedup = Speedup.of(times, harness.contention.doubt)
    scored = small
    if artifact:
        small, scored = artifact.pytorch_model, artifact.model
        fields, notes = artifact.report_fields(times) | fields, artifact.notes() + notes
    notes = backend.advice(fields.get("float_type", "float32")) + notes
    before, after = (
        size_of(model, example).model_copy(update={"latency": latency_of(seconds, backend, model)})
        for model, seconds in zip((original, small), times, strict=True)
    )
    for measured, first in zip((before, after), harness.first_token_seconds(small) or (), strict=False):
        _add_generation(measured.latency, 1000 * first, backend.workload)
    file = None
    if artifact and artifact.content is not None:
        file, after.bytes = artifact, len(artifact.content)
    agreement = agreement or agreements(original, [scored], sample.held_out, outputs)[0]
    agreement = agreement.with_worst(sample.positions)
    if by_length and backend.takes_any_size and not backend.workload:
        fields["lengths"] = figures_by_length(harness, timed(), sample.held_out, agreement)
    if agreement.one_sided and sample.unseen:
        wider = agreements(original, [scored], sample.fitting + sample.unseen, outputs)[0]
        agreement, notes = wider.model_copy(update={"worst": agreement.worst}), [_ONE_SIDED, *notes]
    report = Report(
        before=before,
        after=after,
        speedup=speedup,
        agreement=agreement,
        metric=metric or held_out_scores(held_out_evaluator(original, sample, outputs), scored),
        versions=versions_for(backend),
        notes=[*_conditions(harness, small, sample, outputs), *notes],
        **fields,
    )
    names = set(input_names(small, example))
    batches = [batch.plain for batch in sample.held_out[:2] if names <= set(input_names(small, batch))]
    if sample.positions:  # the rows are samples
        batches = [batch.rows(slice(_CHECKED)).map(torch.clone) for batch in batches]
    return Result(small, report, example, file, batches)


def _add_generation(latency: Any, first_ms: float, workload: Any) -> None:
    rest = latency.median_ms - first_ms
    latency.first_token_ms = first_ms
    latency.tokens_per_second = 1000 * (workload.tokens - 1) / rest if rest > 0 else None


def held_out_evaluator(original: nn.Module, sample: Sample, outputs: Outputs) -> Evaluator | None:
    """Return an evaluator on the held-out samples, if they have labels."""
    if sample.example.labels is None or not sample.unseen or are_placeholders(sample):
        return None
    return Evaluator([batch.plain for batch in sample.held_out], outputs=outputs, original=original)


def held_out_scores(evaluator: Evaluator | None, new: nn.Module) -> Scores | None:
    """Score the original and a new model with such an evaluator, unless its labels say nothing of them."""
    if not (evaluator and evaluator.original is not None and isinstance(evaluator.outputs, Outputs)):
        return None
    try:
        before, after = evaluator.score(evaluator.original), evaluator.score(new)
    except (DataError, MissingExtraError):  # labels that suit no metric at hand
        return None
    guesses = all(score.is_at_chance or score.skill is None for score in (before, after))
    if not is_meaningful(before, evaluator.outputs) or (before.name == TOP1 and guesses):
        return None
    return Scores(before=before, after=after, on="held-out samples")


def versions_for(backend: Backend) -> dict[str, str]:
    """Return the releases of all that a result depends on."""
    try:
        own = version("thinner")
    except PackageNotFoundError:
        own = "not installed"
    library, _, rest = backend.version.partition(" ")
    release = rest.partition(" ")[0]
    return {"thinner": own, "python": platform.python_version(), "torch": torch.__version__, library: release}


def _conditions(harness: LatencyHarness, model: nn.Module, sample: Sample, outputs: Outputs) -> Iterator[str]:
    """Yield the notes that say how the figures were measured."""
    backend = harness.backend
    runtime = "eager PyTorch" if backend.name == "eager" else backend.name
    yield (
        f"MACs and latency are for an input of {harness.example.shapes}, in {runtime} on "
        f"{backend.device(model)} with {plural(backend.threads, 'thread')}."
    )
    if workload := backend.workload:
        yield f"Latency is that of the workload {getattr(workload, '__name__', None) or repr(workload)}."
    yield from harness.contention.notes()
    yield _sample_note(sample)
    if outputs.guessed:
        yield "The output was taken for logits; outputs={'output': 'values'} says otherwise."


def _sample_note(sample: Sample) -> str:
    fitting, held_out = sample.sizes
    if not held_out:
        return "The data could not be split, so the agreement is on the very samples that were fitted."
    if sample.stopped_at:
        return (
            f"The data had not ended after {sample.stopped_at:,} samples, and the rest was not read. "
            f"Of those, {fitting:,} were drawn for fitting and {held_out:,} were held out."
        )
    cap = " The data holds more: the sample was capped, and samples= raises the cap." if sample.capped else ""
    return f"Of the data, {fitting:,} samples were drawn for fitting and {held_out:,} were held out.{cap}"


def finish(context: ModelContext, model: nn.Module, **fields: Any) -> Result:
    """Time and score a model in eager PyTorch, and hand it over in the modes that the caller's model had.

    `fields` are further fields of the Report, such as `training` and `notes`.
    """
    if evaluator := context.evaluator:
        before, after = evaluator.score(context.original), evaluator.score(model)
        fields["metric"] = Scores(before=before, after=after, on="eval_data")
    harness = LatencyHarness(read_backend(), context.original, context.example)
    result = compare(harness, model, context.sample, context.outputs, **fields)
    set_modes(model, context.modes)
    return result
