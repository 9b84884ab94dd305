"""Open `hf:NAME_OR_DIR`, a transformers model with its tokenizer or processor. No remote code runs."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from thinner.core.errors import ThinnerError, brief, require
from thinner.sources.loaded import ImageTransform, LoadedModel
from thinner.sources.options import DataOptions

log = logging.getLogger(__name__)

_LOADS_CODE = re.compile(r"^_|auto_map|implementation|kernel_config|quantization_config|pretrained_backbone")
"""Keys of a config with which transformers would fetch code or weights. A saved folder never sets them."""
_NAMES_A_MODEL = ("architecture", "backbone")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token")
_TOKENIZER_SETTINGS = (*_SPECIAL_TOKENS, "model_input_names", "model_max_length", "chat_template")
_MEDIA = {"pixel_values": "images", "input_features": "audio", "input_values": "audio"}
"""What a model takes, by the name of its main input."""
_PROCESSORS = {
    "images": ("AutoImageProcessor", "image_processor_type", "ImageProcessingMixin"),
    "audio": ("AutoFeatureExtractor", "feature_extractor_type", "SequenceFeatureExtractor"),
}
"""The class that loads each kind of processor, the setting that names its class, and that one's base."""
_NEVER_READ = re.compile(r"masked_spec_embed$|^encoder\.pooler\.")
"""Weights that published checkpoints often lack, and on which no answer depends.

They are what speech models put in place of masked frames, and the pooler of an encoder that feeds a decoder.
"""


def open_hf(
    name: str, options: DataOptions, config: dict[str, Any], pretrained: bool, as_stored: bool = False
) -> LoadedModel:
    """Read the hub or a folder; or, given the `config` of an earlier call, build from that alone."""
    transformers = _transformers()
    if config:
        settings = _safe_config(config["model"])
        model_config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    else:
        name = str(Path(name).expanduser()) if name.startswith("~") else name
        model_config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    stored = model_config.dtype if isinstance(model_config.dtype, torch.dtype) else None
    dtype = "auto" if as_stored else torch.float32
    model = (
        _download(name, model_config, dtype)
        if pretrained
        else _architecture(model_config)(model_config).float()
    )
    described = _safe_config(json.loads(model_config.to_json_string(use_diff=False)))
    loaded = LoadedModel(model, options, {"model": described}, stored=stored)
    names = [str(label) for _, label in sorted((model_config.id2label or {}).items())]
    loaded.classes = () if all(label.startswith("LABEL_") for label in names) else names
    if model.can_generate():
        loaded.config["generation"] = _set_generation(model, name, config)
    _add_preprocessing(loaded, name, config)
    return loaded


def open_tokenizer(name: str) -> Any:
    """Load the tokenizer of a hub model or a folder."""
    tokenizers = _transformers().AutoTokenizer
    try:
        return tokenizers.from_pretrained(name.removeprefix("hf:"), trust_remote_code=False)
    except Exception as error:
        raise ThinnerError(
            f"The tokenizer of {name} cannot be loaded ({brief(error)}). Check the name and the connection."
        ) from error


def describe_tokenizer(tokenizer: Any) -> tuple[str, dict[str, Any]] | None:
    """Return the text of a tokenizer's `tokenizer.json` and its settings; None if it is Python code."""
    backend = getattr(tokenizer, "backend_tokenizer", None) or _ctc_tokenizer(tokenizer)
    if backend is None:
        return None
    return backend.to_str(), {key: getattr(tokenizer, key) for key in _TOKENIZER_SETTINGS}


def rebuild_tokenizer(text: str, settings: dict[str, Any]) -> Any:
    """Build a tokenizer from what `describe_tokenizer` returned."""
    backend = require("tokenizers", "text").Tokenizer.from_str(text)
    known = {key: settings[key] for key in _TOKENIZER_SETTINGS if key in settings}
    return _transformers().PreTrainedTokenizerFast(tokenizer_object=backend, **known)


def _ctc_tokenizer(tokenizer: Any) -> Any:
    """Build a fast tokenizer that decodes as a CTC model's does: letters, one of which means a space."""
    space = getattr(tokenizer, "word_delimiter_token", None)
    if not space:
        return None
    library, decoders = require("tokenizers", "text"), require("tokenizers.decoders", "text")
    backend = library.Tokenizer(library.models.WordLevel(tokenizer.get_vocab(), tokenizer.unk_token))
    backend.decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.Fuse()])
    backend.add_special_tokens([token for token in tokenizer.all_special_tokens if token != space])
    return backend


def _set_generation(model: Any, name: str, config: dict[str, Any]) -> dict[str, Any]:
    """Give the model the settings with which it generates, which its config lacks, and return them."""
    kind = _transformers().GenerationConfig
    if "generation" in config:
        model.generation_config = kind.from_dict(_safe_config(config["generation"]))
    elif not config:
        with suppress(OSError):
            model.generation_config = kind.from_pretrained(name)
    return _safe_config(json.loads(model.generation_config.to_json_string()))


def _add_preprocessing(loaded: LoadedModel, name: str, config: dict[str, Any]) -> None:
    model, kind = loaded.model, _MEDIA.get(str(loaded.model.main_input_name))
    if kind:
        loaded.processor = _processor(name, kind, config.get(kind))
        loaded.config[kind] = json.loads(loaded.processor.to_json_string())
    if kind == "images":
        loaded.transform = _transform(loaded.processor, loaded.options)
    transcribes = kind == "audio" and (hasattr(model, "generate") or type(model).__name__.endswith("ForCTC"))
    if (transcribes or model.main_input_name == "input_ids") and not config and _may_have_tokenizer(name):
        loaded.tokenizer = open_tokenizer(name)


def _transformers() -> ModuleType:
    transformers = require("transformers", "text")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _public_class(name: str, base: type) -> Any:
    found = getattr(_transformers(), name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ThinnerError(
            f"transformers has no {base.__name__} called {name!r}, and thinner runs no remote code. "
            "Upgrade transformers, or build the model in a file of your own and pass file.py:factory."
        )
    return found


def _architecture(config: Any) -> Any:
    transformers = _transformers()
    if not config.architectures:
        return transformers.MODEL_MAPPING[type(config)]
    return _public_class(config.architectures[0], transformers.PreTrainedModel)


def _download(name: str, config: Any, dtype: torch.dtype | str) -> Any:
    model, found = _architecture(config).from_pretrained(
        name, config=config, dtype=dtype, weights_only=True, output_loading_info=True
    )
    idle = {key for key in found["missing_keys"] if _NEVER_READ.search(key)}
    for key in idle:
        model.get_parameter(key).detach().zero_()
    if missing := sorted(set(found["missing_keys"]) - idle):
        raise ThinnerError(
            f"The checkpoint of {name} lacks {len(missing)} weights of {type(model).__name__}, such as "
            f"{missing[0]!r}. Correct `architectures` in its config.json, or pass file.py:factory."
        )
    # Published checkpoints often keep a pretraining head.
    if unused := sorted(key for key in found["unexpected_keys"] if not key.endswith("num_batches_tracked")):
        log.warning(
            f"{type(model).__name__} does not use {len(unused)} weights of {name}, such as {unused[0]!r}."
        )
    return model


def _safe_config(value: Any) -> Any:
    """Copy a config without the keys that would make transformers fetch code or weights."""
    if isinstance(value, list):
        return [_safe_config(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _safe_config(item)
        for key, item in value.items()
        if not _LOADS_CODE.search(key)
        and not (key in _NAMES_A_MODEL and isinstance(item, str) and re.search(r"[:/\\]|\.\.", item))
    }


def _may_have_tokenizer(name: str) -> bool:
    """Rule out a folder without a tokenizer, for which transformers would make up an empty one."""
    folder = Path(name)
    return not folder.is_dir() or any(
        re.match(r"tokenizer|vocab|.*\.model$", f.name) for f in folder.iterdir()
    )


def _processor(name: str, kind: str, settings: dict[str, Any] | None) -> Any:
    """Load the processor of "images" or "audio" from the hub or a folder, or build it from `settings`."""
    automatic, key, base = _PROCESSORS[kind]
    if settings is None:
        return getattr(_transformers(), automatic).from_pretrained(name, trust_remote_code=False)
    return _public_class(settings[key], getattr(_transformers(), base)).from_dict(_safe_config(settings))


def overrides_of(processor: Any, options: DataOptions) -> dict[str, Any]:
    """Return the keywords that tell an image processor what the options state."""
    stated = {"image_mean": options.mean, "image_std": options.std}
    overrides: dict[str, Any] = {
        k: value if len(value) > 1 else value[0] for k, value in stated.items() if value
    }
    if options.size:
        overrides["size"] = _edges(processor.to_dict().get("size") or {}, options.size)
    return overrides


def _transform(processor: Any, options: DataOptions) -> ImageTransform:
    overrides = overrides_of(processor, options)
    return lambda image: processor(image, return_tensors="pt", **overrides)["pixel_values"][0]


def _edges(own: dict[str, Any], size: tuple[int, ...]) -> dict[str, int]:
    """Turn `--size` into new bounds for a processor that keeps each image's proportions."""
    if not (own.get("shortest_edge") and own.get("longest_edge")):
        raise ThinnerError("This model takes its image size from its processor. Leave out --size.")
    longest = max(size) if len(size) > 1 else size[0] * own["longest_edge"] // own["shortest_edge"]
    return {"shortest_edge": min(size), "longest_edge": longest}
