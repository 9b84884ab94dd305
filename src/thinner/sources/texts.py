"""Tokenize text: the rows of a table, or windows of running text for a language model."""

import inspect
import logging
import re
import tempfile
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.calibration.decoder_targets import start_token
from thinner.core.batches import MASK, Batch
from thinner.core.errors import DataError, require
from thinner.sources.files import DataFiles, read_lines
from thinner.sources.loaded import LoadedModel
from thinner.sources.parquet import ParquetTable
from thinner.sources.samples import Samples
from thinner.sources.tokens import PADDED, arguments_for, as_labels, max_tokens, tokenizer_of

log = logging.getLogger(__name__)

WINDOW, ROW = 256, 512
"""Tokens in a window of running text, and the most in a row, unless the options say otherwise."""
_BLOCK = 2**19
"""Running text is tokenized in blocks of up to this many characters, which end with a line or a word."""
_CAUSAL_BATCH = 4
_SEGMENTS = "token_type_ids"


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
    if _SEGMENTS in getattr(loaded.tokenizer, "model_input_names", ()):
        tokens[_SEGMENTS] = torch.zeros_like(ids)  # an export without them misreads pairs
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
