"""Choosing the tensors of a model's output that count, and measuring the damage between two outputs.

Damage is the one unit in which every change to a model is judged: the KL divergence from the original's
logits, or 1 - R² against its values.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError, ThinnerError, suggest
from thinner.core.nests import ROOT, walk
from thinner.core.output_weights import (
    Spread,
    box_weights,
    confidence_of,
    has_background,
    row_weights,
    score_weight,
)
from thinner.core.state import observing, seeded
from thinner.core.weights import at_least_float32, is_finite

_BEFORE_SELECTION = "Wrap the model so that it returns its scores before any threshold, top-k or NMS."
_ENOUGH_SAMPLES, _ENOUGH_VALUES = 128, 2**22
"""So many samples, or so many values, are enough to show an output's kind and its spread."""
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


def joined(items: Sequence[Any]) -> dict[str, Tensor]:
    """Join a detector's outputs for several images into one dict, by concatenating under each name."""
    parts: dict[str, list[Tensor]] = {}
    for name, tensor in (pair for item in items for pair in walk(item)):
        parts.setdefault(name, []).append(tensor)
    return {
        name: torch.cat([t if t.ndim == 2 else t.flatten() for t in found]) for name, found in parts.items()
    }


@dataclass(frozen=True)
class Outputs:
    """The tensors of a model's output that count, by name, each with its kind: logits, values and so on."""

    kinds: dict[str, Kind]
    guessed: bool = False
    """Whether a bare tensor was taken for logits from its values alone."""
    transform: Callable[[Any], Any] | None = None
    """A function that is applied to the model's output before its tensors are looked for."""
    maps: frozenset[str] = frozenset()
    """The logits that have a class for each pixel, on axis 1."""
    before_sigmoid: frozenset[str] = frozenset()
    """The scores that the model returns before their sigmoid."""
    spreads: dict[str, Spread] = field(default_factory=dict, compare=False)
    """What the errors in each output are measured against, if it holds values or may do."""

    @classmethod
    def of(cls, model: nn.Module, batches: Iterable[Batch], spec: OutputSpec = None) -> "Outputs":
        """Run the model on its largest few batches, and decide what `spec` leaves open."""
        largest, *others = sorted(batches, key=lambda batch: -batch.size)
        runs = [(largest.attempt(model), largest)]
        if not (outputs := cls._from_runs(runs, spec)).spreads:
            return outputs
        for batch in others:
            values = sum(tensor.numel() for output, _ in runs for _, tensor in walk(output))
            if sum(done.size for _, done in runs) >= _ENOUGH_SAMPLES or values >= _ENOUGH_VALUES:
                break
            runs.append((batch.attempt(model), batch))
        return cls._from_runs(runs, spec)

    @classmethod
    def infer(cls, output: Any, batch: Batch, spec: OutputSpec = None) -> "Outputs":
        """Decide what `spec` leaves open from one output that the model gave for `batch`."""
        return cls._from_runs([(output, batch)], spec)

    @classmethod
    def _from_runs(cls, runs: list[tuple[Any, Batch]], spec: OutputSpec) -> "Outputs":
        output, batch = runs[0]
        per_image = batch.images and isinstance(output, list) and len(output) == batch.size
        transform = spec if callable(spec) else None
        if per_image and not transform:
            transform = joined
        found = dict(walk(transform(output) if transform else output))
        found = {name: t.detach() for name, t in found.items() if t.is_floating_point() and name != "loss"}
        chosen = {name: found[name] for name in chosen_names(found, spec)}
        kinds, guessed = (dict(spec), False) if isinstance(spec, Mapping) else infer_kinds(chosen, batch)
        if set(kinds.values()) - set(get_args(Kind)):
            raise ThinnerError(
                f"An output's kind is 'logits' or 'values', or else 'scores' or 'boxes'; got {kinds}."
            )
        maps = (n for n, t in chosen.items() if kinds[n] == "logits" and is_map(t, batch))
        unbounded = (n for n, t in chosen.items() if kinds[n] == "scores" and (t != t.clamp(0, 1)).any())
        outputs = cls(kinds, guessed, transform, frozenset(maps), frozenset(unbounded))
        selected = [outputs.select(*run) for run in runs]
        seen = {name: [tensors[name].detach() for tensors in selected] for name in kinds}
        for name, tensors in seen.items():
            if not all(map(is_finite, tensors)):
                raise DataError(
                    f"The model's output {name!r} holds NaN or infinity. Check the input's scale."
                )
        guess = str(outputs.logits)
        if guessed and not are_exclusive(seen[guess]):
            kinds[guess], guessed = "values", False
        spreads = {name: Spread.of(seen[name]) for name in kinds if guessed or kinds[name] == "values"}
        return replace(outputs, kinds=kinds, guessed=guessed, spreads=spreads)

    @property
    def logits(self) -> str | None:
        """The name of the first output that holds logits."""
        return next((name for name, kind in self.kinds.items() if kind == "logits"), None)

    @property
    def finds_objects(self) -> bool:
        """Whether the model is a detector or a segmenter, most of whose predictions are background."""
        return bool(self.maps or {"scores", "boxes"} & set(self.kinds.values()))

    def counted(self, output: Any) -> dict[str, Tensor]:
        """Return the tensors that count, in at least float32."""
        found = dict(walk(self.transform(output) if self.transform else output))
        if missing := [name for name in self.kinds if name not in found]:
            raise DataError(
                f"The model returns no {missing[0]!r} here. Name in outputs= those that it always returns."
            )
        return {name: at_least_float32(found[name]) for name in self.kinds}

    def select(self, output: Any, batch: Batch | None = None) -> dict[str, Tensor]:
        """Return the tensors that count, ready to compare: classes last and, given `batch`, no padding."""
        mask = batch.output_mask if batch else None
        chosen = {}
        for name, tensor in self.counted(output).items():
            if mask is not None and tensor.ndim > 2 and tensor.shape[:2] == mask.shape and not mask.all():
                tensor = tensor[mask]
            if self.kinds[name] == "logits" and tensor.numel() and tensor.detach().amin() < LOWEST_LOGIT:
                tensor = tensor.clamp(min=LOWEST_LOGIT)
            tensor = tensor.movedim(1, -1) if name in self.maps else tensor
            chosen[name] = tensor.sigmoid() if name in self.before_sigmoid else tensor
        return chosen

    def weights(self, want: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights of a detector's or a segmenter's predictions. Other models have none."""
        if not self.finds_objects:
            return {}
        logits, scores, boxes = (
            {name: want[name].detach() for name in self.kinds if self.kinds[name] == kind}
            for kind in ("logits", "scores", "boxes")
        )
        evidence = list(logits.values()), list(scores.values())
        return (
            {name: row_weights(t) for name, t in logits.items()}
            | {name: score_weight(t) for name, t in scores.items()}
            | {n: box_weights(t, confidence_of(t, *evidence)) for n, t in boxes.items()}
        )

    def errors(self, got: dict[str, Tensor], want: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return, for each output from `select`, the errors whose mean is its damage.

        Logits have a KL divergence for each row. Anything else has a weighted squared error for each value.
        """
        if name := next((name for name in self.kinds if got[name].shape != want[name].shape), None):
            raise ThinnerError(f"The two models' output {name!r} differs in shape. {_BEFORE_SELECTION}")
        weights, errors = self.weights(want), {}
        for name, kind in self.kinds.items():
            ours, theirs = got[name], want[name]
            if kind == "logits":
                errors[name] = _divergences(ours, theirs) * weights.get(name, 1.0)
            elif kind == "values":
                errors[name] = self.spreads[name].weights(theirs) * (ours - theirs).square()
            else:
                errors[name] = weights[name] * ours.numel() * (ours - theirs).square()
        return errors

    def damage(self, got: dict[str, Tensor], want: dict[str, Tensor]) -> Tensor:
        """Return the mean over outputs of the KL divergence (logits) or of 1 - R² (values)."""
        errors = self.errors(got, want).values()
        return torch.stack([error.sum() / max(error.numel(), 1) for error in errors]).mean()


def divergence(got: Tensor, want: Tensor) -> Tensor:
    """Return KL(softmax(want) || softmax(got)) over the last axis, averaged over the others."""
    return _divergences(got, want).mean()


def _divergences(got: Tensor, want: Tensor) -> Tensor:
    return F.kl_div(got.log_softmax(-1), want.log_softmax(-1), log_target=True, reduction="none").sum(-1)


def relative_error(got: Tensor, want: Tensor) -> Tensor:
    """Return the squared error as a share of the squared size of `want`."""
    return (got - want).square().sum() / want.square().sum().clamp(min=1e-30)


def outputs_on(model: nn.Module, batches: Iterable[Batch]) -> list[Any]:
    """Return the model's output for each batch, in eval mode. The model is left as it was."""
    with observing(model), seeded(0):
        return [batch.run(model) for batch in batches]


def same_outputs(got: Any, want: Any) -> bool:
    """Return whether two nests hold the same tensors, up to rounding."""
    ours, theirs = dict(walk(got)), dict(walk(want))
    return ours.keys() == theirs.keys() and all(are_close(ours[name], theirs[name]) for name in ours)


def are_close(got: Tensor, want: Tensor) -> bool:
    """Return whether two tensors differ by no more than rounding explains."""
    if got.shape != want.shape or not want.is_floating_point():
        return torch.equal(got, want)
    error = relative_error(*(tensor.float().nan_to_num(0.0, 0.0, 0.0) for tensor in (got, want)))
    return bool(error < max(1e-7, 30 * torch.finfo(want.dtype).eps ** 2))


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
