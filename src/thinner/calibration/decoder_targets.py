"""Giving the decoder of an encoder-decoder model tokens to read, where the data has only the input."""

from typing import Any

import torch
from torch import nn

from thinner.core.batches import MASK, Batch
from thinner.core.errors import DataError, brief
from thinner.core.state import evaluating
from thinner.core.weights import device_of

TOKENS = "decoder_input_ids"
_LONGEST = 64


def generates(model: nn.Module) -> bool:
    """Return whether the model is an encoder-decoder that can write its own targets."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) and hasattr(model, "generate")


def lacks_targets(model: nn.Module, batch: Batch) -> bool:
    """Return whether the model is an encoder-decoder and the batch holds nothing for its decoder."""
    return generates(model) and len(batch.args) < 2 and not {TOKENS, "labels"} & batch.kwargs.keys()


def with_targets(model: nn.Module, batch: Batch) -> Batch:
    """Return the batch as it is or, if it lacks targets, with those that the model generates."""
    return with_generated_targets(model, batch.to(device_of(model))) if lacks_targets(model, batch) else batch


def start_token(model: nn.Module) -> int | None:
    """Return the token with which a decoder begins, looked up as `generate` does."""
    config = getattr(model, "config", None)
    if not getattr(config, "is_encoder_decoder", False):
        return None
    places = (getattr(model, "generation_config", None), config, getattr(config, "decoder", None))
    names = ("decoder_start_token_id", "bos_token_id")
    tokens = (getattr(place, name, None) for name in names for place in places)
    return next((token for token in tokens if token is not None), None)


def with_start_token(model: Any, batch: Batch) -> Batch:
    """Give a batch that lacks targets just the first token, which costs nothing and lets the model run."""
    if not lacks_targets(model, batch):
        return batch
    if (token := start_token(model)) is None:
        raise DataError(
            "The data has no targets, and the model names no token for its decoder to begin with. "
            "Add labels, or set decoder_start_token_id in its generation_config."
        )
    first = batch.tensors[0].new_full((batch.size, 1), token, dtype=torch.long)
    return Batch(batch.args, batch.kwargs | {TOKENS: first}, batch.labels)


def with_generated_targets(model: Any, batch: Batch) -> Batch:
    """Return the batch with the model's own greedy answer as the decoder's input."""
    decoder = getattr(model.config, "decoder", model.config)
    positions = getattr(decoder, "max_position_embeddings", None) or _LONGEST + 1
    try:
        with evaluating(model):
            tokens = batch.answer(model, min(_LONGEST, positions - 1), return_dict_in_generate=True)
    except Exception as error:
        raise DataError(
            f"The data has no targets, and the model fails to generate them ({brief(error)}). Add labels."
        ) from error
    end = model.generation_config.eos_token_id
    ends = torch.as_tensor([] if end is None else end, device=tokens.device)
    ended = torch.isin(tokens, ends).index_fill_(1, tokens.new_zeros(1), False).cumsum(1) > 0
    length = max(2, int((~ended).sum(1).max()))
    targets = {TOKENS: tokens[:, :length], f"decoder_{MASK}": (~ended[:, :length]).long()}
    return Batch(batch.args, batch.kwargs | targets)
