"""A quantized file's simulation in PyTorch, which can be trained through its rounding."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from thinner.backends.onnx.module import GraphModule, Shapes
from thinner.core.batches import Batch
from thinner.quantization.qdq.layers import find_layers
from thinner.quantization.qdq.ops import round_to_grid
from thinner.quantization.qdq.writer import RoundedGraph

_WEIGHT, _BIAS = 20.0, 1000.0
"""A parameter of 1 moves a weight by so many of its steps, and a bias by so many of a product's steps."""


class Simulation(GraphModule):
    """A rounded graph as a module. It learns its scales, as in LSQ (Esser et al., 2020), and its weights.

    Each parameter starts at zero, and counts in steps of its own grid. So one learning rate suits them all,
    however the channels were rescaled. The layers that are not in int8 work on values of `float_type`.
    """

    def __init__(
        self, rounded: RoundedGraph, float_type: str, inputs: Shapes, model: nn.Module, example: Batch
    ) -> None:
        super().__init__(inputs, model, example)
        self.rounded, graph = rounded, rounded.graph
        self.float_type = getattr(torch, float_type)
        layers = find_layers(graph)
        floats = {node for node in layers if node.output not in rounded.int8}
        self.narrow = floats if self.float_type != torch.float32 else set()
        self.scale_names = [*dict.fromkeys(node.inputs[1] for node in graph.nodes if node.op == "Round")]
        self.bias_units: dict[str, Tensor] = {}
        for node, layer in layers.items():
            rounding, grid = (
                graph.made_by(node.inputs[0], "Round"),
                rounded.grids.get(layer.weight_name or ""),
            )
            if rounding and grid and layer.can_change and layer.bias is not None:
                unit = _BIAS * grid.scales.flatten() * graph.constants[rounding.inputs[1]]
                self.bias_units[node.inputs[2]] = unit
        # Tables stay as they are, since the data holds few of their rows.
        self.weight_names = [name for name in rounded.grids if graph.readers[name][0].op != "Gather"]
        self.scales, self.weights, self.biases = (
            nn.ParameterList(torch.zeros_like(graph.constants[name]) for name in names)
            for names in (self.scale_names, self.weight_names, self.bias_units)
        )
        self.weight_scales = nn.ParameterList(
            torch.zeros_like(rounded.grids[n].scales) for n in self.weight_names
        )

    def run(self, feed: Mapping[str, Tensor]) -> list[Tensor]:
        graph, values = self.rounded.graph, {**self._constants(), **feed}

        def narrow(*names: str) -> None:
            values.update({name: values[name].to(self.float_type).float() for name in names})

        for node in graph.nodes:
            if node in self.narrow:
                narrow(*node.inputs[:2])
            graph.step(node, values)
            if node in self.narrow:
                narrow(node.output)
        return [values[name] for name in graph.outputs]

    def learnt(self) -> RoundedGraph:
        """Return the graph with what training has changed."""
        graph, grids = self.rounded.graph.copy(), dict(self.rounded.grids)
        with torch.no_grad():
            graph.constants |= self._constants()
            for name, change in zip(self.weight_names, self.weight_scales, strict=True):
                grids[name] = grids[name]._replace(scales=grids[name].scales * change.exp())
        return RoundedGraph(graph, grids, self.rounded.int8, self.rounded.dialect)

    def _constants(self) -> dict[str, Tensor]:
        device = self.get_buffer("anchor").device
        found = {name: tensor.to(device) for name, tensor in self.rounded.graph.constants.items()}
        for name, change in zip(self.scale_names, self.scales, strict=True):
            found[name] = found[name] * change.exp()
        for (name, unit), change in zip(self.bias_units.items(), self.biases, strict=True):
            found[name] = found[name] + unit.to(device) * change
        for name, change, stretch in zip(self.weight_names, self.weights, self.weight_scales, strict=True):
            scales, top = self.rounded.grids[name].scales.to(device), self.rounded.grids[name].top
            moved = found[name] + _WEIGHT * scales * change * (found[name] != 0)
            found[name] = round_to_grid(moved, scales, low=-top, high=top) * stretch.exp()
        return found
