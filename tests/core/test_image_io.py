import io
import struct

import numpy as np
import pytest
import torch
from torch import nn

from tests.sources.tiny import batches, cnn, loaded_cnn, png, write
from thinner.core.errors import DataError
from thinner.sources.loaded import LoadedModel
from thinner.sources.models import build
from thinner.sources.options import DataOptions

Image = pytest.importorskip("PIL.Image")


def pixels_of(file, channels=3):
    (batch,) = batches(file, loaded_cnn(channels=channels))
    return (batch.args[0][0] * 255).round().permute(1, 2, 0).numpy()


def saved(image, kind, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def tiff(pixels, dtype, white_is_zero=False):
    """A grey TIFF in the byte order of `dtype`, which Pillow cannot write for every type."""
    dtype, (height, width) = np.dtype(dtype), pixels.shape
    order, content = dtype.str[0].replace("|", "<"), pixels.astype(dtype).tobytes()
    tags = {256: width, 257: height, 258: 8 * dtype.itemsize, 262: int(not white_is_zero), 273: 8}
    tags |= {279: len(content), 339: " uif".index(dtype.kind)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(content))
    return header + content + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def pgm(grey, white):
    levels = np.rint(grey / 255 * white).astype(">u2")
    return f"P5 {grey.shape[1]} {grey.shape[0]} {white}\n".encode() + levels.tobytes()


def ink(grey):
    """Black, as opaque as the picture is dark."""
    return np.dstack([np.zeros_like(grey)] * 3 + [255 - grey])


def keyed(grey):
    """A palette in which the colour that stands for white is a transparent red."""
    image = Image.fromarray(grey).convert("P")
    image.putpalette([*np.arange(255).repeat(3), 255, 0, 0])
    return image


WAYS = {
    "grey.png": lambda grey: saved(grey, "PNG"),
    "palette.gif": lambda grey: saved(grey, "GIF"),
    "colour.bmp": lambda grey: saved(np.dstack([grey] * 3), "BMP"),
    "cmyk.tif": lambda grey: saved(Image.fromarray(grey).convert("CMYK"), "TIFF"),
    "ink.png": lambda grey: saved(ink(grey), "PNG"),
    "grey ink.png": lambda grey: saved(ink(grey)[..., 2:], "PNG"),
    "ink.tif": lambda grey: saved(ink(grey), "TIFF"),
    "ink.webp": lambda grey: saved(ink(grey), "WEBP", lossless=True),
    "keyed.png": lambda grey: saved(keyed(grey), "PNG", transparency=255),
    "keyed.gif": lambda grey: saved(keyed(grey), "GIF", transparency=255),
    "deep.png": lambda grey: saved(grey * np.uint16(257), "PNG"),
    "deep keyed.png": lambda grey: saved(
        np.where(grey < 255, grey * np.uint16(257), 1), "PNG", transparency=1
    ),
    "deep.jp2": lambda grey: saved(grey * np.uint16(257), "JPEG2000"),
    "16 bits.pgm": lambda grey: pgm(grey, 65535),
    "10 bits.pgm": lambda grey: pgm(grey, 1023),
    "little.tif": lambda grey: tiff(grey * 257.0, "<u2"),
    "big.tif": lambda grey: tiff(grey * 257.0, ">u2"),
    "packed.tif": lambda grey: saved(grey * np.uint16(257), "TIFF", compression="tiff_lzw"),
    "negative.tif": lambda grey: tiff(65535 - grey * 257.0, "<u2", white_is_zero=True),
    "float.tif": lambda grey: tiff(grey / 255, "<f4"),
    "big float.tif": lambda grey: tiff(grey / 255, ">f4"),
}


@pytest.mark.parametrize(("seed", "name"), [*enumerate(WAYS)])
def test_a_picture_reads_alike_in_every_mode_and_depth(tmp_path, seed, name):
    random = np.random.default_rng(seed)
    grey = random.integers(256, size=2 * random.integers(2, 9, size=2), dtype=np.uint8)
    grey[0, :2] = 0, 255
    for channels in (1, 3):
        assert (pixels_of(write(tmp_path / name, WAYS[name](grey)), channels) == grey[..., None]).all()


def test_a_model_of_four_channels_gets_the_alpha(tmp_path):
    pixels = ink(np.full((4, 4), 55, np.uint8))
    assert (pixels_of(write(tmp_path / "a.png", saved(pixels, "PNG")), channels=4) == pixels).all()


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [(300, "<f4", "run from 300"), (np.nan, "<f4", "nan"), (-5, "<i2", "signed"), (7, "<u4", "32-bit")],
)
def test_pixels_of_an_unknown_range_are_refused(tmp_path, value, dtype, message):
    with pytest.raises(DataError, match=rf"a\.tif .*{message}"):
        pixels_of(write(tmp_path / "a.tif", tiff(np.full((4, 4), value), dtype)))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_stem_may_move_pixels_into_channels(tmp_path, channels):
    model = nn.Sequential(nn.PixelUnshuffle(2), cnn(4 * channels))
    (batch,) = batches(write(tmp_path / "a.png", png(255)), LoadedModel(model, DataOptions()))
    assert torch.equal(batch.args[0], torch.ones(1, channels, 8, 8))


def test_tresnet_takes_colour_images(tmp_path):
    pytest.importorskip("timm")
    loaded = build("timm:tresnet_m", DataOptions(size=(32,)), {}, pretrained=False)
    assert batches(write(tmp_path / "a.png", png(0)), loaded)[0].args[0].shape == (1, 3, 32, 32)
