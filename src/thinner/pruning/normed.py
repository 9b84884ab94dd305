"""Cutting layers under `weight_norm` or `spectral_norm` without changing the weights that they compute.

Both divide by a norm of the whole filter or matrix, which a cut would otherwise shrink.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from thinner.core.torch_private import (
    SpectralNormParametrization,
    WeightNormParametrization,
    forward_pre_hooks,
    spectral_estimate,
    weight_norm_op,
)


@torch.no_grad()
def absorb_gains(model: nn.Module, protected: Collection[str]) -> None:
    """Make each direction of `weight_norm` the weight itself, in place, so that criteria see true sizes."""
    for gain, direction, dim in _weight_norms(model, protected):
        weight = weight_norm_op(direction, gain, dim)
        direction.copy_(weight.where(gain != 0, direction))
        gain.abs_()


@torch.no_grad()
def keep_scales(model: nn.Module, small: nn.Module, protected: Collection[str]) -> None:
    """Undo, in place, what a cut of `model` did to the norms in `small`. Call `absorb_gains` first."""
    for gain, direction, dim in _weight_norms(small, protected):
        gain.copy_(torch.norm_except_dim(direction, 2, dim).where(gain != 0, 0))
    for (_, before), (left, after) in zip(_spectral_norms(model), _spectral_norms(small), strict=True):
        left.mul_(before / after)


def _weight_norms(model: nn.Module, protected: Collection[str]) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Yield the gain, the direction and the axis of each `weight_norm` that is not protected."""
    for name, module in model.named_modules():
        if any(key in protected for key, _ in module.named_parameters(name, recurse=False)):
            continue
        for hook in forward_pre_hooks(module).values():
            if isinstance(hook, WeightNorm):
                yield getattr(module, f"{hook.name}_g"), getattr(module, f"{hook.name}_v"), hook.dim
        norm = _sole_parametrization(module)
        if isinstance(norm, WeightNormParametrization):
            yield module.get_parameter("original0"), module.get_parameter("original1"), norm.dim


def _spectral_norms(model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the left singular vector of each `spectral_norm`, and its estimate of the norm."""
    for module in model.modules():
        for hook in forward_pre_hooks(module).values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield u, u @ hook.reshape_weight_to_matrix(weight) @ v
        norm = _sole_parametrization(module)
        if isinstance(norm, SpectralNormParametrization) and module.get_parameter("original").ndim > 1:
            yield spectral_estimate(norm, module.get_parameter("original"))


def _sole_parametrization(module: nn.Module) -> Any:
    is_sole = isinstance(module, nn.utils.parametrize.ParametrizationList) and len(module) == 1
    return next(module.children()) if is_sole else None
