"""Working on a model without leaving a mark on it, or on the process."""

import copy
import logging
import random
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cudnn

from thinner.core.errors import ThinnerError, brief
from thinner.core.forward import drop_accelerate_autocast
from thinner.core.torch_private import COMPILED_CHILD, child_table


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel and `torch.compile` wrappers."""
    if not isinstance(model, nn.Module):
        raise ThinnerError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise ThinnerError("A TorchScript module cannot be edited. Pass the module it was made from.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = child_table(model).get(COMPILED_CHILD)
    return model if compiled is None else unwrap(compiled)


def clone(model: nn.Module, *, share_weights: bool = False) -> nn.Module:
    """A private, unwrapped copy, without the caches that models drop when they change mode."""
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
    """Pass through train mode, where models forget what they derived from their weights."""
    modes = modes_of(model)
    model.train()
    if not modes[""]:
        model.eval()
    set_modes(model, modes)


def modes_of(model: nn.Module) -> dict[str, bool]:
    """Each module's `training` flag."""
    return {name: module.training for name, module in model.named_modules()}


def set_modes(model: nn.Module, modes: dict[str, bool]) -> None:
    """Put `training` flags back. A module that is new since then follows its parent."""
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
    """Eval mode without gradients."""
    with in_mode(model, training=False), torch.no_grad():
        yield model


@contextmanager
def sandbox(model: nn.Module, *, keep_buffers: bool = False) -> Iterator[nn.Module]:
    """Undo what a run does to the model: attributes, caches, modes and, unless kept, buffer values."""
    saved = [
        (
            module,
            dict(vars(module)),
            [
                (v, v.copy() if v else ())
                for v in vars(module).values()
                if type(v) in (dict, OrderedDict, list)
            ],
        )
        for module in model.modules()
    ]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not keep_buffers]
    try:
        yield model
    finally:
        for module, attributes, containers in saved:
            vars(module).clear()
            vars(module).update(attributes)
            for container, content in containers:
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(content)
        for buffer, value in buffers:
            buffer.data = value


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
    """Turn gradients off for the named parameters. If they were off for all the rest, turn those on."""
    rest = {name: p for name, p in model.named_parameters() if name not in names}
    return differentiating(model, {name for name, p in rest.items() if p.requires_grad} or rest)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            random.seed(seed := int(seed))
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed_all(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def hushed() -> Iterator[None]:
    """Without logged warnings. `generate` gives some about its options at every call."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)


def named_tensors(model: nn.Module, *, aliases: bool = False) -> dict[str, Tensor]:
    """Parameters and buffers by name. A tied tensor appears once unless `aliases` is set."""
    return dict(
        chain(
            model.named_parameters(remove_duplicate=not aliases),
            model.named_buffers(remove_duplicate=not aliases),
        )
    )


def first_names(model: nn.Module, *, buffers: bool = False) -> dict[str, str]:
    """For every name of a parameter, the first that it has. The two differ where it is tied."""
    named = named_tensors(model, aliases=True).items()
    first: dict[int, str] = {}
    return {n: first.setdefault(id(t), n) for n, t in named if buffers or isinstance(t, nn.Parameter)}


def digest(model: nn.Module) -> str:
    """Text that changes whenever a parameter or a buffer does."""
    from thinner.core.digests import digest_weights

    return digest_weights(model)


def digest_tensors(tensors: Iterable[Tensor]) -> str:
    from thinner.core import digests

    return digests.digest_tensors(tensors)


def copy_on(model: nn.Module, device: torch.device | None) -> nn.Module:
    """A copy on the device, or the model itself if it is there already or none is named."""
    return model if device in (None, device_of(model)) else clone(model).to(device)


def device_of(model: nn.Module) -> torch.device:
    """Where the model takes its inputs."""
    return next((t.device for t in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def dtype_of(model: nn.Module) -> torch.dtype:
    """The type in which the model computes."""
    return next(
        (t.dtype for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()), torch.float32
    )


def check_device(device: torch.device | str) -> None:
    """Refuse Apple's GPU, which has no float64."""
    if str(device).partition(":")[0] == "mps":
        raise ThinnerError(
            "thinner does not run on mps, which lacks the float64 that calibration and its checks need. Use "
            "the CPU: pass model.cpu(), or --device cpu. The result can be moved to mps afterwards."
        )


def check_weights(model: nn.Module) -> None:
    """Refuse weights that hold no values, NaN or infinity, or that are on an unsuitable device."""
    check_device(device_of(model))
    for name, tensor in named_tensors(model).items():
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise ThinnerError(f"{name!r} holds no values yet. Load or initialise the weights first.")
        if (
            tensor.is_floating_point()
            and tensor.layout == torch.strided
            and not isinstance(tensor, nn.Parameter)
        ):
            tensor = tensor.clamp(min=0)  # an additive mask means its -inf
        if not is_finite(tensor):
            raise ThinnerError(f"{name!r} holds NaN or infinity. Load a sound checkpoint.")


def is_finite(tensor: Tensor) -> bool:
    """Whether every value is a finite number."""
    if (
        not tensor.is_floating_point()
        or tensor.is_meta
        or tensor.layout != torch.strided
        or not tensor.numel()
    ):
        return True
    return all(bound.isfinite() for bound in tensor.detach().aminmax())


def is_fresh(model: nn.Module) -> bool:
    """Whether the model's largest matrix is still noise.

    An m x n matrix of independent entries has a spectral norm of about their RMS times sqrt(m) + sqrt(n).
    """
    largest = max((p for p in model.parameters() if p.ndim > 1), key=Tensor.numel, default=None)
    if largest is None:
        return False
    matrix = largest.detach().flatten(1)[:512, :512].float()
    noise = matrix.square().mean().sqrt() * sum(side**0.5 for side in matrix.shape)
    return bool(0.75 < torch.linalg.matrix_norm(matrix, 2) / noise < 1.1)
