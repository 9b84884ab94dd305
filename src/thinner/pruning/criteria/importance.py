"""Criteria that score a unit by its weights, by its activations, or by how a loss changes without it.

The loss of `obd` and `obs` is the damage: the distance from the model's own outputs. It needs no labels, and
the model sits exactly at its minimum, as both papers assume.

Most criteria that need labels use the slope of the loss in a gate that scales the unit wherever it is read.
That is the sum of a dL/da over the unit's positions and, with a ReLU, gamma dL/dgamma + beta dL/dbeta.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from thinner.calibration.backward import Probe
from thinner.core.batches import Batch
from thinner.core.state import observing, seeded
from thinner.graph import Group
from thinner.graph.costs import Count, counts, total
from thinner.pruning.channels import GroupReader, greedy, invert
from thinner.pruning.evidence import Evidence, examples, weighted_gradients
from thinner.pruning.units import filters, outlets
from thinner.registry import Need, register
from thinner.training.labels import IGNORED, class_rows

_LOSS: tuple[Need, ...] = ("data", "loss")


@register("l1-norm", "criterion", paper="Pruning Filters for Efficient ConvNets, Li 2017")
def l1_norm(group: Group, evidence: Evidence) -> Tensor:
    """The sum of the absolute weights of a unit's filters."""
    return evidence.weights(group).abs().sum(1)


@register("fpgm", "criterion", paper="Filter Pruning via Geometric Median, He 2019")
def fpgm(group: Group, evidence: Evidence) -> Tensor:
    """The sum of a filter's distances to all others, so that those nearest the geometric median go."""
    weights = evidence.weights(group)
    return torch.cdist(weights, weights).sum(1)


@register("random", "criterion", paper="Recovering from Random Pruning, Mittal 2018")
def random(group: Group, evidence: Evidence) -> Tensor:
    """Uniform random scores: the baseline that a criterion has to beat."""
    generator = np.random.default_rng([evidence.seed % 2**64, group.start, group.width])
    return torch.as_tensor(generator.random(group.width))


@register("apoz", "criterion", paper="Network Trimming, Hu 2016", needs=("data",))
def apoz(group: Group, evidence: Evidence) -> Tensor:
    """One minus the share of zeros after a unit's ReLU, over all examples and positions.

    Negative values count as zeros, which extends the paper to GELU, SiLU and groups with no activation.
    """
    return evidence.activity(group)


@register("entropy", "criterion", paper="An Entropy-based Pruning Method, Luo 2017", needs=("data",))
def entropy(group: Group, evidence: Evidence, *, bins: int = 32) -> Tensor:
    """The entropy, across examples, of a unit's mean activation.

    The bins span each unit's own range. A group that is active in several places gets their mean.
    """
    return torch.stack([_entropy(means, bins) for means in evidence.activations(group)]).mean(0)


def _entropy(values: Tensor, bins: int) -> Tensor:
    low, high = values.aminmax(dim=0)
    span = high - low
    varies = span > 16 * torch.finfo(values.dtype).eps * high.abs()  # by more than rounding
    index = torch.where(varies, (values - low) / span * bins, 0).long().clamp(0, bins - 1)
    counts = torch.zeros(bins, values.shape[1]).double()
    counts.scatter_add_(0, index, torch.ones_like(index).double())
    return torch.special.entr(counts / len(values)).sum(0)


@register("obd", "criterion", paper="Optimal Brain Damage, LeCun 1990", needs=("data",))
def obd(group: Group, evidence: Evidence) -> Tensor:
    """The sum of H_ii w_i^2 / 2 over the weights that read a unit, with H the Hessian of the damage.

    The diagonal is estimated from one random projection of the outputs for each batch.
    """
    return evidence.once(_saliencies)[group]


def _saliencies(evidence: Evidence) -> dict[Group, Tensor]:
    model, outputs, batches = evidence.model, evidence.outputs, evidence.batches
    with observing(model), seeded(evidence.seed):
        probe = Probe(outputs, outputs.select(batches[0].attempt(model), batches[0]))
    generator = torch.Generator().manual_seed(evidence.seed)

    def projection(batch: Batch) -> Tensor:
        return probe.project(outputs.select(batch.attempt(model), batch), generator)

    members = {group: outlets(evidence.graph, group) for group in evidence.graph.free}
    squares = weighted_gradients(model, members, batches, projection, Tensor.square)
    return {group: rows.sum(0) / sum(batch.size for batch in batches) for group, rows in squares.items()}


@register("obs", "criterion", paper="Optimal Brain Surgeon, Hassibi 1993", needs=("data",))
def obs(group: Group, evidence: Evidence) -> Tensor:
    """The damage that a unit's removal leaves once the layers that read it have made up for it.

    Units are removed greedily, and each scores the most that it or any before it added. The Hessian is
    taken layer by layer, as a Kronecker product. A group that is read by anything but dense layers gets
    the damage of silencing each unit alone.
    """
    moments, gates = evidence.statistics.moments, evidence.statistics.gates
    if group in gates:
        return gates[group]
    readers = [
        GroupReader.of(layer.matrix(evidence.model), moments[layer], invert(moments[layer]), columns)
        for layer, columns in evidence.consumers[group]
        if layer in moments
    ]
    if not readers:
        return torch.zeros(group.width)  # no output that counts depends on the group
    order, added = greedy(readers)
    rising = added.cummax(0).values * (1 + 1e-12 * torch.arange(len(added)).to(added))  # ties keep the order
    return rising[order.argsort()]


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
