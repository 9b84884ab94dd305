"""Dense-sparse convolution, and its options of pruning in runs and of 8-bit weights."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from thinner.kernels.direct import SparseConv
from thinner.kernels.images import Image
from thinner.kernels.kernel import StepKernel
from thinner.kernels.layer import SparseLayer
from thinner.kernels.winograd import Winograd
from thinner.registry import register

if TYPE_CHECKING:
    from thinner.kernels.codegen.schedule import JobSchedule

_PAPER = "DSC: Dense-Sparse Convolution for Vectorized Inference of CNNs, Frickenstein 2019"


@register("dsc", "kernel", paper=_PAPER)
class DenseSparse(StepKernel):
    """A layer's 3x3 kernels are split by their density: `sparse-conv` takes the sparse, `winograd` the rest.

    Winograd spends four multiplications an output on any kernel, so the threshold is 4/9 by default.
    As options, weights are pruned in aligned runs, and stored in 8 bits.

    This follows an outline of the paper, not its text. Vectors here run along an image, so a run is of
    neighbouring output channels, which share each load. Only weights are in 8 bits; sums are in float32.
    """

    takes = staticmethod(Winograd.takes)

    def __init__(self, layer: SparseLayer) -> None:
        super().__init__(layer)
        step, weight = layer.step, layer.weight()
        heavy = are_dense(weight, step.choice.threshold)
        self.dense: StepKernel | None = None
        if not heavy.any():
            self.rest: StepKernel = SparseConv(layer)
        elif not (weight * ~heavy).any():
            self.rest = Winograd(layer)
        else:
            self.dense = Winograd(SparseLayer.of(step, weight * heavy).changed(activation="identity"))
            self.rest = SparseConv(SparseLayer.of(step, weight * ~heavy, layer.bias).changed(residual=0))

    def add(self, schedule: "JobSchedule", x: Image, residual: Image | None) -> Image:
        if self.dense:
            residual = self.dense.add(schedule, x, residual)
            schedule.spent.add(residual.buffer)
        return self.rest.add(schedule, x, residual)


def are_dense(weight: Tensor, threshold: float) -> Tensor:
    """Return, for each kernel of a weight, whether more than this share of it is not zero."""
    return (weight != 0).sum((2, 3), keepdim=True) > threshold * weight[0, 0].numel() + 1e-6


def altered(layer: SparseLayer, run: int, bits: int) -> SparseLayer:
    """Prune a layer in runs and round its weights, as far as the options ask."""
    weight = in_runs(layer.weight(), run) if run > 1 and layer.step.groups == 1 else layer.weight()
    weight, scales = in_8_bits(weight) if bits == 8 else (weight, None)
    return SparseLayer.of(layer.step, weight, layer.bias, scales)


def in_runs(weight: Tensor, run: int) -> Tensor:
    """Keep the aligned runs of output channels with the largest norms, as many as the non-zeros fill."""
    matrix = F.pad(weight.flatten(1), (0, 0, 0, -len(weight) % run))
    norms = matrix.unflatten(0, (-1, run)).square().sum(1)
    count = -(-int(weight.count_nonzero()) * norms.numel() // weight.numel())
    kept = torch.zeros(norms.numel(), dtype=torch.bool)
    kept[norms.flatten().argsort(descending=True, stable=True)[:count]] = True
    return weight * kept.view_as(norms).repeat_interleave(run, 0)[: len(weight)].view(weight.shape)


def in_8_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weight as whole numbers up to 127 in size, and each output channel's scale."""
    scales = (weight.flatten(1).abs().amax(1) / 127).clamp(min=torch.finfo(weight.dtype).tiny)
    return (weight / scales[:, None, None, None]).round().to(torch.int8), scales
