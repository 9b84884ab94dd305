"""Tokenize text: the rows of a table, sources with their targets, conversations, and running text."""

import inspect
import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinner.calibration.decoder_targets import start_token
from thinner.core.batches import IGNORED, MASK, Batch
from thinner.core.errors import DataError, brief, require
from thinner.core.progress import track
from thinner.sources.files import DataFiles, read_lines
from thinner.sources.loaded import LoadedModel, Samples
from thinner.sources.parquet import ParquetTable

log = logging.getLogger(__name__)

WINDOW, ROW = 256, 512
"""Tokens in a window of running text, and the most in a row, unless the options say otherwise."""
_BLOCK = 2**19
"""Running text is tokenized in blocks of up to this many characters, which end with a line or a word."""
_CAUSAL_BATCH = 4
SEGMENTS = "token_type_ids"
_MAX_SPECIAL_TOKENS = 8
"""A text has at most so many more tokens than bytes."""
PADDED: dict[str, Any] = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
"""How a tokenizer makes a batch."""
_MOST_TOKENS = 2**20


def table_texts(table: ParquetTable, loaded: LoadedModel) -> Samples:
    """Read one sample a row, padded to the longest of its batch. A language model's labels are its text."""
    tokenizer, length, causal = tokenizer_of(loaded), max_tokens(loaded, ROW), is_causal(loaded.model)
    prefix = loaded.options.prefix or ""

    def read(numbers: list[int]) -> Batch:
        rows = table.rows(numbers)
        for number, row in zip(numbers, rows, strict=True):
            if not all(isinstance(cell, str) for cell in row):
                raise DataError(f"There is no text in {table.where(number)}. Fill in or remove that row.")
        texts, *pairs = map(list, zip(*rows, strict=True))
        tokens = tokenizer([prefix + t for t in texts], *pairs, truncation=True, max_length=length, **PADDED)
        if tokens["input_ids"].shape[1] == length and not loaded.options.max_length:
            log.warning(f"Texts are cut off after {length} tokens.")
        return Batch((), _arguments(loaded.model, tokens), as_labels(tokens) if causal else None)

    if causal:
        return Samples(len(table), read, batch_size=_CAUSAL_BATCH)
    return Samples(len(table), read, table.labels, table.label_names)


def text_windows(files: DataFiles, loaded: LoadedModel) -> Samples:
    """Cut text into consecutive windows of equal length, each its own labels, and drop the remainder."""
    tokenizer, length = tokenizer_of(loaded), max_tokens(loaded, WINDOW)
    start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    with tempfile.TemporaryFile() as scratch:
        for block in _blocks(files, loaded.options.encoding):
            scratch.write(np.array(tokenizer(block, add_special_tokens=False)["input_ids"], np.int32).data)
        if scratch.tell() < 2 * np.int32().nbytes:
            raise DataError(f"{files.root} holds no text to predict. Pass a longer file.")
        scratch.flush()
        tokens = np.memmap(scratch, np.int32, "r")
    step = min(length - len(start), len(tokens))

    def read(numbers: list[int]) -> Batch:
        ids = torch.tensor([start + tokens[n * step : (n + 1) * step].tolist() for n in numbers])
        return Batch((), _arguments(loaded.model, {"input_ids": ids, MASK: torch.ones_like(ids)}), ids)

    return Samples(len(tokens) // step, read, running_text=True, batch_size=_CAUSAL_BATCH)


def example_text(loaded: LoadedModel) -> Batch:
    """Make one sequence of arbitrary tokens, for looking at a model without data."""
    ids = torch.arange(max_tokens(loaded, 128))[None] % 4 + 4  # the lowest ids tend to be special
    if loaded.tokenizer is not None and loaded.tokenizer.eos_token_id is not None:
        ids[0, -1] = loaded.tokenizer.eos_token_id  # some classifiers read their answer there
    tokens = {"input_ids": ids, MASK: torch.ones_like(ids)}
    if SEGMENTS in getattr(loaded.tokenizer, "model_input_names", ()):
        tokens[SEGMENTS] = torch.zeros_like(ids)  # an export without them misreads pairs
    return Batch((), _arguments(loaded.model, tokens))


def is_causal(model: nn.Module) -> bool:
    """Tell whether this is a transformers model that predicts each next token."""
    if not hasattr(model, "can_generate") or getattr(model.config, "is_encoder_decoder", False):
        return False
    names = require("transformers.models.auto.modeling_auto", "text").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return any(kind.__name__ in names.values() for kind in type(model).__mro__)


def _arguments(model: nn.Module, tokens: Any) -> dict[str, Any]:
    """Make the arguments of `forward`. A decoder that needs input, and has no targets, gets the same text."""
    arguments, parameters = arguments_for(model, tokens), inspect.signature(model.forward).parameters
    start = start_token(model)
    if "decoder_input_ids" in parameters and start is not None:
        arguments["decoder_input_ids"] = nn.functional.pad(tokens["input_ids"][:, :-1], (1, 0), value=start)
    return arguments


def _blocks(files: DataFiles, encoding: str | None) -> Iterator[str]:
    piece = re.compile(rf".{{1,{_BLOCK}}}(?:\Z|(?= ))|.{{1,{_BLOCK}}}", re.DOTALL)
    lines = chain.from_iterable(read_lines(file, encoding, divide=True) for file in files.paths)
    block: list[str] = []
    size = 0
    for part in chain.from_iterable(map(piece.findall, lines)):
        if size + len(part) > _BLOCK:
            yield "".join(block)
            block, size = [], 0
        block.append(part)
        size += len(part)
    yield "".join(block)


def table_pairs(table: ParquetTable, loaded: LoadedModel) -> Samples:
    """Read a source for the encoder and, if the table has any, a target for the decoder."""
    tokenizer, prefix = tokenizer_of(loaded), loaded.options.prefix or ""
    settings = PADDED | {"truncation": True, "max_length": max_tokens(loaded)}
    has_targets = len(table.inputs) > 1 or any(table.labels)

    def pair(number: int, row: tuple[Any, ...]) -> list[str]:
        texts = [*row, table.labels[number]][:2] if has_targets else [row[0]]
        if not all(isinstance(text, str) and text for text in texts):
            raise DataError(
                f"A source or a target is missing in {table.where(number)}. Fill in or remove it."
            )
        return [prefix + texts[0], *texts[1:]]

    def read(numbers: list[int]) -> Batch:
        sources, *targets = map(list, zip(*map(pair, numbers, table.rows(numbers)), strict=True))
        arguments = arguments_for(loaded.model, tokenizer(sources, **settings))
        if not targets:
            return Batch((), arguments)
        labels = as_labels(tokenizer(text_target=targets[0], **settings))
        return Batch((), arguments | {"labels": labels}, labels)

    if not has_targets:
        log.info("The data has no column called target, so the model's own answers stand in.")
    _check_lengths(table, loaded, tokenizer, pair, special=True)
    return Samples(len(table), read, batch_size=8)


def table_chats(table: ParquetTable, loaded: LoadedModel) -> Samples:
    """Read conversations, written out by the model's own chat template. Their tokens are the labels."""
    tokenizer = tokenizer_of(loaded)
    if not tokenizer.chat_template:
        raise DataError(
            "The data holds conversations, but the model has no chat template to write them out with. Pass "
            "plain text, the model's instruction-tuned variant, or a --tokenizer that has its template."
        )
    settings = PADDED | {"truncation": True, "max_length": max_tokens(loaded), "add_special_tokens": False}

    def written(number: int, row: tuple[Any, ...]) -> list[str]:
        try:
            return [tokenizer.apply_chat_template(_messages(row[0]), tokenize=False)]
        except Exception as error:  # a template raises what it likes
            raise DataError(
                f"The conversation in {table.where(number)} does not suit the model's template "
                f'({brief(error)}). Write it as {{"messages": [{{"role": "user", "content": "..."}}, ...]}}.'
            ) from error

    def read(numbers: list[int]) -> Batch:
        tokens = tokenizer([text for (text,) in map(written, numbers, table.rows(numbers))], **settings)
        return Batch((), arguments_for(loaded.model, tokens), as_labels(tokens))

    _check_lengths(table, loaded, tokenizer, written, special=False)
    return Samples(len(table), read, batch_size=4)


def _messages(cell: Any) -> list[dict[str, Any]]:
    """Check a conversation's keys, since a template would silently leave out a message with others."""
    messages = json.loads(cell) if isinstance(cell, str) else cell
    if not (isinstance(messages, list) and messages and all(isinstance(one, dict) for one in messages)):
        raise ValueError("it is no list of messages")
    stated = [{key.lower(): value for key, value in one.items() if value is not None} for one in messages]
    if not all("role" in one and one.keys() & {"content", "tool_calls"} for one in stated):
        raise ValueError("a message lacks its role or its content")
    return [one | {"role": one["role"].strip().lower()} for one in stated]


def _check_lengths(
    table: ParquetTable, loaded: LoadedModel, tokenizer: Any, texts: Callable[..., list[str]], special: bool
) -> None:
    """Read every row now, so that none stops the work later.

    Cutting a pair or a conversation would lose its answer, so only `--max-length` allows that.
    """
    most = max_tokens(loaded)
    for number, row in enumerate(track(table.all_rows(), "Checking the data", len(table))):
        for text in texts(number, row):
            if loaded.options.max_length or len(text.encode()) + _MAX_SPECIAL_TOKENS <= most:
                continue
            count = len(tokenizer(text, add_special_tokens=special)["input_ids"])
            if count > most:
                raise DataError(
                    f"There are {count:,} tokens in {table.where(number)}, but the model takes at most "
                    f"{most:,}. Shorten or remove it, or pass --max-length {most} to cut such texts off."
                )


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
