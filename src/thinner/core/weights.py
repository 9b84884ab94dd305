"""Reading and checking a model's tensors: their names, ties, device and dtype, and if they are sound."""

from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from thinner.core.errors import DataError, ThinnerError


def named_tensors(model: nn.Module, *, aliases: bool = False) -> dict[str, Tensor]:
    """Return the parameters and buffers by name. A tied tensor appears once unless `aliases` is set."""
    parameters = dict(model.named_parameters(remove_duplicate=not aliases))
    return parameters | dict(model.named_buffers(remove_duplicate=not aliases))


def device_of(model: nn.Module) -> torch.device:
    """Return the device on which the model takes its inputs."""
    return next((t.device for t in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def dtype_of(model: nn.Module) -> torch.dtype:
    """Return the floating-point dtype in which the model computes."""
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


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
        check_has_values(name, tensor)
        if _is_dense_float(tensor) and not isinstance(tensor, nn.Parameter):
            tensor = tensor.clamp(min=0)  # an additive mask means its -inf
        if not is_finite(tensor):
            raise ThinnerError(f"{name!r} holds NaN or infinity. Load a sound checkpoint.")


def check_has_values(name: str, tensor: Tensor) -> None:
    """Refuse a lazy tensor, or one on the meta device."""
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise ThinnerError(f"{name!r} holds no values yet. Load or initialise the weights first.")


def _is_dense_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided


def is_finite(tensor: Tensor) -> bool:
    """Return whether every value is a finite number."""
    if not _is_dense_float(tensor) or tensor.is_meta or not tensor.numel():
        return True
    return all(bound.isfinite() for bound in tensor.detach().aminmax())


def is_fresh(model: nn.Module) -> bool:
    """Return whether the model is untrained, going by whether its largest matrix is still noise.

    An m x n matrix of independent entries has a spectral norm of about their RMS times sqrt(m) + sqrt(n).
    """
    largest = max((p for p in model.parameters() if p.ndim > 1), key=Tensor.numel, default=None)
    if largest is None:
        return False
    matrix = largest.detach().flatten(1)[:512, :512].float()
    noise = matrix.square().mean().sqrt() * sum(side**0.5 for side in matrix.shape)
    return bool(0.75 < torch.linalg.matrix_norm(matrix, 2) / noise < 1.1)


def check_finite_output(output: Tensor) -> None:
    """Refuse an output of the model that holds NaN or infinity."""
    if not is_finite(output):
        raise DataError("The model's output holds NaN or infinity on some samples. Remove or rescale them.")


def at_least_float32(tensor: Tensor) -> Tensor:
    """Return a tensor in float32, or as it is if it is wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class TensorPlace(NamedTuple):
    """One place at which a model holds a parameter or a buffer."""

    name: str
    """The full name, as in a state dict."""
    module: nn.Module
    attribute: str


class Ties:
    """Every place at which a model holds each of its parameters and buffers, at the time of the call.

    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    >>> model[1].weight = model[0].weight
    >>> Ties(model).aliases()
    {'1.weight': '0.weight'}
    """

    def __init__(self, model: nn.Module) -> None:
        self.places: dict[Tensor, list[TensorPlace]] = {}
        """The places of each tensor. The first is the one that `named_parameters` reports."""
        modules = dict(model.named_modules(remove_duplicate=False))
        for members in (model.named_parameters, model.named_buffers):
            for name, tensor in members(remove_duplicate=False):
                holder, _, attribute = name.rpartition(".")
                self.places.setdefault(tensor, []).append(TensorPlace(name, modules[holder], attribute))

    def holders(self, tensor: Tensor) -> dict[str, nn.Module]:
        """Return the distinct modules that hold a tensor, each under its first name."""
        names: dict[nn.Module, str] = {}
        for place in self.places[tensor]:
            names.setdefault(place.module, place.name.rpartition(".")[0])
        return {name: module for module, name in names.items()}

    def is_shared(self, tensor: Tensor) -> bool:
        """Return whether several modules hold a tensor. One module that is used twice does not count."""
        return len(self.holders(tensor)) > 1

    def aliases(self, *, buffers: bool = False) -> dict[str, str]:
        """Map each further name of a tied parameter, and of a tied buffer if asked, to its first name."""
        return {
            place.name: first.name
            for tensor, (first, *others) in self.places.items()
            if buffers or isinstance(tensor, nn.Parameter)
            for place in others
        }
