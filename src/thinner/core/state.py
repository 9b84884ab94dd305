"""Working on a model without leaving a mark: private copies, and contexts that restore what they change."""

import copy
import logging
import random
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cudnn

from thinner.core.errors import ThinnerError, brief
from thinner.core.forward import drop_accelerate_autocast
from thinner.core.torch_private import COMPILED_CHILD, child_table
from thinner.core.weights import device_of, named_tensors

_CONTAINERS = (dict, OrderedDict, list)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside any DataParallel, DistributedDataParallel and `torch.compile` wrappers."""
    if not isinstance(model, nn.Module):
        raise ThinnerError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise ThinnerError("A TorchScript module cannot be edited. Pass the module it was made from.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = child_table(model).get(COMPILED_CHILD)
    return model if compiled is None else unwrap(compiled)


def clone(model: nn.Module, *, share_weights: bool = False) -> nn.Module:
    """Return a deep, unwrapped copy, without the caches that models drop when they change mode.

    With `share_weights` the copy holds the model's own parameters, so only its structure may be changed.
    """
    model = unwrap(model)
    # deepcopy refuses tensors with a history, such as the weight that `weight_norm` leaves behind.
    memo = {
        id(value): value.detach().clone()
        for module in model.modules()
        for attribute in vars(module).values()
        for value in (attribute.values() if isinstance(attribute, dict) else [attribute])
        if isinstance(value, Tensor) and not value.is_leaf
    }
    memo |= {id(parameter): parameter for parameter in model.parameters() if share_weights}
    try:
        with torch.inference_mode(False):
            twin = copy.deepcopy(model, memo)
    except Exception as error:
        raise ThinnerError(
            f"The model cannot be copied ({brief(error)}). Remove the attribute that copy.deepcopy rejects."
        ) from error
    drop_accelerate_autocast(twin)
    drop_caches(twin)
    return twin


def drop_caches(model: nn.Module) -> None:
    """Have a model forget what it derived from its weights, which models do on entering train mode."""
    modes = modes_of(model)
    model.train()
    if not modes[""]:
        model.eval()
    set_modes(model, modes)


def modes_of(model: nn.Module) -> dict[str, bool]:
    """Return each module's `training` flag, by name."""
    return {name: module.training for name, module in model.named_modules()}


def set_modes(model: nn.Module, modes: dict[str, bool]) -> None:
    """Put back the flags from `modes_of`. A module that is new since then follows its parent."""
    for name, module in model.named_modules():
        while name not in modes:
            name = name.rpartition(".")[0]
        module.training = modes[name]


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[nn.Module]:
    """Switch to train or eval mode, then restore every module's own flag."""
    modes = modes_of(model)
    try:
        model.train(training)
        yield model
    finally:
        set_modes(model, modes)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[nn.Module]:
    """Put the model in eval mode and turn gradients off, then restore both."""
    with in_mode(model, training=False), torch.no_grad():
        yield model


@contextmanager
def sandbox(model: nn.Module, *, keep_buffers: bool = False) -> Iterator[nn.Module]:
    """Undo on exit what runs did to the model: attributes, caches, modes and, unless kept, buffer values."""
    attributes = [vars(module) for module in model.modules()]
    inner = [value for table in attributes for value in table.values() if type(value) in _CONTAINERS]
    saved = [(container, container.copy() if container else ()) for container in attributes + inner]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not keep_buffers]
    try:
        yield model
    finally:
        for container, content in saved:
            container.clear()
            refill = container.update if isinstance(container, dict) else container.extend
            refill(content)
        for buffer, value in buffers:
            buffer.data = value


@contextmanager
def observing(*models: nn.Module) -> Iterator[None]:
    """Put each model in a `sandbox`, in eval mode and with gradients off."""
    with ExitStack() as stack:
        for model in dict.fromkeys(models):
            stack.enter_context(sandbox(model))
            stack.enter_context(evaluating(model))
        yield


@contextmanager
def differentiating(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Turn gradients on for the named tensors and off for the rest, then restore every flag."""
    flags = {name: (t, t.requires_grad) for name, t in named_tensors(model).items() if t.is_floating_point()}
    # cuDNN's recurrent layers have no backward pass in eval mode.
    stuck = any(isinstance(m, nn.RNNBase) and not m.training for m in model.modules())
    try:
        for name, (tensor, _) in flags.items():
            tensor.requires_grad_(name in names)
        with cudnn.flags(enabled=False) if stuck and device_of(model).type == "cuda" else nullcontext():
            yield
    finally:
        for tensor, flag in flags.values():
            tensor.requires_grad_(flag)


def freezing(model: nn.Module, names: Collection[str]) -> AbstractContextManager[None]:
    """Turn gradients off for the named parameters for a while. If all the rest were off, turn those on."""
    rest = {name: p for name, p in model.named_parameters() if name not in names}
    return differentiating(model, {name for name, p in rest.items() if p.requires_grad} or rest)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, and restore them afterwards."""
    seed = int(seed)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed_all(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def without_logged_warnings() -> Iterator[None]:
    """Silence logged warnings, of which `generate` gives some about its options at every call."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)


def copy_on(model: nn.Module, device: torch.device | None) -> nn.Module:
    """Return a copy on the device, or the model itself if it is there already or the device is None."""
    return model if device in (None, device_of(model)) else clone(model).to(device)
