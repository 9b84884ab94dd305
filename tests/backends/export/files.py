"""Running exported files as their users do."""

import pytest
import torch
from torch import nn

onnxruntime = pytest.importorskip("onnxruntime")
both_formats = pytest.mark.parametrize("suffix", [".onnx", ".pt2"])


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def opened(path):
    """A function of the file's inputs, which gives one tensor or a list."""
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)

    def run(*tensors):
        feed = {x.name: tensor.numpy() for x, tensor in zip(session.get_inputs(), tensors, strict=True)}
        outputs = [torch.from_numpy(array) for array in session.run(None, feed)]
        return outputs[0] if len(outputs) == 1 else outputs

    return run


def answers(run, model, *inputs):
    """Whether the file answers. If it does, it must answer as the model does."""
    try:
        got = run(*inputs)
    except Exception:
        return False
    torch.testing.assert_close(got, model(*inputs), atol=1e-4, rtol=1e-4)
    return True
