"""Deciding which tensors are rounded, given the layers that run in int8 and what a runtime can fuse."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from thinner.quantization.dialect import Dialect
from thinner.quantization.qdq.graph import Node, OnnxGraph
from thinner.quantization.qdq.layers import Layer

MOVES = frozenset(
    {"MaxPool", "Reshape", "Transpose", "Squeeze", "Slice", "Split", "Identity", "Resize", "Pad"}
)
"""These ops make no value beyond their input's, so their output keeps its range."""
_GATE = 8
"""An operand that is this many times smaller than the result is a gate, and is cheap to round."""


@dataclass(frozen=True)
class Placement:
    """What runs in int8."""

    nodes: frozenset[Node]
    """The layers and the ops between them."""
    rounded: Mapping[str, str]
    """Each tensor that is rounded, with the one whose range it takes. Most take their own."""


class Placer:
    """Finds the placement for any choice of a graph's layers.

    A range belongs to a tensor, and so to its producer and to all its readers. An op between layers runs in
    int8 only if its inputs come from int8 kernels and its output leads to one, so the end of a model, where
    a detector joins boxes and scores, stays in float.
    """

    def __init__(self, graph: OnnxGraph, layers: Mapping[Node, Layer], dialect: Dialect) -> None:
        self.graph, self.layers, self.dialect = graph, layers, dialect
        self.read = {name for layer in layers.values() for name in layer.inputs}
        self.steps = [
            (node, self._operands(node), self.ends(node))
            for node in graph.nodes
            if node in layers or (node.op in dialect.between and node.output in graph.shapes)
        ]

    def ends(self, node: Node) -> list[str]:
        """Return a kernel's outputs, which come after the ops that the runtime fuses into it."""
        while (
            len(node.outputs) == 1 and node.op not in MOVES and (after := self.graph.sole_reader(node.output))
        ):
            if not self._is_fused(after):
                break
            node = after
        return [name for name in node.outputs if name in self.graph.shapes]

    def place(self, int8: Collection[Node]) -> Placement:
        """Return what running these layers in int8 entails."""
        wanted = {name for node in int8 for name in self.layers[node].inputs}
        available, between = set(wanted), []
        for node, operands, ends in self.steps:
            if node in int8 and node.op.startswith("Conv"):
                available.update(ends)
                wanted.update(ends if self.dialect.rounds_outputs else ())
            elif node not in self.layers and self._can_run(node, operands, available):
                available.update(ends)
                between.append((node, operands, ends))

        nodes, same = set(int8), dict[str, str]()
        for node, operands, ends in reversed(between):
            # A tensor that only layers in float read is theirs to keep exact.
            if not wanted.isdisjoint(ends) and all(x in wanted or x not in self.read for x in operands):
                nodes.add(node)
                wanted.update(operands, ends)
                same |= dict.fromkeys(ends, operands[0]) if node.op in MOVES else {}
        for node, operands, ends in between:  # pooling in float would take a copy of all its input
            if node.op == "GlobalAveragePool" and self.dialect.rounds_outputs and operands[0] in wanted:
                nodes.add(node)
                wanted.update(ends)

        def owner(name: str) -> str:
            return owner(same[name]) if name in same else name

        return Placement(frozenset(nodes), {name: owner(name) for name in sorted(wanted)})

    def _is_fused(self, node: Node) -> bool:
        constants = self.graph.constants
        if node.op not in self.dialect.fused or not constants.keys() >= set(node.reads[1:]):
            return False
        if node.op == "Clip" and self.dialect.rounds_outputs:  # only the rounding clips, and it keeps zero
            return any(name and constants[name] == 0 for name in node.inputs[1:2])
        return True

    def _operands(self, node: Node) -> list[str]:
        return node.inputs[:1] if node.op in MOVES else node.inputs

    def _can_run(self, node: Node, operands: list[str], available: set[str]) -> bool:
        shapes, size = self.graph.shapes, self.graph.shapes[node.output].numel()
        gates = [
            x for x in operands if node.op == "Mul" and x in shapes and _GATE * shapes[x].numel() <= size
        ]
        pads_zeros = node.op != "Pad" or not any(
            name not in self.graph.constants or self.graph.constants[name].any() for name in node.reads[2:3]
        )
        return pads_zeros and available.union(gates).issuperset(operands) and len(gates) < len(operands)
