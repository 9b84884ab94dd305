"""Reading a layer's units as maps over the image."""

from contextlib import suppress
from math import isqrt
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, suggest
from thinner.core.nests import walk
from thinner.explanations.classifier import rows_for
from thinner.graph import record
from thinner.graph.features import feature_of, is_activation

_MOST_EXTRA_TOKENS = 8


def map_layers(model: nn.Module, image: Tensor) -> dict[str, int]:
    """Find the modules whose output is a map over the image, with the number of ops run when each ends."""
    trace = record(model, Batch((image[None],)))
    ends = {}
    for call in trace.calls:
        value = feature_of(call)
        if not (call.module and not call.index and value and is_activation(value) and value.shape[0] == 1):
            continue
        if as_maps(torch.empty(value.shape, device="meta"), image) is not None:
            ends[call.module] = call.stop
    return ends


def choose_layer(model: nn.Module, image: Tensor, layer: str | None) -> str:
    """Check that the named module's output is a map over the image, or choose the last such module."""
    ends = map_layers(model, image)
    if layer is None and ends:
        return max(ends, key=ends.__getitem__)
    if layer is None or layer not in ends:
        which = "No module returns a" if layer is None else f"{layer!r} is no module that returns a"
        raise ThinnerError(
            f"{which} map of features, so there are no units to show.{suggest(layer or '', ends)}"
        )
    return layer


def check_unit(unit: int, count: int, layer: str) -> None:
    """Refuse a unit that a layer does not have."""
    if not isinstance(unit, Integral) or not 0 <= int(unit) < count:
        raise ThinnerError(f"The unit {unit!r} is out of range: {layer!r} has 0 to {count - 1}.")


def as_maps(features: Tensor, image: Tensor) -> Tensor | None:
    """View features as (images, units, height, width), from either layout or from patches' tokens."""
    height, width = image.shape[-2:]
    layouts = [features, features.movedim(-1, 1)] if features.ndim == 4 else []
    if features.ndim == 3:
        rows = isqrt(features.shape[1] * height // width)
        columns = rows * width // height
        if 0 < rows * columns >= features.shape[1] - _MOST_EXTRA_TOKENS:
            layouts = [features[:, -rows * columns :].mT.unflatten(2, (rows, columns))]

    def skew(maps: Tensor) -> float:
        """Return by how many positions the maps' sides are out of the image's proportion."""
        return abs(maps.shape[2] * width - maps.shape[3] * height) / max(height, width)

    maps = min(layouts, key=skew, default=None)
    return maps if maps is not None and skew(maps) < 1 and maps.shape[2] * maps.shape[3] > 1 else None


class _StopForward(Exception):
    """The rest of the model need not run."""


def unit_maps(model: nn.Module, layer: str, images: Tensor) -> Tensor:
    """Return the output of a module that `choose_layer` accepted, as (images, units, height, width)."""
    found: list[Any] = []

    def take(module: nn.Module, args: Any, output: Any) -> None:
        found.append(as_maps(next(t for _, t in walk(output) if t.is_floating_point()), images))
        raise _StopForward

    with model.get_submodule(layer).register_forward_hook(take):
        for part in images.split(rows_for(images[0])):
            with suppress(_StopForward):
                model(part.clone())
    return torch.cat(found).to(torch.promote_types(images.dtype, torch.float32))


def enlarged(maps: Tensor, image: Tensor) -> Tensor:
    """Resize maps (n, height, width) to the image's size."""
    return F.interpolate(maps[None], image.shape[-2:], mode="bilinear")[0]
