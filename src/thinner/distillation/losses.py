"""The distillation losses, as functions of tensors. The student comes first; the teacher gets no gradient.

Logits are (..., classes), maps are (samples, channels, *positions) and embeddings are (samples, ...).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from thinner.core.outputs import divergence


def kd(student: Tensor, teacher: Tensor, temperature: float = 4.0) -> Tensor:
    """Return T^2 KL(teacher || student) between logits softened by the temperature T."""
    return temperature**2 * divergence(student / temperature, teacher.detach() / temperature)


def dkd(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    target_weight: float = 1.0,
    rest_weight: float | Tensor = 8.0,
    temperature: float = 4.0,
) -> Tensor:
    """Split `kd` of (rows, classes) in two: the labelled class against the rest, and among the rest."""
    others = torch.arange(student.shape[1] - 1, device=labels.device)
    others = others + (others >= labels[:, None])

    def split(logits: Tensor) -> tuple[Tensor, Tensor]:
        rest = logits.gather(1, others)
        return torch.cat([logits.gather(1, labels[:, None]), rest.logsumexp(1, keepdim=True)], 1), rest

    target, rest = (
        F.kl_div(s.log_softmax(1), t.log_softmax(1), log_target=True, reduction="none").sum(1)
        for s, t in zip(split(student / temperature), split(teacher.detach() / temperature), strict=True)
    )
    return temperature**2 * (target_weight * target + rest_weight * rest).mean()


def standardize(logits: Tensor) -> Tensor:
    """Return the z-score of each example's logits."""
    return (logits - logits.mean(-1, keepdim=True)) / (logits.std(-1, keepdim=True) + 1e-7)


def fitnet(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean squared error of features that a regressor has brought to the teacher's shape."""
    return F.mse_loss(student, teacher.detach())


def at(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean squared difference of unit attention maps, which average the squared channels."""
    s, t = (_unit(maps.square().mean(1)) for maps in (student, teacher.detach()))
    return F.mse_loss(s, t)


def vid(mean: Tensor, teacher: Tensor, variance: Tensor) -> Tensor:
    """Return the Gaussian negative log-likelihood of the teacher's maps, with a variance per channel."""
    variance = variance.reshape(-1, *[1] * (mean.ndim - 2))
    return ((teacher.detach() - mean).square() / variance + variance.log()).mean() / 2


def ab(student: Tensor, teacher: Tensor, margin: float = 1.0) -> Tensor:
    """Sum over the units a squared hinge that puts each pre-activation on the teacher's side of zero."""
    signed = torch.where(teacher > 0, student, -student)
    return (margin - signed).relu().square().sum() / len(student)


def ft(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean absolute difference of each sample's factors, scaled to unit length."""
    return F.l1_loss(_unit(student), _unit(teacher.detach()))


def flow(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean product of each channel of `first` with each of `second`, over the same positions."""
    first, second = first.flatten(2), second.flatten(2)
    return first @ second.mT / first.shape[2]


def fsp(student: tuple[Tensor, Tensor], teacher: tuple[Tensor, Tensor]) -> Tensor:
    """Return the mean squared difference of the flows between two layers."""
    return F.mse_loss(flow(*student), flow(*teacher).detach())


def nst(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the squared maximum mean discrepancy of the unit channel maps, with the kernel (x.y)^2."""
    s, t = (F.normalize(maps.flatten(2), dim=2) for maps in (student, teacher.detach()))
    return (t @ t.mT).square().mean() + (s @ s.mT).square().mean() - 2 * (s @ t.mT).square().mean()


def similarities(features: Tensor) -> Tensor:
    """Return the inner products between samples, each row scaled to unit length."""
    rows = features.flatten(1)
    return F.normalize(rows @ rows.T, dim=1)


def sp(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean squared difference of `similarities`."""
    return F.mse_loss(similarities(student), similarities(teacher.detach()))


def correlations(features: Tensor, gamma: float = 0.4, order: int = 2) -> Tensor:
    """Return the Gaussian kernel between unit embeddings, as a Taylor series."""
    products = 2 * gamma * _cosines(features)
    series = torch.stack([products**power / math.factorial(power) for power in range(order + 1)])
    return math.exp(-2 * gamma) * series.sum(0)


def cc(student: Tensor, teacher: Tensor, gamma: float = 0.4, order: int = 2) -> Tensor:
    """Return the mean squared difference of `correlations`."""
    return F.mse_loss(correlations(student, gamma, order), correlations(teacher.detach(), gamma, order))


def rkd(
    student: Tensor, teacher: Tensor, distance_weight: float = 25.0, angle_weight: float = 50.0
) -> Tensor:
    """Return Huber losses on the relative distances of pairs of samples and on the angles of triples."""
    distances, angles = map(F.smooth_l1_loss, _geometry(student), _geometry(teacher.detach()))
    return distance_weight * distances + angle_weight * angles


def pkt(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the KL between each sample's affinities to the other samples, averaged over all pairs."""
    count = len(student)
    others = ~torch.eye(count, dtype=torch.bool, device=student.device)

    def affinities(features: Tensor) -> Tensor:
        kernel = ((_cosines(features) + 1) / 2).clamp(min=1e-7)[others].reshape(count, count - 1)
        return (kernel / kernel.sum(1, keepdim=True)).log()

    total = F.kl_div(affinities(student), affinities(teacher.detach()), log_target=True, reduction="sum")
    return total / count**2


def _unit(features: Tensor) -> Tensor:
    return F.normalize(features.flatten(1), dim=1)


def _cosines(features: Tensor) -> Tensor:
    unit = _unit(features)
    return unit @ unit.T


def _geometry(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return distances over their mean, and the cosines at every corner. Equal samples have no direction."""
    rows = features.flatten(1)
    edges = rows[None] - rows[:, None]
    lengths = edges.norm(dim=2)
    apart = lengths > 0
    directions = edges * (apart / lengths.where(apart, 1))[..., None]
    mean = lengths.sum() / max(len(rows) * (len(rows) - 1), 1)
    return lengths / mean.clamp(min=1e-12), directions @ directions.mT
