"""Criteria that ask how the loss changes without a unit.

Most use the slope of the loss in a gate that scales the unit wherever it is read. That slope is the
sum of a dL/da over the unit's positions and, with a ReLU between, gamma dL/dgamma + beta dL/dbeta.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.state import observing
from thinner.graph import Group
from thinner.graph.cost.counts import Count, counts, total
from thinner.pruning.evidence import Evidence, examples
from thinner.pruning.gradients import weighted_gradients
from thinner.pruning.units import filters, outlets
from thinner.registry import Need, register
from thinner.training.labels import IGNORED, class_rows

_LOSS: tuple[Need, ...] = ("data", "loss")


@register(
    "taylor-act",
    "criterion",
    paper="Pruning CNNs for Resource Efficient Inference, Molchanov 2017",
    needs=_LOSS,
)
def taylor_act(group: Group, evidence: Evidence) -> Tensor:
    """The mean over examples of |sum of activation x gradient|, L2-normalised within the group.

    The paper averages over positions. That is the same after normalising, unless examples differ in size.
    """
    return F.normalize(evidence.slopes(group, per_example=True).abs().mean(0), dim=0, eps=1e-300)


@register("taylor-weight", "criterion", paper="Importance Estimation, Molchanov 2019", needs=_LOSS)
def taylor_weight(group: Group, evidence: Evidence) -> Tensor:
    """The square of the sum of weight x gradient over a unit, averaged over batches.

    The weights are those that read the unit, so the paper's gate sits after the activation, not before.
    """
    return evidence.slopes(group).square().mean(0)


@register("fisher", "criterion", paper="Faster Gaze Prediction, Theis 2018", needs=_LOSS)
def fisher(group: Group, evidence: Evidence, *, per_mac: float = 0.0) -> Tensor:
    """Half the mean over examples of the squared slope of the loss in a unit's gate.

    `per_mac` times the MACs that the unit costs is subtracted. That matters only in a global ranking.
    """
    rise = evidence.slopes(group, per_example=True).square().mean(0) / 2
    if not per_mac:
        return rise
    macs = evidence.once(_macs)
    return rise - per_mac * (total(macs, {}) - total(macs, {group: group.width - 1}))


def _macs(evidence: Evidence) -> list[Count]:
    return counts(evidence.graph, "macs")


@register("snip", "criterion", paper="SNIP: Single-shot Network Pruning, Lee 2019", needs=_LOSS)
def snip(group: Group, evidence: Evidence) -> Tensor:
    """|weight x gradient| on one batch, as a share of the whole model's.

    The paper removes single weights, before training. Here a unit scores the sum over its filters.
    """
    return evidence.once(_sensitivities)[group]


def _sensitivities(evidence: Evidence) -> dict[Group, Tensor]:
    members = {group: filters(evidence.graph, group) for group in evidence.graph.free}
    sums = weighted_gradients(evidence.model, members, evidence.batches[:1], evidence.loss_on, Tensor.abs)
    whole = sum(float(row.sum()) for row in sums.values()) or 1.0
    return {group: row[0] / whole for group, row in sums.items()}


@register("skeleton", "criterion", paper="Skeletonization, Mozer 1988", needs=("data", "labels"))
def skeleton(group: Group, evidence: Evidence) -> Tensor:
    """Minus the slope of the absolute error in a unit's gate, as a moving average over batches.

    Each batch has weight 0.2 against 0.8 for all before it. With class labels, the error lies between
    the softmax and the one-hot label. The error is part of the method, so `loss` is not used.
    """
    relevance = -evidence.once(_error_slopes)[group]
    ages = torch.arange(len(relevance), dtype=relevance.dtype).flip(0)
    return (0.2 * 0.8**ages) @ relevance


def _error_slopes(evidence: Evidence) -> dict[Group, Tensor]:
    def error(batch: Batch) -> Tensor:
        output, labels = evidence.predict(batch), batch.labels
        if isinstance(labels, Tensor) and labels.is_floating_point() and labels.numel() == output.numel():
            return (labels.reshape(output.shape) - output).abs().sum()
        rows, classes = class_rows(output, labels)
        right = rows.softmax(1).gather(1, classes.clamp(min=0)[:, None])[classes != IGNORED]
        return 2 * (1 - right).sum()

    return evidence.slopes_of(error, evidence.batches)


@register(
    "oracle", "criterion", paper="Approximated Oracle Filter Pruning, Ding 2019 (its baseline)", needs=_LOSS
)
def oracle(group: Group, evidence: Evidence, *, samples: int = 128) -> Tensor:
    """The measured rise of the loss without each unit: one pass per unit, over at most 128 samples.

    The weights that read the unit are zeroed. That equals deleting it, except that a norm across the
    group still counts it. `rounds` gives the paper's rescoring.
    """
    batches = list(_first(evidence.batches, samples))

    def mean_loss() -> float:
        weighted = sum(float(evidence.loss_on(batch.map(Tensor.clone))) * batch.size for batch in batches)
        return weighted / sum(batch.size for batch in batches)

    with observing(evidence.model):
        whole, rises = mean_loss(), []
        for unit in range(group.width):
            with _silenced(evidence, group, unit):
                rises.append(mean_loss() - whole)
    return torch.tensor(rises, dtype=torch.float64)


def _first(batches: Sequence[Batch], samples: int) -> Iterator[Batch]:
    for batch in batches:
        if samples > 0:
            yield batch.rows(slice(samples)) if batch.size > samples and len(examples(batch)) > 1 else batch
        samples -= batch.size


@contextmanager
def _silenced(evidence: Evidence, group: Group, unit: int) -> Iterator[None]:
    views = [
        (evidence.tensors[m.tensor].detach().movedim(m.axis, 0), torch.as_tensor(m.positions[unit]))
        for m in outlets(evidence.graph, group)
    ]
    saved = [view[at] for view, at in views]
    try:
        for view, at in views:
            view[at] = 0
        yield
    finally:
        for (view, at), values in zip(views, saved, strict=True):
            view[at] = values
