"""Finding what can be elastic besides widths and kernels: each stage's last blocks, and resolution."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from torch import nn

from thinner.core.nests import walk
from thinner.core.outputs import outputs_on
from thinner.core.state import clone
from thinner.core.torch_private import AnyBatchNorm
from thinner.graph import Graph
from thinner.graph.blocks import Block
from thinner.graph.coupling import owner
from thinner.graph.edits import plan_of
from thinner.graph.edits.blocks import drop, outermost
from thinner.graph.edits.primitives import Drop
from thinner.nn.rescale import Rescale

Stage = dict[Block, Drop]
"""The blocks that a stage can run without, the last first to go, with the edits that drop them."""


def find_stages(graph: Graph, blocks: Sequence[Block]) -> list[Stage]:
    """Return the later half of each run of residual blocks. A like block just before the run counts too."""
    named = {block.name: block for block in outermost(blocks) if block.passes and not block.frozen}
    runs = []
    for parent in dict.fromkeys(map(owner, named)):
        children = [*graph.model.get_submodule(parent).named_children()]
        found = [named.get(f"{parent}.{key}".removeprefix(".")) for key, _ in children]
        for _, run in groupby(enumerate(found), lambda item: item[1] is None):
            if places := [(index, block) for index, block in run if block]:
                first = places[0][0]
                led = first > 0 and type(children[first - 1][1]) is type(children[first][1])
                ordered = sorted((block for _, block in places), key=lambda block: block.ops.start)
                runs.append(ordered[len(ordered) - (len(ordered) + led) // 2 :])
    twin = clone(graph.model, share_weights=True)
    if not drop(twin, [block for run in runs for block in run], graph.runs):
        return []
    edits = {edit.module: edit for edit in plan_of(twin).edits if isinstance(edit, Drop)}
    return [{block: edits[block.name] for block in run} for run in runs if run]


def find_resolutions(graph: Graph, scales: Iterable[float]) -> list[float]:
    """Return the scales at which the model takes the example's images, with outputs of the same shapes."""
    example, found = graph.batches[0], []

    def shapes(model: nn.Module) -> dict[str, Any]:
        return {name: tensor.shape for name, tensor in walk(outputs_on(model, [example]))}

    for scale in scales if any(t.ndim == 4 and t.is_floating_point() for t in example.tensors) else ():
        twin = clone(graph.model, share_weights=True)
        twin.register_forward_pre_hook(Rescale(scale), with_kwargs=True)
        with suppress(Exception):  # the model needs its own size
            if shapes(twin) == shapes(graph.model):
                found.append(scale)
    return found


def find_norms(model: nn.Module, protected: Iterable[str] = ()) -> list[str]:
    """Return the BatchNorm layers that keep statistics, and that may change."""
    owners = set(map(owner, protected))
    norms = ((name, module) for name, module in model.named_modules() if isinstance(module, AnyBatchNorm))
    return [name for name, norm in norms if norm.running_mean is not None and name not in owners]
