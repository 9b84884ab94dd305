"""Finding the rows of transformer blocks whose tokens can be merged.

The graph proposes the modules that attend over their input and add the result to it. Each is then tried: on
a subset of the tokens, it must give what it gives on all of them with the others masked out. A block fails
that if it mixes tokens in any other way, or counts positions for itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinner.core.errors import brief
from thinner.core.nests import tensors_in
from thinner.core.outputs import are_close, outputs_on
from thinner.core.state import clone, observing
from thinner.graph import Call, Graph, Op, Value
from thinner.nn.merging import Tokens
from thinner.nn.tokens import MergingBlock, TokenMode, attending_to, unnest
from thinner.transforms.positions.base import LeftAlone

_SHORTEST = 12


class Block(NamedTuple):
    """A module's call, and the residual sum that follows each attention in it."""

    call: Call
    sums: tuple[Op, ...]


@dataclass(frozen=True, eq=False)
class Stack:
    """Blocks that each hand their output straight to the next."""

    blocks: tuple[Block, ...]
    first: int
    last: int
    """So many tokens at either end are class tokens or the like, and are never merged."""

    @property
    def name(self) -> str:
        """The module that holds the blocks."""
        paths = zip(*(block.call.module.split(".") for block in self.blocks), strict=False)
        return ".".join(keys[0] for keys in takewhile(lambda keys: len(set(keys)) == 1, paths))

    @property
    def shape(self) -> tuple[int, ...]:
        """The samples, tokens and width of the residual stream."""
        return self.blocks[0].call.inputs[0].shape

    @property
    def sums(self) -> list[Op]:
        """The places where tokens can be merged."""
        return [op for block in self.blocks for op in block.sums]


def find_stacks(graph: Graph) -> tuple[list[Stack], list[str]]:
    """Return a model's stacks, and why any attention is in none."""
    if MergingBlock.acts_in(graph.model):
        return [], ["the model merges them already, so compress the original to a smaller budget"]
    trace = graph.traces[0]
    attentions = [op for op in trace.ops if _is_self_attention(op)]
    blocks = _blocks(graph, attentions)
    stray = [op for op in attentions if not any(_holds(block.call, op) for block in blocks)]
    reasons = [
        f"the attention in {op.module or 'the model'} lies in no module that runs once, takes "
        "(batch, tokens, width) and adds to it"
        for op in stray[:1]
    ]
    model, rows = clone(graph.model, share_weights=True), list[list[Block]]()
    unnest(model, [model.get_submodule(block.call.module) for block in blocks])
    calls, before = _calls_of(model, graph, blocks), None
    for block in blocks:
        try:
            args, kwargs, output = _checked(model, block, calls.get(block.call.module))
        except LeftAlone as reason:
            reasons.append(f"{block.call.module} {reason}")
            continue
        follows = tensors_in((args, kwargs))[0] is before and rows[-1][-1].call.outputs[0] is _source(block)
        rows += [[*rows.pop(), block]] if follows else [[block]]
        before = tensors_in(output)[0]
    return [Stack(tuple(row), *_ends(row)) for row in rows], reasons


def _is_self_attention(op: Op) -> bool:
    if op.name == "scaled_dot_product_attention":
        queries, keys = op.args["query"].shape[-2], op.args["key"].shape[-2]
    elif op.name in ("softmax", "_softmax") and op.inputs[0].ndim > 2:
        queries, keys = op.inputs[0].shape[-2:]
    else:
        return False
    return queries == keys >= _SHORTEST


def _holds(call: Call, op: Op) -> bool:
    return call.start <= op.index < call.stop


def _blocks(graph: Graph, attentions: Sequence[Op]) -> list[Block]:
    """Return, around each attention, the outermost module that has no more of them than it must."""
    trace, found = graph.traces[0], dict[Call, Block]()
    for attention in attentions:
        call: Call | None = attention.call
        best = None
        while call and call.module:
            block = _as_block(graph, call, [op for op in attentions if _holds(call, op)])
            if block and (not best or len(block.sums) == len(best.sums)):
                best = block
            call = call.parent
        if best and not any(name.startswith(f"{best.call.module}.") for name in graph.protected):
            found[best.call] = best
    return [block for block in found.values() if trace.call_counts[block.call.module] == 1]


def _as_block(graph: Graph, call: Call, attentions: Sequence[Op]) -> Block | None:
    if not (call.inputs and call.outputs and call.inputs[0].ndim == 3):
        return None
    shape, ops = call.inputs[0].shape, graph.traces[0].ops
    if call.outputs[0].shape != shape or any(op.outputs[0].shape[-2] != shape[1] for op in attentions):
        return None
    sums = [
        next((op for op in ops[attention.index : call.stop] if _is_sum(op, shape)), None)
        for attention in attentions
    ]
    return Block(call, tuple(filter(None, sums))) if all(sums) else None


def _is_sum(op: Op, shape: tuple[int, ...]) -> bool:
    return op.name == "add" and [value.shape for value in op.inputs] == [shape, shape]


def _source(block: Block) -> Value:
    """Return a block's input, as it was before any dropout, which in eval mode hands on the same tensor."""
    value = block.call.inputs[0]
    while value.producer and value.producer.name == "dropout" and value.producer.call is block.call.parent:
        value = value.producer.inputs[0]
    return value


def _calls_of(model: nn.Module, graph: Graph, blocks: Sequence[Block]) -> dict[str, Any]:
    """Return each block's arguments and output, for two copies of the example's first sample."""
    calls: dict[str, Any] = {}

    def keep(name: str, module: nn.Module, *call: Any) -> None:
        calls[name] = call

    with ExitStack() as hooks:
        for name in (block.call.module for block in blocks):
            hook = model.get_submodule(name).register_forward_hook(partial(keep, name), with_kwargs=True)
            hooks.enter_context(hook)
        try:
            outputs_on(model, [graph.batches[0].rows([0, 0])] if blocks else [])
        except Exception:  # its first axis counts no samples
            return {}
    return calls


def _checked(model: nn.Module, block: Block, call: Any) -> Any:
    """Return a block's call if its tokens can be merged, or raise LeftAlone."""
    x = tensors_in(call[:2])[0] if call else torch.empty(0)
    if x.shape != (2, *block.call.inputs[0].shape[1:]):
        raise LeftAlone("takes no batch of samples on its first axis")
    scores = torch.rand(x.shape[:2], generator=torch.Generator().manual_seed(0)).to(x.device)
    places = (
        scores.index_fill(1, scores.new_zeros(1).long(), 1).topk(x.shape[1] * 2 // 3).indices.sort().values
    )
    rows, whole = (torch.arange(2, device=x.device)[:, None], places), Tokens.of(x.clone())
    masked = whole._replace(
        sizes=torch.zeros_like(scores).index_put(rows, scores.new_ones(())), slots=whole.places
    )
    subset = Tokens(x[rows], masked.sizes[rows], places, whole.places)
    module, modes = model.get_submodule(block.call.module), [_Checking(masked), _Checking(subset)]
    try:
        with observing(model):
            want, got = (tensors_in(attending_to(mode, module.forward, x, *call[:2]))[0] for mode in modes)
    except LeftAlone:
        raise
    except Exception as error:
        raise LeftAlone(f"cannot run on fewer tokens ({brief(error)})") from None
    if modes[1].attentions != len(block.sums) or not are_close(got, want[rows]):
        raise LeftAlone("mixes tokens outside its attention, or counts their positions for itself")
    return call


class _Checking(TokenMode):
    """Counts the attentions, and refuses one in which a token sees another that does not see it."""

    def __init__(self, tokens: Tokens) -> None:
        super().__init__(tokens, ())
        self.attentions = 0

    def begin_attention(self, mask: Tensor | None, is_causal: bool = False) -> None:
        self.attentions += 1
        if mask is not None and mask.shape[-2] == mask.shape[-1]:
            visible = self.visible(mask)
            real = visible.any(1, keepdim=True)
            is_causal |= bool(((visible != visible.mT) & real & real.mT).any())
        if is_causal:
            raise LeftAlone("is causal")


def _ends(row: Sequence[Block]) -> tuple[int, int]:
    """Count the tokens at either end that are joined to the input's, or read alone later. The first stays."""
    shape, first, last = row[0].call.inputs[0].shape, 1, 0
    for op in _around(row[0].call.inputs[0], shape, backwards=True):
        if op.name == "cat" and op.args["dim"] in (1, -2):
            own = [value.from_input and value.from_data for value in op.inputs]
            if any(own):
                first = max(first, sum(value.shape[1] for value in op.inputs[: own.index(True)]))
                last = sum(value.shape[1] for value in op.inputs[len(own) - own[::-1].index(True) :])
    for op in _around(row[-1].call.outputs[0], shape, backwards=False):
        if op.name == "select" and op.args["dim"] in (1, -2):
            index = op.args["index"]
            first, last = (first, max(last, -index)) if index < 0 else (max(first, index + 1), last)
    return (first, last) if first + last < shape[1] // 2 else (1, 0)


def _around(value: Value, shape: tuple[int, ...], *, backwards: bool) -> Iterator[Op]:
    """Yield the ops that lead to a value, or from it, by way of values of one shape."""
    values, seen = [value], set()
    for each in values:
        for op in filter(None, [each.producer] if backwards else each.readers):
            if op not in seen:
                seen.add(op)
                values += [
                    other for other in (op.inputs if backwards else op.outputs) if other.shape == shape
                ]
                yield op
