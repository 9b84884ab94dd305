"""Each limit that the manual states for data files is refused quickly and in little memory."""

import shutil
import struct
from types import SimpleNamespace
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pytest
from torch import nn

from tests.capped import refusal
from tests.sources.tiny import loaded_cnn, state_length, tone, write
from thinner.sources.data import open_data
from thinner.sources.files import LONGEST_LINE
from thinner.sources.labels import with_class_list
from thinner.sources.loaded import LoadedModel
from thinner.sources.options import DataOptions


def refused(file, loaded=None):
    loaded = loaded or loaded_cnn()
    return refusal(lambda: open_data(file, loaded, "evaluation"))


def listener():
    return LoadedModel(nn.AdaptiveAvgPool1d(2), DataOptions(sample_rate=16000))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt"])
def test_a_line(tmp_path, name):
    pytest.importorskip("duckdb")
    message = refused(write(tmp_path / name, "\n" + "a" * (LONGEST_LINE + 1)))
    assert "Line 2" in message and "16,777,216 characters" in message


def test_a_cell_of_many_lines(tmp_path):
    pytest.importorskip("duckdb")
    cell = ("a" * 1023 + "\n") * (LONGEST_LINE // 1024 + 1)
    assert "limit (16777216)" in refused(write(tmp_path / "a.csv", f'text,label\n"{cell}",1\n'))


def test_json_nested_deep(tmp_path):
    pytest.importorskip("pyarrow")
    assert "Cannot read line 1" in refused(write(tmp_path / "a.jsonl", "[" * 10**6))


def test_the_pixels_of_an_image(tmp_path):
    pytest.importorskip("PIL")
    assert "exceeds limit of 178956970 pixels" in refused(write(tmp_path / "a.pgm", "P5 14000 14000 255\n"))


def test_the_length_of_a_recording(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    assert "24 hours" in refused(state_length(tone(tmp_path / "a.flac"), 2**36 - 1), listener())
    soundfile.write(tmp_path / "a.flac", np.zeros(25 * 3600 * 10, np.int16), 10)
    assert "24 hours" in refused(state_length(tmp_path / "a.flac", 0), listener())


def test_the_rate_of_a_recording(tmp_path):
    content = tone(tmp_path / "a.wav").read_bytes()
    file = write(tmp_path / "a.wav", content[:24] + struct.pack("<I", 2**30 - 1) + content[28:])
    assert "1,000,000 Hz" in refused(file, listener())


def test_arrays_that_the_disk_cannot_hold(tmp_path, monkeypatch):
    with ZipFile(tmp_path / "a.npz", "w", ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2**20))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**19))
    assert "no room" in refused(tmp_path / "a.npz")


def test_the_number_of_classes():
    assert "1,000,000" in refusal(lambda: with_class_list(DataOptions.parse(classes=10**9)))
