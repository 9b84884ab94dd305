"""Gradient steps with momentum, and with a proximal step for a penalty that has no gradient at zero."""

from collections.abc import Iterable
from math import inf, sqrt
from typing import Any

import torch
from torch import Tensor

from thinner.core.errors import ThinnerError
from thinner.optim.proximal import Prox, soft_threshold
from thinner.registry import register
from thinner.training.optimizer import PerParameterOptimizer

SSS_PAPER = "Data-Driven Sparse Structure Selection for Deep Neural Networks, Huang 2018"
_LIMITS = {"lr": inf, "penalty": inf, "weight_decay": inf, "momentum": 1}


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


class _Accelerated(ISTA):
    """ISTA with momentum. The parameters hold a point that lies ahead of the sparse iterate."""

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
        raise NotImplementedError


@register(
    "fista",
    "optimizer",
    paper="A Fast Iterative Shrinkage-Thresholding Algorithm for Linear Inverse Problems, Beck 2009",
)
class FISTA(_Accelerated):
    """`ista` from a point y that runs ahead: y = x' + (t - 1) / t' (x' - x), t' = (1 + sqrt(1 + 4 t^2)) / 2.

    The parameters hold y, and `settle()` puts the sparse x in its place. The momentum tends to 1, which
    suits exact gradients. For minibatches, take `apg`.
    """

    def _momentum(self, state: dict[str, Any], group: dict[str, Any]) -> float:
        t = state.get("t", 1.0)
        state["t"] = (1 + sqrt(1 + 4 * t * t)) / 2
        return (t - 1) / state["t"]


@register("apg", "optimizer", paper=SSS_PAPER)
class APG(_Accelerated):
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
