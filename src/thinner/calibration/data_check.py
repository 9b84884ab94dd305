"""Refusing, before the long work, labels or data that the original was plainly not made for."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor, nn

from thinner.calibration.metrics import Evaluator, Score
from thinner.calibration.metrics.classes import Confusion, is_meaningful
from thinner.calibration.metrics.score import PERPLEXITY, TOP1
from thinner.calibration.metrics.vision import VOID
from thinner.calibration.sample import Sample, some_of
from thinner.core.batches import IGNORED, Batch, read_batches
from thinner.core.errors import DataError, MissingExtraError
from thinner.core.outputs import Outputs
from thinner.core.state import observing
from thinner.core.weights import is_fresh

_SCORED, _FEWEST = 256, 16
"""How many of the data's own labels are checked, and the fewest that can show anything."""
_DRY_RUN = 100
"""An untrained model on fewer samples is someone trying out a script, who has no quality to lose."""
_BATCHES = 16
"""How many batches of `eval_data` are read to check the order of its classes, if its metric is not top-1."""
_NO_SKILL, _SOME_SKILL = 0.02, 0.4
"""Shares of the way from chance to a perfect score. A model is refused only if it is surely under the second,
and from there up the data is the model's, whatever else it shows."""
_OTHER_UNITS = -1e4
"""Down to this R², the model may be a scorer whose units are not the labels', and then only order counts."""
_SHOWN = 20
_SAMPLES, _FEWEST_VALUES, _MOST_VALUES = 64, 16, 16_384
"""The samples to run, the fewest values that a channel needs, and the most to keep of one batch."""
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
    batches, score = [batch.plain for batch in some_of(sample.fitting, _SCORED)], None
    if isinstance(sample.example.labels, Tensor) and not are_placeholders(sample):
        with suppress(DataError, MissingExtraError):  # labels that suit no metric at hand
            score = Evaluator(batches, outputs=outputs).score(original)
            if score.name == "r2" and score.is_at_chance and score.value > _OTHER_UNITS:
                score = Evaluator(batches, "spearman", outputs=outputs).score(original)
    if not (score and (score.skill or 0) >= _SOME_SKILL):
        check_scale(original, batches)
    if score and _is_about_the_output(score, outputs):
        _check_order(score, "data")
        if (score.samples or 0) >= _FEWEST and not (learns or is_fresh(original)):
            _check_chance(score, "data")


def check_labels(evaluator: Evaluator, outputs: Outputs, *, steers: bool, learns: bool = False) -> None:
    """Refuse `eval_data` if the original's score on it shows that its labels are not the model's.

    A score that `steers` the choice of a model must be over chance on however few samples.
    """
    original = evaluator.original
    assert original is not None
    score = evaluator.score(original)
    if score.is_agreement:
        return
    samples = score.samples or 0
    is_flipped = score.name == TOP1 and (score.skill or 0) < -3 * score.skill_error
    is_dry_run = samples < _DRY_RUN and not is_flipped and is_fresh(original)
    strict = not is_dry_run and (steers or (not learns and samples >= _FEWEST))
    if not _is_about_the_output(score, outputs):
        if strict:
            raise DataError(
                f"The original scores only {score}, so its output seems not to be class scores, or it is at "
                "chance on these labels. Check the labels and the scale of the inputs, pass your own "
                "metric(model, data), or declare the output as 'logits' in outputs."
            )
        return
    by_class = score if score.name in (TOP1, PERPLEXITY) else _top1(original, evaluator.data, outputs)
    if by_class:
        _check_order(by_class, "eval_data")
    if strict:
        _check_chance(score, "eval_data")


def are_placeholders(sample: Sample) -> bool:
    """Tell whether all the samples have one label, as a loader gives to a folder without classes."""
    labels = [batch.labels for batch in (*sample.fitting, *sample.unseen)]
    tensors = [label.flatten() for label in labels if isinstance(label, Tensor)]
    return len(tensors) == len(labels) and len(torch.cat(tensors).unique()) == 1


def _is_about_the_output(score: Score, outputs: Outputs) -> bool:
    """Return False for the top-1 of an output that holds no class scores, such as an embedding."""
    return (
        score.name != TOP1 or is_meaningful(score, outputs) or Confusion(score.confusion).answers_are_labels
    )


def _top1(original: nn.Module, data: Iterable[object], outputs: Outputs) -> Score | None:
    """Take the top-1 on the first batches of data that is meant for another metric, if it has classes."""

    def without_void(batch: Batch) -> Batch:
        if batch.labels.ndim <= 2:
            return batch
        return replace(batch, labels=batch.labels.long().where(batch.labels != VOID, IGNORED))

    with suppress(Exception):  # the caller's own metric may read any kind of data
        batches = list(map(without_void, islice(read_batches(original, data), _BATCHES)))
        score = Evaluator(batches, TOP1, outputs=outputs).score(original)
        return score if _is_about_the_output(score, outputs) else None
    return None


def _check_chance(score: Score, source: str) -> None:
    if score.skill is None or score.skill + 2 * score.skill_error >= _SOME_SKILL:
        return
    way_out = "For an output that this metric does not suit, pass another or your own metric(model, data)."
    if score.is_at_chance or score.skill < _NO_SKILL:
        raise DataError(
            f"The original scores at or under chance on the labels of {source}: {score}, where guessing "
            f"gives {score.chance:.3g}. So the labels, the preprocessing or the weights are not the model's. "
            "Check the order of the classes, the scale of the inputs and that the checkpoint was loaded. "
            f"{'Or pass the inputs without labels.' if source == 'data' else way_out}"
        )


def _check_order(score: Score, source: str) -> None:
    confusion = Confusion(score.confusion)
    order = confusion.better_order() if confusion.counts else None
    if not order:
        return
    listed = ", ".join(f"{label}: {index}" for label, index in islice(order.items(), _SHOWN))
    raise DataError(
        f"The labels of {source} are in another order than the model's classes: the original scores {score} "
        f"where chance is {score.chance:.3g}, but {100 * confusion.share(order):.1f} with each label read as "
        f"the class that {{{listed}{', ...' if len(order) > _SHOWN else ''}}} gives. Renumber the labels so "
        "or, for data files, list the classes in the model's order with --classes."
    )


def check_scale(model: nn.Module, batches: Sequence[Batch]) -> None:
    """Refuse data if what reaches the first BatchNorm varies far more or less than it did in training."""
    largest = max(batches, key=lambda batch: batch.size)
    inputs = [tensor for tensor in largest.tensors if tensor.is_floating_point() and tensor.ndim]
    if not inputs or not (first := _first_norm_input(model, batches)):
        return
    name, norm, values = first
    x, known = inputs[0].float(), norm.get_buffer("running_var").double().cpu()
    if bool((known == 1).all()) or len(values) != len(known) or values.shape[1] < _FEWEST_VALUES:
        return
    ratio = float((values.var(1).sum() / known.sum()).sqrt())
    if _is_too_large(values, known) or (x.ndim > 2 and _is_too_small(norm, x, values.var(1), known, ratio)):
        raise DataError(
            f"The data is not on the scale that the model was trained on: what reaches its first BatchNorm, "
            f"{name!r}, varies {ratio:.2g} times as much as it did in training. The inputs run from "
            f"{float(x.min()):.3g} to {float(x.max()):.3g}. Scale and normalise them as in training (for "
            "image files, with --mean and --std)."
        )


def _is_too_large(values: Tensor, known: Tensor) -> bool:
    """Return whether a tenth of the values lie far out in most channels, which outliers cannot cause."""
    reach = (values - values.median(1, keepdim=True).values).abs().quantile(0.9, 1) / 1.645
    return bool((reach / known.sqrt())[known > 1e-4 * known.max()].median() > _OTHER_SCALE)


def _is_too_small(norm: nn.Module, x: Tensor, seen: Tensor, known: Tensor, ratio: float) -> bool:
    """Return whether a signal was scaled down, or lies from 0 to 1 although the model's cannot have."""
    updates, momentum = int(getattr(norm, "num_batches_tracked", 0) or 0), getattr(norm, "momentum", None)
    if updates and momentum and (1 - momentum) ** updates > 0.01 * known.mean():
        return False  # the statistics still hold their initial variance of 1
    alike = torch.stack([seen, known])[:, (seen > 0) & (known > 1e-4 * known.max())].log().corrcoef()
    if alike.ndim < 2 or not alike[0, 1] > _SAME_PATTERN:
        return False
    return ratio < 1 / _OTHER_SCALE or bool(x.min() >= 0 and x.max() <= 1 and x.std() > _BEYOND_UNIT * ratio)


def _first_norm_input(model: nn.Module, batches: Sequence[Batch]) -> tuple[str, nn.Module, Tensor] | None:
    """Find the first layer with running statistics, and a row of values for each channel that it reads."""
    names = {m: n for n, m in model.named_modules() if "running_var" in dict(m.named_buffers(recurse=False))}
    seen: dict[nn.Module, list[Tensor]] = {}
    generator = torch.Generator().manual_seed(0)

    def watch(norm: nn.Module, args: Sequence[Tensor]) -> None:
        if (not seen or norm in seen) and args and args[0].ndim > 1:
            channels = args[0].detach().transpose(0, 1).flatten(1)
            some = torch.randperm(channels.shape[1], generator=generator)[:_MOST_VALUES]
            seen.setdefault(norm, []).append(channels[:, some].double().cpu())

    with observing(model), ExitStack() as hooks:
        for norm in names:
            hooks.enter_context(norm.register_forward_pre_hook(watch))
        count = 0
        for batch in batches if names else ():
            batch.run(model)
            if (count := count + batch.size) >= _SAMPLES:
                break
    return next(((names[norm], norm, torch.cat(parts, 1)) for norm, parts in seen.items()), None)
