"""Nests of containers, plain objects and tensors: finding their tensors, and writing them as JSON."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

ROOT = "output"
"""The path of a tensor that lies in no container."""
MOST_DEPTH = 16

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set, "size": torch.Size}


def walk(nest: Any, name: str = "", seen: frozenset[int] = frozenset()) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in a nest with its dotted path. Key/value caches are state, and are left out."""
    if isinstance(nest, Tensor):
        yield name or ROOT, nest
        return
    if isinstance(nest, int | float | str | None):
        return
    if type(nest).__name__.endswith("Cache") or id(nest) in seen or callable(nest):
        return
    items: Any
    if isinstance(nest, Mapping):
        items = nest.items()
    elif isinstance(nest, tuple | list):
        items = zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True)
    else:
        slots = {key: getattr(nest, key, None) for key in getattr(nest, "__slots__", ())}
        items = (getattr(nest, "__dict__", {}) | slots).items()
    for key, value in items:
        if key != "past_key_values":
            yield from walk(value, f"{name}.{key}" if name else str(key), seen | {id(nest)})


def tensors_in(nest: Any) -> list[Tensor]:
    """Return the tensors that `walk` finds, without their paths."""
    return [tensor for _, tensor in walk(nest)]


def encode(value: Any, describe: Callable[[Tensor], Any], depth: int = 0) -> Any:
    """Return JSON in which `describe(tensor)` stands for each tensor.

    Raises:
        TypeError: The nest holds another kind of object, or is nested too deep.
    """
    if depth > MOST_DEPTH:
        raise TypeError(f"it is nested more than {MOST_DEPTH} deep")
    inner = partial(encode, describe=describe, depth=depth + 1)
    if isinstance(value, Tensor):
        return {"tensor": describe(value)}
    if isinstance(value, np.ndarray | np.generic):
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: describe(torch.tensor(np.array(value)))}
    if type(value) is float and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if type(value) is list:
        return [inner(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
    for tag, kind in _CONTAINERS.items():
        if type(value) is kind:
            return {tag: [inner(item) for item in value]}
    raise TypeError(f"it holds a {type(value).__name__}")


def decode(data: Any, build: Callable[[Any], Any]) -> Any:
    """Invert `encode`, with `build(description)` for each tensor."""
    if isinstance(data, list):
        return [decode(item, build) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    match tag:
        case "tensor":
            return build(content)
        case "array":
            return build(content).cpu().numpy()
        case "scalar":
            return build(content).cpu().numpy()[()]
        case "float":
            return float(content)
        case "bytes":
            return bytes.fromhex(content)
        case "dict":
            return dict(decode(content, build))
    return _CONTAINERS[tag](decode(content, build))
