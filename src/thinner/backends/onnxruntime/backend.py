"""ONNX Runtime, on the CPU or with another provider."""

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinner.backends.base import Data, Runtime, Served
from thinner.backends.export import Written, write
from thinner.backends.export.capture import input_names
from thinner.backends.export.formats import CPU, input_shapes, open_session
from thinner.core.batches import Batch
from thinner.core.errors import DataError, ThinnerError, brief, require
from thinner.core.outputs import walk
from thinner.core.state import device_of, evaluating, sandbox
from thinner.core.timing import Stopwatch, seconds_of
from thinner.core.torch_private import tree_flatten, tree_unflatten
from thinner.graph.cost.kernels import Kernel


@dataclass
class OnnxRuntime(Runtime):
    """It times the very file that `export` writes."""

    provider: str = CPU
    fixed_axes: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """For each shape of example, the axes that the first checked file had to fix."""

    @property
    def version(self) -> str:
        return f"onnxruntime {require('onnxruntime', 'export').__version__} {self.provider}"

    def device(self, model: nn.Module) -> str:
        return self.provider.removesuffix("ExecutionProvider").lower()

    def serve(self, model: nn.Module, example: Batch, *, check: bool = True) -> Served:
        with tempfile.TemporaryDirectory() as scratch:
            self.write(model, example, path := Path(scratch, "model.onnx"), check=check)
            return Served(model, self.open(path, model, example).stopwatch(example))

    def write(
        self, model: nn.Module, example: Batch, path: Path, *, check: bool, samples: Sequence[Batch] = ()
    ) -> Written:
        """Export with the axes that held for the first model, since looking for them takes several traces."""
        known = self.fixed_axes.get(example.shapes)
        written = write(model, example, path, samples=samples, fixed_axes=known, check=check)
        if check:
            self.fixed_axes.setdefault(example.shapes, written.fixed_axes)
        return written

    def quantize(
        self, model: nn.Module, example: Batch, floats: Collection[str], data: Data | None
    ) -> Served:
        from thinner.backends.onnxruntime.int8_file import Int8File

        return Int8File(self, model, example, floats, data).served()

    def time_kernel(self, kernel: Kernel, sizes: Sequence[tuple[int, int]], like: nn.Module) -> list[float]:
        from thinner.backends.onnxruntime.kernels import time_kernel

        return time_kernel(kernel, sizes, self.provider, self.threads, self.int8)

    def open(self, source: Path | bytes, model: nn.Module, example: Batch) -> "OnnxModule":
        """Load a file that was exported from `model`."""
        try:
            session = open_session(source, self.provider, self.threads)
        except Exception as error:
            raise ThinnerError(
                f"{self.name} cannot run the model ({brief(error)}). Try it in float32, or another runtime."
            ) from error
        if self.provider not in session.get_providers():
            raise ThinnerError(f"{self.provider} is installed but does not start. Check its libraries.")
        return OnnxModule(session, model, example)


class OnnxModule(nn.Module):
    """An exported file behind the interface of the model that it was made from, so that it can be scored."""

    def __init__(self, session: Any, model: nn.Module, example: Batch) -> None:
        super().__init__()
        with sandbox(model), evaluating(model):
            self.session, self.template = session, example.run(model)
        self.inputs = input_shapes(session)
        self.register_buffer("anchor", torch.empty(0, device=device_of(model)))
        vars(self)["forward"] = update_wrapper(partial(self._run), model.forward)

    def stopwatch(self, example: Batch) -> Stopwatch:
        """Times the file alone, without the conversions around it."""
        (feed,) = feeds_of(self, example, self.inputs)
        return partial(seconds_of, partial(self.session.run, None, feed), torch.device("cpu"))

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch(args, kwargs)
        runs = [run_on(self.session, feed) for feed in feeds_of(self, batch, self.inputs)]
        arrays = (np.concatenate(parts) if parts[1:] else parts[0] for parts in zip(*runs, strict=True))
        return _shaped_like(self.template, [torch.from_numpy(a).to(batch.tensors[0].device) for a in arrays])


def feeds_of(model: nn.Module, batch: Batch, inputs: dict[str, list[int | None]]) -> list[dict[str, Any]]:
    """A batch as a file's inputs: in one piece, or in as many as a fixed batch size asks for."""
    arrays = {
        n: t.detach().cpu().numpy() for n, t in zip(input_names(model, batch), batch.tensors, strict=True)
    }
    if arrays.keys() != inputs.keys():
        raise DataError(
            f"The exported model takes {list(inputs)}, but a batch has {list(arrays)}. "
            "Give the example and the data the same arguments."
        )
    size = next((shape[0] for shape in inputs.values() if shape), None)
    if size is None or size >= batch.size:
        return [arrays]
    return [{n: a[start : start + size] for n, a in arrays.items()} for start in range(0, batch.size, size)]


def run_on(session: Any, feed: dict[str, Any]) -> list[np.ndarray]:
    """Run a file on some of the data, which may have sizes that the file does not take."""
    try:
        return session.run(None, feed)
    except Exception as error:
        shapes = ", ".join(str(list(array.shape)) for array in feed.values())
        raise DataError(
            f"The exported file takes {input_shapes(session)}, and fails on a batch of {shapes} "
            f"({brief(error)}). Bring the data to the size of the example."
        ) from error


def _shaped_like(template: Any, tensors: list[Tensor]) -> Any:
    """The tensors in the nest that the model returns, or by name if that nest cannot be rebuilt."""
    found = list(walk(template))
    new = {id(old): tensor for (_, old), tensor in zip(found, tensors, strict=True)}
    leaves, structure = tree_flatten(template)
    if new.keys() <= set(map(id, leaves)):
        return tree_unflatten([new.get(id(leaf)) for leaf in leaves], structure)
    return {name: tensor for (name, _), tensor in zip(found, tensors, strict=True)}
