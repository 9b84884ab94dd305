"""Read audio from folders and from tables into the batches that a model takes."""

import inspect
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.progress import track
from thinner.sources.files import DataFiles
from thinner.sources.loaded import LoadedModel, ModelTask
from thinner.sources.parquet import ParquetTable
from thinner.sources.recordings import length_of, read_wave
from thinner.sources.samples import MediaSource, Samples
from thinner.sources.splits import Purpose
from thinner.sources.tasks import detect_task
from thinner.sources.transcripts import transcripts_of

log = logging.getLogger(__name__)

_WINDOW_SECONDS, _MIN_SECONDS = 30, 0.1
"""Recordings longer than the window are divided, unless they are scored against labels."""
_FRAME, _HOP = 0.025, 0.01
"""The seconds in a frame of a Kaldi filter bank, and from one frame to the next."""


def folder_audio(files: DataFiles, loaded: LoadedModel, purpose: Purpose) -> Samples:
    """Read recordings with their transcripts or, for a classifier, with one subfolder for each class."""

    def source(number: int) -> MediaSource:
        return files.paths[number], str(files.paths[number])

    task = _task(source, loaded)
    labels = transcripts_of(files, loaded.options) if purpose == "evaluation" else None
    return _recordings(
        len(files.paths), source, labels or (files.classes if task.classes else []), loaded, purpose
    )


def table_audio(table: ParquetTable, loaded: LoadedModel, purpose: Purpose) -> Samples:
    """Read a column of recordings: paths, bytes, or the `{bytes, path}` of the `datasets` library."""

    def source(number: int) -> MediaSource:
        return table.source(number, table.rows([number])[0][0])

    return replace(
        _recordings(len(table), source, table.labels, loaded, purpose), label_names=table.label_names
    )


def audio_batch(loaded: LoadedModel, waves: list[np.ndarray]) -> Batch:
    """Batch mono recordings that have the model's rate. Without a processor, pad and stack them."""
    if loaded.processor is None:
        padded = nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, waves)), batch_first=True)
        return Batch((padded.to(loaded.dtype),))
    padding = "max_length" if _max_seconds(loaded) < math.inf else True
    made = loaded.processor(waves, sampling_rate=sample_rate_of(loaded), padding=padding, return_tensors="pt")
    taken = inspect.signature(loaded.model.forward).parameters
    batch = Batch((), {key: value for key, value in made.items() if key in taken})
    return batch.map(lambda tensor: tensor.to(loaded.dtype) if tensor.is_floating_point() else tensor)


def sample_rate_of(loaded: LoadedModel) -> int:
    """Return the number of samples a second that the model takes."""
    own, stated = getattr(loaded.processor, "sampling_rate", None), loaded.options.sample_rate
    if own and stated not in (None, own):
        raise DataError(f"The model takes {own} Hz, and all files are converted. Leave out --sample-rate.")
    if rate := own or (None if loaded.config else stated):
        return rate
    raise DataError(
        "The data holds sound, which this model is not known to take. If it is your own, and takes a row of "
        "samples for each recording, pass its --sample-rate."
    )


def _recordings(
    count: int,
    source: Callable[[int], MediaSource],
    labels: Sequence[Any],
    loaded: LoadedModel,
    purpose: Purpose,
) -> Samples:
    rate, longest, labels = (
        sample_rate_of(loaded),
        _max_seconds(loaded),
        ["" if x is None else x for x in labels],
    )
    scored = purpose == "evaluation" and any(label != "" for label in labels)
    transcribed = scored and _task(source, loaded).metric == "wer"
    window = longest if scored else min(longest, _WINDOW_SECONDS)
    numbers = track(range(count), "Checking the data")
    pieces = [(n, *span) for n in numbers for span in _spans(source(n), window, whole=transcribed)]
    if scored and len(pieces) > count:
        log.warning(f"The model hears {longest:g} s, so longer recordings are scored in pieces.")

    def read(numbers: list[int]) -> Batch:
        spans = [pieces[number] for number in numbers]
        return audio_batch(loaded, [read_wave(source(n), start, stop, rate) for n, start, stop in spans])

    # Padding changes what a model hears, unless all its inputs have one length anyway.
    samples = Samples(len(pieces), read, batch_size=8 if longest < math.inf else 1)
    if not transcribed:
        return replace(samples, labels=[labels[number] for number, _, _ in pieces] if labels else None)
    if "" in labels:
        raise DataError(f"There is no transcript for {source(labels.index(''))[1]}. Add one, or remove it.")
    return replace(
        samples, read=lambda numbers: replace(read(numbers), labels=[str(labels[n]) for n in numbers])
    )


def _task(source: Callable[[int], MediaSource], loaded: LoadedModel) -> ModelTask:
    if loaded.task:
        return loaded.task
    rate, span = (
        sample_rate_of(loaded),
        _spans(source(0), min(_max_seconds(loaded), _WINDOW_SECONDS), whole=False)[0],
    )
    return detect_task(loaded, audio_batch(loaded, [read_wave(source(0), *span, rate)]))


def _max_seconds(loaded: LoadedModel) -> float:
    """Return the seconds beyond which the processor would cut a recording off."""
    for name in ("n_samples", "nb_max_samples", "num_max_samples"):
        if samples := getattr(loaded.processor, name, None):
            return samples / loaded.processor.sampling_rate
    frames = getattr(loaded.processor, "max_length", None)
    return _FRAME + (frames - 1) * _HOP if frames else math.inf


def _spans(source: MediaSource, longest: float, whole: bool) -> list[tuple[int, int]]:
    """Divide a recording into pieces of equal length, and return each one's first and last frame."""
    frames, rate = length_of(source)
    seconds = frames / rate
    if seconds < _MIN_SECONDS:
        raise DataError(f"The recording in {source[1]} lasts only {seconds:.2f} s. Remove it.")
    if whole and seconds > longest:
        raise DataError(
            f"The recording in {source[1]} lasts {seconds:.1f} s, but the model hears at most "
            f"{longest:g} s, and its transcript cannot be divided. Split both, or remove it."
        )
    count = max(1, math.ceil(seconds / longest))
    return [(frames * piece // count, frames * (piece + 1) // count) for piece in range(count)]
