"""Finding out how a module is called, so that it can be called on only some rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.outputs import outputs_on
from thinner.core.torch_private import tree_leaves
from thinner.nn.routers import Station

_PLAIN = Tensor | int | float | str | None


def find_routable(model: nn.Module, names: Iterable[str], batches: Sequence[Batch]) -> dict[str, Station]:
    """Find the modules that run once, map features to features row by row, and are given no cache.

    Each is set to give zeros for a row that it skips. The batches must differ in their number of rows.
    """
    seen: dict[str, list[Station | None]] = defaultdict(list)

    def record(name: str, rows: int, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        seen[name].append(_describe(name, rows, dict(enumerate(args)) | kwargs, output))

    modules = {name: model.get_submodule(name) for name in names}
    for batch in batches:
        with ExitStack() as hooks:
            for name, module in modules.items():
                hook = partial(record, name, batch.size)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            outputs_on(model, [batch])
    routed_modules = {}
    for name, calls in seen.items():
        found = [call for call in calls if call]
        if len(found) == len(calls) == len(batches):
            shared = dict.fromkeys(key for routed in found for key in routed.shared)
            routed_modules[name] = found[0]._replace(shared=tuple(shared))
    return routed_modules


def _describe(name: str, rows: int, arguments: dict[Any, Any], output: Any) -> Station | None:
    x = next((item for item in arguments.values() if isinstance(item, Tensor)), None)
    y, *others = output if type(output) is tuple and output else [output]
    if not (
        isinstance(x, Tensor)
        and isinstance(y, Tensor)
        and all(t.is_floating_point() and t.ndim > 1 and len(t) == rows for t in (x, y))
        and all(other is None for other in others)
        and all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(arguments))
    ):
        return None
    shared = [
        key
        for key, value in arguments.items()
        if any(isinstance(leaf, Tensor) and leaf.shape[:1] != (rows,) for leaf in tree_leaves(value))
    ]
    zeros = [None if x.shape[axis : axis + 1] == (n,) else n for axis, n in enumerate(y.shape[1:], 1)]
    length = None if y is output else len(output)
    return Station(name, shared=tuple(shared), length=length, zeros=tuple(zeros))
