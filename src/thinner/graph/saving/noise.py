"""Inputs of noise in a described form. They are the same on every machine, and owe nothing to any data."""

import math
from collections.abc import Iterator
from hashlib import shake_128
from itertools import islice, product
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.nests import decode
from thinner.core.torch_private import tree_leaves, tree_map_only
from thinner.graph.edits.base import Strict
from thinner.graph.inputs import describe_inputs

Noise: TypeAlias = Literal["signed", "positive", "unmasked"]
"""Floats lie on both sides of zero, or above it. Masks and counts are ones or, for "unmasked", zeros."""

MOST_TENSORS, MOST_FLOATS, MOST_INTEGERS = 64, 2**22, 2**16
"""Limits on a probe's inputs. The last also bounds each plain number among them."""
_TOKENS = 16
_SIDES = {1: (64, 16000), 2: (32, 28, 8, 64, 224), 3: (16,)}
"""The sizes to try on a convolution over so many axes."""


class _Form(Strict):
    shape: list[NonNegativeInt] = Field(max_length=16)
    dtype: str

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


def check_inputs(inputs: Any) -> None:
    """Raise a ValueError unless this describes a call within the limits."""
    try:
        leaves = tree_leaves(_forms(inputs))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("the probe's inputs describe no call") from error
    forms = [leaf for leaf in leaves if isinstance(leaf, _Form)]
    floats = sum(math.prod(form.shape) for form in forms if form.is_float)
    integers = sum(math.prod(form.shape) for form in forms if not form.is_float)
    largest = max((abs(leaf) for leaf in leaves if isinstance(leaf, int | float)), default=0)
    if len(leaves) > MOST_TENSORS or floats > MOST_FLOATS or max(integers, largest) > MOST_INTEGERS:
        raise ValueError("the probe's inputs are larger than the limit")


def smaller_first(inputs: Any) -> Iterator[Any]:
    """Yield the described call with fewer rows and shorter axes, which may not run, and then whole."""
    call = _forms(inputs)
    longest = 64 if any(isinstance(leaf, _Form) and leaf.is_float for leaf in tree_leaves(call)) else 16
    for shorter, fewer in product((True, False), repeat=2):

        def cut(form: _Form, shorter: bool = shorter, fewer: bool = fewer) -> Tensor:
            rest = [min(size, longest) if shorter else size for size in form.shape[1:]]
            rows = 2 if math.prod(rest) <= 2**16 else 1
            first = [min(size, rows) if fewer else size for size in form.shape[:1]]
            return torch.empty(first + rest, dtype=getattr(torch, form.dtype), device="meta")

        yield describe_inputs(Batch(*tree_map_only(_Form, cut, call)))


def guessed_inputs(model: nn.Module) -> Iterator[Any]:
    """Yield calls that suit the first layers of a model whose inputs nobody has described."""
    kinds = nn.Embedding, nn.Linear, nn.RNNBase, nn.Conv1d, nn.Conv2d, nn.Conv3d
    layers: list[Any] = list(islice((module for module in model.modules() if isinstance(module, kinds)), 3))
    shapes: list[tuple[int, ...]]
    for layer in layers:
        if isinstance(layer, nn.Embedding):
            shapes = [(2, 8)]
        elif isinstance(layer, nn.Linear | nn.RNNBase):
            width = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
            shapes = [(2, width), (2, 4, width)]
        else:
            axes = len(layer.kernel_size)
            shapes = [(2 if side <= 64 else 1, layer.in_channels, *[side] * axes) for side in _SIDES[axes]]
        dtype = torch.int64 if isinstance(layer, nn.Embedding) else torch.float32
        for shape in shapes:
            yield describe_inputs(Batch((torch.empty(shape, dtype=dtype, device="meta"),)))


def noise_batch(inputs: Any, noise: Noise) -> Batch:
    """Fill a described call. The first integers that are no mask stand for tokens."""
    args, kwargs = _forms(inputs)
    masks = [form for key, value in kwargs.items() if "mask" in key for form in tree_leaves(value)]
    forms = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Form)]
    data = [form for form in forms if not any(form is mask for mask in masks)]
    tokens = next((form for form in data if "int" in form.dtype and len(form.shape) > 1), None)
    seeds = {id(form): number for number, form in enumerate(data)}

    def fill(form: _Form) -> Tensor:
        if form.is_float and id(form) in seeds:
            values = _uniform(form.shape, seeds[id(form)])
            if noise != "positive":
                values = 4 * values - 2
                if values.ndim > 1:
                    values[1:] *= 16  # so that activations which level off are told from those that do not
            return values.to(torch.complex128) if "complex" in form.dtype else values
        if form is tokens and noise != "positive":
            return (3 + (_TOKENS - 3) * _uniform(form.shape, 0)).to(getattr(torch, form.dtype))
        return torch.full(form.shape, noise != "unmasked", dtype=getattr(torch, form.dtype), device="cpu")

    return Batch(*tree_map_only(_Form, fill, (args, kwargs)))


def _forms(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = decode(inputs, _Form.model_validate)
    return tuple(args), dict(kwargs)


def _uniform(shape: list[int], seed: int) -> Tensor:
    """Return values in (0, 1) from a hash, since no library promises to keep its generator's stream."""
    stream = shake_128(str(seed).encode()).digest(2 * math.prod(shape))
    return torch.from_numpy((np.frombuffer(stream, "<u2") + 0.5) / 2**16).view(shape)
