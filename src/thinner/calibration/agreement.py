"""Measuring how closely a model's outputs follow the original's, which needs no labels."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import Tensor, nn

from thinner.calibration.backward import temperature
from thinner.calibration.drop import Drop, Rule, regrets, rule_for
from thinner.core.batches import Batch
from thinner.core.output_weights import Spread
from thinner.core.outputs import Outputs
from thinner.core.progress import track
from thinner.core.state import observing, seeded
from thinner.core.uncertainty import Interval, around, rank_correlation, ratio_error, wilson

_WORST = 3
_FEW_ERRORS = 2
"""Added to the errors that chance would make, so that one or two on a rare class do not decide `kept`."""
_FAR_WORSE = 0.75
"""An output or a column that keeps under this share of the usual is named."""
_FEW_COLUMNS = 32
_FEW_OTHERS, _RARE = 8, 0.1
"""Answers are one-sided if under so many of them, and under this share, are not the commonest."""
_UNSEEN_REGRET = 25.0
"""The points of one changed answer that the sample may have missed, so that few samples leave a doubt."""
_KEPT_VALUES = 2**26


class Worst(BaseModel):
    """One of the samples on which a model is furthest from the original."""

    sample: int
    """Its position in the data, from 0."""
    damage: float


class Agreement(BaseModel):
    """How closely a model's outputs follow the original's, over all the samples compared."""

    damage: float
    """The KL divergence of logits or 1 - R² of values, averaged over the outputs."""
    top1: float | None = None
    """For logits, the percentage of predictions that are the original's. Background counts little."""
    r2: float | None = None
    """For anything else, the share of the spread of the original's values that the model reproduces."""
    interval: Interval | None = None
    """The 95% interval of `top1` or of `r2`."""
    output: str | None = None
    """Of several outputs, the one that these figures are for: the first, unless another is far worse."""
    cosine: float | None = None
    """For vectors, the mean cosine to the original's."""
    rank_correlation: float | None = None
    """For a single score, Spearman's correlation with the original's."""
    worst_column: tuple[int, float] | None = None
    """Of a few columns of values, the index and the R² of one that is far worse than their mean."""
    kept: float = 1.0
    """The agreement on one scale for every kind of output: 1 is the original, and 0 is guessing."""
    drop: Drop | None = None
    """The loss of quality that this should mean. Of several outputs, it is the largest."""
    worst: list[Worst] = Field(default_factory=list)
    samples: int
    softened: float = Field(default=0.0, exclude=True)
    """The damage with softened logits. It rests on all samples, not on a few flips, so it suits choices."""
    one_sided: bool = Field(default=False, exclude=True, repr=False)
    """Whether nearly all the original's answers were one class, so that the others were hardly tried."""
    damages: list[float] = Field(default_factory=list, exclude=True, repr=False)
    """The damage on each sample, in the order in which they were compared."""
    drops: list[float] = Field(default_factory=list, exclude=True, repr=False)
    """The points that each of them loses."""

    def with_worst(self, positions: Sequence[int]) -> "Agreement":
        """Return a copy that lists its worst samples, given each sample's position in the user's data."""
        if len(positions) < len(self.damages):
            return self
        order = np.argsort(-np.nan_to_num(self.damages, nan=np.inf), kind="stable")[:_WORST]
        worst = [Worst(sample=positions[i], damage=self.damages[i]) for i in order if self.damages[i] > 0]
        return self.model_copy(update={"worst": worst})


@dataclass
class Answers:
    """The original's outputs on some batches, which are kept for the next comparison while they are small."""

    original: nn.Module
    batches: Sequence[Batch]
    outputs: Outputs
    room: int = _KEPT_VALUES
    """The values that may still be kept. The first batch's always are."""
    _kept: dict[int, dict[str, Tensor]] = field(default_factory=dict, init=False)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if index in self._kept:
            return self._kept[index]
        with observing(self.original):
            wanted = _run(self.original, self.batches[index], self.outputs)
        self.room -= sum(tensor.numel() for tensor in wanted.values())
        if self.room >= 0 or not index:
            self._kept[index] = wanted
        return wanted

    @property
    def rules(self) -> dict[str, Rule]:
        """What a point is for each output."""
        first, size = self[0], self.batches[0].size
        return {name: rule_for(kind, first[name], size) for name, kind in self.outputs.kinds.items()}

    def agreements(self, models: Sequence[nn.Module]) -> list[Agreement]:
        """Return each model's agreement with the original, from one pass of each over the batches."""
        outputs, first, rules = self.outputs, self[0], self.rules
        tallies = [{name: _Tally(rule) for name, rule in rules.items()} for _ in models]
        temperatures = {n: temperature(first[n]) if k == "logits" else 1.0 for n, k in outputs.kinds.items()}
        with observing(*models):
            for index, batch in track(list(enumerate(self.batches)), "Comparing"):
                want = self[index]
                weights = outputs.weights(want)
                for model, by_output in zip(models, tallies, strict=True):
                    got = _run(model, batch, outputs)
                    errors = outputs.errors(got, want)
                    soft = outputs.errors(
                        *({n: t / temperatures[n] for n, t in side.items()} for side in (got, want))
                    )
                    for name, tally in by_output.items():
                        tally.add_errors(errors[name], soft[name], batch)
                        if outputs.kinds[name] == "logits":
                            tally.add_classes(got[name], want[name], weights.get(name), batch)
                        else:
                            tally.add_values(got[name], want[name])
                            tally.add_columns(errors[name], outputs.spreads.get(name))
        return [_pooled(by_output) for by_output in tallies]


def agreements(
    original: nn.Module, models: Sequence[nn.Module], batches: Sequence[Batch], outputs: Outputs
) -> list[Agreement]:
    """Return each model's agreement with the original, on batches that are compared only once."""
    return Answers(original, batches, outputs, room=0).agreements(models)


class _Tally:
    """The running totals for one output of one model. The lists have an entry for each sample."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.errors: list[float] = []
        self.sizes: list[float] = []
        self.softened = 0.0
        self.hits: list[float] = []
        self.regrets: list[float] = []
        self.ours, self.theirs = Counter[int](), Counter[int]()
        self.values = defaultdict[str, list[Tensor]](list)

    def add_errors(self, errors: Tensor, softened: Tensor, batch: Batch) -> None:
        self.errors += _by_sample(errors, batch)
        self.sizes += _by_sample(errors.new_ones(()).expand_as(errors), batch)
        self.softened += float(softened.sum())

    def add_classes(self, got: Tensor, want: Tensor, weights: Tensor | None, batch: Batch) -> None:
        ours, theirs = got.argmax(-1), want.argmax(-1)
        weights = torch.ones_like(ours, dtype=got.dtype) if weights is None else weights
        self.hits += _by_sample((ours == theirs) * weights, batch)
        if not self.rule.damage:
            self.regrets += _by_sample(regrets(got, want) * weights, batch)
        for counter, classes in ((self.ours, ours), (self.theirs, theirs)):
            counts = classes.flatten().cpu().bincount(weights.flatten().cpu())
            counter.update({index: float(counts[index]) for index in counts.nonzero().flatten().tolist()})

    def add_values(self, got: Tensor, want: Tensor) -> None:
        if want.ndim < 2 or want.shape[1:].numel() == 1:
            self.values["ours"].append(got.flatten().cpu())
            self.values["theirs"].append(want.flatten().cpu())
        else:  # a vector for each sample of a map, and for each position of anything else
            a, b = (t.flatten(1) if t.ndim > 3 else t.flatten(0, -2) for t in (got, want))
            self.values["cosines"].append(F.cosine_similarity(a, b).cpu())

    def add_columns(self, errors: Tensor, spread: Spread | None) -> None:
        if spread and spread.fits(errors) and 1 < len(spread.by_column) <= _FEW_COLUMNS:
            self.values["columns"].append(errors.movedim(spread.axis, 0).flatten(1).sum(1)[None].cpu())

    @property
    def total(self) -> float:
        return sum(self.sizes) or 1.0

    def agreement(self) -> Agreement:
        damage = sum(self.errors) / self.total
        found = Agreement(
            damage=max(damage, 0.0) if damage < math.inf else math.inf,
            samples=len(self.sizes),
            softened=self.softened / self.total,
        )
        if self.hits:
            self._fill_in_classes(found)
        else:
            self._fill_in_values(found)
        found.kept = max(found.kept, 0.0) if found.damage < math.inf else 0.0
        self._fill_in_drop(found)
        return found

    def _fill_in_drop(self, found: Agreement) -> None:
        sizes, size = np.array(self.sizes), self.rule.damage
        points = np.array(self.errors) / size if size else np.array(self.regrets)
        error = math.hypot(ratio_error(points, sizes) or 0.0, 0.0 if size else _UNSEEN_REGRET / self.total)
        mean = max(float(points.sum()) / self.total, 0.0) if found.damage < math.inf else math.inf
        found.drop = Drop(points=mean, standard_error=error, point=self.rule.point)
        found.drops = (points / sizes.clip(min=1e-9)).tolist()

    def _fill_in_classes(self, found: Agreement) -> None:
        share = min(sum(self.hits) / self.total, 1.0)
        low, high = wilson(share, ratio_error(np.array(self.hits), np.array(self.sizes)), found.samples)
        found.top1, found.interval = 100 * share, (100 * low, 100 * high)
        by_chance = self.total - sum(n * self.theirs[c] for c, n in self.ours.items()) / self.total
        found.kept = 1 - (1 - share) * self.total / (by_chance + _FEW_ERRORS)  # Cohen's kappa
        others = self.total - max(self.theirs.values(), default=0)
        found.one_sided = others < min(_FEW_OTHERS, _RARE * self.total)

    def _fill_in_values(self, found: Agreement) -> None:
        found.r2 = found.kept = 1 - found.damage
        if reach := around(found.r2, ratio_error(np.array(self.errors), np.array(self.sizes)), found.samples):
            found.interval = reach[0], min(reach[1], 1.0)
        values = {name: torch.cat(parts).numpy() for name, parts in self.values.items()}
        if len(values.get("cosines", ())):
            found.cosine = float(values["cosines"].mean())
        elif len(values.get("ours", ())) > 2:
            found.rank_correlation = rank_correlation(values["ours"], values["theirs"])
        if "columns" in values:
            each = 1 - values["columns"].sum(0) * values["columns"].shape[1] / self.total
            if each.min() < _FAR_WORSE * found.r2:
                found.worst_column, found.kept = (int(each.argmin()), float(each.min())), float(each.min())


def _pooled(tallies: dict[str, _Tally]) -> Agreement:
    """Combine the outputs: their mean damage, with the figures of the first or of one that is far worse."""
    each = {name: tally.agreement() for name, tally in tallies.items()}
    first, least = next(iter(each)), min(each, key=lambda name: each[name].kept)
    name = least if each[least].kept < _FAR_WORSE * each[first].kept else first
    most = max(each.values(), key=lambda found: found.drop.points if found.drop else 0.0)
    with np.errstate(invalid="ignore"):
        damages = np.mean([np.divide(t.errors, np.maximum(t.sizes, 1e-9)) for t in tallies.values()], 0)
    return each[name].model_copy(
        update={
            "damage": float(np.mean([found.damage for found in each.values()])),
            "softened": float(np.mean([found.softened for found in each.values()])),
            "damages": damages.tolist(),
            "drop": most.drop,
            "drops": most.drops,
            "output": name if len(each) > 1 else None,
        }
    )


def _run(model: nn.Module, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    with seeded(0):
        return outputs.select(batch.run(model), batch)


def _by_sample(values: Tensor, batch: Batch) -> list[float]:
    """Sum the values of each sample. If the rows cannot be told apart, each sample has an equal share."""
    size, mask = batch.size, batch.output_mask
    rows = values.flatten(1).sum(1) if values.ndim > 1 else values.flatten()
    if len(rows) == size:
        return rows.tolist()
    if mask is not None and len(mask) == size and len(rows) == mask.sum():
        return rows.new_zeros(size).index_add_(0, mask.nonzero()[:, 0], rows).tolist()
    return [float(rows.sum()) / size] * size
