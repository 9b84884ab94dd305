"""The one input on which a model is recorded and timed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from thinner.calibration.targets import completed, started
from thinner.core.batches import Batch
from thinner.core.errors import DataError, require
from thinner.core.state import device_of, evaluating
from thinner.sources.audio import rate_of, sound_batch
from thinner.sources.images import PIXEL_MASK, image_batcher
from thinner.sources.loaded import Loaded
from thinner.sources.texts import example_text

_SECONDS = 5


def make_example(loaded: Loaded, shape: Sequence[int] | None = None) -> Batch:
    """Noise of the given shape, or else of the kind that the model's preprocessing makes."""
    generator = torch.Generator().manual_seed(0)
    if shape:
        return _shaped(loaded, shape, generator)
    if loaded.hears:
        wave = torch.randn(_SECONDS * rate_of(loaded), generator=generator) / 10
        return completed(loaded.model, sound_batch(loaded, [wave.numpy()]))
    if loaded.transform or loaded.options.size:
        noise = torch.randint(256, (256, 256, 3), generator=generator, dtype=torch.uint8)
        image = require("PIL.Image", "vision").fromarray(noise.numpy())
        return completed(loaded.model, image_batcher(loaded)([image]))
    if loaded.tokenizer is not None or getattr(loaded.model, "main_input_name", None) == "input_ids":
        return example_text(loaded)
    raise DataError("The model's input is unknown. Pass its --shape, such as 3,32,32, or some --data.")


def example_from(data: Any, loaded: Loaded, shape: Sequence[int] = ()) -> Batch:
    """The data's first sample, cropped or repeated to a shape, which may be one sample's or a batch's."""
    sample = data.collate_fn([0])
    # With labels among its arguments, a model would be timed and exported with its loss.
    sample = replace(sample, kwargs={key: value for key, value in sample.kwargs.items() if key != "labels"})
    first = sample.tensors[0]
    if not shape:
        return completed(loaded.model, sample)
    if len(shape) not in (first.ndim - 1, first.ndim):
        raise DataError(
            f"--shape has {len(shape)} sizes, but a batch of the data is like {list(first.shape)}."
        )

    def fitted(tensor: Tensor) -> Tensor:
        sizes = (1, *shape)[-first.ndim :]
        if tensor is sample.kwargs.get(PIXEL_MASK):
            sizes = (sizes[0], *sizes[2:])
        elif tensor.shape != first.shape:
            sizes = sizes[: min(tensor.ndim, 1)]
        for axis, size in enumerate(sizes):
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
        return tensor

    return completed(loaded.model, sample.map(fitted))


def _shaped(loaded: Loaded, shape: Sequence[int], generator: torch.Generator) -> Batch:
    """The shape is one sample's or, if the model rejects that, a batch's."""
    first = next((module for module in loaded.model.modules() if list(module.parameters(False))), None)
    noise = torch.rand(*shape, generator=generator)
    noise = (
        (noise * first.num_embeddings).long() if isinstance(first, nn.Embedding) else noise.to(loaded.dtype)
    )
    noise = noise.to(device_of(loaded.model))
    with evaluating(loaded.model):
        try:
            started(loaded.model, example := Batch((noise[None],))).attempt(loaded.model)
        except DataError:
            started(loaded.model, example := Batch((noise,))).attempt(loaded.model)
    return completed(loaded.model, example)
