"""The verb `sparsify`, which makes most of a model's weights zero."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn

from thinner.calibration.context import ModelContext, read_evaluator
from thinner.calibration.metrics import MetricSpec
from thinner.calibration.sample import some_of
from thinner.core.errors import DataError, ThinnerError
from thinner.core.outputs import OutputSpec
from thinner.core.state import evaluating, sandbox
from thinner.core.torch_private import AnyBatchNorm
from thinner.core.verbs import verb
from thinner.core.weights import is_fresh
from thinner.distillation.recovery import imitation, recover
from thinner.graph.coupling import owner
from thinner.graph.layers import Layer
from thinner.graph.saving.store import saved_bytes
from thinner.pruning import Evidence
from thinner.registry import id_of, make_method
from thinner.report import Figure, Part, Report
from thinner.report.result import Result, finish
from thinner.sparsity.goal import Distribution, Goal, Request, Score, SparsitySpec
from thinner.sparsity.gradual import Gradual
from thinner.sparsity.masks import FixedMasks
from thinner.sparsity.method import OneShot, ScheduledMethod, SparsityMethod
from thinner.sparsity.sparsifier import Sparsifier
from thinner.training import Hook, Trainer, TrainingOptions, TrainingSummary, check_repeatable
from thinner.training.labels import Loss, Task, label_loss
from thinner.training.optimizer import FRESH_RATE, TUNING_RATE
from thinner.transforms.zeros.solver import SPARSE_SOFT_WEIGHT, recalibrated

LearnFrom: TypeAlias = Literal["original", "labels"]

_PRUNING_RATE = 0.05
"""A trained model that loses most of its weights on the way has further to go than one that recovers."""
_SAMPLES, _TRAINED = 256, 0.85
"""A model is trained if, on so many samples, its loss is under this share of that on shuffled labels."""
_NAMED = 6


@verb
@torch.no_grad()
def sparsify(
    model: nn.Module,
    data: Iterable[Any],
    sparsity: SparsitySpec = None,
    *,
    pattern: str | None = None,
    steps: int = 0,
    method: str | SparsityMethod | None = None,
    distribution: Distribution | None = None,
    score: Score | None = None,
    options: Mapping[str, Any] | None = None,
    ignore: str | Iterable[str] = (),
    learn_from: LearnFrom | None = None,
    loss: Loss | None = None,
    eval_data: Any = None,
    metric: MetricSpec = None,
    outputs: OutputSpec = None,
    example: Any = None,
    samples: int = 1024,
    seed: int = 0,
    **training: Any,
) -> Result:
    """Make most weights of a model's linear layers and dense convolutions zero, in a copy, and report on it.

    Zeros make the saved model smaller. Alone they make nothing faster.

    Args:
        model: Any module. It is left as it was.
        data: Batches of inputs, or of (inputs, labels).
        sparsity: The share of those layers' weights to make zero, or a share for each of some layers' names.
        pattern: "2:4" keeps 2 of every 4 inputs, and "4x1" keeps blocks of 4 outputs by 1 input.
        steps: Optimizer steps in all. After a one-shot method, they train the weights that are left.
        method: An id from `thinner.methods("sparsity")`. The default is "admm"; "gradual" for a model that
            is yet to learn its labels; and "magnitude" if there is a `score`.
        distribution: How the layers share the weights: "uniform", "erk", "global" or "damage".
        score: By what weights are ranked: "magnitude", "random", "snip", "obd" or "obs".
        options: The method's own, such as the `start`, `end` and `every` of its schedule.
        ignore: Names or patterns of modules to leave unchanged.
        learn_from: What the steps train on: the "original" model's features and outputs, or the "labels".
            By default the original, unless there are labels and it does not predict them.
        loss: `loss(output, labels)`. By default the labels decide.
        eval_data: Data on which to take the metric, before and after.
        metric: As for `evaluate`.
        outputs: Which of the model's outputs count, and as what.
        example: The input on which MACs and latency are taken. By default the largest sample.
        samples: The most samples to draw from `data` for calibration.
        seed: The same seed gives the same model.
        training: Further fields of TrainingOptions, such as `learning_rate` and `checkpoint`.

    >>> int(sparsify(nn.Linear(8, 4), [torch.randn(64, 8)], 0.75).model.weight.count_nonzero())
    8
    """
    request = Request.read(sparsity, pattern)
    if learn_from not in (None, *get_args(LearnFrom)):
        raise ThinnerError(f"learn_from is 'original' or 'labels'; got {learn_from!r}.")
    if loss is not None and not callable(loss):
        raise ThinnerError(f"loss is a function (output, labels) -> number; got {loss!r}.")
    settings = TrainingOptions(steps=max(steps, 1), seed=seed, **training)
    named: dict[str, Any] = {"distribution": distribution, "score": score}
    options = {name: value for name, value in named.items() if value} | dict(options or {})
    method = method or ("magnitude" if "score" in options else None)
    chosen = make_method(method or "admm", SparsityMethod, "sparsity", options=options)
    chosen.check_steps(steps)
    evaluator = read_evaluator(eval_data, metric)
    check_repeatable(data, steps)

    context = ModelContext.of(
        model,
        data,
        samples,
        seed,
        example=example,
        ignore=ignore,
        outputs=outputs,
        learns=steps > 0,
        evaluator=evaluator,
    )
    original, sample, protected = context.original, context.sample, context.graph.protected
    evidence = Evidence(context.graph, sample.fitting, context.outputs, loss, seed)
    goal = Goal.of(request, evidence)
    trainer = Trainer(data, settings, original, sample, protected)
    tuning = FineTuning(trainer, evidence, learn_from) if steps else None
    if tuning and tuning.untrained and not method:
        chosen = Gradual(**options)
    chosen.check(goal)
    if context.evaluator:
        context.evaluator.score(original)  # a metric that fails does so before the long work

    if isinstance(chosen, OneShot):
        sparse, counts = chosen.apply(goal)
        sparse = recalibrated(sparse, evidence, sample)
        summary = tuning.after_pruning(sparse, FixedMasks(counts, goal.pattern)) if tuning else None
    else:
        assert tuning and isinstance(chosen, ScheduledMethod)
        sparse, rule = chosen.prepare(goal)
        shared: dict[str, Any] = {"data": sample, "loss": loss, "outputs": context.outputs, "seed": seed}
        hook = Sparsifier(context.example, sparsity, rule, pattern=pattern, ignore=context.ignore, **shared)
        summary = tuning.while_pruning(sparse, hook)

    notes = [f"The method was {id_of(chosen)}."]
    if tuning:
        target = "the labels" if tuning.on_labels else "the original's last features and outputs"
        notes.append(f"The {steps:,} steps trained on {target}; learn_from= chooses.")
    result = finish(context, sparse, training=summary, notes=notes)
    describe_zeros(result.report, original, sparse, goal.layers, protected)
    return result


class FineTuning:
    """Trains sparse copies of `evidence.model` in place. Without `learn_from`, it decides what they learn."""

    def __init__(self, trainer: Trainer, evidence: Evidence, learn_from: LearnFrom | None) -> None:
        assert trainer.sample
        self.trainer, self.evidence, self.sample = trainer, evidence, trainer.sample
        self.untrained = _is_untrained(evidence)
        self.on_labels = learn_from == "labels" if learn_from else self.untrained
        if self.on_labels:
            if not evidence.has_labels:
                raise DataError("learn_from='labels' needs labels. Pass batches of (inputs, labels).")
            with sandbox(evidence.model), evaluating(evidence.model):
                Task(evidence.model, evidence.loss or label_loss).check(self.sample.largest_batch)

    def after_pruning(self, model: nn.Module, masks: Hook) -> TrainingSummary:
        """Train a model whose zeros are final. If it learns from the original, the best weights are kept."""
        if self.on_labels:
            return self.while_pruning(model, masks)
        trainer = self.trainer
        if self.untrained and not trainer.options.learning_rate:
            trainer = trainer.with_options(learning_rate=TUNING_RATE)
        return recover(trainer, model, self.evidence.outputs, [masks], soft_weight=SPARSE_SOFT_WEIGHT)

    def while_pruning(self, model: nn.Module, masks: Hook) -> TrainingSummary:
        """Train a model whose zeros the hook changes on the way, so that only its last weights will do."""
        trainer = self.trainer
        rate = FRESH_RATE if self.untrained else _PRUNING_RATE * trainer.scale.share
        if self.on_labels:
            loss = self.evidence.loss or label_loss
            return trainer.train(model, [masks], loss=loss, rate=rate, train_mode=True, imitates=False)
        # Dropout only blurs what the original teaches, but BatchNorm must follow the changes. A detector
        # selects no boxes in train mode, so it stays in eval mode.
        train_mode = not self.sample.pinned and any(isinstance(m, AnyBatchNorm) for m in model.modules())
        hooks = [masks, imitation(trainer, self.evidence.outputs)]
        return trainer.train(model, hooks, rate=rate, train_mode=train_mode)


def _is_untrained(evidence: Evidence) -> bool:
    """Tell whether there are labels that the model is meant to predict, and does not."""
    model, batches = evidence.model, some_of(evidence.batches, _SAMPLES)
    if not evidence.has_labels:
        return False
    if not all(isinstance(batch.labels, Tensor) and batch.size > 1 for batch in batches):
        return is_fresh(model)
    try:
        with sandbox(model), evaluating(model):
            own = sum(float(evidence.loss_on(batch)) for batch in batches)
            shuffled = sum(float(evidence.loss_on(replace(b, labels=b.labels.roll(1, 0)))) for b in batches)
    except DataError:  # labels for another task
        return False
    return own >= _TRAINED * shuffled and bool(evidence.outputs.logits or evidence.loss or is_fresh(model))


def describe_zeros(
    report: Report, original: nn.Module, sparse: nn.Module, layers: Sequence[Layer], ignored: Collection[str]
) -> None:
    """Add the layers' sparsities and the saved size to a report, and say what zeros do not do."""
    weights = {layer.weight: sparse.get_parameter(layer.weight) for layer in layers}
    report.parts = [
        Part(name=name.removesuffix(".weight"), way="weights", before=w.numel(), after=int(w.count_nonzero()))
        for name, w in weights.items()
    ]
    report.sparsity = 1 - sum(part.after for part in report.parts) / sum(part.before for part in report.parts)
    saved = Figure(name="saved bytes", before=saved_bytes(original), after=saved_bytes(sparse), unit="bytes")
    report.figures = [Figure(name="nonzeros", before=_nonzeros(original), after=_nonzeros(sparse)), saved]
    noun = "layers" if len(layers) > 1 else "layer"
    report.outcome = (
        f"{report.sparsity:.1%} of the weights of {len(layers):,} {noun} are zero, "
        f"and the saved model takes {saved.share:.1%} of the bytes. Zeros alone make nothing faster"
    )
    report.notes.append(
        "In memory and when exported, the weights are dense. thinner.compile_sparse turns zeros into speed."
    )
    covered = {*weights, *ignored}
    rest = {name: p.numel() for name, p in sparse.named_parameters() if p.ndim > 1 and name not in covered}
    if names := [owner(name) or name for name in sorted(rest, key=lambda name: -rest[name])]:
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        report.notes.append(
            f"{sum(rest.values()):,} weights were left dense, such as those of embeddings and of grouped, "
            f"tied or very wide layers: {', '.join(names[:_NAMED])}{more}."
        )


def _nonzeros(model: nn.Module) -> int:
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())
