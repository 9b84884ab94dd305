"""The kinds and settings of torch's layers without weights, which the shapes of parameters do not show."""

from collections.abc import Mapping
from typing import TypeAlias

from torch import nn

from thinner.core.errors import ThinnerError
from thinner.core.torch_private import MEMBER_FIELDS, AnyDropout

Settings: TypeAlias = dict[str, str]

_HARMLESS = ("training", "inplace")


def weightless_layers(model: nn.Module) -> dict[str, Settings]:
    """Describe each activation, pooling and the like of `torch.nn`, by name."""
    return {
        name: _settings(module)
        for name, module in model.named_modules()
        if type(module).__module__.startswith("torch.nn.")
        and not isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        and not any(getattr(module, field) for field in MEMBER_FIELDS)
    }


def check_layers(saved: Mapping[str, Settings], model: nn.Module) -> None:
    """Refuse a model that has another such layer under one of the saved names."""
    for name, settings in weightless_layers(model).items():
        for key, was in saved.get(name, {}).items():
            if settings.get(key, was) != was:
                raise ThinnerError(f"the {key} of {name!r} was {was} there and is {settings[key]} here")


def _settings(module: nn.Module) -> Settings:
    if isinstance(module, AnyDropout | nn.Identity):  # in eval mode they are all the same
        return {"type": "Identity"}
    values = {key: getattr(module, key, None) for key in getattr(module, "__constants__", ())}
    stated = {key: _text(value) for key, value in values.items() if key not in _HARMLESS}
    return {"type": type(module).__name__} | stated


def _text(value: object) -> str:
    """Spell 2, 2.0 and (2, 2) alike."""
    items = value if isinstance(value, tuple | list) else [value]
    words = [f"{item:g}" if isinstance(item, int | float) else str(item) for item in items]
    return words[0] if len(set(words)) == 1 else ", ".join(words)
