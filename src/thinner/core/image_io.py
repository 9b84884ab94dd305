"""Reading image files as their viewers show them: upright, in eight bits, and on white."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from thinner.core.errors import DataError, brief, require

IMAGE_SUFFIXES = ".avif .bmp .gif .heic .jfif .jp2 .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp"

_ORIENTATION = 0x0112
"""The EXIF tag. Above 4, an image lies on its side."""
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339
"""Tags of TIFF."""
_WHITE_IS_ZERO, _SIGNED = 0, 2
_ROUNDING = 1e-3
"""How far outside 0 to 1 a floating-point pixel may lie."""


def upright_size(source: Path | io.BytesIO, where: str) -> tuple[int, int]:
    """Read an image's width and height from its header alone. `where` names the image in an error."""
    with _opened(source, where) as image:
        return image.size[::-1] if image.getexif().get(_ORIENTATION, 1) > 4 else image.size


def upright(source: Path | io.BytesIO, where: str) -> Any:
    """Read a Pillow image, turned upright, with the file's own values."""
    operations = require("PIL.ImageOps", "vision")
    with _opened(source, where) as image:
        return operations.exif_transpose(image)


def decode(source: Path | io.BytesIO, where: str) -> Any:
    """Read an upright Pillow image with values up to 255. Pillow itself would clip deeper grey."""
    with _opened(source, where) as image:
        tags = dict(getattr(image, "tag_v2", {}))
        if _SIGNED in tags.get(_SAMPLE_FORMAT, ()) or (image.mode == "I" and tags):
            raise ValueError("its pixels are signed or 32-bit integers, for which no value stands for white")
        image = require("PIL.ImageOps", "vision").exif_transpose(image)
        return _eight_bits(image, tags) if image.mode.startswith(("I", "F")) else image


def in_mode(image: Any, mode: str) -> Any:
    """Convert to "L", "RGB" or "RGBA". Unless the mode has an alpha channel, white shows through."""
    if not image.has_transparency_data:
        return image.convert("RGB").convert(mode)
    image, pillow = image.convert("RGBA"), require("PIL.Image", "vision")
    if mode == "RGBA":
        return image
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image).convert(mode)


def _eight_bits(image: Any, tags: dict[int, Any]) -> Any:
    """Scale grey of 12 or 16 bits, or of floats from 0 to 1."""
    pixels = np.asarray(image, np.float32)
    white = 1 if image.mode == "F" else 2 ** tags.get(_BITS, (16,))[0] - 1
    low, high = pixels.min(), pixels.max()
    if not (low >= -_ROUNDING and high <= white + _ROUNDING):
        raise ValueError(f"its pixels run from {low:g} to {high:g}, and not from 0 to {white}")
    grey = np.rint(pixels * (255 / white)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey = np.dstack([grey, np.where(pixels == image.info["transparency"], 0, 255).astype(np.uint8)])
    return require("PIL.Image", "vision").fromarray(grey)


@contextmanager
def _opened(source: Path | io.BytesIO, where: str) -> Iterator[Any]:
    pillow = require("PIL.Image", "vision")
    try:
        with pillow.open(source) as image:
            yield image
    except Exception as error:
        raise DataError(
            f"Cannot read the image in {where} ({brief(error)}). Save it as PNG or JPEG, or remove it."
        ) from error
