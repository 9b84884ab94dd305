"""The Tucker decomposition of a convolution's two channel modes."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, einsum

from thinner.graph.costs import Stage
from thinner.graph.layers import Window
from thinner.registry import register
from thinner.transforms.lowrank.form import pointwise, principal
from thinner.transforms.lowrank.modes import Multilinear
from thinner.transforms.lowrank.svd import LowRank

_SWEEPS = 8


@register(
    "tucker2",
    "factorization",
    paper="Compression of Deep CNNs for Fast and Low Power Mobile Applications, Kim 2016",
    needs=("data",),
)
class Tucker2(Multilinear):
    """Replace a convolution by a 1x1 to R3 channels, a d x d core to R4, and a 1x1.

    That takes S R3 + d^2 R3 R4 + R4 T weights. As in the paper, linear and 1x1 layers take Tucker-1, which
    is the SVD. Unlike there, the channels are whitened by the data, and the allocator picks one rank for
    both modes, capped by the width of each.
    """

    label = "tucker"

    @staticmethod
    def stages(whole: Stage, rank: int) -> list[Stage]:
        point, r3, r4 = pointwise(whole.window), min(rank, whole.inputs), min(rank, whole.outputs)
        return [Stage(point, whole.inputs, r3), Stage(whole.window, r3, r4), Stage(point, r4, whole.outputs)]

    @classmethod
    def full_rank(cls, whole: Stage) -> int:
        return max(whole.inputs, whole.outputs)

    @staticmethod
    def patterns(leading: Sequence[Tensor]) -> Tensor:
        first, core = leading
        return einsum("qpk,ps->qsk", core.unflatten(1, (len(first), -1)), first).flatten(1)

    @cached_property
    def lost(self) -> Tensor:
        """What each further row and column of the higher-order SVD's core holds."""
        outputs, inputs, _ = self.whitened.shape
        held = tucker2(self.whitened, inputs, outputs, sweeps=0)[1].square().sum(2).cpu()
        shell = torch.maximum(torch.arange(outputs)[:, None], torch.arange(inputs))
        return torch.bincount(shell.flatten(), held.flatten())

    def factors(self, rank: int) -> Sequence[Tensor]:
        inward, core, _ = tucker2(self.whitened, rank, rank)
        core = core.flatten(1)
        norms = core.norm(dim=1, keepdim=True).clamp(min=1e-4 * core.max() + 1e-30)
        return self.completed(inward, core / norms)


class Tucker1(LowRank):
    """The SVD, for just the layers that have no window."""

    @staticmethod
    def suits(window: Window) -> bool:
        return not Tucker2.suits(window)


def tucker2(kernel: Tensor, r3: int, r4: int, sweeps: int = _SWEEPS) -> tuple[Tensor, Tensor, Tensor]:
    """Decompose kernel[t, s, k] into V (S, r3), a core (r4, r3, area) and U (T, r4), by HOSVD and HOOI."""
    inward, outward = _leading(kernel.transpose(0, 1), r3), _leading(kernel, r4)
    for _ in range(sweeps):
        inward = _leading(einsum("tsk,tq->sqk", kernel, outward), r3)
        outward = _leading(einsum("tsk,sp->tpk", kernel, inward), r4)
    return inward, einsum("tsk,tq->qsk", kernel, outward).mT.matmul(inward).mT, outward


def _leading(tensor: Tensor, rank: int) -> Tensor:
    """Return the leading singular vectors of the first mode."""
    flat = tensor.flatten(1)
    return principal(flat @ flat.T)[1][:, :rank]
