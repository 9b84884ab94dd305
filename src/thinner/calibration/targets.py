"""Giving a decoder something to read, where the data has only the encoder's input."""

from typing import Any

import torch
from torch import nn

from thinner.core.batches import MASK, Batch
from thinner.core.errors import DataError, brief
from thinner.core.state import device_of, evaluating

TOKENS = "decoder_input_ids"
_LONGEST = 64


def generates(model: nn.Module) -> bool:
    """Whether it is an encoder-decoder that can write its own targets."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) and hasattr(model, "generate")


def lacks_targets(model: nn.Module, batch: Batch) -> bool:
    """Whether such a model is given nothing for its decoder."""
    return generates(model) and not batch.args[1:] and not {TOKENS, "labels"} & batch.kwargs.keys()


def completed(model: nn.Module, batch: Batch) -> Batch:
    """The batch, with the model's answer if it lacks targets."""
    return answered(model, batch.to(device_of(model))) if lacks_targets(model, batch) else batch


def start_token(model: nn.Module) -> int | None:
    """The token with which a decoder begins, looked up as `generate` does."""
    config = getattr(model, "config", None)
    if not getattr(config, "is_encoder_decoder", False):
        return None
    places = (getattr(model, "generation_config", None), config, getattr(config, "decoder", None))
    names = ("decoder_start_token_id", "bos_token_id")
    tokens = (getattr(place, name, None) for name in names for place in places)
    return next((token for token in tokens if token is not None), None)


def started(model: Any, batch: Batch) -> Batch:
    """With only the first token, which costs nothing and lets the model run."""
    if not lacks_targets(model, batch):
        return batch
    if (token := start_token(model)) is None:
        raise DataError(
            "The data has no targets, and the model names no token for its decoder to begin with. "
            "Add labels, or set decoder_start_token_id in its generation_config."
        )
    first = batch.tensors[0].new_full((batch.size, 1), token, dtype=torch.long)
    return Batch(batch.args, batch.kwargs | {TOKENS: first}, batch.labels)


def answered(model: Any, batch: Batch) -> Batch:
    """With the model's own greedy answer, from its first token to its end, in place of any tokens."""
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
