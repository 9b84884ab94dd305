"""Build a hub's architecture from a saved config, which may ask for no more than its folder holds."""

import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from thinner.core.errors import ThinnerError
from thinner.graph.edits.primitives import MOST_OUTPUTS
from thinner.graph.saving.manifest import MANIFEST, WEIGHTS, damaged, file_inside, read_manifest

T = TypeVar("T")

MAX_LAYERS = 4096
"""The limit on each count of layers in a config. A library may make a list so long before any module."""
WEIGHTS_PER_BYTE, ALWAYS_ALLOWED = 64, 2**28
"""An original may have WEIGHTS_PER_BYTE weights for each saved byte, plus ALWAYS_ALLOWED."""

_COUNTS = {
    re.compile(r"(^|_)(layers?|depths?|blocks|stages|repeats|experts)$"): MAX_LAYERS,
    re.compile(r"^num_(labels|classes)$"): MOST_OUTPUTS,
}
_NO_COUNTS = ("label2id", "generation")
"""Keys that hold no count of layers: a class may be called "layer", and a cache has blocks."""


class _TooLargeError(ThinnerError):
    """The config asks for more than the plan accounts for."""


def rebuild(folder: Path, config: dict[str, Any], build: Callable[[], T]) -> T:
    """Call `build`, once a trial on the meta device shows that it makes about the plan's original."""
    shapes = read_manifest(folder).plan.original
    weights = sum(map(math.prod, shapes.values()))
    most = {
        "modules": 16 * len(shapes) + 256,
        "tensors": 16 * len(shapes) + 256,
        "weights": 4 * weights + 2**20,
        "values in buffers": 4 * weights + ALWAYS_ALLOWED,
    }
    try:
        if weights > WEIGHTS_PER_BYTE * file_inside(folder, WEIGHTS).stat().st_size + ALWAYS_ALLOWED:
            raise _TooLargeError(
                f"an original of {weights:,} weights is past the limit for so small a result"
            )
        _check_counts("", config)
        with _limited(most), torch.device("meta"), _ignoring_other_errors():
            build()
        with _limited(most):
            return build()
    except _TooLargeError as error:
        raise damaged(folder / MANIFEST, str(error)) from error


def _check_counts(key: str, value: Any) -> None:
    if isinstance(value, dict | list) and key not in _NO_COUNTS:
        for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            _check_counts(name, item)
    elif isinstance(value, int | float):
        for pattern, most in _COUNTS.items():
            if value > most and pattern.search(key):
                raise _TooLargeError(f"its config has {key} = {value:,}, and the limit is {most:,}")


@contextmanager
def _ignoring_other_errors() -> Iterator[None]:
    """Let only the limits raise, since some architectures cannot be built without values."""
    try:
        yield
    except _TooLargeError:
        raise
    except Exception:
        return


@contextmanager
def _limited(most: dict[str, int]) -> Iterator[None]:
    """Raise as soon as this thread has registered more modules, tensors or values than `most` allows."""
    thread, made = threading.get_ident(), Counter[str]()

    def count(holder: nn.Module, name: str, item: Any) -> None:
        if threading.get_ident() != thread or item is None:
            return
        made["tensors" if isinstance(item, Tensor) else "modules"] += 1
        if isinstance(item, Tensor):
            made["weights" if isinstance(item, nn.Parameter) else "values in buffers"] += item.numel()
        for what, amount in made.items():
            if amount > most[what]:
                raise _TooLargeError(f"its config builds over {most[what]:,} {what}, the limit for its plan")

    with ExitStack() as stack:
        stack.enter_context(hooks.register_module_module_registration_hook(count))
        stack.enter_context(hooks.register_module_parameter_registration_hook(count))
        stack.enter_context(hooks.register_module_buffer_registration_hook(count))
        yield
