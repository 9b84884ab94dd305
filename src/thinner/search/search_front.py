"""The verb `search_front`: an architecture search that can be killed and resumed."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from operator import length_hint
from pathlib import Path
from typing import Any

from torch import nn

from thinner.backends import RuntimeSpec, read_backend
from thinner.backends.harness import LatencyHarness
from thinner.calibration.agreement import agreements
from thinner.calibration.context import ModelContext, read_evaluator
from thinner.calibration.metrics import Evaluator, MetricSpec
from thinner.core import distributed
from thinner.core.batches import read_batches
from thinner.core.digests import digest_code, digest_model, digest_of
from thinner.core.errors import BudgetError, DataError, ThinnerError, check_count
from thinner.core.files import write_file
from thinner.core.outputs import OutputSpec
from thinner.core.state import seeded
from thinner.core.verbs import verb
from thinner.core.weights import device_of, is_fresh
from thinner.graph.saving import store
from thinner.graph.saving.manifest import PAGE, REPORT
from thinner.graph.saving.paths import without_home
from thinner.registry import entry_of, make_method
from thinner.search.generations import Generations, TrialRunner, reseeded
from thinner.search.journal import SearchJournal
from thinner.search.report import FrontReport
from thinner.search.searcher import Searcher, SearchTrial, pareto_front
from thinner.training import TrainingOptions, check_repeatable
from thinner.training.labels import Loss, label_loss
from thinner.training.stream import digest_batch, digest_holdings, draws_anew

_DIGESTED = 2**15
"""How many samples are read to identify training data that is not a list."""


@dataclass(frozen=True, repr=False)
class Front:
    """The result of a search: its report, and access to the models in its folder."""

    report: FrontReport
    journal: SearchJournal
    original: nn.Module

    @property
    def trials(self) -> list[SearchTrial]:
        """The trials on the Pareto front, the best score first."""
        return pareto_front(self.report.trials)

    def load(self, trial: SearchTrial | int) -> nn.Module:
        """Load the model of any trial that succeeded, in eval mode."""
        return self.journal.load(trial.number if isinstance(trial, SearchTrial) else trial, self.original)

    def __repr__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


@verb
def search_front(
    model: nn.Module,
    data: Iterable[Any],
    folder: str | os.PathLike[str],
    *,
    eval_data: Any,
    trials: int | None = None,
    minutes: float | None = None,
    steps: int = 100,
    method: str | Searcher = "lemonade",
    options: Mapping[str, Any] | None = None,
    metric: MetricSpec = None,
    higher_is_better: bool | None = None,
    loss: Loss | None = label_loss,
    runtime: RuntimeSpec = None,
    threads: int | None = None,
    times: str | os.PathLike[str] | None = None,
    example: Any = None,
    extra_examples: Sequence[Any] = (),
    ignore: str | Iterable[str] = (),
    outputs: OutputSpec = None,
    samples: int = 1024,
    seed: int = 0,
    save: Callable[[nn.Module, Path], None] | None = None,
    **training: Any,
) -> Front:
    """Evolve the model's architecture, and return the Pareto front of metric, parameters and measured time.

    Every trial is saved in `folder` as it ends. The same call resumes a search that was killed, and a higher
    limit continues one that has ended.

    Args:
        model: Any module. It is left as it was.
        data: Batches to train on, with or without labels.
        folder: A new folder, or that of the search to resume.
        eval_data: Data to score on. Without labels and `metric`, the score is the damage.
        trials: The most children to train, those of earlier calls included.
        minutes: The time from this call after which no trial starts.
        steps: Optimizer steps for each child.
        method: An id from `thinner.methods("search")`, or such a method's object.
        options: The method's own, such as `children`.
        metric: As for `evaluate`.
        higher_is_better: The direction of a metric that is a function.
        loss: From the output and the labels to a loss. None ignores the labels.
        runtime: Where to time: "eager", "compile", "onnxruntime", or `timer(model, example) -> seconds`.
        threads: The threads to time with.
        times: The file of measured times, by default times.json in the folder. Searches can share one.
        example: The input on which MACs and time are taken. By default the largest sample.
        extra_examples: Inputs that take other paths through the model.
        ignore: Names or patterns of modules to leave unchanged.
        outputs: Which of the model's outputs count, and as what.
        samples: The most samples to draw from `data`, to which each child is fitted in closed form.
        seed: With a limit in trials and the same `times`, the same seed gives the same search.
        save: `save(model, folder)` in place of `thinner.save`, to keep more with each model.
        training: Further fields of TrainingOptions for each child, such as `learning_rate`.

    >>> import tempfile, torch
    >>> model, data = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), [torch.randn(16, 4)]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     front = search_front(model, data, folder, eval_data=data, trials=1, steps=0)
    >>> [trial.number for trial in front.report.trials]
    [0, 1]
    """
    deadline = _deadline(trials, minutes)
    searcher = make_method(method, Searcher, "search", options=options)
    if TrainingOptions(steps=max(steps, 1), **training).checkpoint:
        raise ThinnerError("A search resumes from its folder. Leave out checkpoint.")
    backend = read_backend(runtime, threads)
    evaluator = read_evaluator(eval_data, metric, higher_is_better, needed_by="A search")
    assert evaluator
    check_repeatable(data, max(steps, 1))
    journal = SearchJournal(Path(folder), Path(times) if times else None)

    with reseeded(data, seed):
        context = ModelContext.of(
            model,
            data,
            samples,
            seed,
            example=example,
            extra_examples=extra_examples,
            ignore=ignore,
            outputs=outputs,
        )
    original, example, sample = context.original, context.example, context.sample
    searcher.check(original)
    evaluator, by_damage = _completed(evaluator, context)
    loss = None if by_damage or sample.largest_batch.labels is None else loss
    entry = entry_of(searcher)
    if entry and "labels" in entry.needs and loss is None:
        raise DataError(
            f"{entry.id!r} looks for a model that beats yours, so data and eval_data both need labels. "
            "Pass batches of (inputs, labels), or choose method='lemonade'."
        )
    harness = LatencyHarness(backend, original, example)
    harness.check()
    score = evaluator.score(original)
    loss_name = getattr(loss, "__name__", type(loss).__name__)
    settings = {  # a search resumes only if all of these are unchanged
        "method": repr(searcher),
        "steps": steps,
        "seed": seed,
        "model": digest_model(original),
        "data": _digest_data(original, data),
        "samples": samples,
        "eval_data": _digest_data(original, evaluator.data, whole=True),
        "metric": f"{score.name} {digest_of(metric)}, higher is better: {score.higher_is_better}",
        "loss": None if loss is None else f"{loss_name} {digest_of(loss)}",
        "training": digest_of(training) if training else None,
        "runtime": f"{backend.name} on {backend.device(original)}, threads: {backend.threads}",
        "timer": digest_code(runtime) if callable(runtime) else None,
        "example": example.shapes,
        "extra_examples": [batch.shapes for batch in context.extra],
        "ignore": context.ignore,
        "outputs": context.outputs.kinds,
    }
    runner = TrialRunner(searcher, harness, context, data, loss, steps, training)
    save = save or partial(store.save, overwrite=True)
    generations = Generations(runner, evaluator, journal, journal.begin(settings), save, seed)
    tried = generations.run(trials or math.inf, deadline)
    report = FrontReport(settings=settings, folder=str(folder), trials=tried)
    if distributed.is_main():
        for name, text in ((REPORT, report.to_json()), (PAGE, report.to_html())):
            write_file(journal.folder / name, without_home(text.encode()), overwrite=True)
    return Front(report, journal, original)


def _deadline(trials: Any, minutes: Any) -> float:
    if trials is None and minutes is None:
        raise BudgetError("A search needs a limit. Pass trials=40, minutes=30, or both.")
    check_count("trials", 1 if trials is None else trials, 1)
    if minutes is not None and not (isinstance(minutes, Real) and 0 < float(minutes) < math.inf):
        raise BudgetError(f"minutes must be a number above 0; got {minutes!r}.")
    return time.monotonic() + 60 * float(minutes or math.inf)


def _completed(evaluator: Evaluator, context: ModelContext) -> tuple[Evaluator, bool]:
    """Return the evaluator of a search, and whether it scores the damage for want of labels."""
    original = context.original

    def damage(model: nn.Module, data: Iterable[Any]) -> float:
        read = read_batches(original, context.sample.prepare(original, data))
        batches = [batch.to(device_of(original)) for batch in read]
        return agreements(original, [model], batches, context.outputs)[0].damage

    if evaluator.metric is None and next(read_batches(original, evaluator.data)).labels is None:
        return Evaluator(evaluator.data, damage, higher_is_better=False), True
    return context.inform(evaluator, steers=not is_fresh(original)), False


def _digest_data(model: nn.Module, data: Any, *, whole: bool = False) -> str:
    """Return text that changes with the samples, but not with their order.

    The data may be any object, since a user's metric may be its only reader.
    """
    most = math.inf if isinstance(data, Sequence) or (whole and isinstance(data, Sized)) else _DIGESTED
    with suppress(DataError), seeded(0), reseeded(data, 0):
        if not draws_anew(model, data, partial(reseeded, data, 0)):
            rows: list[str] = []
            for batch in read_batches(model, data):
                rows += (digest_batch(batch.rows([row])) for row in range(batch.size))
                if len(rows) >= most:
                    return digest_of([sorted(rows), length_hint(data)])
            return digest_of(sorted(rows))
    return digest_holdings(data)
