"""An Accelerator that is ours alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import GradientAccumulationPlugin, patch_environment
from torch import nn

from thinner.core.state import device_of
from thinner.training.options import Precision

_SINGLETONS = (PartialState, AcceleratorState, GradientState)
_LAUNCHER_SWITCHES = ("cpu", "deepspeed", "fsdp", "megatron_lm", "parallelism_config")


def fastest_precision(model: nn.Module) -> Precision:
    """16 bits for a float32 model on a GPU with tensor cores. Elsewhere they gain little or are slower."""
    device = device_of(model)
    if device.type != "cuda" or any(p.dtype != torch.float32 for p in model.parameters()):
        return "no"
    generation = torch.cuda.get_device_capability(device)[0]
    return "bf16" if generation >= 8 else "fp16" if generation == 7 else "no"


@contextmanager
def private_accelerator(model: nn.Module, precision: Precision, accumulate: int) -> Iterator[Accelerator]:
    """An Accelerator on the device that the model is on.

    Accelerate keeps one state for the whole process and refuses a second with other settings, so the
    caller's state is set aside for the length of the block.
    """
    device = device_of(model)
    theirs = [singleton._shared_state for singleton in _SINGLETONS]
    switches = {f"accelerate_use_{name}": "false" for name in _LAUNCHER_SWITCHES}
    try:
        for singleton in _SINGLETONS:
            singleton._shared_state = {}
        with patch_environment(accelerate_torch_device=str(device), **switches):
            accelerator = Accelerator(
                cpu=device.type == "cpu",
                device_placement=False,
                mixed_precision=fastest_precision(model) if precision == "auto" else precision,
                gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=accumulate),
                dynamo_backend="no",
            )
        yield accelerator
    finally:
        for singleton, state in zip(_SINGLETONS, theirs, strict=True):
            singleton._shared_state = state
