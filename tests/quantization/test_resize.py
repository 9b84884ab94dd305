"""A resize that is written as products computes the same, at the example's size and at any other."""

import pytest
import torch

from tests.quantization.files import file_of, in_onnxruntime, noise
from thinner.quantization.qdq.graph import OnnxGraph
from thinner.quantization.qdq.resize import as_products


def rewritten(attributes='mode="linear"', shape=(2, 3, 56, 112)):
    feed = {"x": noise(*shape)}
    body = f"""kept = Shape<end=2>(x)
        sizes = Concat<axis=0>(kept, sides)
        y = Resize<{attributes}>(x, "", "", sizes)"""
    file = file_of(body, feed, {"sides": [40, 80]}, free=(0, 2, 3))
    graph = OnnxGraph.read(file, torch.device("cpu"))
    graph.trace(feed)
    graph.rewrite(lambda node: as_products(graph, node) if node.op == "Resize" else None)
    return file, graph


@pytest.mark.parametrize(
    "shape", [(2, 3, 56, 112), (1, 3, 60, 100), (3, 3, 57, 83), (1, 3, 40, 80), (1, 3, 8, 20)]
)
def test_the_products_equal_the_resize(shape):
    (file, graph), feed = rewritten(), {"x": noise(*shape)}
    assert "Resize" not in {node.op for node in graph.nodes}
    torch.testing.assert_close(
        in_onnxruntime(graph.proto(), feed), in_onnxruntime(file, feed), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "options",
    [
        {"attributes": 'mode="nearest"'},
        {"attributes": 'mode="linear", antialias=1'},
        {"attributes": 'mode="linear", coordinate_transformation_mode="align_corners"'},
        {"shape": (1, 16, 56, 112)},
        {"shape": (1, 3, 20, 40)},
        {"shape": (1, 3, 56, 131)},
    ],
)
def test_any_other_resize_stays(options):
    assert "Resize" in {node.op for node in rewritten(**options)[1].nodes}
