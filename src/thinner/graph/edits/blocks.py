"""Removing whole blocks, and proving that the model then does what it would with their outputs replaced."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.graph import Graph
from thinner.graph.blocks import Block
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import Drop
from thinner.nn import Bypass


def droppable(graph: Graph, blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks whose removal verifies. A third are tried at a time, and fewer where that fails.

    With all of them gone at once, nothing would be left to miss, say, the cache that the first one fills.
    """
    if not blocks:
        return []
    outer = outermost(blocks)
    passed = [block for start in range(3) for block in _passing(graph, outer[start::3])]
    passed += droppable(graph, [block for block in blocks if block not in outer])
    return [block for block in blocks if block in passed]


def outermost(blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks that lie in no other."""
    return [block for block in blocks if not any(b is not block and b.holds(block) for b in blocks)]


def drop(model: nn.Module, blocks: Sequence[Block], batches: Sequence[Batch]) -> bool:
    """Remove blocks in place, and return whether that verifies. If not, the model is unfit for use."""
    if not blocks:
        return True
    edits: dict[Block, Drop] = {}
    try:
        with ExitStack() as hooks:
            for block in blocks:
                module, inputs = model.get_submodule(block.name), list[Tensor]()
                note, override = partial(_note, block, inputs), partial(_override, block, inputs, edits)
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(override, with_kwargs=True))
            want = outputs_on(model, batches)
        apply_edits(model, list(edits.values()))
        return same_outputs(outputs_on(model, batches), want)
    except Exception:  # the model needs more of the block than its first output
        return False


def _passing(graph: Graph, blocks: list[Block]) -> list[Block]:
    if not blocks or drop(clone(graph.model, share_weights=True), blocks, graph.runs):
        return blocks
    half = len(blocks) // 2
    return _passing(graph, blocks[:half]) + _passing(graph, blocks[half:]) if half else []


def _note(block: Block, inputs: list[Tensor], module: nn.Module, args: Any, kwargs: Any) -> None:
    inputs.append(Bypass(block.passes, None)(*args, **kwargs).clone())


def _override(
    block: Block,
    inputs: list[Tensor],
    edits: dict[Block, Drop],
    module: nn.Module,
    args: Any,
    kwargs: Any,
    output: Any,
) -> Any:
    """Replace a block's first output, and note the edit that does so. The block still fills its cache."""
    length = None if isinstance(output, Tensor) else len(output)
    simple = block.passes and length is None and len(args) == 1 and not kwargs
    simple &= block not in edits or edits[block].simple
    given = {id(value): key for key, value in (*enumerate(args), *kwargs.items()) if value is not None}
    echoes = [given.get(id(item)) for item in output[1:]] if length else []
    if block in edits:  # an argument may be None in some runs
        echoes = [old if new is None else new for old, new in zip(edits[block].echoes, echoes, strict=True)]
    edits[block] = Drop(module=block.name, passes=block.passes, length=length, simple=simple, echoes=echoes)
    return inputs.pop() if length is None else (inputs.pop(), *output[1:])
