"""A task's file: one safetensors file of data, with the task's description as JSON in its header.

`values` holds the task's floating-point tensors end to end, in the order of their names, and `bits` its
masks, eight to a byte. A header entry for each of them would outweigh the adapters of a small backbone.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from pydantic import PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from thinner.core.digests import digest_bytes, digest_tensors
from thinner.core.errors import ThinnerError, brief, first_problem
from thinner.graph.edits.base import Strict
from thinner.graph.saving.manifest import damaged

Packed: TypeAlias = dict[str, Tensor]

_KEY = "thinner task"


class TaskEntry(Strict):
    """The description of a task: all that its file holds but the tensors."""

    format: Literal[1] = 1
    name: str
    backbone: str
    """The digest of the backbone's weights."""
    head: str
    outputs: PositiveInt | None
    method: str
    options: dict[str, Any]


class _Header(Strict):
    task: TaskEntry
    layout: str
    """The digest of the tensors' names and shapes."""
    content: str
    """The digest of their values."""


def pack(tensors: Mapping[str, Tensor]) -> Packed:
    """Lay the tensors end to end, as `values` and `bits`."""
    values, masks = ([t.detach().cpu().flatten() for t in part] for part in _parts(tensors))
    bits = np.packbits(torch.cat([torch.zeros(0, dtype=torch.bool), *masks]).numpy())
    return {"values": torch.cat(values) if values else torch.zeros(0), "bits": torch.from_numpy(bits)}


@torch.no_grad()
def unpack(packed: Packed, tensors: Mapping[str, Tensor]) -> None:
    """Fill in tensors like those that were packed."""
    values, masks = _parts(tensors)
    bits = np.unpackbits(packed["bits"].numpy(), count=sum(mask.numel() for mask in masks))
    for part, flat in ((values, packed["values"]), (masks, torch.from_numpy(bits))):
        for tensor, piece in zip(part, flat.split([tensor.numel() for tensor in part]), strict=False):
            tensor.copy_(piece.view(tensor.shape))


def encode(entry: TaskEntry, tensors: Mapping[str, Tensor]) -> bytes:
    """Return the content of a task's file."""
    packed = pack(tensors)
    header = _Header(task=entry, layout=_layout(tensors), content=digest_tensors(packed.values()))
    return save(packed, {_KEY: header.model_dump_json()})


class TaskFile:
    """A task's file that has been read and checked against its digests."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ThinnerError(f"There is no file {path}. Name one that Tasks.save wrote.")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if _KEY not in metadata:
                    raise ThinnerError(f"{path} holds no task. Name a file that Tasks.save wrote.")
                header = _Header.model_validate_json(metadata[_KEY])
                self.packed = {name: file.get_tensor(name) for name in ("values", "bits")}
        except ValidationError as error:
            raise damaged(path, f"{first_problem(error)}, or it is from a newer thinner") from error
        except (OSError, SafetensorError) as error:
            raise damaged(path, brief(error)) from error
        values, bits = self.packed.values()
        is_flat = (values.ndim, bits.ndim, bits.dtype) == (1, 1, torch.uint8)
        if not is_flat or digest_tensors([values, bits]) != header.content:
            raise damaged(path, "its values have changed")
        self.path, self.entry, self.layout = path, header.task, header.layout

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Put the values into the tensors of a network that was built from `entry`."""
        values, masks = (sum(tensor.numel() for tensor in part) for part in _parts(tensors))
        lengths = [len(flat) for flat in self.packed.values()]
        if _layout(tensors) != self.layout or lengths != [values, -(-masks // 8)]:
            raise damaged(self.path, "its tensors are not those that its description builds")
        unpack(self.packed, tensors)


def _parts(tensors: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return (
        [tensor for tensor in tensors.values() if tensor.dtype != torch.bool],
        [tensor for tensor in tensors.values() if tensor.dtype == torch.bool],
    )


def _layout(tensors: Mapping[str, Tensor]) -> str:
    return digest_bytes(repr([(name, *tensor.shape) for name, tensor in tensors.items()]), 64)
