"""The custom op `thinner::run_program`, through which a compiled module calls the kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from thinner.core.errors import ThinnerError
from thinner.core.torch_private import write_count
from thinner.kernels.layer import layers_of, run_dense
from thinner.kernels.native.engine import Engine
from thinner.nn.sparse import Program

_engines = WeakTensorKeyDictionary()
"""For each module's mask, the state of its tensors and the engine that was made from them."""
_read = lru_cache(256)(Program.model_validate_json)


@torch.library.custom_op("thinner::run_program", mutates_args=())
def run_program(
    inputs: Sequence[Tensor], mask: Tensor, values: Tensor, affine: Tensor, program: str, contiguous: bool
) -> Tensor:
    """Run a program, given as JSON. A tracer asks for a `contiguous` result, whose strides it can foresee."""
    tensors = mask, values, affine
    state = program, *((t.data_ptr(), t.is_inference() or write_count(t)) for t in tensors)
    known, engine = _engines.get(mask, (None, None))
    if known != state:
        if not _suits(_read(program), *tensors):
            _engines.pop(mask, None)
            return _dense(inputs, mask, values, affine, program, contiguous)
        engine = Engine(_read(program), list(layers_of(_read(program), *tensors)))
        _engines[mask] = state, engine
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            y = engine([x.float() for x in inputs])
    else:
        y = engine(inputs)
    return (y.contiguous() if contiguous else y).detach()


@run_program.register_fake
def _dense(
    inputs: Sequence[Tensor], mask: Tensor, values: Tensor, affine: Tensor, program: str, contiguous: bool
) -> Tensor:
    steps = _read(program)
    return run_dense(steps, list(layers_of(steps, mask, values, affine)), inputs).contiguous()


def _suits(program: Program, mask: Tensor, values: Tensor, affine: Tensor) -> bool:
    """Whether the tensors are still of the kinds that the machine code reads."""
    kinds = torch.uint8, torch.int8 if program.int8 else torch.float32, torch.float32
    tensors = mask, values, affine
    return len(affine) == 1 + program.int8 and all(
        t.is_cpu and t.dtype == k for t, k in zip(tensors, kinds, strict=True)
    )


def _refuse(context: Any, gradient: Tensor) -> None:
    raise ThinnerError(
        "A compiled model has no gradients: its sparse kernels only do inference. "
        "Train the model with zeros, and compile it again."
    )


run_program.register_autograd(_refuse)
