"""Refusing a model that carries state from one call to the next, which a file would forget."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.nests import tensors_in
from thinner.core.outputs import relative_error
from thinner.core.state import clone, seeded

_MODULE_FIELDS = frozenset(vars(nn.Module()))
_ROUNDING = 1e-10
"""The relative squared error by which a cached result may differ from a fresh one."""


def check_stateless(model: nn.Module, first: Batch, second: Batch) -> None:
    """Refuse the model if its answer to `second` depends on the calls before it.

    A cache, or a record that nothing reads, is no state. Whatever changes with every call is disturbed,
    so that state shows even if it acts slowly or late.
    """
    used = clone(model, share_weights=True)
    start = _snapshot(used)
    _outputs(used, first)
    between = _snapshot(used)
    changed = _changed(start, between)
    if not changed:
        return
    _outputs(used, second)
    moving = _changed(between, _snapshot(used))
    for name, value in _held(used):
        if _attribute(name) in moving and isinstance(value, Tensor) and value.is_floating_point():
            value.data = value + torch.rand_like(value)
    want = _outputs(clone(model, share_weights=True), second)
    with suppress(RuntimeError):
        if all(map(_same, _outputs(used, second), want)):
            return
    names = ", ".join(map(repr, moving or changed))
    raise ThinnerError(
        f"The model keeps state between calls in {names}, which a file would forget. Have forward take the "
        "state as an argument and return the new one."
    )


def _outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
    with seeded(0):
        return [tensor.clone() for tensor in tensors_in(batch.run(model))]


def _same(got: Tensor, want: Tensor) -> bool:
    finite = (tensor.double().nan_to_num(0.0, 0.0, 0.0) for tensor in (got, want))
    return got.shape == want.shape and bool(relative_error(*finite) <= _ROUNDING)


def _held(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and numbers that the modules hold, apart from their parameters."""
    for prefix, module in model.named_modules():
        attributes = {key: value for key, value in vars(module).items() if key not in _MODULE_FIELDS}
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        for key, value in (attributes | buffers).items():
            yield from _leaves(f"{prefix}.{key}" if prefix else key, value, set())


def _leaves(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | int | float):
        if not isinstance(value, nn.Parameter) and getattr(value, "layout", torch.strided) == torch.strided:
            yield name, value
    elif id(value) not in seen and not callable(value) and type(value).__name__ != "module":
        seen.add(id(value))
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        items = enumerate(value) if isinstance(value, list | tuple | deque) else fields.items()
        for key, item in items:
            yield from _leaves(f"{name}[{key}]", item, seen)


def _snapshot(model: nn.Module) -> dict[str, Any]:
    return {name: value.clone() if isinstance(value, Tensor) else value for name, value in _held(model)}


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Return the attributes in which two snapshots differ."""

    def equal(old: Any, new: Any) -> bool:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return torch.equal(old, new)
        return type(old) is type(new) and old == new

    return sorted({_attribute(name) for name, value in after.items() if not equal(before.get(name), value)})


def _attribute(leaf: str) -> str:
    return leaf.partition("[")[0]
