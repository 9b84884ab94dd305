"""ONNX's ops in PyTorch, where they have gradients. Any other op runs in ONNX Runtime, without."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial, reduce
from typing import Any

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from onnx import helper
from torch import Tensor

from thinner.core.layout import is_unsafe_channels_last


def evaluate(node: Any, given: Mapping[str, Tensor], shell: onnx.ModelProto) -> Sequence[Tensor]:
    """Return a node's outputs, given the tensors that it reads and a file that has its opset."""
    inputs = [given.get(name) for name in node.inputs]
    if node.op in _OPS:
        with suppress(NotImplementedError):  # a rare setting
            result = _OPS[node.op](*inputs, **node.attributes)
            return [result] if isinstance(result, Tensor) else result
    results = _in_runtime(node, given, shell)
    if node.op == "Resize" and (x := given[node.inputs[0]]).requires_grad and x.ndim > 2:
        rough = F.interpolate(x, results[0].shape[2:])  # it lends its gradient to the exact values
        return [results[0] + (rough - rough.detach())] if rough.shape == results[0].shape else results
    return results


def round_to_grid(x: Tensor, scale: Tensor, *, low: int, high: int, **_: Any) -> Tensor:
    """Round to whole multiples of `scale`, from `low` to `high` of them. Gradients pass the rounding.

    >>> round_to_grid(torch.tensor([-3.0, 0.7, 0.8]), torch.tensor(0.5), low=-2, high=2)
    tensor([-1.0000,  0.5000,  1.0000])
    """
    steps = x / scale
    if not steps.requires_grad:
        return steps.round_().clamp_(low, high).mul_(scale)
    steps = steps.clamp(low, high)
    return (steps + (steps.round() - steps).detach()) * scale


def padded(x: Tensor, pads: Sequence[int], value: float = 0.0) -> Tensor:
    """Pad the last axes, given ONNX's list of all the beginnings and then all the ends."""
    ends = zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)
    return F.pad(x, [n for pair in reversed([*ends]) for n in pair], value=value) if any(pads) else x


def _in_runtime(node: Any, given: Mapping[str, Tensor], shell: onnx.ModelProto) -> list[Tensor]:
    arrays = {name: tensor.numpy(force=True) for name, tensor in given.items()}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in arrays.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    graph = helper.make_graph([node.proto()], "node", inputs, outputs)
    model = helper.make_model(graph, opset_imports=shell.opset_import, ir_version=shell.ir_version)
    results = iter(_session(model.SerializeToString()).run(None, arrays))
    device = next((tensor.device for tensor in given.values()), None)
    return [torch.as_tensor(next(results) if name else [], device=device) for name in node.outputs]


@lru_cache(maxsize=512)
def _session(content: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _only_if(usual: Any) -> None:
    if not usual:
        raise NotImplementedError


def _padding(pads: Sequence[int], auto_pad: bytes, dimensions: int) -> Sequence[int]:
    """Return torch's padding, which is the same on both sides."""
    _only_if(auto_pad == b"NOTSET" and pads[:dimensions] == pads[dimensions:])
    return pads[:dimensions] or [0] * dimensions


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Any = 1,
    pads: Any = (),
    dilations: Any = 1,
    group: int = 1,
    auto_pad: bytes = b"NOTSET",
    **_: Any,
) -> Tensor:
    dimensions = x.ndim - 2
    if pads[:dimensions] != pads[dimensions:]:
        x, pads = padded(x, pads), ()
    if weight.requires_grad and is_unsafe_channels_last(weight, strides):
        x = x.clone(memory_format=torch.contiguous_format)
    convolve = getattr(F, f"conv{dimensions}d")
    return convolve(x, weight, bias, strides, _padding(pads, auto_pad, dimensions), dilations, group)


def _conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    _only_if("output_shape" not in given)
    padding = _padding(given.get("pads", ()), given.get("auto_pad", b"NOTSET"), x.ndim - 2)
    window = given.get("strides", 1), padding, given.get("output_padding", 0)
    convolve = getattr(F, f"conv_transpose{x.ndim - 2}d")
    return convolve(x, weight, bias, *window, given.get("group", 1), given.get("dilations", 1))


def _pool(kind: str, x: Tensor, *, kernel_shape: Sequence[int], **given: Any) -> Tensor:
    _only_if(set(given.get("dilations", [1])) == {1})
    padding = _padding(given.get("pads", ()), given.get("auto_pad", b"NOTSET"), x.ndim - 2)
    options = {"count_include_pad": bool(given.get("count_include_pad"))} if kind == "avg" else {}
    pool = getattr(F, f"{kind}_pool{x.ndim - 2}d")
    strides, ceil_mode = given.get("strides", 1), bool(given.get("ceil_mode"))
    return pool(x, kernel_shape, strides, padding, ceil_mode=ceil_mode, **options)


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **given: Any) -> Tensor:
    product = (a.T if given.get("transA") else a) @ (b.T if given.get("transB") else b)
    return given.get("alpha", 1.0) * product + (0.0 if c is None else given.get("beta", 1.0) * c)


def _layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    _only_if(scale.shape == x.shape[given.get("axis", -1) :])
    return F.layer_norm(x, scale.shape, scale, bias, given.get("epsilon", 1e-5))


def _reduce(function: Any, x: Tensor, axes: Tensor | None = None, **given: Any) -> Tensor:
    dims = [] if axes is None else axes.tolist()
    _only_if(x.is_floating_point() and x.numel() and dims)
    return function(x, dim=dims, keepdim=bool(given.get("keepdims", 1)))


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape.tolist())])


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return reduce(torch.unsqueeze, sorted((axes.flatten() % (x.ndim + axes.numel())).tolist()), x)


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Any = None, steps: Any = None) -> Tensor:
    _only_if(steps is None or (steps > 0).all())
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        start, end = (max(-x.shape[axis], min(int(n[i]), x.shape[axis])) for n in (starts, ends))
        index[axis] = slice(start, end, None if steps is None else int(steps[i]))
    return x[tuple(index)]


def _split(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 1) -> Any:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)


def _pad(
    x: Tensor, pads: Tensor, value: Any = None, axes: Any = None, *, mode: bytes = b"constant"
) -> Tensor:
    _only_if(mode == b"constant" and axes is None)
    return padded(x, pads.tolist(), 0 if value is None else value.item())


def _cast(x: Tensor, *, to: int, **_: Any) -> Tensor:
    _only_if(to == onnx.TensorProto.FLOAT)
    return x.float()


_PLAIN = "Abs Add Cos Erf Exp Log Mul Neg Reciprocal Relu Sigmoid Sin Sqrt Sub Tanh Where MatMul"
_OPS: dict[str, Callable[..., Any]] = {name: getattr(torch, name.lower()) for name in _PLAIN.split()} | {
    "Linear": F.linear,
    "Swish": F.silu,
    "Round": round_to_grid,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "Einsum": lambda *xs, equation: torch.einsum(equation.decode(), *xs),
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Pow": lambda x, power: x.pow(power).to(x.dtype),
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Clip": lambda x, *ends: x.clamp(*(end if end is None else end.item() for end in ends)) if ends else x,
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Gelu": lambda x, approximate=b"none": F.gelu(x, approximate=approximate.decode()),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "Softplus": F.softplus,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, **_: F.batch_norm(
        x, mean, variance, scale, bias, eps=epsilon
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(
        x, len(scale), scale, bias, epsilon
    ),
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "Identity": lambda x: x,
    "Cast": _cast,
    "Shape": lambda x, start=0, end=None: x.new_tensor(x.shape[start:end], dtype=torch.int64),
    "Reshape": _reshape,
    "Transpose": lambda x, perm=None: x.permute(perm or [*reversed(range(x.ndim))]),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Unsqueeze": _unsqueeze,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": lambda x, index, axis=0: x[(slice(None),) * (axis % x.ndim) + (index.long(),)],
    "GatherElements": lambda x, index, axis=0: x.gather(axis, index.long() % x.shape[axis]),
    "Pad": _pad,
}
