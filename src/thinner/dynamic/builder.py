"""Finding the places in a model where a router can act, and installing one."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from thinner.calibration.sample import Sample
from thinner.core.batches import MASK, Batch
from thinner.core.errors import ThinnerError
from thinner.core.nests import walk
from thinner.core.outputs import Outputs, outputs_on, relative_error
from thinner.core.state import clone
from thinner.core.torch_private import tree_leaves
from thinner.graph import Call, Graph, Op, Trace
from thinner.graph.edits import apply_edits
from thinner.graph.edits.adaptive import Route
from thinner.graph.edits.blocks import Block, droppable, find_blocks, outermost
from thinner.graph.edits.primitives import Drop
from thinner.graph.features import channel_axis
from thinner.graph.layers import read_product, sole_reader
from thinner.nn.routers import Features, RoutedModule, Router, router_of
from thinner.nn.routers.gates import Scorer

_PLAIN = Tensor | int | float | str | None
KEEP_SCALE = {"relu", "leaky_relu", "max_pool2d", "avg_pool2d"}
"""Ops whose output scales with their input."""
KEEP_ZEROS = KEEP_SCALE | {"relu6", "hardtanh", "gelu", "silu", "hardswish"}
"""Ops after which a channel of zeros is still one."""

_PROBED = 32
_LEAST_ODDS, _MOST_ODDS = -0.5, 5.5
"""Of gates whose log-odds are spread between these, 85% are open."""


class NoPlaceError(ThinnerError):
    """The model has nothing that a method could act on."""

    def __init__(self, cause: str, fix: str = "Use compress.") -> None:
        super().__init__(cause, fix)

    def __str__(self) -> str:
        return " ".join(self.args)


@dataclass
class RouterBuilder:
    """What a method needs in order to give a model a router. `route` changes the graph's model in place."""

    graph: Graph
    sample: Sample
    outputs: Outputs
    shrink: Callable[[Sequence[float]], nn.Module]
    """Gives the best compressed copy of the original that costs one of these shares of the budget."""

    @property
    def model(self) -> nn.Module:
        """The private copy that becomes adaptive."""
        return self.graph.model

    @property
    def trace(self) -> Trace:
        """The model's run on the example, before it had a router."""
        return self.graph.traces[0]

    @cached_property
    def batch(self) -> Batch:
        """Real inputs, from which a router's weights start."""
        return self.sample.largest_batch

    @cached_property
    def calls(self) -> dict[str, Call]:
        """The modules that run once, in the order in which they start."""
        runs = self.trace.call_counts
        return {call.module: call for call in self.trace.calls if call.module and runs[call.module] == 1}

    @cached_property
    def routed_modules(self) -> dict[str, RoutedModule]:
        """The modules that run once, map features to features row by row, and are given no cache.

        Each is set to give zeros for a row that it skips.
        """
        seen: dict[str, list[RoutedModule | None]] = defaultdict(list)

        def record(rows: int, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            seen[name].append(_describe(name, rows, dict(enumerate(args)) | kwargs, output))

        batches = [self.batch.rows([0, -1]), self.batch.rows([0, -1, 0])]  # two sizes reveal the batch axis
        for batch in batches:
            observe(self.model, self.calls, batch, partial(record, batch.size))
        routed_modules = {}
        for name, calls in seen.items():
            found = [call for call in calls if call]
            if len(found) == len(calls) == len(batches):
                shared = dict.fromkeys(key for routed in found for key in routed.shared)
                routed_modules[name] = found[0]._replace(shared=tuple(shared))
        return routed_modules

    @cached_property
    def spent(self) -> list[int]:
        """The MACs that have been spent after each number of ops."""
        each = (self.graph.facts[op].macs for op in self.trace.ops)
        return [0, *accumulate(sum(n * prod(map(len, axes)) for n, axes in macs) for macs in each)]

    def macs(self, name: str) -> int:
        call = self.calls[name]
        return self.spent[call.stop] - self.spent[call.start]

    @cached_property
    def residual(self) -> list[Block]:
        """The residual blocks that lie in no other."""
        return outermost(find_blocks(self.graph))

    @cached_property
    def blocks(self) -> list[Block]:
        """The residual blocks that the model can do without. A model with none is refused."""
        routable = [block for block in self.residual if block.name in self.routed_modules]
        blocks = droppable(self.graph, routable)
        if not blocks:
            raise NoPlaceError(
                "The model has no block to skip: no module adds a residual branch to its input, keeps its "
                "shape and works on each sample alone.",
                "Choose 'multi-exit' for a classifier, or use compress.",
            )
        return blocks

    def first_odds(self) -> Tensor:
        """Return the log-odds of running that each of `blocks` starts with, by how much it is missed."""
        batch = self.batch.rows(slice(_PROBED))
        want = self.outputs.select(outputs_on(self.model, [batch])[0], batch)

        def damage(drop: Drop) -> float:
            twin = clone(self.model, share_weights=True)
            drop.apply(twin)
            got = self.outputs.select(outputs_on(twin, [batch])[0], batch)
            # As values, since a confident model's probabilities hardly move when one block goes.
            return sum(float(relative_error(got[name], want[name])) for name in got) / self.macs(drop.module)

        drops = [
            Drop(module=b.name, passes=b.passes, length=self.routed_modules[b.name].length)
            for b in self.blocks
        ]
        ranks = torch.tensor([damage(drop) for drop in drops]).argsort(stable=True).argsort()
        return _LEAST_ODDS + (_MOST_ODDS - _LEAST_ODDS) * (ranks + 0.5) / len(ranks)

    def gated_blocks(self) -> list[RoutedModule]:
        """Describe `blocks` as routed modules whose input a gate reads."""
        routed_modules = []
        for block in self.blocks:
            routed = self.routed_modules[block.name]._replace(reads=self.features(block.name))
            routed_modules.append(routed._replace(zeros=None) if block.passes else routed)
        sequences = any(routed.reads and routed.reads.layout != "map" for routed in routed_modules)
        by_position = any(value.ndim == 3 and value.dtype.is_floating_point for value in self.trace.outputs)
        if sequences and by_position:
            raise NoPlaceError(
                "The model gives an output for each position, and a gate that looks at the whole sequence "
                "could let one see those after it.",
                "Wrap it to return a pooled output, or use compress.",
            )
        return routed_modules

    def features(self, name: str, *, image: bool = False) -> Features:
        """Say how a module's output is pooled. Where padding cannot be told apart, only token 0 is read."""
        shape, batch = self.calls[name].outputs[0].shape, self.trace.batch
        if channel_axis(self.trace, self.calls[name]) == 1:
            return Features("image" if image and len(shape) == 4 else "map", shape[1])
        known = MASK in batch.kwargs or all(tensor.is_floating_point() for tensor in batch.tensors)
        return Features("tokens" if known else "first", shape[-1])

    @cached_property
    def convolutions(self) -> dict[str, Op]:
        """The plain, dense 2-D convolutions whose weights nothing else uses, with their ops."""
        found = {}
        for name, call in self.calls.items():
            module = self.model.get_submodule(name)
            if type(module) is nn.Conv2d and name in self.routed_modules and call.stop - call.start == 1:
                op = self.trace.ops[call.start]
                product = read_product(op)
                if product and product.groups == 1 and product.weight.name and product.weight.readers == [op]:
                    found[name] = op
        return found

    def classes(self) -> int:
        """Return the number of classes, and refuse any model but a classifier."""
        shapes = [value.shape for value in self.trace.outputs]
        if len(shapes) != 1 or len(shapes[0]) != 2 or not self.outputs.logits:
            raise NoPlaceError(
                "There is no place for an exit or a policy, as the model is not seen to return one row of "
                f"class scores for each sample: it returns {', '.join(str(list(s)) for s in shapes)}. If "
                "those are logits, say so with outputs={'output': 'logits'}.",
                "Otherwise choose 'aig'.",
            )
        return shapes[0][1]

    def route(self, kind: type[Router], routed_modules: Sequence[RoutedModule], **sizes: Any) -> Any:
        """Give the model a router, and return it."""
        apply_edits(self.model, [Route(router=kind.__name__, stations=list(routed_modules), sizes=sizes)])
        return router_of(self.model)

    def standardize(self, scorers: dict[str, Any], *, on_output: bool = False) -> None:
        """Standardize each scorer on the input, or the output, of the module that is its key."""
        for name, pooled in read(self.model, scorers, self.batch, on_output=on_output)[0].items():
            scorers[name].standardize(pooled)


@torch.no_grad()
def read(
    model: nn.Module, scorers: dict[str, Scorer], batch: Batch, *, on_output: bool
) -> tuple[dict[str, Tensor], Any]:
    """Run the model once, and return what each scorer pools from its module, and the model's output."""
    pooled = {}

    def record(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        _, x = next(walk(output if on_output else (args, kwargs)))
        pooled[name] = scorers[name].pool(x, batch.mask).clone()

    return pooled, observe(model, scorers, batch, record)


def observe(model: nn.Module, names: Iterable[str], batch: Batch, record: Callable[..., None]) -> Any:
    """Run the model, and call `record(name, module, args, kwargs, output)` after each named module."""
    with ExitStack() as hooks:
        for name in names:
            hook = partial(record, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        return outputs_on(model, [batch])[0]


def next_convolution(op: Op, through: Collection[str]) -> Op | None:
    """Return the convolution that alone reads this one's output, with only `through` ops between."""
    reader = sole_reader(op.outputs[0])
    while reader and reader.name in through and not reader.args.get("min_val"):
        reader = sole_reader(reader.outputs[0])
    same = reader and reader.name == "conv2d" and reader.inputs[0].shape[:2] == op.outputs[0].shape[:2]
    return reader if same else None


def _describe(name: str, rows: int, arguments: dict[Any, Any], output: Any) -> RoutedModule | None:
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
    return RoutedModule(name, shared=tuple(shared), length=length, zeros=tuple(zeros))
