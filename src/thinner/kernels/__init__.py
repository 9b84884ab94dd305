"""CPU kernels that skip a model's zeros. Numba is not imported until a model is compiled or run."""

from thinner.kernels.convolutions import DenseSparse, Panel, SparseConv, Winograd
from thinner.kernels.kernel import Dense, OneDnn, StepKernel

KERNELS: dict[str, type[StepKernel]] = {
    "sparse-conv": SparseConv,
    "sparse-panel": Panel,
    "winograd": Winograd,
    "dsc": DenseSparse,
    "dense": Dense,
    "dense-onednn": OneDnn,
}
