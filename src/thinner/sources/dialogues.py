"""Read texts that answer each other: sources with their targets, and conversations.

Cutting one would lose its answer, so a text that the model cannot hold is refused unless `--max-length` asks.
"""

import json
import logging
from collections.abc import Callable
from typing import Any

from thinner.core.batches import Batch
from thinner.core.errors import DataError, brief
from thinner.core.progress import track
from thinner.sources.loaded import LoadedModel
from thinner.sources.parquet import ParquetTable
from thinner.sources.samples import Samples
from thinner.sources.tokens import PADDED, arguments_for, as_labels, max_tokens, tokenizer_of

log = logging.getLogger(__name__)

_MAX_SPECIAL_TOKENS = 8
"""A text has at most so many more tokens than bytes."""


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
    """Read every row now, so that none stops the work later."""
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
