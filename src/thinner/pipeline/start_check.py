"""Refusing, before the long work, labels or data that the original was plainly not made for."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor, nn

from thinner.batches import Batch
from thinner.calibration.sample import Sample, some_of
from thinner.errors import DataError, MissingExtraError
from thinner.metrics import Judge, Score, is_meaningful
from thinner.metrics.confusion import Confusion
from thinner.metrics.score import TOP1
from thinner.outputs import Outputs
from thinner.state import evaluating, sandbox
from thinner.training.optimizer import is_fresh

_SCORED, _FEWEST = 256, 16
"""So many of the data's own labels are checked. Fewer than the second figure show nothing."""
_NO_SKILL, _SOME_SKILL = 0.02, 0.4
"""Shares of the way from chance to a perfect score. A refused model is surely under the second."""
_WORKS = 75
"""A top-1 from which the data is the model's, whatever else it shows."""
_SHOWN = 20
_OTHER_SCALE = 8
"""Dark or flat photographs vary a quarter as much as usual, and pixels up to 255 over 50 times as much."""
_SAME_PATTERN = 0.9
"""The correlation of the channels' log variances from which the data differs in its scale alone."""
_BEYOND_UNIT = 0.8
"""Values from 0 to 1 have a standard deviation of at most 0.5, and normalised ones of about 1."""


def check_data(original: nn.Module, sample: Sample, outputs: Outputs, *, learns: bool) -> None:
    """Check the sample against its own labels, if it has any, and against the model's statistics.

    A model that `learns` from the labels may start at chance, and so may one that was never trained.
    """
    batches = [batch.plain for batch in some_of(sample.fitting, _SCORED)]
    score = None
    if outputs.logits and isinstance(sample.example.labels, Tensor) and not are_placeholders(sample):
        with suppress(DataError, MissingExtraError):  # labels that suit no metric at hand
            score = Judge(batches, outputs=outputs).score(original)
    if score and score.value >= _WORKS:
        _check_order(score, "data")
        return
    _check_scale(original, max(batches, key=lambda batch: batch.size))
    if score:
        _check_order(score, "data")
        if (score.samples or 0) >= _FEWEST and not (learns or is_fresh(original)):
            _check_chance(score, "data")


def are_placeholders(sample: Sample) -> bool:
    """Whether all the samples have one and the same label, as a loader gives to a folder without classes."""
    labels = [batch.labels for batch in (*sample.fitting, *sample.unseen)]
    tensors = [label.flatten() for label in labels if isinstance(label, Tensor)]
    return len(tensors) == len(labels) and len(torch.cat(tensors).unique()) == 1


def check_labels(judge: Judge, outputs: Outputs, *, learns: bool = False, steers: bool = False) -> None:
    """Refuse `eval_data` if the score of the judge's original shows that its labels are not the model's.

    A score that `steers` the choice of a model must be over chance on however few samples.
    """
    if judge.original is None or (score := judge.score(judge.original)).is_agreement:
        return
    strict = steers or (not learns and (score.samples or 0) >= _FEWEST)
    if score.name == TOP1 and not is_meaningful(score, outputs):
        if strict:
            raise DataError(
                f"The original scores only {score}, so its output seems not to be class scores, or it is at "
                "chance on these labels. Check the labels and the scale of the inputs, pass your own "
                "metric(model, data), or declare the output as 'logits' in outputs."
            )
        return
    _check_order(score, "eval_data")
    if strict:
        _check_chance(score, "eval_data")


def _check_chance(score: Score, source: str) -> None:
    if score.skill is None:
        return
    if (score.is_at_chance or score.skill < _NO_SKILL) and _most_skill(score) < _SOME_SKILL:
        raise DataError(
            f"The original scores at or under chance on the labels of {source}: {score}, where guessing "
            f"gives {score.chance:.3g}. So the labels, the preprocessing or the weights are not the model's. "
            "Check the order of the classes, the scale of the inputs and that the checkpoint was loaded. "
            f"{_escape(source)}"
        )


def _most_skill(score: Score) -> float:
    """The upper end of the interval of the score's skill."""
    reach = 2 * (score.standard_error or 0)
    best = score.model_copy(update={"value": score.value + (reach if score.higher_is_better else -reach)})
    return best.skill or 0.0


def _check_order(score: Score, source: str) -> None:
    confusion = Confusion(score.confusion)
    if not (confusion.counts and (order := confusion.better_order())):
        return
    listed = ", ".join(f"{label}: {index}" for label, index in list(order.items())[:_SHOWN])
    raise DataError(
        f"The labels of {source} are in another order than the model's classes: the original scores {score} "
        f"where chance is {score.chance:.3g}, but {100 * confusion.share(order):.1f} with each label read as "
        f"the class that {{{listed}{', ...' if len(order) > _SHOWN else ''}}} gives. Renumber the labels so "
        f"or, for data files, list the classes in the model's order with --classes. {_escape(source)}"
    )


def _escape(source: str) -> str:
    if source == "data":
        return "Or pass the inputs without labels."
    return "For an output that this metric does not suit, pass another or your own metric(model, data)."


def _check_scale(original: nn.Module, batch: Batch) -> None:
    """Compare what reaches the first BatchNorm with what reached it in training."""
    if not (first := _first_norm_input(original, batch)):
        return
    name, norm, seen = first
    known = norm.get_buffer("running_var").double().cpu()
    if bool((known == 1).all()) or seen.shape != known.shape:
        return
    ratio = float((seen.sum() / known.sum()).sqrt())
    inputs = [t for t in batch.tensors if t.is_floating_point() and t.numel() > 1]
    if not inputs or not (ratio > _OTHER_SCALE or _is_too_small(original, norm, inputs[0], seen, ratio)):
        return
    raise DataError(
        f"The data is not on the scale that the model was trained on: what reaches its first BatchNorm, "
        f"{name!r}, varies {ratio:.2g} times as much as it did in training. The inputs run from "
        f"{float(inputs[0].min()):.3g} to {float(inputs[0].max()):.3g}. Scale and normalise them as in "
        "training (for image files, with --mean and --std)."
    )


def _is_too_small(model: nn.Module, norm: nn.Module, x: Tensor, seen: Tensor, ratio: float) -> bool:
    """Whether the input was scaled down, or lies from 0 to 1 although the model's cannot have."""
    known = norm.get_buffer("running_var").double().cpu()
    updates, momentum = int(getattr(norm, "num_batches_tracked", 0) or 0), getattr(norm, "momentum", None)
    if updates and momentum and (1 - momentum) ** updates > 0.01 * known.mean():
        return False  # the statistics still hold their initial variance of 1
    alike = torch.stack([seen, known])[:, (seen > 0) & (known > 1e-4 * known.max())].log().corrcoef()[0, 1]
    if ratio < 1 / _OTHER_SCALE:
        return bool(alike > _SAME_PATTERN) or not is_fresh(model)
    in_unit_range = x.min() >= 0 and x.max() <= 1
    return bool(in_unit_range and alike > _SAME_PATTERN and x.float().std() > _BEYOND_UNIT * ratio)


def _first_norm_input(model: nn.Module, batch: Batch) -> tuple[str, nn.Module, Tensor] | None:
    """The first layer that keeps running statistics, with the variance of each channel that it reads."""
    names = {m: n for n, m in model.named_modules() if m._buffers.get("running_var") is not None}
    found: list[tuple[str, nn.Module, Tensor]] = []

    def watch(norm: nn.Module, args: Sequence[Tensor]) -> None:
        if not found and args and args[0].ndim > 1:
            channels = args[0].detach().transpose(0, 1).flatten(1)
            found.append((names[norm], norm, channels.float().var(1, correction=0).double().cpu()))

    if names and batch.size * max(t[:1].numel() for t in batch.tensors if t.ndim) >= _FEWEST:
        with sandbox(model), evaluating(model), ExitStack() as hooks:
            for norm in names:
                hooks.enter_context(norm.register_forward_pre_hook(watch))
            batch.run(model)
    return found[0] if found else None
