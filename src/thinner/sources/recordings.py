"""Decode audio files with libsndfile."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from thinner.core.errors import DataError, brief, require
from thinner.sources.samples import MediaSource

MOST_HOURS = 24
HIGHEST_RATE = 1_000_000
_UNKNOWN = 2**63 - 1
"""The length that libsndfile gives a file that was written to a pipe, and so does not state one."""


def length_of(source: MediaSource) -> tuple[int, int]:
    """Return a recording's number of frames, and its frames a second."""
    with _opened(source) as sound:
        frames, rate = sound.frames, sound.samplerate
    most = MOST_HOURS * 3600 * rate
    if frames == _UNKNOWN:
        frames = _count_frames(source, most + 1)
    if frames > most or rate > HIGHEST_RATE:
        raise DataError(
            f"The recording in {source[1]} is past the limit of {MOST_HOURS} hours and {HIGHEST_RATE:,} Hz. "
            "Split it, convert it, or remove it."
        )
    return frames, rate


def read_wave(source: MediaSource, start: int, stop: int, rate: int) -> np.ndarray:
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
            if sound.frames == _UNKNOWN:
                sound.seekable = lambda: False  # or soundfile seeks after each read, which fails at the end
            yield sound
    except soundfile.SoundFileError as error:
        raise DataError(
            f"Cannot read the recording in {where} ({brief(error)}). Convert it to WAV or FLAC, or remove it."
        ) from error
