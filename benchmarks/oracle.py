"""An independent check of cuts, which shares no code with thinner.

Every weight gets a value of its own, so that the survivors of a cut can be found by value. The rest
are zeroed in a copy of the original, whose norms then take their statistics over the survivors.
That copy and the small model must agree.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import chain
from math import inf, prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

TOLERANCE = 1e-7

_PRODUCTS = {
    "linear",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
}
_NORMS = {"layer_norm", "rms_norm", "group_norm", "batch_norm"}
_STATISTICS = {"mean", "var", "std", "var_mean", "std_mean", "amax"}


class Oracle:
    """Judges `cut`, a function that returns a smaller copy of the model that it is given."""

    def __init__(self, model: nn.Module, cut: Callable[[nn.Module], nn.Module]) -> None:
        self.masked = _with_distinct_values(model)
        self.small = cut(self.masked)
        survivors = _tensors(self.small)
        for name, tensor in _tensors(self.masked).items():
            if tensor.shape != survivors[name].shape:
                tensor.data = tensor.data * _find(survivors[name].data, tensor.data)

    def error(self, run: Callable[[nn.Module], Any]) -> float:
        """The largest relative difference in what `run` returns, or in the size of any layer's output."""
        small = _Float64()
        with torch.no_grad(), torch.random.fork_rng():
            got = small.results(run, self.small)
            masked = _Masked(iter(small.shapes))
            want = masked.results(run, self.masked)
        if [t.shape for t in got] != [t.shape for t in want] or len(small.norms) != len(masked.norms):
            return inf
        for (places, norm), (all_places, all_norm) in zip(small.norms, masked.norms, strict=True):
            if places == all_places:  # else the layer also ran on removed heads, and added its bias there
                got.append(norm)
                want.append(all_norm)
        errors = [(a - b).norm() / b.norm().clamp(min=1e-9) for a, b in zip(got, want, strict=True)]
        return float(torch.stack(errors).nan_to_num(inf).max())


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def _with_distinct_values(model: nn.Module) -> nn.Module:
    """A float64 copy in which scales stay positive and matrices keep their input's size."""
    derived = [v for module in model.modules() for v in vars(module).values() if isinstance(v, Tensor)]
    model = copy.deepcopy(model, {id(tensor): tensor.detach() for tensor in derived})
    model.double().train().eval()  # a change of mode drops caches
    generator = torch.Generator().manual_seed(0)
    for tensor in _tensors(model).values():
        if tensor.is_floating_point() and tensor.numel():
            is_vector = tensor.squeeze().ndim < 2
            bound = 0.3 if is_vector else (3 * len(tensor.squeeze()) / tensor.numel()) ** 0.5
            low, high = (0.5, 1.0) if is_vector and tensor.min() > 0 else (-bound, bound)
            tensor.data = torch.empty(tensor.shape, dtype=torch.float64).uniform_(
                low, high, generator=generator
            )
    return model


def _find(part: Tensor, whole: Tensor) -> Tensor:
    """True where `whole` holds the values of `part`, which must be a selection along each axis."""
    corner = (whole == part.flatten()[0]).nonzero()[0].tolist()
    found, selected = torch.ones((), dtype=torch.bool), whole
    for dim in range(whole.ndim):
        line = whole[(*corner[:dim], slice(None), *corner[dim + 1 :])]
        kept = torch.isin(line, part.movedim(dim, -1)[(0,) * (part.ndim - 1)])
        found, selected = found[..., None] & kept, selected.index_select(dim, kept.nonzero()[:, 0])
    assert torch.equal(selected, part), "a cut changed or reordered values"
    return found


def _promote(item: Any) -> Any:
    if isinstance(item, Tensor) and item.is_floating_point():
        return item.double()
    return torch.float64 if item is torch.float32 else item


class _Float64(TorchFunctionMode):
    """A run in float64 that notes the input's shape at each statistic and the output's norm at each layer."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[torch.Size] = []
        self.norms: list[tuple[int, Tensor]] = []

    def results(self, run: Callable[[nn.Module], Any], model: nn.Module) -> list[Tensor]:
        torch.manual_seed(0)
        with self:
            output = run(model)
        return [leaf.double() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        args, kwargs = tree_map(_promote, (args, kwargs or {}), is_leaf=lambda x: isinstance(x, torch.Size))
        if name in _NORMS | _STATISTICS:
            return self.statistic(function, name, args, kwargs)
        if name in _PRODUCTS:
            result = function(*map(self.operand, args), **kwargs)
            channels = result.shape[-1 if name == "linear" else -1 - int(name[-2])]
            self.norms.append((result.numel() // channels, result.norm()))
            return result
        if name in (
            "topk",
            "sort",
            "nms",
        ):  # scores that differ only by rounding must rank alike in both runs
            args = [
                arg.float().double() if torch.is_tensor(arg) and arg.is_floating_point() else arg
                for arg in args
            ]
        if name.endswith("grouped_mm"):  # it has no kernel for float64
            parts = args[0].tensor_split(kwargs["offs"].tolist()[:-1])
            return torch.cat([part @ matrix for part, matrix in zip(parts, args[1], strict=True)])
        return _promote((Tensor.double if name == "float" else function)(*args, **kwargs))

    def operand(self, item: Any) -> Any:
        return item

    def statistic(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        self.shapes.append(args[0].shape)
        return function(*args, **kwargs)


class _Masked(_Float64):
    """The run of the zeroed original. The small model's run tells how many positions survive."""

    def __init__(self, narrow: Iterator[torch.Size]) -> None:
        super().__init__()
        self.narrow = narrow
        self.latest: dict[tuple[int, int], Tensor] = {}

    def operand(self, item: Any) -> Any:
        """A zeroed channel that is divided by its own norm becomes NaN, and still feeds nothing."""
        return item.nan_to_num(0.0) if isinstance(item, Tensor) else item

    def statistic(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        x, shape = args[0], next(self.narrow, args[0].shape)
        if shape == x.shape:
            return function(*args, **kwargs)
        if name in _NORMS:
            return getattr(self, name)(shape, *args, **kwargs)
        dims = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        for dim in range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims:
            x = x.index_select(dim, self.alive(x, dim, shape[dim]))
        return function(x, *args[1:], **kwargs)

    def alive(self, x: Tensor, dim: int, count: int) -> Tensor:
        """The `count` positions that are not all zero. If a mean has been taken off, the same as before."""
        size = x.shape[dim]
        if count == size:
            return torch.arange(size)
        largest = x.nan_to_num(0.0).abs().movedim(dim, 0).reshape(size, -1).amax(1)
        if largest.count_nonzero() <= count or (size, count) not in self.latest:
            self.latest[size, count] = largest.topk(count).indices
        return self.latest[size, count]

    def standardise(self, x: Tensor, count: int, eps: float, *, centre: bool = True) -> Tensor:
        """Along the last axis, of which `count` positions survive."""
        alive = x[..., self.alive(x, -1, count)]
        mean = alive.mean(-1, keepdim=True) * centre
        return (x - mean) / ((alive - mean).square().mean(-1, keepdim=True) + eps).sqrt()

    def layer_norm(
        self,
        narrow: Any,
        x: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *_: Any,
        centre: bool = True,
    ) -> Tensor:
        start = -len(normalized_shape)
        y = self.standardise(x.flatten(start), prod(narrow[start:]), eps, centre=centre).reshape(x.shape)
        return _affine(y, weight, bias)

    def rms_norm(
        self, narrow: Any, x: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Tensor:
        eps = torch.finfo(x.dtype).eps if eps is None else eps
        return self.layer_norm(narrow, x, normalized_shape, weight, None, eps, centre=False)

    def group_norm(
        self, narrow: Any, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        count = prod(narrow[2:]) * (1 if num_groups == x.shape[1] else narrow[1] // num_groups)
        groups = x.reshape(len(x), num_groups, -1).unbind(1)
        y = torch.stack([self.standardise(group, count, eps) for group in groups], 1).reshape(x.shape)
        return _affine(y.movedim(1, -1), weight, bias).movedim(-1, 1)

    def batch_norm(self, narrow: Any, x: Tensor, mean: Any, variance: Any, **options: Any) -> Tensor:
        """Positions are cut only where it standardises weights."""
        if narrow[2:] == x.shape[2:] or not options["training"]:
            return nn.functional.batch_norm(x, mean, variance, **options)
        y = self.standardise(x, narrow[2], options["eps"]) * (x != 0)
        return _affine(y.mT, options["weight"], options["bias"]).mT


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)
