"""CPU kernels that skip a model's zeros. Numba is not imported until a model is compiled or run."""

from thinner.kernels import rule as rule
from thinner.kernels.dense import Dense, OneDnn
from thinner.kernels.direct import Panel, SparseConv
from thinner.kernels.dsc import DenseSparse
from thinner.kernels.kernel import StepKernel
from thinner.kernels.layer import SparseLayer
from thinner.kernels.winograd import Winograd

KERNELS: dict[str, type[StepKernel]] = {
    "sparse-conv": SparseConv,
    "sparse-panel": Panel,
    "winograd": Winograd,
    "dsc": DenseSparse,
    "dense": Dense,
    "dense-onednn": OneDnn,
}


def kernel_for(layer: SparseLayer) -> StepKernel:
    """Make the kernel that a step names or, if that cannot run it here, the nearest that can."""
    named = KERNELS[layer.step.choice.kernel]
    return next(kind for kind in (named, Dense, SparseConv) if kind.takes(layer.step))(layer)
