"""Every private name of torch that thinner uses, so that a new release of torch is checked in one place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.nn.modules.batchnorm import _BatchNorm as AnyBatchNorm
from torch.nn.modules.batchnorm import _NormBase as AnyRunningNorm
from torch.nn.modules.conv import _ConvNd as AnyConv
from torch.nn.modules.dropout import _DropoutNd as AnyDropout
from torch.nn.utils.parametrizations import _SpectralNorm as SpectralNormParametrization
from torch.nn.utils.parametrizations import _WeightNorm as WeightNormParametrization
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

COMPILED_CHILD = "_orig_mod"
"""The name under which the wrapper of `torch.compile` holds the model."""
CHILD_FIELD = "_modules"
MEMBER_FIELDS = ("_parameters", "_buffers", CHILD_FIELD)
HOOK_FIELDS = ("_forward_pre_hooks", "_forward_hooks")
"""The keys in `vars(module)` of the dicts that hold a module's tensors and children, and its hooks."""
EXTENSION_FILE = torch._C.__file__
"""The shared library through which Python reaches torch."""

assume = torch._check
"""Tells an exporter that a condition on sizes holds."""
pack_padded_op, pad_packed_op = torch._pack_padded_sequence, torch._pad_packed_sequence
weight_norm_op = torch._weight_norm
item_op = torch.ops.aten._local_scalar_dense.default
"""The op behind `Tensor.item`."""


def version_of(x: Tensor) -> int | None:
    """Return how often a tensor has been written in place, or None for one that keeps no count."""
    return None if x.is_inference() else x._version


_SYMBOLIC = {
    "Mod": "functions",
    "PythonMod": "functions",
    "int_oo": "numbers",
    "PythonPrinter": "printers",
    "ValueRanges": "value_ranges",
    "bound_sympy": "value_ranges",
}
"""Names from `torch.utils._sympy`, which is slow to import, each with its module."""


def __getattr__(name: str) -> Any:
    """Import a symbolic name when it is first asked for."""
    if name not in _SYMBOLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"torch.utils._sympy.{_SYMBOLIC[name]}"), name)


def child_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's live dict of children. Unlike `named_children`, it lists repeats and None."""
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's live dict of parameters, which takes any tensor and runs no hook."""
    return module._parameters


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the module's live dict of the hooks that run before `forward`."""
    return module._forward_pre_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether any hook of the module runs before or after its `forward`."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def state_dict_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the module's live dicts of the hooks that run as its state dict is written and loaded."""
    return module._state_dict_hooks, module._load_state_dict_pre_hooks


def pruned_tensor_name(hook: Any) -> str:
    """Return the name of the tensor that a hook of `torch.nn.utils.prune` masks."""
    return hook._tensor_name


def initializer_of(module: nn.Module) -> Callable[[], None] | None:
    """Return the method that draws a module's weights afresh, which attention layers keep private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def conv_padding(conv: AnyConv) -> list[int]:
    """Return a convolution's padding as `F.pad` takes it."""
    return conv._reversed_padding_repeated_twice


def set_conv_padding(conv: AnyConv, sides: list[int]) -> None:
    """Set a convolution's padding, given as `F.pad` takes it."""
    conv._reversed_padding_repeated_twice = sides
    if conv.padding != "same":
        conv.padding = tuple(sides[::-2])


def spectral_estimate(norm: SpectralNormParametrization, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the left singular vector that a parametrization holds, and its estimate of the weight's norm."""
    return norm._u, norm._u @ norm._reshape_weight_to_matrix(weight) @ norm._v


def write_count(tensor: Tensor) -> int:
    """Return how often a tensor has been changed in place. An inference tensor keeps no count."""
    return tensor._version


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    """Return an op's name, arguments and results."""
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Return whether an op is written in terms of other ops."""
    composite = torch.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(composite)


@contextmanager
def below_autograd() -> Iterator[None]:
    """Dispatch ops past autograd, as `inference_mode` does, but to ordinary tensors."""
    views = torch._C.DispatchKeySet(torch.DispatchKey.ADInplaceOrView)
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), torch._C._ExcludeDispatchKeyGuard(views):
        yield


def set_export_guards(program: Any, conditions: list[str]) -> None:
    """Set the conditions, as Python code, that an `ExportedProgram` tests on its inputs."""
    program._guards_code = conditions


def onednn_reorder(weight: Tensor, geometry: tuple[Any, ...], input_shape: torch.Size) -> Tensor:
    """Lay a convolution's weight out for oneDNN. `geometry` is padding, stride, dilation and groups."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)


def onednn_convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]) -> Tensor:
    """Convolve by a weight from `onednn_reorder`."""
    return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *geometry, "none", [], "")
