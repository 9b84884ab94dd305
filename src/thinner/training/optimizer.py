"""SOAP, the default optimizer, and its default learning rates."""

from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thinner.core.torch_private import tree_map_only
from thinner.core.weights import at_least_float32, is_fresh
from thinner.training.hooks import parameters_of

TUNING_RATE, FRESH_RATE = 0.015, 0.1
"""The default learning rates of a trained model and of a freshly initialised one."""
LONGEST_ROTATED = 1024

_LARGEST_ON_CPU = 512
"""Up to this size, eigenvectors are found on the CPU: a GPU's solver spends its time on tiny kernels."""


def default_rate(model: nn.Module) -> float:
    """Choose a high learning rate for a fresh model, and a low one to spare what a trained one knows."""
    return FRESH_RATE if is_fresh(model) else TUNING_RATE


class PerParameterOptimizer(Optimizer):
    """An optimizer that updates each parameter alone, and keeps its state in at least float32."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.numel():
                    self._update(parameter, group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume, without rounding the state to the parameters' dtype as torch does."""
        super().load_state_dict(state_dict)
        parameters = parameters_of(self)
        for index, state in state_dict["state"].items():
            move = methodcaller("to", parameters[index].device, copy=True)
            self.state[parameters[index]] = tree_map_only(Tensor, move, state)

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        raise NotImplementedError


class Soap(PerParameterOptimizer):
    """Adam in the eigenbasis of each weight matrix's gradient covariances, along its rows and its columns.

    From "SOAP: Improving and Stabilizing Shampoo using Adam" (Vyas et al., 2024). Here `lr` is a share of
    each tensor's initial RMS and epsilon is relative too, so neither the scale of the weights nor that of the
    loss matters. Bases are recomputed in full every `refresh` steps, and a side longer than `longest` is
    left unrotated. 16-bit parameters are updated through a float32 copy.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = TUNING_RATE,
        betas: tuple[float, float] = (0.9, 0.95),
        refresh: int = 10,
        longest: int = LONGEST_ROTATED,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "refresh": refresh, "longest": longest})

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state.update(_initial_state(parameter, group["longest"]))
        state["step"] += 1
        gradient = parameter.grad.to_dense().reshape(state["mean"].shape).to(state["mean"].dtype)
        direction = _direction(gradient, state, group["betas"], group["refresh"])
        weight = state.get("precise", parameter)
        weight.sub_(direction.reshape(weight.shape), alpha=group["lr"] * state["scale"])
        if weight is not parameter:
            parameter.copy_(weight)


def _initial_state(parameter: Tensor, longest: int) -> dict[str, Any]:
    weight = at_least_float32(parameter.detach())
    matrix = weight.flatten(1) if weight.ndim > 1 else weight.reshape(1, -1)
    rms = float(matrix.square().mean().sqrt())
    is_matrix = min(matrix.shape) > 1
    sides = {axis: n for axis, n in enumerate(matrix.shape) if is_matrix and n <= longest}
    state = {
        "step": 0,
        # Tensors that start at zero must move too, and a norm's scale must not reach zero in a few steps.
        "scale": 0.1 * max(rms, 1) if weight.ndim < 2 else rms or matrix.shape[1] ** -0.5,
        "mean": matrix.new_zeros(matrix.shape),
        "square": matrix.new_zeros(matrix.shape),
        "covariances": {axis: matrix.new_zeros(n, n) for axis, n in sides.items()},
        "bases": {axis: torch.eye(n, dtype=matrix.dtype, device=matrix.device) for axis, n in sides.items()},
    }
    return state if weight.dtype == parameter.dtype else state | {"precise": weight}


def _direction(gradient: Tensor, state: dict[str, Any], betas: tuple[float, float], refresh: int) -> Tensor:
    """Compute Adam's direction in the rotated space. The mean is kept unrotated."""
    step, bases = state["step"], state["bases"]
    for axis, covariance in state["covariances"].items():
        rows = gradient.T if axis else gradient
        covariance.addmm_(rows, rows.T, beta=betas[1], alpha=1 - betas[1])
    mean = state["mean"].lerp_(gradient, 1 - betas[0])
    square = state["square"].lerp_(_rotate(gradient, bases).square(), 1 - betas[1])
    size = (square / (1 - betas[1] ** step)).sqrt_()
    size += 1e-3 * size.mean() + 1e-20
    direction = _rotate(_rotate(mean, bases) / size, {axis: basis.T for axis, basis in bases.items()})
    if (step - 1) % refresh == 0:
        _refresh(state)
    return direction / (1 - betas[0] ** step)


def _refresh(state: dict[str, Any]) -> None:
    """Take new eigenbases, and carry the variances over by the squared cosines between old and new."""
    for axis, covariance in state["covariances"].items():
        jitter = torch.linspace(1e-6, 2e-6, len(covariance), device=covariance.device).diag()
        # The jitter separates the zero eigenvalues, on which the solver can fail to converge.
        scaled = covariance / covariance.max().clamp(min=1e-30) + jitter
        scaled = scaled.cpu() if len(scaled) <= _LARGEST_ON_CPU else scaled
        basis = torch.linalg.eigh(scaled).eigenvectors.to(covariance)
        state["square"] = _rotate(state["square"], {axis: (state["bases"][axis].T @ basis).square()})
        state["bases"][axis] = basis.contiguous()


def _rotate(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        matrix = matrix @ basis if axis else basis.T @ matrix
    return matrix


def reset_state(optimizer: Optimizer, parameter: Tensor, where: Tensor) -> None:
    """Clear any optimizer's history for the values of a parameter at which `where` is true."""
    state = optimizer.state.get(parameter, {})
    for name, value in state.items():
        if name == "precise":
            value.copy_(parameter.detach().where(where, value))
        elif name == "square" and state.get("bases"):
            continue  # it is in a rotated basis, where no entry belongs to one weight
        elif isinstance(value, Tensor) and value.ndim and value.numel() == where.numel():
            value.masked_fill_(where.reshape(value.shape), 0)
