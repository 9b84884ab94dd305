"""Exporting, quantizing and timing as a user would, with none of thinner's code."""

import os
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.tasks import Inputs, call

# OpenVINO and NNCF send telemetry unless these are set when they are imported, so functions import them.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

Work = Callable[[], Any]

ROUNDS, SECONDS_A_TURN = 15, 0.1
TOKENS = 64
PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
"""OpenVINO's names for the types of float."""
_CPU = torch.cpu.get_capabilities()
SATURATES = _CPU["architecture"] == "x86_64" and not (_CPU["avx512_vnni"] or _CPU["avx_vnni"])
"""Whether weights of eight bits overflow on this processor, so that the rivals are told to keep seven."""


def tensors_of(inputs: Inputs) -> list[Tensor]:
    """The tensors of a batch, in order."""
    return list(inputs.values()) if isinstance(inputs, Mapping) else [inputs]


def apply(function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    """A batch with a function applied to each tensor."""
    return {k: function(v) for k, v in inputs.items()} if isinstance(inputs, Mapping) else function(inputs)


def arrays_of(inputs: Inputs) -> list[Any]:
    """The tensors of a batch as NumPy arrays, in order."""
    return [tensor.cpu().numpy() for tensor in tensors_of(inputs)]


def samples_of(inputs: Inputs) -> list[Inputs]:
    """Each sample as a batch of one, without padding."""
    if isinstance(inputs, Tensor):
        return list(inputs.split(1))
    rows = enumerate(inputs["attention_mask"] > 0)
    return [{name: tensor[row, real][None] for name, tensor in inputs.items()} for row, real in rows]


def example_of(batches: list[Inputs]) -> Inputs:
    """The first image, or the first sentence repeated to a fixed length."""
    sample = samples_of(batches[0])[0]
    return sample if isinstance(sample, Tensor) else apply(lambda t: t.repeat(1, TOKENS)[:, :TOKENS], sample)


class _Positional(nn.Module):
    """Takes tensors in order, and returns only the first output."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.model, self.names = model, list(inputs) if isinstance(inputs, Mapping) else []

    def forward(self, *tensors: Tensor) -> Tensor:
        output = call(self.model, dict(zip(self.names, tensors, strict=True)) if self.names else tensors[0])
        return tree_leaves(output)[0]


def export(model: nn.Module, example: Inputs, path: Path) -> Path:
    """Write ONNX with a free batch size and, for text, a free length."""
    two = tuple(torch.cat([tensor, tensor]) for tensor in tensors_of(example))
    free = tuple(dict.fromkeys(range(1 if t.is_floating_point() else 2), torch.export.Dim.AUTO) for t in two)
    wrapped = _Positional(model, example).eval()
    torch.onnx.export(wrapped, two, dynamic_shapes=(free,), verbose=False).save(path)
    return path


class Served(nn.Module, ABC):
    """A file on one thread, called like the model that it came from."""

    @abstractmethod
    def work(self, example: Inputs) -> Work:
        """One run, which gives the outputs by position."""

    def outputs(self, inputs: Inputs) -> list[Tensor]:
        """All the outputs of one run."""
        arrays = self.work(inputs)()
        return [torch.tensor(arrays[position]) for position in range(len(arrays))]

    def forward(self, x: Tensor | None = None, **text: Tensor) -> Any:
        """Samples run one at a time, as they are timed: in a batch they would share dynamic int8's ranges."""
        if x is not None:
            return torch.cat([self.outputs(image)[0] for image in x.split(1)])
        answers = [self.outputs(sentence)[0][0] for sentence in samples_of(text)]
        padded = nn.utils.rnn.pad_sequence(answers, batch_first=True)
        return SimpleNamespace(logits=padded, last_hidden_state=padded)


class Session(Served):
    """An ONNX file in ONNX Runtime."""

    def __init__(self, path: Path, device: str = "cpu") -> None:
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(path, options, [f"{device.upper()}ExecutionProvider"])

    def feed(self, inputs: Inputs) -> dict[str, Any]:
        """A batch as the file takes it."""
        names = (given.name for given in self.session.get_inputs())
        return dict(zip(names, arrays_of(inputs), strict=True))

    def work(self, example: Inputs) -> Work:
        return partial(self.session.run, None, self.feed(example))


class OpenVinoSession(Served):
    """An ONNX or XML file in OpenVINO, tuned for latency.

    `precision` is that of the layers in float: "f32", "bf16" or the processor's "default". With an example,
    the file is compiled for its shapes alone, which is faster.
    """

    def __init__(self, path: Path, precision: str = "default", example: Inputs | None = None) -> None:
        super().__init__()
        model = _core().read_model(path)
        if example is not None:
            model.reshape({position: list(t.shape) for position, t in enumerate(tensors_of(example))})
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        if precision != "default":
            config["INFERENCE_PRECISION_HINT"] = precision
        self.request = _core().compile_model(model, "CPU", config).create_infer_request()

    def work(self, example: Inputs) -> Work:
        return partial(self.request.infer, arrays_of(example), share_inputs=True, share_outputs=True)


@cache
def _core() -> Any:
    """One for the process, since Cores that are freed out of order make the next signal fatal."""
    import openvino

    return openvino.Core()


def static_int8(source: Path, batches: list[Inputs], path: Path, reduce_range: bool = False) -> Path:
    """ONNX Runtime's quantizer, per channel, with ranges from 100 images."""
    feeds = map(Session(source).feed, torch.cat(batches[:4])[:100].split(4))
    reader = SimpleNamespace(get_next=partial(next, feeds, None))
    settings = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": reduce_range}
    quantization.quantize_static(_without_shapes(source), path, reader, per_channel=True, **settings)
    return path


def dynamic_int8(source: Path, path: Path, ops: list[str], reduce_range: bool = False) -> Path:
    """ONNX Runtime's quantizer, per channel, with ranges found at each run."""
    model = _without_shapes(source)
    quantization.quantize_dynamic(model, path, ops, per_channel=True, reduce_range=reduce_range)
    return path


def stock_int8(source: Path, batches: list[Inputs], path: Path) -> Path:
    """In seven bits, which no processor saturates: static for images, dynamic for text."""
    if isinstance(batches[0], Mapping):
        return dynamic_int8(source, path, ["MatMul"], reduce_range=True)
    return static_int8(source, batches, path, reduce_range=True)


def nncf_int8(source: Path, batches: list[Inputs], path: Path, transformer: bool, samples: int) -> Path:
    """NNCF's quantizer with its defaults and, where they overflow, seven bits, written as OpenVINO's XML."""
    import nncf
    import openvino

    singles = islice(chain.from_iterable(map(samples_of, batches)), samples)
    model = _core().read_model(source)
    names = [given.any_name for given in model.inputs]
    data = nncf.Dataset([dict(zip(names, arrays_of(sample), strict=True)) for sample in singles])
    kind = nncf.ModelType.TRANSFORMER if transformer else None
    fix = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE) if SATURATES else None
    quantized = nncf.quantize(model, data, model_type=kind, subset_size=samples, advanced_parameters=fix)
    openvino.save_model(quantized, path)
    return path


def _without_shapes(source: Path) -> onnx.ModelProto:
    """The quantizer transposes weights, and then trips over the shapes that the exporter noted for them."""
    model = onnx.load(source)
    del model.graph.value_info[:]
    return model


def eager_work(model: nn.Module, example: Inputs) -> Work:
    """One run in PyTorch, waited for."""

    @torch.no_grad()
    def work() -> None:
        call(model, example)
        if tensors_of(example)[0].is_cuda:
            torch.cuda.synchronize()

    return work


def speedups(before: Work, after: Sequence[Work], rounds: int = ROUNDS) -> list[float]:
    """For each of `after`, the ratio of two median times. All take turns, and each counts its best turn."""

    def turn(work: Work) -> float:
        times: list[float] = []
        while len(times) < 3 or sum(times) < SECONDS_A_TURN:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    taken = [[turn(work) for work in (before, *after)] for _ in range(rounds)]
    unit, *others = map(min, zip(*taken, strict=True))
    return [unit / seconds for seconds in others]


def speedup(before: Work, after: Work) -> float:
    """How many times as fast `after` is."""
    return speedups(before, [after])[0]
