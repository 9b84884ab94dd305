"""Using an elastic model: switching it, giving a subnet its statistics, and taking one out."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import nn

from thinner.calibration.sample import draw
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, check_count, suggest
from thinner.core.state import clone, seeded, unwrap
from thinner.core.weights import named_tensors
from thinner.graph.edits import Plan, apply_edits, plan_of
from thinner.graph.edits.adaptive import Downscale
from thinner.graph.edits.plan import Edit, MakeElastic, set_plan
from thinner.graph.edits.primitives import SetSize, Slice
from thinner.nn.switch import Layout, Subnet, Switch, find_switch, nearest
from thinner.training.batchnorm import recalibrate_batchnorm
from thinner.transforms.kernel_size import cropping

Width: TypeAlias = float | Mapping[str, float]


def switch(
    model: nn.Module,
    width: Width = 1.0,
    *,
    skip: int = 0,
    kernel: int | None = None,
    resolution: float = 1.0,
    data: Iterable[Any] | None = None,
) -> None:
    """Make an elastic model run as one of its subnets from now on, in every thread.

    Args:
        model: The model of a result of `make_elastic`. It is changed in place.
        width: The share of every elastic group's channels, or of those that a mapping names.
        skip: How many blocks to leave off the end of each stage, as far as it can spare them.
        kernel: The largest size of an elastic kernel.
        resolution: The scale to which images are reduced.
        data: Batches from which BatchNorm takes its statistics. Only the listed widths need none.
    """
    controller = switch_of(model)
    subnet = _read_subnet(controller, width, skip, kernel, resolution)
    if controller.layout.norms and subnet not in (controller.whole, *controller.listed):
        if data is not None:
            controller.calibrated[subnet] = _statistics(controller, subnet, _sample(controller, data))
        elif subnet not in controller.calibrated:
            raise ThinnerError(
                f"BatchNorm has statistics only for the plain widths {_widths(controller.layout)}. "
                "Pass data=, from which this subnet's are taken."
            )
    controller.active = subnet
    controller.drop_caches()


def extract(model: nn.Module, width: Width | None = None, **options: Any) -> nn.Module:
    """Return one subnet of an elastic model as a plain, smaller model.

    `width` and `options` name the subnet as for `switch`. Without them it is the active one.
    """
    twin = clone(model)
    if width is not None or options:
        switch(twin, 1.0 if width is None else width, **options)
    controller = switch_of(twin)
    return _make_plain(controller, controller.active)


def recalibrate(model: nn.Module, data: Iterable[Any]) -> None:
    """Take BatchNorm's statistics anew for the listed widths and the active subnet, as after training."""
    controller = switch_of(model)
    subnets = [controller.whole, *controller.listed, controller.active]
    calibrate(controller, _sample(controller, data), subnets)


def layout_of(model: nn.Module) -> Layout:
    """Return the description of which widths, kernels and resolutions of a model are elastic."""
    return switch_of(model).layout


def switch_of(model: nn.Module) -> Switch:
    """Return the Switch that controls an elastic model, and refuse any other model."""
    if not (found := find_switch(unwrap(model))):
        raise ThinnerError("The model is not elastic. Pass the model of a result of thinner.make_elastic.")
    return found


def calibrate(controller: Switch, batches: Sequence[Batch], subnets: Iterable[Subnet]) -> None:
    """Take these subnets' BatchNorm statistics on some batches, and forget those of unlisted others."""
    controller.calibrated = {}
    for subnet in dict.fromkeys(subnets) if controller.layout.norms else ():
        found = _statistics(controller, subnet, batches)
        if subnet not in (controller.whole, *controller.listed):
            controller.calibrated[subnet] = found
            continue
        own = controller.own(subnet)
        for name, value in found.items():
            own.get(name, controller.tensor(name)).copy_(value)


def _statistics(controller: Switch, subnet: Subnet, batches: Sequence[Batch]) -> dict[str, torch.Tensor]:
    twin = switch_of(clone(controller.model))
    twin.calibrated = {}
    plain = _make_plain(twin, subnet)
    buffers = dict(plain.named_buffers())
    with seeded(0):
        recalibrate_batchnorm(plain, batches, buffers.keys() - controller.no_statistics.keys())
    return {name: tensor for name, tensor in buffers.items() if name in controller.no_statistics}


def _sample(controller: Switch, data: Iterable[Any]) -> list[Batch]:
    """Draw with a copy at full width, since other threads may be calling the model."""
    twin = switch_of(clone(controller.model, share_weights=True))
    twin.active = twin.whole
    return draw(twin.model, data).fitting


@torch.no_grad()
def _make_plain(controller: Switch, subnet: Subnet) -> nn.Module:
    """Turn the switch's model into a subnet, by edits that take the place of the one that made it elastic."""
    model, layout, plan = controller.model, controller.layout, plan_of(controller.model)
    *earlier, elastic = plan.edits
    assert isinstance(elastic, MakeElastic), "an elastic model takes no further edits"
    values, kept, axes = controller.tensors(subnet), controller.kept(subnet), defaultdict(list)
    for name, row in layout.tensors.items():
        for dim, axis in enumerate(row):
            if axis is not None and len(kept[axis]) < len(layout.axes[axis]):
                axes[axis].append((name, dim))
    edits: list[Edit] = [Slice(axes=places, keep=kept[axis].tolist()) for axis, places in axes.items()]
    for module, attribute, new in controller.sizes(subnet):
        if (old := getattr(model.get_submodule(module), attribute)) != new:
            edits.append(SetSize(module=module, attribute=attribute, old=old, new=new))
    for name, size in zip(layout.kernels, subnet.kernels, strict=True):
        edits += cropping(name, model.get_submodule(name), size)
    edits += [drop for stage in elastic.stages for drop in stage if drop.module in controller.skipped(subnet)]
    if subnet.resolution < 1:
        edits.append(Downscale(scale=subnet.resolution))
    controller.detach()
    set_plan(model, Plan(original=plan.original, edits=earlier))
    apply_edits(model, edits)
    for name, tensor in named_tensors(model).items():
        if (value := values.get(name)) is not None and value is not tensor:
            tensor.copy_(value)
    return model


def _read_subnet(controller: Switch, width: Any, skip: Any, kernel: Any, resolution: Any) -> Subnet:
    layout = controller.layout
    shares = dict(width) if isinstance(width, Mapping) else dict.fromkeys(layout.groups, width)
    least = min(layout.listed, default=1)
    for name, share in shares.items():
        if name not in layout.groups:
            raise ThinnerError(f"There is no elastic group {name!r}.{suggest(str(name), layout.groups)}")
        if not isinstance(share, Real) or not least <= float(share) <= 1:
            raise ThinnerError(f"width is a share from {least:g} to 1, the range trained for; got {share!r}.")
    if layout.private and width not in (1, *layout.listed):
        raise ThinnerError(f"This model has only the widths {_widths(layout)}. For any width, use 'us-net'.")
    check_count("skip", skip, 0)
    _check_among("skip", skip, range(max(map(len, controller.stages), default=0) + 1))
    _check_among("kernel", kernel, [None, *sorted({n for sizes in layout.kernels.values() for n in sizes})])
    _check_among("resolution", resolution, [1, *layout.resolutions])
    return Subnet(
        tuple(nearest(sizes, shares.get(name, 1) * sizes[0]) for name, sizes in layout.groups.items()),
        tuple(min(skip, len(stage)) for stage in controller.stages),
        tuple(nearest(sizes, kernel or sizes[0]) for sizes in layout.kernels.values()),
        float(resolution),
    )


def _check_among(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        advice = " The method 'ofa' makes it elastic, where the model allows." if len(allowed) == 1 else ""
        raise ThinnerError(
            f"{name} can be {', '.join(map(str, allowed))} in this model; got {value!r}.{advice}"
        )


def _widths(layout: Layout) -> str:
    return ", ".join(f"{share:g}" for share in (*layout.listed, 1))
