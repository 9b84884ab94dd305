"""A model that is to become adaptive, with the places in it where a router can act."""

from collections import Counter
from collections.abc import Callable, Sequence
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
from thinner.core.outputs import Outputs, outputs_on, relative_error, walk
from thinner.core.state import clone
from thinner.distillation.teach import largest_batch
from thinner.dynamic.ports import find_stations
from thinner.graph import Call, Graph, Op, Trace
from thinner.graph.blocks import Block, find_blocks
from thinner.graph.edits import apply_edits
from thinner.graph.edits.blocks import droppable, outermost
from thinner.graph.edits.primitives import Drop
from thinner.graph.edits.routing import Route
from thinner.graph.features import channel_axis
from thinner.graph.layers import read_product
from thinner.nn.routers import Features, Router, Station, router_of
from thinner.nn.routers.reader import Reader

_PROBED = 32
_LEAST_ODDS, _MOST_ODDS = -0.5, 5.5
"""Of gates whose log-odds are spread between these, 85% are open."""


class NoPlaceError(ThinnerError):
    """The model has nothing that a method could act on."""

    def __init__(self, cause: str, mend: str = "Use compress.") -> None:
        super().__init__(cause, mend)

    def __str__(self) -> str:
        return " ".join(self.args)


@dataclass
class Site:
    """The graph's model is a private copy, which `route` changes in place."""

    graph: Graph
    sample: Sample
    outputs: Outputs
    shrink: Callable[[Sequence[float]], nn.Module]
    """Gives the best compressed copy of the original that costs one of these shares of the budget."""

    @property
    def model(self) -> nn.Module:
        """The model."""
        return self.graph.model

    @property
    def trace(self) -> Trace:
        """Its run on the example, before it had a router."""
        return self.graph.traces[0]

    @cached_property
    def batch(self) -> Batch:
        """Real inputs, from which a router's weights start."""
        return largest_batch(self.sample)

    @cached_property
    def calls(self) -> dict[str, Call]:
        """The modules that run once, in the order in which they start."""
        runs = Counter(call.module for call in self.trace.calls)
        return {call.module: call for call in self.trace.calls if call.module and runs[call.module] == 1}

    @cached_property
    def stations(self) -> dict[str, Station]:
        """Those of them that can be run on some rows."""
        batches = [self.batch.rows([0, -1, 0][:rows]) for rows in (2, 3)]
        return find_stations(self.model, self.calls, batches)

    @cached_property
    def spent(self) -> list[int]:
        """The MACs that have been spent after each number of ops."""
        each = (self.graph.facts[op].macs for op in self.trace.ops)
        return [0, *accumulate(sum(n * prod(map(len, axes)) for n, axes in macs) for macs in each)]

    def macs(self, name: str) -> int:
        """Those of one module."""
        call = self.calls[name]
        return self.spent[call.stop] - self.spent[call.start]

    @cached_property
    def residual(self) -> list[Block]:
        """The residual blocks that lie in no other."""
        return outermost(find_blocks(self.graph))

    @cached_property
    def blocks(self) -> list[Block]:
        """Those that the model can do without. There is at least one."""
        blocks = droppable(self.graph, [block for block in self.residual if block.name in self.stations])
        if not blocks:
            raise NoPlaceError(
                "The model has no block to skip: no module adds a residual branch to its input, keeps its "
                "shape and works on each sample alone.",
                "Choose 'multi-exit' for a classifier, or use compress.",
            )
        return blocks

    def first_odds(self) -> Tensor:
        """For each of those, the log-odds of running to start with: the more it is missed, the higher."""
        batch = self.batch.rows(slice(_PROBED))
        want = self.outputs.select(outputs_on(self.model, [batch])[0], batch)

        def damage(drop: Drop) -> float:
            drop.apply(twin := clone(self.model, share_weights=True))
            got = self.outputs.select(outputs_on(twin, [batch])[0], batch)
            # As values, since a confident model's probabilities hardly move when one block goes.
            return sum(float(relative_error(got[name], want[name])) for name in got) / self.macs(drop.module)

        drops = [
            Drop(module=b.name, passes=b.passes, length=self.stations[b.name].length) for b in self.blocks
        ]
        ranks = torch.tensor([damage(drop) for drop in drops]).argsort(stable=True).argsort()
        return _LEAST_ODDS + (_MOST_ODDS - _LEAST_ODDS) * (ranks + 0.5) / len(ranks)

    def gated_blocks(self) -> list[Station]:
        """The blocks as stations whose input is read."""
        stations = []
        for block in self.blocks:
            station = self.stations[block.name]._replace(reads=self.features(block.name))
            stations.append(station._replace(zeros=None) if block.passes else station)
        sequences = any(station.reads and station.reads.layout != "map" for station in stations)
        if sequences and any(
            value.ndim == 3 and value.dtype.is_floating_point for value in self.trace.outputs
        ):
            raise NoPlaceError(
                "The model gives an output for each position, and a gate that looks at the whole sequence "
                "could let one see those after it.",
                "Wrap it to return a pooled output, or use compress.",
            )
        return stations

    def features(self, name: str, *, image: bool = False) -> Features:
        """How a module's output is read. Where padding cannot be told apart, only the first token is."""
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
            if type(module) is nn.Conv2d and name in self.stations and call.stop - call.start == 1:
                product = read_product(op := self.trace.ops[call.start])
                if product and product.groups == 1 and product.weight.name and product.weight.readers == [op]:
                    found[name] = op
        return found

    def classes(self) -> int:
        """The number of classes. Any model but a classifier is refused."""
        shapes = [value.shape for value in self.trace.outputs]
        if len(shapes) != 1 or len(shapes[0]) != 2 or not self.outputs.logits:
            raise NoPlaceError(
                "There is no place for an exit or a policy, as the model is not seen to return one row of "
                f"class scores for each sample: it returns {', '.join(str(list(s)) for s in shapes)}. If "
                "those are logits, say so with outputs={'output': 'logits'}.",
                "Otherwise choose 'aig'.",
            )
        return shapes[0][1]

    def route(self, kind: type[Router], stations: Sequence[Station], **sizes: Any) -> Any:
        """Give the model a router, and return it."""
        apply_edits(self.model, [Route(router=kind.__name__, stations=list(stations), sizes=sizes)])
        return router_of(self.model)

    def standardize(self, readers: dict[str, Any], *, on_output: bool = False) -> None:
        """Suit each reader to the input, or the output, of its module."""
        for name, pooled in read(self.model, readers, self.batch, on_output=on_output)[0].items():
            readers[name].standardize(pooled)


@torch.no_grad()
def read(
    model: nn.Module, readers: dict[str, Reader], batch: Batch, *, on_output: bool
) -> tuple[dict[str, Tensor], Any]:
    """What each reader pools from its module in one run, and the model's output."""
    pooled = {}

    def note(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        _, x = next(walk(output if on_output else (args, kwargs)))
        pooled[name] = readers[name].pool(x, batch.mask).clone()

    with ExitStack() as hooks:
        for name in readers:
            hook = partial(note, name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        return pooled, outputs_on(model, [batch])[0]
