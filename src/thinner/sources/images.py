"""Read images from folders and from tables into the batches that a model takes."""

import inspect
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError, require
from thinner.core.image_io import decode, in_mode, upright_size
from thinner.sources.files import DataFiles
from thinner.sources.loaded import ImageTransform, LoadedModel, MediaSource, Samples
from thinner.sources.options import DataOptions
from thinner.sources.parquet import ParquetTable
from thinner.sources.tasks import detect_task, output_of

log = logging.getLogger(__name__)

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
PIXEL_MASK = "pixel_mask"
_BATCH_PIXELS = 2**19
"""The pixels in a batch, roughly, for a model that returns images or boxes."""


def folder_images(files: DataFiles, loaded: LoadedModel) -> Samples:
    """Read a folder of images. For a classifier, each image's subfolder names its class."""
    inside = files.in_classes
    first = next(iter(inside or files.paths))
    task = loaded.task or detect_task(loaded, image_batcher(loaded)([decode(first, str(first))]))
    paths = list(inside) if inside and task.classes else files.paths
    if len(paths) < len(files.paths):
        log.warning(f"Left out {len(files.paths) - len(paths)} images of {files.root} in no class folder.")
    samples = _images(len(paths), lambda numbers: [(paths[n], str(paths[n])) for n in numbers], loaded)
    return replace(samples, labels=list(inside.values()) or None)


def table_images(table: ParquetTable, loaded: LoadedModel) -> Samples:
    """Read a column of images: bytes, paths, or the `{bytes, path}` of the `datasets` library."""

    def sources(numbers: list[int]) -> list[MediaSource]:
        return [table.source(n, cell) for n, (cell, *_) in zip(numbers, table.rows(numbers), strict=True)]

    if isinstance(sources([0])[0][0], Path):  # so that a missing file does not stop the work later
        for number, (cell, *_) in enumerate(table.all_rows()):
            table.source(number, cell)
    return replace(_images(len(table), sources, loaded), labels=table.labels, label_names=table.label_names)


def image_batcher(loaded: LoadedModel) -> Callable[[list[Any]], Batch]:
    """Return a function that turns Pillow images into a batch for the model."""
    if loaded.tokenizer is not None or loaded.takes_audio:
        raise DataError("The data holds images, which this model does not take. Pass other data.")
    transform, dtype = loaded.transform or _plain_transform(loaded.options), loaded.dtype
    takes_mask = PIXEL_MASK in inspect.signature(loaded.model.forward).parameters

    def in_colours(images: list[Any], channels: int) -> Batch:
        for name, values in (("--mean", loaded.options.mean), ("--std", loaded.options.std)):
            if values and len(values) not in (1, channels):
                raise DataError(f"{name} has {len(values)} values, but the model takes {channels} channels.")
        tensors = [transform(in_mode(image, MODES[channels])).to(dtype) for image in images]
        if loaded.task and loaded.task.takes_list:
            return Batch((tensors,))
        if takes_mask:
            masks = [torch.ones(tensor.shape[1:], dtype=torch.long) for tensor in tensors]
            return Batch((_padded(tensors),), {PIXEL_MASK: _padded(masks)})
        sizes = {tuple(tensor.shape[1:]) for tensor in tensors}
        if len(sizes) > 1:
            raise DataError(
                f"The images differ in size, as {sizes.pop()} and {sizes.pop()} do. "
                "Pass the --size that the model takes, or --batch-size 1."
            )
        return Batch((torch.stack(tensors),))

    def batch(images: list[Any]) -> Batch:
        loaded.channels = loaded.channels or _channels(loaded, partial(in_colours, images[:1]))
        return in_colours(images, loaded.channels)

    return batch


def _channels(loaded: LoadedModel, batch_with: Callable[[int], Batch]) -> int:
    """Find the number of colour channels that the model accepts.

    Its first convolution is only a hint, since a stem may move pixels into channels before it.
    """
    hint = next((m.in_channels for m in loaded.model.modules() if isinstance(m, nn.Conv2d)), None)
    choices = [n for n in dict.fromkeys((hint, len(loaded.options.mean or "RGB"), *MODES)) if n in MODES]
    for channels in choices:
        with suppress(ValueError, RuntimeError):  # of the model, or of its own preprocessing
            output_of(loaded, batch_with(channels))
            return channels
    return choices[0]


def _images(count: int, sources: Callable[[list[int]], list[MediaSource]], loaded: LoadedModel) -> Samples:
    """Read images on demand. Padding would change a dense output, so mixed sizes go one at a time."""
    batch = image_batcher(loaded)

    def read(numbers: list[int]) -> Batch:
        return batch([decode(*source) for source in sources(numbers)])

    first = read([0])
    if (loaded.task or detect_task(loaded, first)).metric not in ("map", "miou", "psnr"):
        return Samples(count, read)
    size = min(_BATCH_PIXELS // math.prod(first.tensors[0].shape[-2:]), Samples.batch_size)
    sizes = (upright_size(*sources([number])[0]) for number in range(count))
    uniform = size > 1 and ((loaded.options.size and not loaded.transform) or len(set(sizes)) == 1)
    return Samples(count, read, batch_size=size if uniform else 1)


def _padded(tensors: list[Tensor]) -> Tensor:
    """Stack tensors, padded with zeros below and to the right."""
    height, width = (max(tensor.shape[axis] for tensor in tensors) for axis in (-2, -1))
    return torch.stack([F.pad(t, (0, width - t.shape[-1], 0, height - t.shape[-2])) for t in tensors])


def _plain_transform(options: DataOptions) -> ImageTransform:
    """Scale, crop and normalise as the options say."""
    pillow, operations = require("PIL.Image", "vision"), require("PIL.ImageOps", "vision")
    if not options.mean and not options.std:
        log.warning("Pixels go in as 0 to 1. If the model was trained on others, pass --mean and --std.")
    mean, std = (torch.tensor(v).view(-1, 1, 1) for v in (options.mean or (0.0,), options.std or (1.0,)))

    def transform(image: Any) -> Tensor:
        if options.size:
            image = operations.fit(image, (options.size[-1], options.size[0]), pillow.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
        return (pixels / 255 - mean) / std

    return transform
