"""The edit that turns computed weights, such as those of `weight_norm`, into plain parameters."""

from typing import Any, Literal

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from thinner.core.errors import ThinnerError
from thinner.core.torch_private import forward_pre_hooks, pruned_tensor_name, state_dict_hooks
from thinner.graph.edits.base import Strict

_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)


class Unparametrize(Strict):
    """Replace each tensor that a module computes from its parameters by a parameter of its value."""

    edit: Literal["unparametrize"] = "unparametrize"
    module: str

    @torch.no_grad()
    def apply(self, model: nn.Module) -> None:
        module = model.get_submodule(self.module)
        if not computes_weights(module):
            raise ThinnerError(f"{self.module} has no weight_norm or other parametrization")
        trainable = any(parameter.requires_grad for parameter in module.parameters())
        for name in (*_remove_hooks(module), *_remove_parametrizations(module)):
            module.get_parameter(name).requires_grad_(trainable)
        # torch leaves behind hooks that would look for the old tensors in a state dict.
        for hooks in state_dict_hooks(module):
            for key, hook in list(hooks.items()):
                if getattr(hook, "hook", hook).__module__.startswith("torch.nn.utils."):
                    del hooks[key]


def computes_weights(module: nn.Module) -> bool:
    """Return whether the module has a parametrization, or one of the hooks that torch used before those."""
    hooks = forward_pre_hooks(module).values()
    return parametrize.is_parametrized(module) or any(isinstance(hook, _HOOKS) for hook in hooks)


def _remove_hooks(module: nn.Module) -> list[str]:
    names = []
    for key, hook in list(forward_pre_hooks(module).items()):
        if isinstance(hook, _HOOKS):
            hook.remove(module)
            del forward_pre_hooks(module)[key]
            names.append(pruned_tensor_name(hook) if isinstance(hook, BasePruningMethod) else hook.name)
    return names


def _remove_parametrizations(module: Any) -> list[str]:
    """Remove them without `remove_parametrizations`, which changes a class that copies share."""
    if not parametrize.is_parametrized(module):
        return []
    values = {name: compute.eval()().clone() for name, compute in module.parametrizations.items()}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        setattr(module, name, nn.Parameter(value.contiguous()))
    return list(values)
