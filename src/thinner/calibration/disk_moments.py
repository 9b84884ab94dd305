"""Keeping a large model's moments on disk."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from rich.filesize import decimal

from thinner.calibration.moments import Moments
from thinner.core.errors import ThinnerError
from thinner.graph.layers import Layer


class DiskMoments(Mapping[Layer, Moments]):
    """Moments that are read back each time they are asked for. The file has no name, so none is left."""

    def __init__(self, size: int, device: torch.device) -> None:
        if size > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
            raise ThinnerError(
                f"Calibration needs about {decimal(size)} of disk for the layers' covariances, and {folder} "
                f"has {decimal(free)}. Set TMPDIR to a folder with more room."
            )
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[Layer, int] = {}
        self._device = device
        weakref.finalize(self, self._file.close)

    def update(self, moments: Mapping[Layer, Moments]) -> None:
        """Put more away."""
        for layer, found in moments.items():
            self._offsets[layer] = self._file.seek(0, 2)
            for tensor in (found.mean, found.inputs, found.gradients):
                np.save(self._file, tensor.cpu().numpy())

    def __getitem__(self, layer: Layer) -> Moments:
        self._file.seek(self._offsets[layer])
        return Moments(*(torch.from_numpy(np.load(self._file)).to(self._device) for _ in range(3)))

    def __contains__(self, layer: object) -> bool:
        return layer in self._offsets

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)
