"""Checkpoints in the format of `compressed-tensors`, which transformers and vLLM read."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from thinner.backends.backend import BACKENDS
from thinner.backends.language.base import WeightsBackend
from thinner.backends.language.families import HEAD, family_of, is_tied
from thinner.core.errors import ThinnerError
from thinner.core.files import publish
from thinner.nn.packed import Packed
from thinner.nn.weight_formats import BF16, F16, INTEGER_GROUPS, BlockFormat, FloatFormat

_FORMAT = "pack-quantized"
_ENTRY_BYTES, _CONFIG_BYTES = 160, 4096
"""At least the bytes that name one tensor in the header and the config, and those of the rest of it."""


class CompressedTensors(WeightsBackend):
    """Writes a folder with weights in groups of 4 or 8 bits. The embedding and the head keep 16."""

    name, file_name = "compressed-tensors", "model"
    command = ("vllm", "serve")
    formats = INTEGER_GROUPS
    packs_tables, fuses_readers = False, True

    def plain(self, model: Any) -> FloatFormat:
        return F16 if model.config.dtype == torch.float16 else BF16

    def check_model(self, model: nn.Module, tokenizer: Any) -> None:
        family = family_of(model)
        if not isinstance(
            model.get_submodule(next(family.layers(0, family.branches[0]))), nn.Linear | Packed
        ):
            raise ThinnerError(
                f"compressed-tensors packs only nn.Linear layers, which a {type(model).__name__} does not "
                "have. Use runtime='llama.cpp'."
            )

    def size(self, model: nn.Module, tokenizer: Any) -> int:
        tensors = sum(p.nbytes if p.dtype == torch.uint8 else 2 * p.numel() for p in model.parameters())
        with TemporaryDirectory() as folder:
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            texts = sum(file.stat().st_size for file in Path(folder).iterdir())
        return tensors + texts + 3 * _ENTRY_BYTES * len([*model.parameters()]) + _CONFIG_BYTES

    def write(self, model: Any, tokenizer: Any, path: Path, *, overwrite: bool = False) -> list[Path]:
        if path.suffix.lower() in (".gguf", ".onnx", ".xml", ".pt2", ".safetensors"):
            raise ThinnerError(f"This result is a folder for transformers. Name it {path.stem}.")
        dtype, config = self.plain(model).dtype, copy.deepcopy(model.config)
        config.dtype, config.tie_word_embeddings = dtype, is_tied(model)
        config.architectures, config.quantization_config = [type(model).__name__], _quantization_config(model)

        def write(draft: Path) -> None:
            save_file(dict(_tensors(model, dtype)), draft.with_name("model.safetensors"), {"format": "pt"})
            for part in (model.generation_config, tokenizer):
                if part is not None:
                    part.save_pretrained(draft.parent)
            draft.write_text(json.dumps(config.to_diff_dict(), default=str), encoding="utf-8")

        return publish(path / "config.json", write, overwrite)[0]


BACKENDS.add(CompressedTensors.name, CompressedTensors)


def _tensors(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in model.named_parameters():
        owner, values = model.get_submodule(layer := name.rpartition(".")[0]), parameter.detach()
        if not (isinstance(owner, Packed) and values.dtype == torch.uint8):
            yield name, values.to(dtype)
        elif isinstance(format := owner.format, FloatFormat):
            yield f"{layer}.weight", values.view(format.dtype)
        else:
            blocks = values.view(owner.rows, -1, format.block_bytes)
            yield (
                f"{layer}.weight_scale",
                blocks[..., :2].contiguous().flatten(1).view(format.dtype).to(dtype),
            )
            yield f"{layer}.weight_packed", blocks[..., 2:].contiguous().flatten(1).view(torch.int32)
            yield f"{layer}.weight_shape", torch.tensor([owner.rows, owner.columns])


def _quantization_config(model: nn.Module) -> dict[str, Any]:
    layers = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, Packed) and isinstance(format := module.format, BlockFormat):
            layers[len(format.levels).bit_length() - 1, format.group].append(name)
    weights = {"type": "int", "symmetric": True, "strategy": "group"}
    groups = {
        f"group_{number}": {"targets": names, "weights": weights | {"num_bits": bits, "group_size": group}}
        for number, ((bits, group), names) in enumerate(layers.items())
    }
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {name: group | {"format": _FORMAT} for name, group in groups.items()},
        "ignore": [HEAD],
    }
