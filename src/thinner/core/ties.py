"""Finding tied weights: the tensors that a model holds in more than one place."""

from typing import NamedTuple

from torch import Tensor, nn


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
