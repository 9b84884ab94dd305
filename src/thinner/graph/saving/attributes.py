"""The state of a model that is neither a parameter nor a buffer.

That is the tensors in plain attributes, what `get_extra_state` returns, an elastic model's subnet, and the
settings of layers without weights. The tensors are stored beside the weights, under names that start with a
dot, as no parameter's name can.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from thinner.core.errors import ThinnerError
from thinner.core.nests import decode, encode
from thinner.core.torch_private import (
    MEMBER_FIELDS,
    AnyDropout,
    keystr,
    tree_flatten_with_path,
    tree_map_only,
    tree_map_with_path,
)
from thinner.core.weights import device_of, named_tensors
from thinner.nn.switch import Subnet, find_switch

_STANDARD = frozenset(vars(nn.Module()))
Settings: TypeAlias = dict[str, str]

_HARMLESS = ("training", "inplace")


def plain_tensors(model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """Return, for each plain attribute that holds tensors of its own, those tensors by their stored names."""
    weights = {_storage(tensor) for tensor in named_tensors(model).values()} - {0}
    found = {
        name: {
            _key(name, path): leaf
            for path, leaf in tree_flatten_with_path(vars(module)[attribute])[0]
            if isinstance(leaf, Tensor) and _storage(leaf) not in weights and leaf.layout == torch.strided
        }
        for name, module, attribute in _attributes(model)
    }
    return {name: tensors for name, tensors in found.items() if tensors}


def restore_plain_tensors(model: nn.Module, stored: Mapping[str, Tensor], *, anywhere: bool) -> None:
    """Replace the model's plain tensors by the stored ones of the same shapes.

    One of another shape, or a None, may be a cache that goes with other attributes. It is replaced only
    with `anywhere`.
    """
    for name, module, attribute in _attributes(model):

        def restored(path: Any, leaf: Any, name: str = name) -> Any:
            if (saved := stored.get(_key(name, path))) is None:
                return leaf
            if isinstance(leaf, Tensor) and (anywhere or leaf.shape == saved.shape):
                return saved.to(device_of(model) if leaf.is_meta else leaf.device, copy=True)
            return saved.to(device_of(model), copy=True) if anywhere and leaf is None else leaf

        paths = tree_flatten_with_path(vars(module)[attribute])[0]
        if any(_key(name, path) in stored for path, _ in paths):
            vars(module)[attribute] = tree_map_with_path(restored, vars(module)[attribute])


def blank_attributes(model: nn.Module, names: Collection[str]) -> None:
    """Put zeros in place of the tensors in these plain attributes."""
    for name, module, attribute in _attributes(model):
        if name in names:
            vars(module)[attribute] = tree_map_only(Tensor, torch.zeros_like, vars(module)[attribute])


def extra_states(model: nn.Module, *, has_probe: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return each module's extra state as JSON, and its tensors. Only with a probe may one be left out."""
    states, tensors = {}, dict[str, Tensor]()

    def describe(tensor: Tensor) -> str:
        key = f".extra.{len(tensors)}"
        tensors[key] = tensor
        return key

    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            try:
                states[name] = encode(module.get_extra_state(), describe)
            except TypeError as error:
                if not has_probe:
                    raise ThinnerError(
                        f"The extra state of {name or 'the model'!r} cannot be saved, since {error}. Have "
                        "get_extra_state return tensors and plain values, or pass example= for a probe."
                    ) from error
    return states, tensors


def restore_extra_states(model: nn.Module, states: Mapping[str, Any], stored: Mapping[str, Tensor]) -> None:
    for name, state in states.items():
        value = decode(state, lambda key: stored[key].to(device_of(model), copy=True))
        model.get_submodule(name).set_extra_state(value)


def active_subnets(model: nn.Module) -> tuple[dict[str, Subnet], dict[str, Tensor]]:
    """Return the subnet of each elastic module that is not whole, and the statistics taken for them."""
    subnets, tensors = {}, dict[str, Tensor]()
    for name, module in model.named_modules():
        if (switch := find_switch(module)) and (subnet := switch.active) != switch.whole:
            subnets[name] = subnet
            tensors |= {_statistic(name, key): t for key, t in switch.calibrated.get(subnet, {}).items()}
    return subnets, tensors


def restore_subnets(model: nn.Module, subnets: Mapping[str, Subnet], stored: Mapping[str, Tensor]) -> None:
    """Switch each elastic module to its saved subnet."""
    for name, module in model.named_modules():
        if switch := find_switch(module):
            subnet = subnets.get(name, switch.whole)
            if not switch.offers(subnet):
                raise ThinnerError(f"{name or 'the model'} has no such subnet as was saved")
            keys = [key for key in switch.no_statistics if _statistic(name, key) in stored]
            statistics = {key: stored[_statistic(name, key)].clone() for key in keys}
            switch.active, switch.calibrated = subnet, {subnet: statistics} if statistics else {}


def _attributes(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield each plain attribute that can hold a tensor: its full name, its module and its own name."""
    for name, module in model.named_modules():
        for attribute, value in list(vars(module).items()):
            if attribute not in _STANDARD and isinstance(value, Tensor | list | tuple | dict | None):
                yield f"{name}.{attribute}".lstrip("."), module, attribute


def _key(name: str, path: Any) -> str:
    return f".attribute.{name}{keystr(path)}"


def _statistic(module: str, key: str) -> str:
    return f".statistic.{module}.{key}"


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def weightless_layers(model: nn.Module) -> dict[str, Settings]:
    """Describe each activation, pooling and the like of `torch.nn`, by name."""
    return {
        name: _layer_settings(module)
        for name, module in model.named_modules()
        if type(module).__module__.startswith("torch.nn.")
        and not isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        and not any(getattr(module, field) for field in MEMBER_FIELDS)
    }


def check_layers(saved: Mapping[str, Settings], model: nn.Module) -> None:
    """Refuse a model whose layer without weights, under one of the saved names, has other settings."""
    for name, settings in weightless_layers(model).items():
        for key, was in saved.get(name, {}).items():
            if settings.get(key, was) != was:
                raise ThinnerError(f"the {key} of {name!r} was {was} there and is {settings[key]} here")


def _layer_settings(module: nn.Module) -> Settings:
    if isinstance(module, AnyDropout | nn.Identity):  # in eval mode they are all the same
        return {"type": "Identity"}
    values = {key: getattr(module, key, None) for key in getattr(module, "__constants__", ())}
    stated = {key: _spelled(value) for key, value in values.items() if key not in _HARMLESS}
    return {"type": type(module).__name__} | stated


def _spelled(value: object) -> str:
    """Spell 2, 2.0 and (2, 2) alike."""
    items = value if isinstance(value, tuple | list) else [value]
    words = [f"{item:g}" if isinstance(item, int | float) else str(item) for item in items]
    return words[0] if len(set(words)) == 1 else ", ".join(words)
