"""The stages of a residual network, and the block that each can gain."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.torch_private import AnyBatchNorm, child_table
from thinner.graph import Call, Graph
from thinner.graph.blocks import is_sum
from thinner.graph.edits import apply_edits
from thinner.graph.edits.growing import Append, Row
from thinner.morphism.layerwise import centred


@dataclass(frozen=True)
class ResidualStage:
    """A list of modules that ends in a residual block."""

    name: str
    block: str | Row
    """The key of the block to copy, or the layers of a new one."""
    gate: str
    """Within that block, the name of the last BatchNorm of its branch."""

    def grow(self, model: nn.Module) -> tuple[nn.Module, Any]:
        """Add a block with random weights in place, and return the block and its gate."""
        apply_edits(model, [Append.of(model, self.name, self.block)])
        *_, block = model.get_submodule(self.name).children()
        for module in block.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
        block.requires_grad_().zero_grad()  # a copy of a frozen block would stay random
        return block, block.get_submodule(self.gate)


def find_stages(graph: Graph) -> list[ResidualStage]:
    """Find the stages in which a new block runs, and changes nothing while its gate is zero."""
    calls = {call.module: call for call in graph.traces[0].calls}
    want, stages = outputs_on(graph.model, graph.batches), list[ResidualStage]()
    for name, holder in reversed(list(graph.model.named_modules())):  # children come first
        if not isinstance(holder, nn.Sequential | nn.ModuleList) or not len(holder):
            continue
        prefix, key = f"{name}." if name else "", list(child_table(holder))[-1]
        taken = (*graph.protected, *(stage.name for stage in stages))
        if (last := calls.get(prefix + key)) and not any(part.startswith(prefix) for part in taken):
            offers = (ResidualStage(name, *offer) for offer in _blocks_after(graph, last, key))
            if sound := next((stage for stage in offers if _is_sound(graph, stage, want)), None):
                stages.append(sound)
    return stages[::-1]


def _blocks_after(graph: Graph, last: Call, key: str) -> Iterator[tuple[str | Row, str]]:
    """Yield the blocks that could follow the last, with their gates: its copy, then a basic block."""
    ops = graph.traces[0].ops[last.start : last.stop]
    norms = [op for op in ops if isinstance(graph.model.get_submodule(op.module), AnyBatchNorm)]
    if not (norms and sum(map(is_sum, ops)) == 1 and last.inputs and len(last.outputs) == 1):
        return
    shape = last.outputs[0].shape
    if last.inputs[0].shape == shape:
        yield key, norms[-1].module.removeprefix(f"{last.module}.")
    if 2 <= len(shape) <= 5 and norms[-1].inputs[0].shape == shape:
        layer = centred(shape[1], shape[1], [3] * (len(shape) - 2))
        yield Row(layers=[layer, "norm", "relu", layer, "norm"], skip=True), "4"


def _is_sound(graph: Graph, stage: ResidualStage, want: Any) -> bool:
    with suppress(Exception):  # the code around the stage counts on its length, or passes more than a tensor
        model = clone(graph.model, share_weights=True)
        _, gate = stage.grow(model)
        nn.init.zeros_(gate.weight)
        ran: list[bool] = []
        gate.register_forward_hook(lambda *_: ran.append(True))
        return same_outputs(outputs_on(model, graph.batches), want) and bool(ran)
    return False
