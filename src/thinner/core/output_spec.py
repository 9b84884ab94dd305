"""The option `outputs=`, and the guesses that stand in for it: which outputs count, and of what kind."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, suggest
from thinner.core.nests import ROOT
from thinner.core.output_weights import has_background

Kind: TypeAlias = Literal["logits", "values", "scores", "boxes"]
OutputSpec: TypeAlias = str | Sequence[str] | Mapping[str, Kind] | Callable[[Any], Any] | None
"""Which outputs count: names, names with their kinds, or a function from the output to tensors."""

CANDIDATES = "candidates"
"""The name of all the scores from which a detector picks its output."""
LOWEST_LOGIT = -1e4
"""A logit from this down stands for a class that is masked out."""
_FEWEST_CLASSES = 5
"""Fewer unlabelled outputs may well be a regression, and as values they lose little even if they are not."""
_WIDEST_LOGITS = 50
"""The standard deviation across the classes that no classifier's logits reach."""
_UNEVEN = 10
"""Values whose spreads differ by this factor are in different units."""
_FEWEST_ROWS, _MOST_ROWS, _CLEAR_LEAD = 64, 512, 1.2
"""Classifiers' winners lead by 1.4 to 1.7 times what chance gives, and features' by 0.7 to 1.1."""


def chosen_names(found: dict[str, Tensor], spec: OutputSpec) -> list[str]:
    """Return the names of the outputs that count. Beside logits, hidden states and attentions do not."""
    if spec is None or callable(spec):
        names = sorted((name for name in found if name.endswith("logits")), key=len)
        skipped = ("hidden_state", "attentions") if names else ()
        names += [name for name in found if name not in names and not any(word in name for word in skipped)]
    else:
        names = [spec] if isinstance(spec, str) else list(spec)
    if not names:
        raise ThinnerError("The model returns no floating-point tensor. Make forward return its scores.")
    for name in names:
        if name not in found:
            raise ThinnerError(f"The model has no output {name!r}.{suggest(name, found)}")
    return names


def infer_kinds(tensors: dict[str, Tensor], batch: Batch) -> tuple[dict[str, Kind], bool]:
    """Return the kind of each output, and whether logits were only guessed."""
    boxes = [name for name, t in tensors.items() if name.endswith("boxes") and t.shape[-1:] == (4,)]
    detects = bool(boxes) or CANDIDATES in tensors
    logits, guessed = _find_logits(tensors, batch.labels)
    kinds: dict[str, Kind] = dict.fromkeys(tensors, "values")
    for name, tensor in tensors.items():
        if name in boxes:
            kinds[name] = "boxes"
        elif detects and name in logits and tensor.ndim > 2:
            kinds[name] = "logits" if has_background(tensor.float()) else "scores"
        elif detects and name.endswith(("scores", CANDIDATES)):
            kinds[name] = "scores"
        elif name in logits or _is_segmentation(name, tensor, batch):
            kinds[name] = "logits"
    return kinds, guessed


def is_map(tensor: Tensor, batch: Batch) -> bool:
    """Return whether a tensor has several channels for the pixels of an input."""
    return tensor.ndim > 3 and tensor.shape[1] > 1 and any(x.ndim == tensor.ndim for x in batch.tensors)


def _is_segmentation(name: str, tensor: Tensor, batch: Batch) -> bool:
    """Return whether an output holds a class for each pixel, going by its name or by the labels."""
    if not is_map(tensor, batch) or are_probabilities(tensor.movedim(1, -1)):
        return False
    if name.endswith("logits"):
        return True
    labels = batch.labels
    if isinstance(labels, Tensor) and labels.ndim > 2:
        return not labels.is_floating_point() and labels.shape == tensor[:, 0].shape
    return name in ("out", "aux") and _is_confident(tensor.movedim(1, -1).float())


def _find_logits(tensors: dict[str, Tensor], labels: Any) -> tuple[list[str], bool]:
    """Find the logits by name, by the labels or else by a guess. Also return whether it was a guess."""
    able = {name: t.detach().float() for name, t in tensors.items() if t.ndim in (2, 3) and t.shape[-1] > 1}
    if named := [name for name in able if name.endswith("logits")]:
        return named, False
    able = {name: tensor for name, tensor in able.items() if not are_probabilities(tensor)}
    telling = isinstance(labels, Tensor) and (labels.is_floating_point() or labels.numel() >= 8)
    if telling and not (labels.is_floating_point() and are_probabilities(labels)):
        predicting = [name for name, tensor in able.items() if _predicts(tensor, labels)]
        if predicting or labels.is_floating_point():
            return predicting, False
    guesses = [name for name, t in able.items() if (name == ROOT or name.isdigit()) and _could_be_logits(t)]
    return guesses[:1], bool(guesses)


def are_probabilities(tensor: Tensor) -> bool:
    """Return whether the values along the last axis are shares that sum to 1."""
    return tensor.ndim > 1 and bool((tensor >= 0).all() and ((tensor.sum(-1) - 1).abs() < 0.02).all())


def _predicts(tensor: Tensor, labels: Tensor) -> bool:
    """Return whether the tensor has one entry for each class, or hits the labels far above chance."""
    if labels.is_floating_point() or labels.shape != tensor.shape[:-1]:
        return False
    hits = float((tensor.argmax(-1) == labels).float().mean())
    return int(labels.max()) + 1 == tensor.shape[-1] or hits > 0.3 + 1 / tensor.shape[-1]


def _is_confident(tensor: Tensor) -> bool:
    """Return whether softmax gives one class far more than its share, and not always the same one."""
    top, which = tensor.softmax(-1).max(-1)
    varies = len(which.unique()) > 1 or which.numel() < 8
    return tensor.shape[-1] >= _FEWEST_CLASSES and varies and float(top.mean()) > 0.3 + 1 / tensor.shape[-1]


def _could_be_logits(tensor: Tensor) -> bool:
    """Return whether softmax is confident, on values of a modest size that are all in one unit."""
    if not _is_confident(tensor):
        return False
    if tensor.min() <= LOWEST_LOGIT and tensor.max() < -LOWEST_LOGIT / 10:  # some classes are masked out
        return True
    rows = tensor.flatten(0, -2)
    spreads = [rows.std(0), tensor.std(-1).mean(0).flatten()] if len(rows) >= 8 else []
    even = all(spread.max() <= _UNEVEN * spread.quantile(0.1) for spread in spreads)
    return even and bool(tensor.std(-1).median() <= _WIDEST_LOGITS)


def are_exclusive(tensors: list[Tensor]) -> bool:
    """Return whether each row has one winner, as a classifier's logits do. Too few rows pass.

    Large features are confident under softmax too, but their largest leads the second by no more than it
    does once each column is shuffled on its own.
    """
    rows = torch.cat([t.flatten(0, -2)[:_MOST_ROWS] for t in tensors if t.shape[-1] == tensors[0].shape[-1]])
    rows = rows[:_MOST_ROWS].cpu()
    if len(rows) < _FEWEST_ROWS or rows.min() <= LOWEST_LOGIT:
        return True
    rows = rows - rows.mean(1, keepdim=True)
    order = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)).argsort(0)
    real, shuffled = (-float(t.topk(2).values.diff().mean()) for t in (rows, rows.gather(0, order)))
    return real > _CLEAR_LEAD * shuffled
