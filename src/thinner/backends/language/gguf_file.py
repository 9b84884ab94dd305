"""A model with packed weights as a GGUF file."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinner.backends.language.families import HEAD, family_of, head_width, is_tied
from thinner.backends.language.gguf_tokenizer import Vocabulary
from thinner.core.errors import ThinnerError, require
from thinner.graph.saving.paths import short_path
from thinner.nn import Bypass
from thinner.nn.packed import Packed

_INTERLEAVED = ("attn_q", "attn_k")
_ROTATIONS = ("default", "linear", "llama3")
"""The kinds of rotary positions that only change each frequency, which the llama architecture can state."""


class _Entry(NamedTuple):
    name: str
    values: Tensor
    format: str


def check_settings(model: Any) -> None:
    """Refuse a model that computes something else than llama.cpp would from its file."""
    family, config = family_of(model), model.config
    found = {name: getattr(config, name) for name in family.settings} | {"rope_type": _rotation(config)}
    allowed = family.settings | {"rope_type": _ROTATIONS if family.architecture == "llama" else ("default",)}
    if family.architecture == "qwen2":
        found["head_dim"] = head_width(config)
        allowed["head_dim"] = (config.hidden_size // config.num_attention_heads,)
    for name, value in found.items():
        if value not in allowed[name]:
            raise ThinnerError(
                f"A GGUF file of this family cannot state {name}={value!r}, so llama.cpp would compute "
                f"another model. It takes {allowed[name][0]!r}. Use runtime='compressed-tensors'."
            )


def write_gguf(model: Any, vocabulary: Vocabulary | None, path: Path, *, weights: bool = True) -> None:
    """Write the file. Without `weights` it has its full size, and holes that read as zeros in their place."""
    gguf, family = require("gguf", "gguf"), family_of(model)
    writer, entries = gguf.GGUFWriter(path, family.architecture), list(_entries(model))
    try:
        _describe(writer, model, entries)
        tokens = model.get_submodule(family.table).tokens
        if vocabulary:
            vocabulary.add_to(writer, None if tokens is None else tokens.tolist())
        else:
            writer.add_tokenizer_model("none")
        for name, values, format in entries:
            dtype = np.dtype(np.float32 if format == "F32" else np.uint8)
            writer.add_tensor_info(
                name, values.shape, dtype, values.nbytes, gguf.GGMLQuantizationType[format]
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, values, _ in entries if weights else ():
            if family.architecture == "llama" and name.split(".")[-2] in _INTERLEAVED:
                values = _in_pairs(values, head_width(model.config))
            writer.write_tensor_data(values.detach().cpu().numpy())
    finally:
        writer.close()
    if not weights:
        sizes = path.stat().st_size, *(entry.values.nbytes for entry in entries)
        os.truncate(path, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))


def _entries(model: Any) -> Iterator[_Entry]:
    """Yield the tensors under llama.cpp's names, with the blocks that are left numbered anew."""
    gguf, family, config = require("gguf", "gguf"), family_of(model), model.config
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    names, blocks = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), _blocks(model)
    modules = [(name, m) for name, m in model.named_modules() if not name.startswith(family.blocks)]
    for index, block in enumerate(blocks):
        modules += block.named_modules(prefix=f"{family.blocks}.{index}")
    for name, module in modules:
        for key, values in () if name == HEAD and is_tied(model) else module.named_parameters(recurse=False):
            if isinstance(module, Packed) and values is module.blocks:
                yield _Entry(f"{names[name]}.weight", values, module.format_name)
            else:
                yield _Entry(f"{names[name]}.{key}", values.float(), "F32")
    if _rotation(config) != "default":
        powers = torch.arange(0, head_width(config), 2) / head_width(config)
        usual = config.rope_parameters["rope_theta"] ** -powers
        yield _Entry("rope_freqs.weight", usual / model.base_model.rotary_emb.inv_freq.float().cpu(), "F32")


def _describe(writer: Any, model: Any, entries: list[_Entry]) -> None:
    """State the architecture. The widths are read from the layers, since they may have been cut."""
    gguf, family, config, blocks = require("gguf", "gguf"), family_of(model), model.config, _blocks(model)
    attention, feed_forward = (
        blocks[0].get_submodule(f"{b.body}.{b.writer}").columns for b in family.branches
    )
    width, window = head_width(config), getattr(config, "sliding_window", None)
    sharing = config.num_attention_heads // getattr(config, "num_key_value_heads", config.num_attention_heads)
    writer.add_name(Path(short_path(model.name_or_path)).name or config.model_type)
    writer.add_vocab_size(model.get_submodule(family.table).rows)
    writer.add_context_length(min(filter(None, (config.max_position_embeddings, window))))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(len(blocks))
    writer.add_feed_forward_length(feed_forward)
    writer.add_head_count(attention // width)
    writer.add_head_count_kv(attention // width // sharing)
    if family.architecture == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
            add(width)
    sizes = Counter[str]()
    for entry in entries:
        sizes[entry.format] += entry.values.nbytes * (entry.format != "F32")
    kinds, commonest = gguf.LlamaFileType.__members__, f"MOSTLY_{sizes.most_common(1)[0][0]}"
    writer.add_file_type(kinds.get(commonest) or kinds[f"{commonest}_M"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _blocks(model: Any) -> list[Any]:
    return [block for block in model.get_submodule(family_of(model).blocks) if not isinstance(block, Bypass)]


def _rotation(config: Any) -> str:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")


def _in_pairs(rows: Tensor, width: int) -> Tensor:
    """Put side by side the two rows that are rotated together, which transformers keeps half a head apart."""
    return rows.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
