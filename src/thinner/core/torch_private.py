"""Every private name of torch that thinner uses, so that a new release of torch is checked in one place."""

from torch._ops import OpOverload
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_map_with_path,
    tree_unflatten,
)

AnyBatchNorm = _BatchNorm
AnyRunningNorm = _NormBase
AnyConv = _ConvNd
AnyDropout = _DropoutNd
SpectralNormParametrization = _SpectralNorm
WeightNormParametrization = _WeightNorm
