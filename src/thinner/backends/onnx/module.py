"""Running an ONNX file behind the interface of the model that it was made from, so that it can be scored."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from thinner.backends.export.capture import named_inputs
from thinner.core.batches import Batch
from thinner.core.errors import DataError, brief
from thinner.core.forward import SignatureOf
from thinner.core.nests import walk
from thinner.core.state import evaluating, sandbox
from thinner.core.timing import Stopwatch, seconds_of
from thinner.core.torch_private import tree_flatten, tree_unflatten
from thinner.core.weights import device_of

Shapes: TypeAlias = dict[str, list[int | None]]
"""The shape of each input of a file. None is an axis of any length."""
Arrays: TypeAlias = dict[str, np.ndarray]

_FAR_WORSE, _NEGLIGIBLE = 10, 1e-2


class KernelRun(NamedTuple):
    """One kernel of a loaded file, as its runtime reports it."""

    nodes: list[str]
    """Names that begin with those of the file's nodes which it stands for."""
    op: str
    dtype: str
    """What it computes in: "int8", "bfloat16", "float32", or "other"."""
    seconds: float


class Session(Protocol):
    """A file that a runtime has loaded."""

    inputs: Shapes

    def run(self, feed: Arrays) -> list[np.ndarray]:
        """Return the outputs."""

    def work(self, feed: Arrays) -> Callable[[], Any]:
        """Return one run, as it would be served for inputs of just these shapes."""

    def profile(self, feed: Arrays, rounds: int) -> list[KernelRun]:
        """Run so many times, and return the kernels that did the work."""


class GraphModule(nn.Module):
    """A module that takes and returns what `model` does, and computes it with a graph that has `inputs`."""

    def __init__(self, inputs: Shapes, model: nn.Module, example: Batch) -> None:
        super().__init__()
        with sandbox(model), evaluating(model), torch.no_grad():
            self.inputs, self.template = inputs, example.run(model)
        self.register_buffer("anchor", torch.empty(0, device=device_of(model)))
        SignatureOf(self, model).install()

    def run(self, feed: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the graph's outputs."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.through(self.run, Batch(args, kwargs))

    def through(self, run: Callable[[Mapping[str, Tensor]], list[Tensor]], batch: Batch) -> Any:
        """Return the model's output for a batch, as some function computes the graph."""
        runs = [self.attempt(run, feed) for feed in self.feeds(batch)]
        joined = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*runs, strict=True))
        return _shaped_like(self.template, [tensor.to(batch.tensors[0].device) for tensor in joined])

    def attempt(self, run: Callable[[Any], list[Tensor]], feed: Mapping[str, Tensor]) -> list[Tensor]:
        """Run the graph on some of the data, which may have sizes that it does not take."""
        try:
            return run(feed)
        except Exception as error:
            raise self._refusal(feed, brief(error)) from error

    def _refusal(self, feed: Mapping[str, Tensor], cause: str) -> DataError:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in feed.values())
        return DataError(
            f"The exported file takes {self.inputs}, and fails on a batch of {shapes} ({cause}). "
            "Bring the data to the size of the example."
        )

    def feeds(self, batch: Batch) -> list[Mapping[str, Tensor]]:
        """Convert a batch to the graph's inputs: in one piece, or in as many as a fixed batch size needs."""
        tensors = named_inputs(self, batch)
        if tensors.keys() != self.inputs.keys():
            raise DataError(
                f"The exported model takes {list(self.inputs)}, but a batch has {list(tensors)}. "
                "Give the example and the data the same arguments."
            )
        for name, shape in self.inputs.items():
            if any(n not in (None, got) for n, got in zip(shape[1:], tensors[name].shape[1:], strict=False)):
                raise self._refusal(tensors, "it has other sizes")
        size = next((shape[0] for shape in self.inputs.values() if shape), None)
        if size is None or size >= batch.size:
            return [tensors]
        return [
            {n: t[start : start + size] for n, t in tensors.items()} for start in range(0, batch.size, size)
        ]


class OnnxModule(GraphModule):
    """A file in its runtime, as a module."""

    def __init__(self, session: Session, model: nn.Module, example: Batch) -> None:
        super().__init__(session.inputs, model, example)
        self.session = session

    def run(self, feed: Mapping[str, Tensor]) -> list[Tensor]:
        return list(map(torch.from_numpy, self.session.run(_arrays(feed))))

    def stopwatch(self, example: Batch) -> Stopwatch:
        """Return a function that times the file alone, without the conversions around it."""
        return partial(seconds_of, self.session.work(_arrays(self.feeds(example)[0])), torch.device("cpu"))

    def is_wrong_as_timed(self, example: Batch) -> bool:
        """Return whether the file is far worse on the example once it is compiled for just those shapes."""
        feeds, wanted = self.feeds(example), [y.detach().cpu().double() for _, y in walk(self.template)]
        if len(feeds) > 1:
            return False
        scored, timed = self.session.run(_arrays(feeds[0])), self.session.work(_arrays(feeds[0]))()

        def error(outputs: Any, at: int) -> Tensor:
            return (torch.tensor(outputs[at]) - wanted[at]).nan_to_num(0, 0, 0).norm()

        return any(
            error(timed, at) > _FAR_WORSE * error(scored, at) + _NEGLIGIBLE * y.nan_to_num(0, 0, 0).norm()
            for at, y in enumerate(wanted)
            if y.shape == scored[at].shape == timed[at].shape
        )

    def kernels(self, example: Batch, rounds: int = 1) -> list[KernelRun]:
        """Return the kernels with which the runtime computes the example."""
        return self.session.profile(_arrays(self.feeds(example)[0]), rounds)


def _arrays(feed: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.contiguous().numpy(force=True) for name, tensor in feed.items()}


def _shaped_like(template: Any, tensors: list[Tensor]) -> Any:
    """Put tensors into the structure that the model returns, or in a dict if that cannot be rebuilt."""
    found = list(walk(template))
    new = {id(old): tensor for (_, old), tensor in zip(found, tensors, strict=True)}
    leaves, structure = tree_flatten(template)
    if new.keys() <= set(map(id, leaves)):
        return tree_unflatten([new.get(id(leaf)) for leaf in leaves], structure)
    return {name: tensor for (name, _), tensor in zip(found, tensors, strict=True)}
