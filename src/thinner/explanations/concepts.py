"""A folder of images with a mask for each concept that they show.

FOLDER/images/NAME.jpg
FOLDER/masks/CONCEPT/NAME.png    not black where the concept is; without a file, the image lacks it
"""

import os
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinner.core.errors import DataError, require, suggest
from thinner.core.image_io import IMAGE_SUFFIXES, decode, in_mode, upright, upright_size

_LAYOUT = "It must hold images/NAME.png, and masks/CONCEPT/NAME.png for each concept that an image shows."
_LOSSY = (".jpg", ".jpeg", ".jfif", ".webp", ".avif")
"""These formats blur a mask's edges, so such a mask counts from half of its brightest value."""


class Concepts:
    """A checked folder of images and concept masks, as `netdissect` reads it.

    Args:
        folder: Holds images/NAME.png, and masks/CONCEPT/NAME.png for each concept that an image shows.
        transform: Makes the model's input of a Pillow image. Masks go through it too, so that they are scaled
            and cropped as their images are.
        mode: The Pillow mode in which `transform` gets each image.
    """

    def __init__(
        self, folder: str | os.PathLike[str], transform: Callable[[Any], Tensor], mode: str = "RGB"
    ) -> None:
        self.transform, self.mode = transform, mode
        images, inside = _pictures(Path(folder, "images")), _visible(Path(folder, "masks"))
        self._masks = {place.name: found for place in inside if (found := _pictures(place))}
        if not images or not self._masks:
            raise DataError(f"{folder} has no {'masks' if images else 'images'}. {_LAYOUT}")
        self.names, self.files = list(self._masks), list(images.values())
        sizes = {stem: upright_size(file, str(file)) for stem, file in images.items()}
        for stem, file in (item for found in self._masks.values() for item in found.items()):
            if stem not in images:
                raise DataError(f"The mask {file} has no image of its name.{suggest(stem, images)}")
            if (size := upright_size(file, str(file))) != sizes[stem]:
                raise DataError(
                    f"The mask {file} is {size[0]}x{size[1]}, but its image is "
                    f"{sizes[stem][0]}x{sizes[stem][1]} when upright. Save each mask at its image's size."
                )
        first = self.image(0)
        if not isinstance(first, Tensor) or not torch.equal(first, self.image(0)):
            raise DataError("transform must make a tensor of an image, and the same one each time.")

    def __len__(self) -> int:
        return len(self.files)

    def image(self, index: int) -> Tensor:
        """Return one image, as the model takes it."""
        file = self.files[index]
        return self.transform(in_mode(decode(file, str(file)), self.mode))

    def masks(self, index: int) -> dict[int, Tensor]:
        """Map the number of each concept in an image to where it is in the model's input."""
        name, concepts = _name(self.files[index]), enumerate(self._masks.values())
        found = {concept: _read_mask(files[name]) for concept, files in concepts if name in files}
        if not found:
            return {}
        blank = np.zeros_like(next(iter(found.values())))
        absent, present = self._as_input(blank), self._as_input(~blank)
        moved = {concept: self._as_input(mask) for concept, mask in found.items()}
        return {concept: (mask - present).abs() < (mask - absent).abs() for concept, mask in moved.items()}

    def _as_input(self, mask: np.ndarray) -> Tensor:
        return self.transform(require("PIL.Image", "vision").fromarray(mask).convert(self.mode))[0].float()


def _read_mask(file: Path) -> np.ndarray:
    """Return True where a mask is not transparent or, if it is opaque throughout, not black."""
    mask = upright(file, str(file))
    if mask.has_transparency_data and not (shown := np.array(mask.convert("RGBA"))[..., 3] > 0).all():
        return shown
    has_colours = mask.mode == "P" or len(mask.getbands()) > 1
    values = np.atleast_3d(np.array(mask.convert("RGB") if has_colours else mask)).max(2)
    if mask.mode == "P" and values.all():  # a palette without black only numbers the regions
        return np.array(mask) > 0
    return values > (values.max() // 2 if file.suffix.lower() in _LOSSY else 0)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if not path.name.startswith("."))


def _pictures(folder: Path) -> dict[str, Path]:
    """Return a folder's image files by their names."""
    found: dict[str, Path] = {}
    for file in _visible(folder):
        if file.suffix.lower() in IMAGE_SUFFIXES.split() and found.setdefault(_name(file), file) != file:
            raise DataError(f"{found[_name(file)]} and {file.name} have one name. Remove or rename one.")
    return found


def _name(file: Path) -> str:
    """Return a file's name without its extension, and compose the accents that macOS decomposes."""
    return unicodedata.normalize("NFC", file.stem)
