"""Files must be right on x86 without VNNI, which adds pairs of products in 16 bits."""

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.quantization.files import arrays, file_of, in_int8
from thinner.backends.onnxruntime import OnnxRuntime
from thinner.backends.openvino import OpenVino
from thinner.quantization.int8 import INT8, WHOLE_BYTE

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 saturates")

LAYERS = {
    "conv": ("Conv", (19, 8, 8), (7, 19, 3, 3)),
    "stem": ("Conv", (3, 8, 8), (8, 3, 3, 3)),
    "grouped": ("Conv <group=3>", (6, 8, 8), (6, 2, 3, 3)),
    "multiplier": ("Conv <group=5>", (5, 8, 8), (10, 1, 3, 3)),
    "transposed": ("ConvTranspose <strides=[2, 2]>", (16, 4, 4), (16, 16, 2, 2)),
    "gemm": ("MatMul", (33,), (33, 7)),
    "linear": ("MatMul", (5, 64), (64, 16)),
    **{
        f"depthwise{channels}_{len(kernel)}d_{kernel[-1]}_{stride}": (
            f"Conv <group={channels}, strides={[stride] * len(kernel)}, pads={[1] * 2 * len(kernel)}>",
            (channels, *[9] * len(kernel)),
            (channels, 1, *kernel),
        )
        for channels in (3, 19, 32)
        for kernel, stride in [((3, 3), 1), ((5, 5), 2), ((7, 7), 1), ((4,), 1), ((3, 3, 3), 1)]
    },
}

SERVE = {
    "onnxruntime": "import onnxruntime\nrun = lambda f: onnxruntime.InferenceSession(f).run(None, feed)",
    "openvino": "import openvino\nsettings = {'INFERENCE_PRECISION_HINT': 'f32'}\n"
    "run = lambda f: openvino.Core().compile_model(f, 'CPU', settings)(feed).to_tuple()",
}
SCRIPT = """
import numpy as np
feed = dict(np.load("feed.npz"))
{}
for name in ("default", "whole"):
    np.savez(name, *run(name + ".onnx"))
"""


def worst_case(lowest):
    """Each layer with all its weights at the top, for a sample at the top and one at `lowest`."""
    shapes = {name: shape for name, (_, shape, _) in LAYERS.items()} | {"q": (2, 16, 32), "k": (2, 32, 16)}
    feed = {f"x_{name}": torch.stack([torch.ones(s), torch.full(s, lowest)]) for name, s in shapes.items()}
    body = [f"y_{name} = {op} (x_{name}, w_{name})" for name, (op, _, _) in LAYERS.items()]
    weights = {f"w_{name}": torch.ones(shape) for name, (_, _, shape) in LAYERS.items()}
    return file_of(" ".join([*body, "y_attention = MatMul (x_q, x_k)"]), feed, weights, free=()), feed


def wrong_layers(backend, folder, lowest, launcher=(), **environment):
    """The layers that differ from their simulation: by default, and with a whole byte for each weight."""
    file, feed = worst_case(lowest)
    precisions = {"default": INT8, "whole": replace(INT8, grid=WHOLE_BYTE)}
    rounded = {name: in_int8(file, feed, backend, precision) for name, precision in precisions.items()}
    np.savez(folder / "feed", **arrays(feed))
    for name, each in rounded.items():
        (folder / f"{name}.onnx").write_bytes(each.proto().SerializeToString())
    command = [*launcher, sys.executable, "-c", SCRIPT.format(SERVE[backend.name])]
    environment["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    subprocess.run(command, cwd=folder, env=os.environ | environment, check=True)
    for name, each in rounded.items():
        with np.load(folder / f"{name}.npz") as served:
            outputs = zip(each.graph.outputs, each.graph.run(feed), served.values(), strict=True)
            yield {y for y, want, got in outputs if abs(got - want.numpy()).max() > 0.02 * want.abs().max()}


@pytest.mark.parametrize("lowest", [0.0, -1.0])
@pytest.mark.parametrize("instructions", ["AVX2", "AVX512_CORE"])
def test_nothing_saturates_in_openvino(tmp_path, lowest, instructions):
    pytest.importorskip("openvino")
    default, whole = wrong_layers(OpenVino(), tmp_path, lowest, ONEDNN_MAX_CPU_ISA=instructions)
    assert not default
    assert {"y_conv", "y_linear", "y_attention"} <= whole


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is what hides VNNI")
@pytest.mark.parametrize("lowest", [0.0, -1.0])
def test_nothing_saturates_in_onnxruntime_on_avx2(tmp_path, lowest):
    default, whole = wrong_layers(OnnxRuntime(), tmp_path, lowest, ["valgrind", "--tool=none", "--quiet"])
    assert not default
    assert {"y_conv", "y_linear"} <= whole
