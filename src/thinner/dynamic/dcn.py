"""Coarse layers everywhere, and the model's own only where they matter."""

from typing import Any

from pydantic import Field
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.outputs import relative_error
from thinner.distillation.distiller import make_method
from thinner.dynamic.method import GateHook, Method, RouterTraining
from thinner.dynamic.site import NoPlaceError, Site
from thinner.graph import Call
from thinner.nn.routers import Capacity, Station, router_of
from thinner.nn.routers.station import Pending
from thinner.registry import register
from thinner.training import Run, Terms, TrainingSummary


@register("dcn", "dynamic", paper="Dynamic Capacity Networks, Almahairi 2016", needs=("data", "steps"))
class DynamicCapacity(Method):
    """A small network covers the whole image, and the model's own layers only the k most salient patches.

    Saliency is the norm of the gradient of the output's entropy by a coarse vector. Fine vectors replace the
    coarse ones there, and their squared distance trains the coarse layers alone. The fine layers are the
    longest row of modules before the last convolution. Here a patch gives a tile of vectors rather than one.
    """

    grid: int = Field(default=2, ge=2)
    """The tiles along each side."""
    margin: int = Field(default=0, ge=0)
    """How many positions of the coarse map a patch reaches beyond its tile."""
    width: int = Field(default=64, ge=1)
    """The channels of the coarse layers."""

    def attach(self, site: Site) -> None:
        site.classes()
        if not (row := _fine_layers(site)):
            raise NoPlaceError(
                "The model has no layers to run on patches: that takes a row of modules from one image-like "
                "map to another, with a convolution after them.",
                "Choose 'aig' or 'multi-exit'.",
            )
        x, y = row[0].inputs[0].shape, row[-1].outputs[0].shape
        sizes = {"stride": _stride(row), "grid": self.grid, "margin": self.margin}
        site.route(Capacity, [Station(call.module) for call in row], widths=[x[1], self.width, y[1]], **sizes)

    def train(self, course: RouterTraining) -> TrainingSummary:
        fresh = list(router_of(course.model).parameters())
        return course.teach(HintHook(self, course), recipe=make_method("kd", {}), fresh=fresh)


class HintHook(GateHook):
    """Draws the coarse vectors to the fine ones that replace them."""

    def setup(self, run: Run) -> None:
        super().setup(run)
        self.router.threshold.value.fill_(min(max(1 - self.target, 0.01), 0.99))

    @property
    def active(self) -> bool:
        return True

    def relaxed(self, index: int, call: Pending) -> Tensor:
        self.notes = self.router.trip.notes
        return self.router.visit(index, call)

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        refined = self.notes["refined"][:, None]
        coarse, fine = (self.notes[name].float() * refined for name in ("coarse", "fine"))
        return terms | {"hint": relative_error(coarse, fine.detach())}


def _fine_layers(site: Site) -> list[Call]:
    """The row of modules with the most MACs in which each alone reads the one before."""
    convs = [op for op in site.trace.ops if op.name == "conv2d" and min(op.outputs[0].shape[2:]) > 1]
    after: dict[Any, Call] = {}
    for call in reversed(site.calls.values()):  # so that the outermost stays
        if convs and call.start < call.stop <= convs[-1].index and _is_link(site, call):
            after[call.inputs[0]] = call
    rows = []
    for call in after.values():
        row = [call]
        while following := after.get(row[-1].outputs[0]):
            row.append(following)
        rows += [row] if _stride(row) and any(site.macs(call.module) for call in row) else []
    return max(rows, key=lambda row: (sum(site.macs(call.module) for call in row), len(row)), default=[])


def _is_link(site: Site, call: Call) -> bool:
    station = site.stations.get(call.module)
    if not station or station.length or len(call.inputs) != 1:
        return False
    x, y = call.inputs[0], call.outputs[0]
    return x.ndim == y.ndim == 4 and all(call.start <= op.index < call.stop for op in x.readers)


def _stride(row: list[Call]) -> int:
    """By how much a row of modules shrinks both sides, or 0 if by no whole number or to a single position."""
    before, after = row[0].inputs[0].shape[2:], row[-1].outputs[0].shape[2:]
    fitting = (n for n in (1, 2, 4, 8, 16, 32, 64) if tuple(-(-side // n) for side in before) == after)
    return next(fitting, 0) if min(after) > 1 else 0
