"""Rewrites that keep a graph's function, and give each thing that the quantizer looks for one form."""

from functools import partial
from typing import Any

import torch

from thinner.quantization.qdq.graph import Feed, Node, OnnxGraph

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_SMALL = 1024
"""A folded constant may have this many values, or else no more than it was made from."""


def simplify(graph: OnnxGraph, example: Feed) -> None:
    """Rewrite a graph as it comes from the exporter, in place."""
    _fold_constants(graph)
    graph.trace(example)
    for rule in (
        _linear,
        _bias,
        _batch_norm,
        _swish,
        _kept_axes,
        _pooling,
        _key_transpose,
        _transposes,
        _score_scale,
        _nan_guard,
    ):
        graph.rewrite(partial(rule, graph))
    graph.trace(example)


def _fold_constants(graph: OnnxGraph) -> None:
    """Compute ahead what depends on no input, such as a transposed weight. Equal results stay one tensor."""
    known: dict[str, str] = {}
    same: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        node.inputs = [same.get(name, name) for name in node.inputs]
        if graph.constants.keys() >= set(node.reads) and not node.op.startswith(_RANDOM):
            results = graph.evaluate(node, {})
            most = max(_SMALL, sum(graph.constants[name].numel() for name in node.reads))
            if all(tensor.numel() <= most for tensor in results.values()):
                for index, (name, tensor) in enumerate(results.items()):
                    graph.add_constant(name, tensor)
                    same[name] = known.setdefault(repr((node.op, node.inputs, node.attributes, index)), name)
                continue
        nodes.append(node)
    graph.set_nodes(nodes)
    graph.constants = {n: t for n, t in graph.constants.items() if n in graph.readers or n in graph.outputs}


def _linear(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Write a product with a constant matrix as a Linear, whose weight is (outputs, inputs)."""
    given = node.attributes
    if node.op not in ("MatMul", "Gemm") or node.output not in graph.shapes:
        return None
    x, weight, *bias = node.inputs
    is_plain = not given.get("transA") and given.get("alpha", 1) == given.get("beta", 1) == 1
    if not is_plain or x not in graph.shapes or graph.constants.get(weight, torch.empty(0)).ndim != 2:
        return None
    if not given.get("transB"):
        weight = graph.add_constant(f"{weight}.T", graph.constants[weight].T)
    product = f"{node.output}.product" if any(bias) else node.output
    graph.shapes[product] = graph.shapes[node.output]
    nodes = [Node("Linear", [x, weight], [product], name=node.name)]
    return [*nodes, Node("Add", [product, *bias], node.outputs)] if any(bias) else nodes


def _bias(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Take the addition of a vector into the Linear before it."""
    for x, bias in (node.inputs, node.inputs[::-1]) if node.op == "Add" else ():
        linear = graph.made_by(x, "Linear")
        is_vector = linear and bias in graph.constants and graph.constants[bias].shape == graph.shapes[x][-1:]
        if linear and is_vector and len(linear.inputs) == 2 and graph.sole_reader(x):
            return [Node("Linear", [*linear.inputs, bias], node.outputs, name=linear.name)]
    return None


def _batch_norm(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Fold a BatchNorm into the layer before it."""
    x = node.inputs[0] if node.op == "BatchNormalization" else ""
    layer = graph.made_by(x, "Linear" if len(graph.shapes.get(x, ())) == 2 else "Conv")
    if not (layer and graph.sole_reader(x) and graph.constants.keys() >= {*layer.reads[1:], *node.reads[1:]}):
        return None
    (weight, *bias), (scale, shift, mean, variance) = (
        [graph.constants[n] for n in each.reads[1:]] for each in (layer, node)
    )
    factors = scale / (variance + node.attributes.get("epsilon", 1e-5)).sqrt()
    folded = {
        "weight": (weight.movedim(0, -1) * factors).movedim(-1, 0),
        "bias": (sum(bias) - mean) * factors + shift,
    }
    names = [
        graph.add_constant(f"{node.output}.{part}", tensor.contiguous()) for part, tensor in folded.items()
    ]
    return [Node(layer.op, [layer.inputs[0], *names], node.outputs, layer.attributes, layer.name)]


def _swish(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Write x * sigmoid(x) as one op."""
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
        if (sigmoid := graph.made_by(gate, "Sigmoid")) and sigmoid.inputs == [x]:
            return [Node("Swish", [x], node.outputs, name=node.name)]
    return None


def _kept_axes(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Drop a reduction's axes in an op of its own. OpenVINO would fuse later factors along a wrong axis."""
    if not node.op.startswith("Reduce") or node.attributes.get("keepdims", 1) or len(node.reads) != 2:
        return None
    axes, kept = node.inputs[1], f"{node.output}.kept"
    if not graph.shapes.get(node.output) or not graph.constants.get(axes, torch.empty(0)).numel():
        return None
    return [
        Node(node.op, node.inputs, [kept], node.attributes | {"keepdims": 1}, node.name),
        Node("Squeeze", [kept, axes], node.outputs),
    ]


def _pooling(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Write the mean over an image as pooling, for which runtimes have int8 kernels."""
    if node.op != "ReduceMean" or node.inputs[-1] not in graph.constants:
        return None
    x, axes = node.inputs[0], graph.constants[node.inputs[-1]]
    if len(graph.shapes.get(x, ())) != 4 or sorted((axes % 4).tolist()) != [2, 3]:
        return None
    return [Node("GlobalAveragePool", [x], node.outputs, name=node.name)]


def _key_transpose(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Swap the last axes of attention's keys in one op. The exporter reshapes before and after it."""
    swap = graph.made_by(node.inputs[0], "Transpose") if node.op == "Reshape" else None
    merge = (
        graph.made_by(swap.inputs[0], "Reshape")
        if swap and swap.attributes.get("perm") == [0, 2, 1]
        else None
    )
    if not merge or len(shape := graph.shapes.get(merge.inputs[0], ())) != 4:
        return None
    # The example's sizes could match by chance, so both shapes must also come from that of the keys.
    pieces = [graph.made_by(reshape.inputs[1], "Concat") for reshape in (merge, node)]
    if not (pieces[0] and pieces[1] and pieces[0].inputs[1:] == pieces[1].inputs[:0:-1]):
        return None
    if graph.shapes[node.output] != (*shape[:2], *shape[:1:-1]):
        return None
    return [Node("Transpose", merge.inputs[:1], node.outputs, {"perm": [0, 1, 3, 2]}, node.name)]


def _transposes(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Merge two transpositions."""
    first = graph.made_by(node.inputs[0], "Transpose") if node.op == "Transpose" else None
    if not (first and "perm" in first.attributes and "perm" in node.attributes):
        return None
    order = [first.attributes["perm"][axis] for axis in node.attributes["perm"]]
    return [Node("Transpose", list(first.inputs), node.outputs, {"perm": order}, node.name)]


def _score_scale(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Scale attention's scores once, in place of both the queries and the keys, as fused kernels do."""
    scalings: list[Any] = [graph.made_by(name, "Mul") for name in node.inputs] if node.op == "MatMul" else []
    factors = [graph.constants.get(scaling.inputs[1], torch.empty(0)) for scaling in scalings if scaling]
    if len(factors) != 2 or any(factor.numel() != 1 for factor in factors):
        return None
    scale = graph.add_constant(f"{node.output}.scale", (factors[0] * factors[1]).reshape(()))
    product = Node(
        "MatMul", [scaling.inputs[0] for scaling in scalings], [f"{node.output}.raw"], name=node.name
    )
    return [product, Node("Mul", [product.output, scale], node.outputs)]


def _nan_guard(graph: OnnxGraph, node: Node) -> list[Node] | None:
    """Drop the test for a row that is all masked, if the mask is finite and so cannot give NaN."""
    test = graph.made_by(node.inputs[0], "IsNaN") if node.op == "Where" else None
    softmax = graph.made_by(node.inputs[2], "Softmax") if test and test.inputs == node.inputs[2:] else None
    masked = graph.made_by(softmax.inputs[0], "Add") if softmax else None
    mask = graph.made_by(masked.inputs[1], "Where") if masked else None
    if mask and all(
        name in graph.constants and graph.constants[name].isfinite().all() for name in mask.inputs[1:]
    ):
        return [Node("Identity", node.inputs[2:], node.outputs)]
    return None
