"""Writing a bilinear shrinking of an image as two small matrix products.

OpenVINO's own kernel works along the channels, and with three of them it takes a fifth of a MobileNet's time.
Shrinking 224 to 160 repeats one pattern for every run of 7 pixels, which is a product with a 7 x 5 matrix.
The file works the matrices out from the sizes, so it takes any, and they fold once its sizes are fixed.
"""

from math import gcd

import onnx

from thinner.quantization.qdq.graph import Node, OnnxGraph

_MOST_CHANNELS = 8
_LANES, _LONGEST = 16, 128
"""A product writes at least so many pixels of a row at once, and reads at most so many."""

_PATTERN = """
    old = Gather(old_sizes, axis)
    new = Gather(new_sizes, axis)
    old_left = Mod(old, counts)
    new_left = Mod(new, counts)
    left = Add(old_left, new_left)
    divides = Less(left, one)
    shrinks = LessOrEqual(new, old)
    repeats = And(divides, shrinks)
    possible = Where(repeats, counts, one)
    runs = ReduceMax<keepdims=0>(possible)
    run = Div(old, runs)
    short_run = Div(new, runs)
    n = Cast<to=1>(run)
    m = Cast<to=1>(short_run)
    ratio = Div(n, m)
    last = Sub(n, half)
    sources = Range(half, n, unit)
    targets = Range(half, m, unit)
    scaled = Mul(targets, ratio)
    inside = Min(scaled, last)
    centres = Max(inside, half)
    column = Unsqueeze(sources, ones)
    offsets = Sub(column, centres)
    distances = Abs(offsets)
    nearness = Sub(unit, distances)
    matrix = Relu(nearness)
    length = Reshape(run, ones)
"""
"""The matrix for one `axis`, and the `length` of a run. A side has the most of `counts` runs that it can."""

_PRODUCTS = """
    width = Shape<start=3>(x)
    rows_shape = Concat<axis=0>(any, down_length, width)
    rows = Reshape(x, rows_shape)
    left_factor = Transpose(down_matrix)
    fewer_rows = MatMul(left_factor, rows)
    runs_shape = Concat<axis=0>(any, across_length)
    runs = Reshape(fewer_rows, runs_shape)
    shorter_runs = MatMul(runs, across_matrix)
    y = Reshape(shorter_runs, new_sizes)
"""


def as_products(graph: OnnxGraph, resize: Node) -> list[Node] | None:
    """Return the nodes that stand for a Resize, or None unless it shrinks a thin image bilinearly."""
    (x, *others), y, given = resize.inputs, resize.output, resize.attributes
    before, after = (list(graph.shapes.get(name, ())) for name in (x, y))
    centres = given.get("coordinate_transformation_mode", b"half_pixel")
    is_plain = centres.endswith(b"half_pixel") and not (given.get("antialias") or given.get("axes"))
    if given.get("mode") != b"linear" or not is_plain or len(others) < 3 or len(before) != 4:
        return None
    counts = [_counts(before[2], after[2], 1), _counts(before[3], after[3], _LANES)]
    gains = all(after[i] < before[i] <= _LONGEST * counts[i - 2][-1] for i in (2, 3))
    if not gains or before[:2] != after[:2] or before[1] > _MOST_CHANNELS:
        return None

    constants = {"half": 0.5, "unit": 1.0, "one": 1, "ones": [1], "any": [-1]}
    names = {name: graph.add_constant(f"resize.{name}", value) for name, value in constants.items()}
    names |= {"x": x, "y": y, "old_sizes": f"{y}.old_sizes", "new_sizes": others[2]}
    nodes = [Node("Shape", [x], [names["old_sizes"]])]
    for axis, side in ((2, "down"), (3, "across")):
        graph.add_constant(f"{y}.{side}_axis", axis)
        graph.add_constant(f"{y}.{side}_counts", counts[axis - 2])
        nodes += _parsed(_PATTERN, names, f"{y}.{side}_")
    return nodes + _parsed(_PRODUCTS, names, f"{y}.")


def _counts(old: int, new: int, shortest: int) -> list[int]:
    """Return the numbers of runs into which a side divides before and after, with none too short.

    >>> _counts(224, 160, 16)
    [1, 2, 4, 8]
    """
    return [n for n in range(1, max(new // shortest, 1) + 1) if gcd(old, new) % n == 0]


def _parsed(text: str, names: dict[str, str], prefix: str) -> list[Node]:
    """Read nodes in ONNX's text form. A tensor that is not among `names` gets a prefix."""
    nodes = list(map(Node.read, onnx.parser.parse_graph(f"body () => () {{ {text} }}").node))
    for node in nodes:
        node.inputs, node.outputs = (
            [names.get(name, prefix + name) for name in side] for side in (node.inputs, node.outputs)
        )
    return nodes
