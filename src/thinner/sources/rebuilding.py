"""Building a hub's architecture from a saved config, which may ask for no more than its folder holds."""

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
from thinner.graph.edits.heads import MOST_OUTPUTS
from thinner.graph.saving.manifest import MANIFEST, WEIGHTS, damaged, file_inside, read_manifest

T = TypeVar("T")

MOST_LAYERS = 4096
"""The limit on each count of layers in a config. A library may make a list so long before any module."""
WEIGHTS_PER_BYTE, ANY_MODEL = 64, 2**28
"""The original has at most so many weights for each byte of the saved ones, and so many more."""

_COUNTS = {
    re.compile(r"(^|_)(layers?|depths?|blocks|stages|repeats|experts)$"): MOST_LAYERS,
    re.compile(r"^num_(labels|classes)$"): MOST_OUTPUTS,
}
_NO_COUNTS = ("label2id", "generation")
"""A class may be called "layer", and generation has blocks of its cache."""


class _TooLargeError(ThinnerError):
    """The config asks for more than the plan accounts for."""


def rebuild(folder: Path, config: dict[str, Any], build: Callable[[], T]) -> T:
    """Call `build`, once a trial without memory has shown that it makes about the plan's original."""
    shapes = read_manifest(folder).plan.original
    weights = sum(map(math.prod, shapes.values()))
    most = {
        "modules": 16 * len(shapes) + 256,
        "tensors": 16 * len(shapes) + 256,
        "weights": 4 * weights + 2**20,
        "values in buffers": 4 * weights + ANY_MODEL,
    }
    try:
        if weights > WEIGHTS_PER_BYTE * file_inside(folder, WEIGHTS).stat().st_size + ANY_MODEL:
            raise _TooLargeError(
                f"an original of {weights:,} weights is past the limit for so small a result"
            )
        _check_counts("", config)
        with _limited(most), torch.device("meta"), _only_limits():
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
def _only_limits() -> Iterator[None]:
    """Ignore other errors, since some architectures cannot be built without values."""
    try:
        yield
    except _TooLargeError:
        raise
    except Exception:
        return


@contextmanager
def _limited(most: dict[str, int]) -> Iterator[None]:
    """Stop this thread as soon as it has put more than so much into modules."""
    thread, made = threading.get_ident(), Counter[str]()

    def count(holder: nn.Module, name: str, item: Any) -> None:
        if threading.get_ident() != thread:
            return
        made["tensors" if isinstance(item, Tensor) else "modules"] += item is not None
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
