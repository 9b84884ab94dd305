"""The switch that makes a model elastic: each call runs a subnet, on the leading part of the weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from operator import contains
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from thinner.core.errors import ThinnerError
from thinner.nn.overlay import STATISTICS, Change, Overlay
from thinner.nn.rescale import Rescale


class Follower(NamedTuple):
    """An attribute that holds sizes, each in proportion to the length of an axis or, for None, fixed."""

    module: str
    attribute: str
    axes: list[int | None]


@dataclass(frozen=True)
class Layout:
    """Which parts of a model can shrink, and what goes with them."""

    groups: dict[str, list[int]]
    """The widths that each group of channels can take, largest first."""
    axes: list[list[int]]
    """The unit at each position of an axis, or -1. Units are numbered through all the groups."""
    tensors: dict[str, list[int | None]]
    """For each dimension of a tensor, which of those axes it is."""
    followers: list[Follower]
    norms: list[str]
    """The BatchNorm layers whose statistics depend on the subnet."""
    listed: list[float]
    """The shares of the width, below 1, that have statistics of their own."""
    private: bool
    """Whether those have their own scales and shifts too, and are the only widths."""
    kernels: dict[str, list[int]]
    """The kernel sizes that some convolutions can take, largest first."""
    resolutions: list[float]
    """The scales, below 1, at which it can take its images."""


class Subnet(NamedTuple):
    """A width for each group, how many blocks each stage skips, and a size for each kernel."""

    widths: tuple[int, ...]
    skips: tuple[int, ...]
    kernels: tuple[int, ...]
    resolution: float = 1.0


class Switch(Overlay):
    """An overlay that runs a model as its `active` subnet. `stages` has a stand-in for each skippable block.

    It adds the listed widths' tensors to the norms, as `running_mean_0` and so on, and to each convolution
    a matrix for each smaller kernel, as `transform_3`. A subnet without statistics uses the batch's.
    """

    def __init__(self, model: nn.Module, layout: Layout, stages: Sequence[dict[str, nn.Module]]) -> None:
        super().__init__(model, layout.norms)
        self.layout, self.stages = layout, stages
        self._axes = [np.array(axis) for axis in layout.axes]
        self._full = [sizes[0] for sizes in layout.groups.values()]
        kernels = tuple(sizes[0] for sizes in layout.kernels.values())
        self.active = self.whole = Subnet(tuple(self._full), (0,) * len(stages), kernels)
        self.listed = [self.uniform(share) for share in layout.listed]
        self.calibrated: dict[Subnet, dict[str, Tensor]] = {}
        """The statistics of subnets that are not listed. The active one's are saved."""
        self._structure = self.whole, list[Change]()
        """The last subnet that ran, and its changes to all but tensors."""
        self._added: list[tuple[nn.Module, str]] = []
        self._own = [self._add_own(index, subnet) for index, subnet in enumerate(self.listed)]
        for name, sizes in layout.kernels.items():
            weight = self.tensor(f"{name}.weight")
            for size in sizes[1:]:
                identity = torch.eye(size ** (weight.ndim - 2), dtype=weight.dtype, device=weight.device)
                self._add(model.get_submodule(name), f"transform_{size}", identity, like=weight)

    def uniform(self, share: float) -> Subnet:
        """Return the subnet that has about this share of every group's width, and is otherwise whole."""
        widths = (nearest(sizes, share * sizes[0]) for sizes in self.layout.groups.values())
        return self.whole._replace(widths=tuple(widths))

    def offers(self, subnet: Subnet) -> bool:
        """Return whether a subnet is one of the layout's."""
        layout = self.layout
        choices = (
            (subnet.widths, list(layout.groups.values())),
            (subnet.skips, [range(len(stage) + 1) for stage in self.stages]),
            (subnet.kernels, list(layout.kernels.values())),
            ([subnet.resolution], [[1, *layout.resolutions]]),
        )
        return all(len(sizes) == len(among) and all(map(contains, among, sizes)) for sizes, among in choices)

    @contextmanager
    def at(self, subnet: Subnet) -> Iterator[None]:
        """Run as another subnet for a while."""
        before, self.active = self.active, subnet
        try:
            yield
        finally:
            self.active = before

    def kept(self, subnet: Subnet) -> list[np.ndarray]:
        """Return the positions of each axis that a subnet uses."""
        alive = (np.arange(full) < width for full, width in zip(self._full, subnet.widths, strict=True))
        units = np.concatenate([*alive, [True]])
        return [np.flatnonzero(units[axis]) for axis in self._axes]

    def own(self, subnet: Subnet) -> dict[str, Tensor]:
        """Return the norms' tensors that belong to this subnet alone."""
        if subnet in self.listed:
            return {name: getattr(*place) for name, place in self._own[self.listed.index(subnet)].items()}
        return {name: t.to(self.tensor(name)) for name, t in self.calibrated.get(subnet, {}).items()}

    def tensors(self, subnet: Subnet) -> dict[str, Tensor | None]:
        """Return those of the subnet's parameters and buffers that differ from the model's."""
        if subnet == self.whole:
            return {}
        kept, special = self.kept(subnet), self.no_statistics | self.own(subnet)
        found = {name: self._sliced(name, kept) for name in self.layout.tensors if name not in special}
        for name, size in zip(self.layout.kernels, subnet.kernels, strict=True):
            weight = f"{name}.weight"
            found[weight] = self.shrunk(name, found.get(weight, self.tensor(weight)), size)
        return {**found, **special}

    def shrunk(self, name: str, weight: Tensor, size: int) -> Tensor:
        """Return a convolution's weight at a kernel size: the centre of the next larger, times a matrix."""
        for smaller in (option for option in self.layout.kernels[name][1:] if option >= size):
            part = centre(weight, smaller)
            transform = self.model.get_parameter(f"{name}.transform_{smaller}")
            weight = (part.flatten(2) @ transform).view(part.shape)
        return weight

    def sizes(self, subnet: Subnet) -> Iterator[tuple[str, str, Any]]:
        """Yield each attribute that follows the widths, as its module, its name and its value in a subnet."""
        kept = self.kept(subnet)
        for module, attribute, axes in self.layout.followers:
            old = getattr(self.model.get_submodule(module), attribute)
            pairs = zip([old] if isinstance(old, int) else old, axes, strict=True)
            new = [n if axis is None else n * len(kept[axis]) // len(self._axes[axis]) for n, axis in pairs]
            yield module, attribute, new[0] if isinstance(old, int) else type(old)(new)

    def skipped(self, subnet: Subnet) -> dict[str, nn.Module]:
        """Return the blocks that a subnet runs without, with their stand-ins."""
        pairs = zip(self.stages, subnet.skips, strict=True)
        return dict(chain.from_iterable([*stage.items()][len(stage) - skip :] for stage, skip in pairs))

    def changes(self) -> Iterable[Change]:
        return self._changes(self.active)

    def detach(self) -> None:
        super().detach()
        for module, key in self._added:
            delattr(module, key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        subnet = self.active  # read once, since another thread may switch
        if subnet.resolution < 1:
            args, kwargs = Rescale(subnet.resolution)(self.model, args, kwargs)
        return self.run(self, self._changes(subnet), args, kwargs)

    def _changes(self, subnet: Subnet) -> Iterator[Change]:
        yield from self.replacing(self.tensors(subnet))
        known, structure = self._structure
        if known != subnet:
            structure = [] if subnet == self.whole else list(self._restructured(subnet))
            self._structure = subnet, structure
        yield from structure

    def _restructured(self, subnet: Subnet) -> Iterator[Change]:
        for module, attribute, value in self.sizes(subnet):
            yield self.model.get_submodule(module), attribute, value
        for name, size in zip(self.layout.kernels, subnet.kernels, strict=True):
            conv = self.model.get_submodule(name)
            yield conv, "padding", padding_for(conv, size)
        for name, stand_in in self.skipped(subnet).items():
            parent, _, key = name.rpartition(".")
            yield self.model.get_submodule(parent), key, stand_in
            yield self.model.get_submodule(name), "forward", stand_in  # for a call of the block on its own

    def _sliced(self, name: str, kept: list[np.ndarray]) -> Tensor:
        tensor = self.tensor(name)
        for dim, axis in enumerate(self.layout.tensors.get(name, ())):
            if axis is None or len(kept[axis]) == tensor.shape[dim]:
                continue
            at = kept[axis]
            if not len(at) or at[-1] == len(at) - 1:
                tensor = tensor.narrow(dim, 0, len(at))
            else:
                tensor = tensor.index_select(dim, torch.as_tensor(at, device=tensor.device))
        return tensor.contiguous() if tensor.ndim > 2 else tensor  # a matrix product takes any stride

    def _add_own(self, index: int, subnet: Subnet) -> dict[str, tuple[nn.Module, str]]:
        kept, places = self.kept(subnet), {}
        keys = (*STATISTICS, "weight", "bias") if self.layout.private else STATISTICS
        for norm in self.layout.norms:
            for key in keys:
                if (name := f"{norm}.{key}") in self._places:
                    places[name] = self.model.get_submodule(norm), f"{key}_{index}"
                    value = self._sliced(name, kept).detach().clone()
                    self._add(*places[name], value, like=self.tensor(name))
        return places

    def _add(self, module: nn.Module, key: str, value: Tensor, like: Tensor) -> None:
        if isinstance(like, nn.Parameter):
            module.register_parameter(key, nn.Parameter(value, like.requires_grad))
        else:
            module.register_buffer(key, value)
        self._added.append((module, key))


def find_switch(model: nn.Module) -> Switch | None:
    """Return the switch of an elastic model, or None for any other."""
    return Switch.find(model)


def refuse_elastic(model: nn.Module) -> None:
    """Refuse to edit an elastic model, whose structure is fixed by its layout."""
    if find_switch(model):
        raise ThinnerError(
            "The model is elastic. Take a plain one from it first, with thinner.elastic.extract."
        )


def nearest(sizes: Sequence[int], wanted: float) -> int:
    """Return the size closest to `wanted`, or the first of two that are equally close."""
    return min(sizes, key=lambda size: abs(size - wanted))


def centre(weight: Tensor, size: int) -> Tensor:
    """Return the middle of a convolution's kernel."""
    for dim in range(2, weight.ndim):
        weight = weight.narrow(dim, (weight.shape[dim] - size) // 2, size)
    return weight


def padding_for(conv: Any, size: int) -> tuple[int, ...]:
    """Return the padding with which the middle of a convolution's kernel reads the same positions."""
    margin = (conv.kernel_size[0] - size) // 2
    pairs = zip(conv.padding, conv.dilation, strict=True)
    return tuple(padding - margin * dilation for padding, dilation in pairs)
