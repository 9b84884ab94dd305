"""Running an ONNX file behind the interface of the model that it was made from, so that it can be scored."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinner.backends.export.capture import named_inputs
from thinner.backends.export.formats import input_shapes
from thinner.core.batches import Batch
from thinner.core.errors import DataError, brief
from thinner.core.forward import SignatureOf
from thinner.core.nests import walk
from thinner.core.state import evaluating, sandbox
from thinner.core.timing import Stopwatch, seconds_of
from thinner.core.torch_private import tree_flatten, tree_unflatten
from thinner.core.weights import device_of


class OnnxModule(nn.Module):
    """A module that takes and returns what `model` does, and computes it in an ONNX Runtime session."""

    def __init__(self, session: Any, model: nn.Module, example: Batch) -> None:
        super().__init__()
        with sandbox(model), evaluating(model):
            self.session, self.template = session, example.run(model)
        self.inputs = input_shapes(session)
        self.register_buffer("anchor", torch.empty(0, device=device_of(model)))
        SignatureOf(self, model).install()

    def stopwatch(self, example: Batch) -> Stopwatch:
        """Return a function that times the file alone, without the conversions around it."""
        (feed,) = feeds_of(self, example, self.inputs)
        return partial(seconds_of, partial(self.session.run, None, feed), torch.device("cpu"))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch(args, kwargs)
        runs = [run_on(self.session, feed) for feed in feeds_of(self, batch, self.inputs)]
        arrays = (np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*runs, strict=True))
        return _shaped_like(self.template, [torch.from_numpy(a).to(batch.tensors[0].device) for a in arrays])


def feeds_of(model: nn.Module, batch: Batch, inputs: dict[str, list[int | None]]) -> list[dict[str, Any]]:
    """Convert a batch to a file's inputs: in one piece, or in as many as a fixed batch size asks for."""
    arrays = {name: tensor.numpy(force=True) for name, tensor in named_inputs(model, batch).items()}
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
    """Put tensors into the structure that the model returns, or in a dict if that cannot be rebuilt."""
    found = list(walk(template))
    new = {id(old): tensor for (_, old), tensor in zip(found, tensors, strict=True)}
    leaves, structure = tree_flatten(template)
    if new.keys() <= set(map(id, leaves)):
        return tree_unflatten([new.get(id(leaf)) for leaf in leaves], structure)
    return {name: tensor for (name, _), tensor in zip(found, tensors, strict=True)}
