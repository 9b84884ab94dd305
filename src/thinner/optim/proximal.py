"""Proximal operators, and the optimizers that apply them to a penalty that has no gradient at zero.

For a penalty P, an operator gives the y that minimises |y - x|^2 / 2 + threshold P(y).
"""

from collections.abc import Callable, Iterable, Sequence
from math import inf, sqrt
from typing import Any, TypeAlias

import torch
from sklearn.isotonic import isotonic_regression
from torch import Tensor

from thinner.core.errors import ThinnerError
from thinner.core.weights import at_least_float32
from thinner.registry import register
from thinner.training.optimizer import PerParameterOptimizer

Prox: TypeAlias = Callable[[Tensor, Any], Tensor]
"""A function from a tensor and a threshold, which is a number or a tensor, to a new tensor."""
SSS_PAPER = "Data-Driven Sparse Structure Selection for Deep Neural Networks, Huang 2018"
_LIMITS = {"lr": inf, "penalty": inf, "weight_decay": inf, "momentum": 1}


def soft_threshold(x: Tensor, threshold: Tensor | float) -> Tensor:
    """Apply the operator of the L1 norm: sign(x) max(|x| - threshold, 0)."""
    return x.sign() * (x.abs() - threshold).clamp(min=0)


def group_threshold(x: Tensor, threshold: Tensor | float, dim: int | Sequence[int] = 0) -> Tensor:
    """Apply the operator of the group lasso, which multiplies each group by max(1 - threshold / norm, 0).

    There is a group for each position along the axes `dim`. In a convolution's weight, 0 gives filters,
    1 gives input channels, (1, 2, 3) gives positions in the filters, and () gives the whole layer.
    """
    norms = _norms(x, dim)
    return x * ratio(soft_threshold(norms, threshold), norms).to(x.dtype)


def owl_threshold(x: Tensor, thresholds: Tensor) -> Tensor:
    """Apply the operator of the ordered weighted L1 norm. The i-th largest value gets the i-th threshold.

    The thresholds must fall. Values that they would put out of order are pooled, and end with one magnitude.
    """
    sizes, order = x.abs().flatten().sort(descending=True, stable=True)
    lowered = sizes.double().cpu() - thresholds.double().cpu()
    pooled = torch.from_numpy(isotonic_regression(lowered.numpy(), y_min=0, increasing=False).copy())
    return x.sign() * sizes.scatter(0, order, pooled.to(sizes)).view(x.shape)


def growl_threshold(x: Tensor, thresholds: Tensor, dim: int | Sequence[int] = 1) -> Tensor:
    """Apply `owl_threshold` to the norms of the groups, which `dim` names as in `group_threshold`."""
    norms = _norms(x, dim)
    return x * ratio(owl_threshold(norms, thresholds), norms).to(x.dtype)


def ratio(new: Tensor, old: Tensor) -> Tensor:
    """Return the factor from one norm to another, or zero where the old norm is zero."""
    return torch.where(old > 0, new / old, 0)


def _norms(x: Tensor, dim: int | Sequence[int]) -> Tensor:
    kept = {axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim)}
    x = at_least_float32(x)
    others = [axis for axis in range(x.ndim) if axis not in kept]
    return torch.linalg.vector_norm(x, dim=others, keepdim=True) if others else x.abs()


@register("nag", "optimizer", paper="A Method of Solving a Convex Programming Problem, Nesterov 1983")
class NAG(torch.optim.SGD):
    """Nesterov's accelerated gradient: v = momentum v + g, then w -= lr (g + momentum v).

    It is torch's SGD with `nesterov=True`.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, momentum: float = 0.9, weight_decay: float = 0
    ) -> None:
        _check({"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        super().__init__(params, lr, momentum, weight_decay=weight_decay, nesterov=momentum > 0)


@register(
    "ista",
    "optimizer",
    paper="An Iterative Thresholding Algorithm for Linear Inverse Problems with a Sparsity Constraint, "
    "Daubechies 2004",
)
class ISTA(PerParameterOptimizer):
    """Minimise the loss plus `penalty` times the L1 norm: w = soft_threshold(w - lr g, lr penalty).

    Args:
        params: Parameters or groups of them. 16-bit ones are updated through a float32 copy.
        lr: The learning rate.
        penalty: The factor on the norm, a number or a tensor. A group may have its own.
        prox: The proximal operator of another norm, such as `group_threshold`.

    >>> weight = torch.tensor([1.0, 0.2])
    >>> weight.grad = torch.zeros(2)
    >>> ISTA([weight], lr=1, penalty=0.25).step()
    >>> weight.tolist()
    [0.75, 0.0]
    """

    def __init__(
        self, params: Iterable[Any], lr: float, penalty: float = 0, *, prox: Prox = soft_threshold
    ) -> None:
        self.prox = prox
        super().__init__(params, {"lr": lr, "penalty": penalty})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse settings that are out of range."""
        _check(self.defaults | param_group)
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"prox": self.prox}

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if parameter.itemsize < 4 and "precise" not in state:
            state["precise"] = parameter.float()
        weight = state.get("precise", parameter)
        moved = weight - group["lr"] * parameter.grad.to_dense().to(weight.dtype)
        sparse = self.prox(moved, group["lr"] * group["penalty"])
        weight.copy_(self._extrapolate(sparse, weight, state, group))
        if weight is not parameter:
            parameter.copy_(weight)

    def _extrapolate(
        self, sparse: Tensor, weight: Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> Tensor:
        """Return the point at which the next gradient is taken."""
        return sparse


@register(
    "fista",
    "optimizer",
    paper="A Fast Iterative Shrinkage-Thresholding Algorithm for Linear Inverse Problems, Beck 2009",
)
class FISTA(ISTA):
    """`ista` from a point y that runs ahead: y = x' + (t - 1) / t' (x' - x), t' = (1 + sqrt(1 + 4 t^2)) / 2.

    The parameters hold y, and `settle()` puts the sparse x in its place. The momentum tends to 1, which
    suits exact gradients. For minibatches, take `apg`.
    """

    @torch.no_grad()
    def settle(self) -> None:
        """Put the sparse iterate into the parameters, and start the momentum afresh. Call it at the end."""
        for parameter, state in self.state.items():
            parameter.copy_(state.get("sparse", parameter))
        self.state.clear()

    def _extrapolate(
        self, sparse: Tensor, weight: Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> Tensor:
        last, state["sparse"] = state.get("sparse", weight), sparse
        return sparse + self._momentum(state, group) * (sparse - last)

    def _momentum(self, state: dict[str, Any], group: dict[str, Any]) -> float:
        t = state.get("t", 1.0)
        state["t"] = (1 + sqrt(1 + 4 * t * t)) / 2
        return (t - 1) / state["t"]


@register("apg", "optimizer", paper=SSS_PAPER)
class APG(FISTA):
    """`fista` with a constant momentum m: z = soft_threshold(w - lr g, lr penalty), w = z + m (z - last z).

    The parameters hold w, and `settle()` puts the sparse z in its place. `nonnegative` clamps both at zero,
    where the authors' code clamps w.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        penalty: float = 0,
        momentum: float = 0.9,
        *,
        nonnegative: bool = False,
        prox: Prox = soft_threshold,
    ) -> None:
        self.prox = prox
        defaults = {"lr": lr, "penalty": penalty, "momentum": momentum, "nonnegative": nonnegative}
        PerParameterOptimizer.__init__(self, params, defaults)

    def _extrapolate(
        self, sparse: Tensor, weight: Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> Tensor:
        if not group["nonnegative"]:
            return super()._extrapolate(sparse, weight, state, group)
        return super()._extrapolate(sparse.clamp(min=0), weight, state, group).clamp(min=0)

    def _momentum(self, state: dict[str, Any], group: dict[str, Any]) -> float:
        return group["momentum"]


def _check(settings: dict[str, Any]) -> None:
    for name in _LIMITS.keys() & settings.keys():
        value = torch.as_tensor(settings[name])
        if not ((value >= 0) & (value < _LIMITS[name])).all():
            raise ThinnerError(
                f"{name} must be at least 0 and below {_LIMITS[name]}; got {settings[name]!r}."
            )
