"""Read recordings and their transcripts, from folders and tables, into the batches that a model takes."""

import inspect
import io
import logging
import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError, brief, require
from thinner.core.progress import track
from thinner.sources.files import DataFiles, Purpose, kind_of, path_beside, read_lines
from thinner.sources.loaded import LoadedModel, MediaSource, ModelTask, Samples
from thinner.sources.options import DataOptions
from thinner.sources.parquet import AUDIO, ParquetTable
from thinner.sources.tasks import detect_task
from thinner.sources.text_tables import TextTable

log = logging.getLogger(__name__)

_WINDOW_SECONDS, _MIN_SECONDS = 30, 0.1
"""Recordings longer than the window are divided, unless they are scored against labels."""
_FRAME, _HOP = 0.025, 0.01
"""The seconds in a frame of a Kaldi filter bank, and from one frame to the next."""
MOST_HOURS = 24
HIGHEST_RATE = 1_000_000
_UNKNOWN_LENGTH = 2**63 - 1
"""The length that libsndfile gives a file that was written to a pipe, and so does not state one."""


def folder_audio(files: DataFiles, loaded: LoadedModel, purpose: Purpose) -> Samples:
    """Read recordings with their transcripts or, for a classifier, with one subfolder for each class."""

    def source(number: int) -> MediaSource:
        return files.paths[number], str(files.paths[number])

    task = _task(source, loaded)
    labels = _transcripts_of(files, loaded.options) if purpose == "evaluation" else None
    classes = files.classes if task.classes else []
    return _recordings(len(files.paths), source, labels or classes, loaded, purpose)


def table_audio(table: ParquetTable, loaded: LoadedModel, purpose: Purpose) -> Samples:
    """Read a column of recordings: paths, bytes, or the `{bytes, path}` of the `datasets` library."""

    def source(number: int) -> MediaSource:
        return table.source(number, table.rows([number])[0][0])

    samples = _recordings(len(table), source, table.labels, loaded, purpose)
    return replace(samples, label_names=table.label_names)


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
    rate, longest = sample_rate_of(loaded), _max_seconds(loaded)
    labels = ["" if label is None else label for label in labels]
    scored = purpose == "evaluation" and any(label != "" for label in labels)
    transcribed = scored and _task(source, loaded).metric == "wer"
    window = longest if scored else min(longest, _WINDOW_SECONDS)
    numbers = track(range(count), "Checking the data")
    pieces = [(n, *span) for n in numbers for span in _spans(source(n), window, whole=transcribed)]
    if scored and len(pieces) > count:
        log.warning(f"The model hears {longest:g} s, so longer recordings are scored in pieces.")

    def read(numbers: list[int]) -> Batch:
        spans = [pieces[number] for number in numbers]
        return audio_batch(loaded, [_read_wave(source(n), start, stop, rate) for n, start, stop in spans])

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
    rate = sample_rate_of(loaded)
    span = _spans(source(0), min(_max_seconds(loaded), _WINDOW_SECONDS), whole=False)[0]
    return detect_task(loaded, audio_batch(loaded, [_read_wave(source(0), *span, rate)]))


def _max_seconds(loaded: LoadedModel) -> float:
    """Return the seconds beyond which the processor would cut a recording off."""
    for name in ("n_samples", "nb_max_samples", "num_max_samples"):
        if samples := getattr(loaded.processor, name, None):
            return samples / loaded.processor.sampling_rate
    frames = getattr(loaded.processor, "max_length", None)
    return _FRAME + (frames - 1) * _HOP if frames else math.inf


def _spans(source: MediaSource, longest: float, whole: bool) -> list[tuple[int, int]]:
    """Divide a recording into pieces of equal length, and return each one's first and last frame."""
    frames, rate = _length_of(source)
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


def _length_of(source: MediaSource) -> tuple[int, int]:
    """Return a recording's number of frames, and its frames a second."""
    with _opened(source) as sound:
        frames, rate = sound.frames, sound.samplerate
    most = MOST_HOURS * 3600 * rate
    if frames == _UNKNOWN_LENGTH:
        frames = _count_frames(source, most + 1)
    if frames > most or rate > HIGHEST_RATE:
        raise DataError(
            f"The recording in {source[1]} is past the limit of {MOST_HOURS} hours and {HIGHEST_RATE:,} Hz. "
            "Split it, convert it, or remove it."
        )
    return frames, rate


def _read_wave(source: MediaSource, start: int, stop: int, rate: int) -> np.ndarray:
    """Return the frames from `start` to `stop`, mixed to mono and converted to `rate`."""
    from scipy.signal import resample_poly  # slow to import

    with _opened(source) as sound:
        sound.seek(start)
        channels, own_rate = sound.read(stop - start, "float32", always_2d=True), sound.samplerate
    return resample_poly(channels.mean(1), rate, own_rate).astype(np.float32)


def _count_frames(source: MediaSource, most: int) -> int:
    """Decode a recording to its end, unless a seek shows that it has `most` frames."""
    with suppress(DataError), _opened(source) as sound:
        return sound.seek(most)
    with _opened(source) as sound:
        return sum(iter(lambda: len(sound.read(2**16, "int16")), 0))


@contextmanager
def _opened(source: MediaSource) -> Iterator[Any]:
    soundfile, (file, where) = require("soundfile", "audio"), source
    stream = io.BytesIO(file.getvalue()) if isinstance(file, io.BytesIO) else file
    try:
        with soundfile.SoundFile(stream) as sound:
            if sound.frames == _UNKNOWN_LENGTH:
                sound.seekable = lambda: False  # or soundfile seeks after each read, which fails at the end
            yield sound
    except soundfile.SoundFileError as error:
        raise DataError(
            f"Cannot read the recording in {where} ({brief(error)}). Convert it to WAV or FLAC, or remove it."
        ) from error


def _transcripts_of(files: DataFiles, options: DataOptions) -> list[str] | None:
    """Return each recording's transcript, empty if it has none; None if the folder holds none at all."""
    found: dict[str, str] = {}
    for file in files.beside:
        for clip, words in _transcripts_in(file, options):
            if found.setdefault(_clip_key(clip), words) != words:
                raise DataError(f"{file} gives {clip.name} a second, different transcript. Remove one.")
    transcripts = [found.get(_clip_key(path), "") for path in files.paths]
    tables = [file for file in files.beside if kind_of(file) == "table"]
    if tables and not any(transcripts):
        raise DataError(
            f"{tables[0]} has no transcript for any recording, such as {files.paths[0]}. It needs each one's "
            "path from its own folder, and a column called text or one that --label-column names."
        )
    return transcripts if any(transcripts) else None


def _transcripts_in(file: Path, options: DataOptions) -> Iterator[tuple[Path, str]]:
    if kind_of(file) == "table":
        table = TextTable([file], options, AUDIO)
        for (name, *_), words in zip(table.all_rows(), table.labels, strict=True):
            yield path_beside(file, name), str(words)
        return
    lines = [words for line in read_lines(file, options.encoding) if (words := line.split())]
    if file.name.lower().endswith(".trans.txt"):  # each line begins with a recording's name
        yield from ((file.parent / name, " ".join(words)) for name, *words in lines)
    else:
        yield file.with_suffix(""), " ".join(word for words in lines for word in words)


def _clip_key(clip: Path) -> str:
    """Normalize a recording's path, which may come with or without its extension."""
    bare = clip.with_suffix("") if kind_of(clip) == "audio" else clip
    return unicodedata.normalize("NFC", str(bare.parent.resolve() / bare.name))
