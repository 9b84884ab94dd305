"""Read weights from safetensors files, sharded or not, and from PyTorch state dicts. No code is unpickled."""

import json
import pickle
from argparse import Namespace
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from thinner.core.errors import ThinnerError, brief
from thinner.core.torch_private import COMPILED_CHILD
from thinner.core.weights import Ties

_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
"""Where training scripts put the state dict, in order of preference."""
_FILE_PATTERNS = "*.safetensors.index.json *.safetensors *.index.json pytorch_model.bin *.pt *.pth *.bin"
"""What to read in a folder, in order of preference. A Trainer leaves optimizer.pt beside its .bin file."""
_WRAPPERS = ("module", COMPILED_CHILD)


def load_weights(model: nn.Module, path: Path) -> None:
    """Fill `model`, in its own precision, from a checkpoint that must match it key for key."""
    state = _rename(read_checkpoint(path), model.state_dict().keys())
    problems = _mismatches(model, state)
    if problems:
        raise ThinnerError(
            f"{path} does not fit the model: {'; '.join(problems)}. Name the architecture that it was "
            "saved from. For a timm or torchvision model with another number of classes, add --classes N."
        )
    model.load_state_dict(state, strict=False)


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a checkpoint file, an index of shards, or a folder that holds either."""
    if not path.exists():
        raise ThinnerError(f"There is no checkpoint {path}. Check the path given to --weights.")
    state: dict[str, Tensor] = {}
    for file in _shards(path):
        shard = _state_dict(_read(file), file)
        if state.keys() & shard.keys():
            raise ThinnerError(f"{path} holds several checkpoints. Name one file with --weights.")
        state |= shard
    return state


def _shards(path: Path) -> list[Path]:
    if path.is_dir():
        for pattern in _FILE_PATTERNS.split():
            if found := sorted(path.glob(pattern)):
                return [shard for file in found for shard in _shards(file)]
        raise ThinnerError(f"{path} holds no checkpoint. Name a .safetensors, .pt or .pth file.")
    if path.suffix.lower() != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.with_name(name) for name in sorted(names)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ThinnerError(
            f"{path} is not an index of shards that lie beside it ({brief(error)})."
        ) from error


def _read(file: Path) -> Any:
    try:
        if file.suffix.lower() == ".safetensors":
            return load_file(file)
        with torch.serialization.safe_globals([Namespace]):  # scripts often save their arguments
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ThinnerError(
            f"{file} is not a plain state dict, and loading other Python objects could run code. "
            "Where you trust it, load it yourself and write it with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:
        raise ThinnerError(f"{file} cannot be read ({brief(error)}). Is the file complete?") from error


def _state_dict(content: Any, file: Path) -> dict[str, Tensor]:
    if _is_state_dict(content):
        return dict(content)
    entries = content if isinstance(content, Mapping) else {}
    keys = [key for key, value in entries.items() if _is_state_dict(value)]
    chosen = [key for key in _KEYS if key in keys][:1] or keys
    if len(chosen) != 1:
        found = f"several state dicts, under {keys}" if keys else "no state dict"
        raise ThinnerError(f"{file} holds {found}. Save the model's own under the key 'state_dict'.")
    return dict(entries[chosen[0]])


def _is_state_dict(value: Any) -> bool:
    items = value.items() if isinstance(value, Mapping) else ()
    return bool(items) and all(isinstance(key, str) and isinstance(item, Tensor) for key, item in items)


def _rename(state: dict[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    """Drop what DataParallel and `torch.compile` add to keys, and a training wrapper's `model.`."""

    def bare(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in _WRAPPERS)

    names = {f"{prefix}{bare(key)}": key for prefix in ("model.", "") for key in wanted}
    return {key if key in wanted else names.get(bare(key), key): value for key, value in state.items()}


def _mismatches(model: nn.Module, state: dict[str, Tensor]) -> list[str]:
    own, filled = model.state_dict(), set(state)
    for places in Ties(model).places.values():  # one name of a tied weight is enough
        if any(place.name in state for place in places):
            filled.update(place.name for place in places)
    absent = [key for key in own if key not in filled]
    kinds = {
        "missing": [key for key in absent if not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [
            f"{key} is {list(value.shape)}, not {list(own[key].shape)}"
            for key, value in state.items()
            if key in own and not nn.parameter.is_lazy(own[key]) and value.shape != own[key].shape
        ],
    }
    return [f"{len(keys)} {kind} ({', '.join(keys[:3])})" for kind, keys in kinds.items() if keys]
