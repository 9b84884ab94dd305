"""Running single ops in float64, whatever dtypes the model's code asks for."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from thinner.core.torch_private import OpOverload, schema_of, tree_map_only
from thinner.graph.intercept import defaults


def promote(item: Any) -> Any:
    """Return a floating-point tensor or dtype in float64, and anything else as it is."""
    if isinstance(item, Tensor) and item.is_floating_point():
        return item.double()
    return torch.float64 if isinstance(item, torch.dtype) and item.is_floating_point else item


def run_in_float64(function: OpOverload, name: str, args: dict[str, Any]) -> Any:
    """Run an op whose arguments are promoted, and promote what it makes from nothing."""
    if name == "conv2d" and _is_plain_depthwise(args):
        return _depthwise(**defaults(function) | args)
    if name == "_grouped_mm" and (args["self"].ndim, args["mat2"].ndim) == (2, 3):
        return _grouped(args["self"], args["mat2"], args["offs"])
    try:
        return promote(function(**args))
    except (RuntimeError, TypeError):
        if schema_of(function).is_mutable:
            raise
    result = function(**tree_map_only(Tensor, _demote, args))  # the op may have no kernel for float64
    return tree_map_only(Tensor, promote, result)


def _demote(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _grouped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    *parts, rest = rows.tensor_split(ends.tolist())
    return F.pad(torch.cat(list(map(torch.matmul, parts, matrices))), (0, 0, 0, len(rest)))


def _is_plain_depthwise(args: dict[str, Any]) -> bool:
    weight, groups = args["weight"], args.get("groups", 1)
    return groups > 1 and weight.shape[:2] == (groups, 1) and not isinstance(args["padding"], str)


def _depthwise(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """Convolve as a sum of shifted maps. In float64, torch's own depthwise kernel is slow."""
    (sy, sx), (py, px), (dy, dx) = ((pair * 2)[:2] for pair in (stride, padding, dilation))
    rows, columns = weight.shape[2:]
    windows = (
        F.pad(input, (px, px, py, py))
        .unfold(-2, dy * (rows - 1) + 1, sy)
        .unfold(-2, dx * (columns - 1) + 1, sx)
    )
    out = input.new_zeros(windows.shape[:-2])
    for i, j in product(range(rows), range(columns)):
        out.addcmul_(windows[..., i * dy, j * dx], weight[:, :, i, j, None])
    return out if bias is None else out.add_(bias[:, None, None])
