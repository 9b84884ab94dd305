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
from thinner.core.state import clone, named_tensors, seeded, unwrap
from thinner.elastic.parts import cropping
from thinner.graph.edits import Plan, apply_edits, plan_of
from thinner.graph.edits.elastic import Downscale
from thinner.graph.edits.plan import Edit, MakeElastic, set_plan
from thinner.graph.edits.primitives import SetSize, Slice
from thinner.nn import Layout, Subnet, Switch
from thinner.nn.switch import find_switch, nearest
from thinner.training.batchnorm import recalibrate_batchnorm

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
        width: The share of every elastic group's channels, or of those that a mapping names.
        skip: How many blocks to leave off the end of each stage, as far as it can spare them.
        kernel: The largest size of an elastic kernel.
        resolution: The scale to which images are reduced.
        data: Batches from which BatchNorm takes its statistics. Only the listed widths need none.
    """
    control = switch_of(model)
    subnet = _read(control, width, skip, kernel, resolution)
    if control.layout.norms and subnet not in (control.whole, *control.listed):
        if data is not None:
            control.calibrated[subnet] = _statistics(control, subnet, _sample(control, data))
        elif subnet not in control.calibrated:
            raise ThinnerError(
                f"BatchNorm has statistics only for the plain widths {_widths(control.layout)}. "
                "Pass data=, from which this subnet's are taken."
            )
    control.active = subnet
    control.drop_caches()


def extract(model: nn.Module, width: Width | None = None, **options: Any) -> nn.Module:
    """A plain, smaller copy of the subnet that these arguments of `switch` name, or of the active one."""
    twin = clone(model)
    if width is not None or options:
        switch(twin, 1.0 if width is None else width, **options)
    return _make_plain(control := switch_of(twin), control.active)


def recalibrate(model: nn.Module, data: Iterable[Any]) -> None:
    """Take BatchNorm's statistics anew for the listed widths and the active subnet, as after training."""
    control = switch_of(model)
    calibrate(control, _sample(control, data), [control.whole, *control.listed, control.active])


def layout_of(model: nn.Module) -> Layout:
    """What is elastic in a model."""
    return switch_of(model).layout


def switch_of(model: nn.Module) -> Switch:
    """The switch of an elastic model."""
    if not (found := find_switch(unwrap(model))):
        raise ThinnerError("The model is not elastic. Pass the model of a result of thinner.make_elastic.")
    return found


def calibrate(control: Switch, batches: Sequence[Batch], subnets: Iterable[Subnet]) -> None:
    """Give these subnets the statistics of some batches, and forget those of any other that is not listed."""
    control.calibrated = {}
    for subnet in dict.fromkeys(subnets) if control.layout.norms else ():
        found = _statistics(control, subnet, batches)
        if subnet not in (control.whole, *control.listed):
            control.calibrated[subnet] = found
            continue
        own = control.own(subnet)
        for name, value in found.items():
            own.get(name, control.tensor(name)).copy_(value)


def _statistics(control: Switch, subnet: Subnet, batches: Sequence[Batch]) -> dict[str, torch.Tensor]:
    twin = switch_of(clone(control.model))
    twin.calibrated = {}
    plain = _make_plain(twin, subnet)
    buffers = dict(plain.named_buffers())
    with seeded(0):
        recalibrate_batchnorm(plain, batches, buffers.keys() - control.no_statistics.keys())
    return {name: tensor for name, tensor in buffers.items() if name in control.no_statistics}


def _sample(control: Switch, data: Iterable[Any]) -> list[Batch]:
    """Draw with a copy at full width, since other threads may be calling the model."""
    twin = switch_of(clone(control.model, share_weights=True))
    twin.active = twin.whole
    return draw(twin.model, data).fitting


@torch.no_grad()
def _make_plain(control: Switch, subnet: Subnet) -> nn.Module:
    """Turn the switch's model into a subnet, by edits that take the place of the one that made it elastic."""
    model, layout, plan = control.model, control.layout, plan_of(control.model)
    *earlier, elastic = plan.edits
    assert isinstance(elastic, MakeElastic), "an elastic model takes no further edits"
    values, kept, axes = control.tensors(subnet), control.kept(subnet), defaultdict(list)
    for name, row in layout.tensors.items():
        for dim, axis in enumerate(row):
            if axis is not None and len(kept[axis]) < len(layout.axes[axis]):
                axes[axis].append((name, dim))
    edits: list[Edit] = [Slice(axes=places, keep=kept[axis].tolist()) for axis, places in axes.items()]
    for module, attribute, new in control.sizes(subnet):
        if (old := getattr(model.get_submodule(module), attribute)) != new:
            edits.append(SetSize(module=module, attribute=attribute, old=old, new=new))
    for name, size in zip(layout.kernels, subnet.kernels, strict=True):
        edits += cropping(name, model.get_submodule(name), size)
    edits += [drop for stage in elastic.stages for drop in stage if drop.module in control.skipped(subnet)]
    edits += [Downscale(scale=subnet.resolution)] if subnet.resolution < 1 else []
    control.detach()
    set_plan(model, Plan(original=plan.original, edits=earlier))
    apply_edits(model, edits)
    for name, tensor in named_tensors(model).items():
        if (value := values.get(name)) is not None and value is not tensor:
            tensor.copy_(value)
    return model


def _read(control: Switch, width: Any, skip: Any, kernel: Any, resolution: Any) -> Subnet:
    layout = control.layout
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
    _check_among("skip", skip, range(max(map(len, control.stages), default=0) + 1))
    _check_among("kernel", kernel, [None, *sorted({n for sizes in layout.kernels.values() for n in sizes})])
    _check_among("resolution", resolution, [1, *layout.resolutions])
    return Subnet(
        tuple(nearest(sizes, shares.get(name, 1) * sizes[0]) for name, sizes in layout.groups.items()),
        tuple(min(skip, len(stage)) for stage in control.stages),
        tuple(nearest(sizes, kernel or sizes[0]) for sizes in layout.kernels.values()),
        float(resolution),
    )


def _check_among(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        advice = " The method 'ofa' makes it elastic, where the model allows." * (len(allowed) == 1)
        raise ThinnerError(
            f"{name} can be {', '.join(map(str, allowed))} in this model; got {value!r}.{advice}"
        )


def _widths(layout: Layout) -> str:
    return ", ".join(f"{share:g}" for share in (*layout.listed, 1))
