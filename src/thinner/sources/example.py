"""Make the one input on which a model is recorded and timed, from data or from noise."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinner.calibration.decoder_targets import with_targets
from thinner.core.batches import Batch
from thinner.core.errors import DataError, require
from thinner.core.weights import device_of
from thinner.sources.audio import audio_batch, sample_rate_of
from thinner.sources.data import open_data
from thinner.sources.images import PIXEL_MASK, image_batcher
from thinner.sources.loaded import LoadedModel
from thinner.sources.tasks import output_of
from thinner.sources.texts import example_text

_SECONDS = 5


def example_and_data(loaded: LoadedModel, data: Path | None, shape: Sequence[int]) -> tuple[Batch, Any]:
    """Return an example from `data`, and the data's batches. Without data, return noise and None."""
    batches = open_data(data, loaded, "inspection") if data else None
    return example_from(batches, loaded, shape), batches


def make_example(loaded: LoadedModel, shape: Sequence[int] | None = None) -> Batch:
    """Make noise of the given shape, or else of the kind that the model's preprocessing gives."""
    generator = torch.Generator().manual_seed(0)
    if shape:
        return _shaped(loaded, shape, generator)
    if loaded.takes_audio:
        wave = torch.randn(_SECONDS * sample_rate_of(loaded), generator=generator) / 10
        return with_targets(loaded.model, audio_batch(loaded, [wave.numpy()]))
    if loaded.transform or loaded.options.size:
        noise = torch.randint(256, (256, 256, 3), generator=generator, dtype=torch.uint8)
        image = require("PIL.Image", "vision").fromarray(noise.numpy())
        return with_targets(loaded.model, image_batcher(loaded)([image]))
    if loaded.tokenizer is not None or getattr(loaded.model, "main_input_name", None) == "input_ids":
        return example_text(loaded)
    raise DataError("The model's input is unknown. Pass its --shape, such as 3,32,32, or some --data.")


def example_from(data: Any, loaded: LoadedModel, shape: Sequence[int] = ()) -> Batch:
    """Take the data's first sample, cropped or repeated to `shape`, which is a sample's or a batch's."""
    if data is None:
        return make_example(loaded, shape)
    sample = without_labels(data.collate_fn([0]))
    first = sample.tensors[0]
    if not shape:
        return with_targets(loaded.model, sample)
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

    return with_targets(loaded.model, sample.map(fitted))


def without_labels(batch: Batch) -> Batch:
    """Drop the argument `labels`, with which a model would be timed and exported with its loss."""
    return replace(batch, kwargs={key: value for key, value in batch.kwargs.items() if key != "labels"})


def _shaped(loaded: LoadedModel, shape: Sequence[int], generator: torch.Generator) -> Batch:
    """Make noise, taking `shape` for one sample's or, if the model rejects that, for a batch's."""
    first = next((module for module in loaded.model.modules() if list(module.parameters(False))), None)
    noise = torch.rand(*shape, generator=generator)
    if isinstance(first, nn.Embedding):
        noise = (noise * first.num_embeddings).long()
    noise = noise.to(device_of(loaded.model), loaded.dtype if noise.is_floating_point() else None)
    example = Batch((noise[None],))
    try:
        output_of(loaded, example)
    except DataError:
        example = Batch((noise,))
        output_of(loaded, example)
    return with_targets(loaded.model, example)
