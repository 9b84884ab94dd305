"""What the readers of text share: the tokenizer, the model's positions, and its arguments."""

import inspect
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from thinner.core.batches import IGNORED, MASK
from thinner.core.errors import DataError
from thinner.sources.loaded import LoadedModel

PADDED: dict[str, Any] = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
"""How a tokenizer makes a batch."""
_MOST_TOKENS = 2**20


def tokenizer_of(loaded: LoadedModel) -> Any:
    """Return a copy of the model's tokenizer that is able to pad.

    A tokenizer keeps the truncation and padding of its last call, and would be saved with them.
    """
    tokenizer = deepcopy(loaded.tokenizer)
    if loaded.takes_audio:
        raise DataError("The data holds text, but the model takes sound. Pass a folder of recordings.")
    if tokenizer is None:
        raise DataError("The data holds text, but the model has no tokenizer. Name one with --tokenizer.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def max_tokens(loaded: LoadedModel, default: int = _MOST_TOKENS) -> int:
    """Return the most tokens in a sample: as stated, else `default` or what the model is made for.

    The tokenizer's length is only that of training. A model with relative positions takes more.
    """
    most = min(_positions(loaded.model), _MOST_TOKENS)
    if (loaded.options.max_length or 0) > most:
        raise DataError(f"The model takes at most {most} tokens. Pass a smaller --max-length.")
    trained = getattr(loaded.tokenizer, "model_max_length", 0) or most
    return loaded.options.max_length or min(default, most, trained)


def _positions(model: nn.Module) -> int:
    """Count the positions that the config gives the model, less those that its table keeps for padding."""
    config = getattr(model, "config", None)
    stated = (
        getattr(part, name, None)
        for part in (config, getattr(config, "encoder", None), getattr(config, "text_config", None))
        for name in ("max_encoder_position_embeddings", "max_position_embeddings")
    )
    positions = next((count for count in stated if count and count > 0), _MOST_TOKENS)
    tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
    padding = next((getattr(table, "padding_idx", None) for table in tables), None)
    return positions if padding is None else positions - padding - 1


def arguments_for(model: nn.Module, tokens: Any) -> dict[str, Any]:
    """Keep those of a tokenizer's outputs that `forward` takes."""
    parameters = inspect.signature(model.forward).parameters
    first = "input_ids" if "input_ids" in parameters else next(iter(parameters))
    return {first: tokens["input_ids"]} | {key: value for key, value in tokens.items() if key in parameters}


def as_labels(tokens: Any) -> Tensor:
    """Turn a tokenizer's output into the tokens to predict, with padding ignored."""
    return tokens["input_ids"].masked_fill(tokens[MASK] == 0, IGNORED)
