"""Dynamic capacity networks: coarse layers run everywhere, and the model's own only where they matter."""

from typing import Any

from pydantic import Field
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.outputs import relative_error
from thinner.dynamic.builder import NoPlaceError, RouterBuilder
from thinner.dynamic.method import AdaptiveMethod, GateHook, RouterTraining
from thinner.graph import Call
from thinner.nn.routers import RoutedModule
from thinner.nn.routers.base import PendingCall
from thinner.nn.routers.exits import Capacity
from thinner.registry import register
from thinner.training import Run, Terms, TrainingSummary


@register("dcn", "dynamic", paper="Dynamic Capacity Networks, Almahairi 2016", needs=("data", "steps"))
class DynamicCapacity(AdaptiveMethod):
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

    def attach(self, builder: RouterBuilder) -> None:
        builder.classes()
        if not (row := _fine_layers(builder)):
            raise NoPlaceError(
                "The model has no layers to run on patches: that takes a row of modules from one image-like "
                "map to another, with a convolution after them.",
                "Choose 'aig' or 'multi-exit'.",
            )
        x, y = row[0].inputs[0].shape, row[-1].outputs[0].shape
        sizes = {"stride": _stride(row), "grid": self.grid, "margin": self.margin}
        routed_modules = [RoutedModule(call.module) for call in row]
        builder.route(Capacity, routed_modules, widths=[x[1], self.width, y[1]], **sizes)

    def train(self, training: RouterTraining) -> TrainingSummary:
        return training.distill(HintHook(self, training), method="kd", fresh=training.router.parameters())


class HintHook(GateHook):
    """Adds the loss that pulls the coarse vectors towards the fine ones that replace them."""

    def setup(self, run: Run) -> None:
        super().setup(run)
        self.router.threshold.value.fill_(min(max(1 - self.target, 0.01), 0.99))

    @property
    def active(self) -> bool:
        return True

    def relaxed(self, index: int, call: PendingCall) -> Tensor:
        self.values = self.router.state.values
        return self.router.run_module(index, call)

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        refined = self.values["refined"][:, None]
        coarse, fine = (self.values[name].float() * refined for name in ("coarse", "fine"))
        return terms | {"hint": relative_error(coarse, fine.detach())}


def _fine_layers(builder: RouterBuilder) -> list[Call]:
    """Find the row of modules with the most MACs in which each alone reads the one before."""
    convs = [op for op in builder.trace.ops if op.name == "conv2d" and min(op.outputs[0].shape[2:]) > 1]
    after: dict[Any, Call] = {}
    for call in reversed(builder.calls.values()):  # so that the outermost stays
        if convs and call.start < call.stop <= convs[-1].index and _is_link(builder, call):
            after[call.inputs[0]] = call
    rows = []
    for call in after.values():
        row = [call]
        while following := after.get(row[-1].outputs[0]):
            row.append(following)
        if _stride(row) and any(builder.macs(call.module) for call in row):
            rows.append(row)
    return max(rows, key=lambda row: (sum(builder.macs(call.module) for call in row), len(row)), default=[])


def _is_link(builder: RouterBuilder, call: Call) -> bool:
    routed = builder.routed_modules.get(call.module)
    if not routed or routed.length or len(call.inputs) != 1:
        return False
    x, y = call.inputs[0], call.outputs[0]
    return x.ndim == y.ndim == 4 and all(call.start <= op.index < call.stop for op in x.readers)


def _stride(row: list[Call]) -> int:
    """Return the power of two by which a row of modules shrinks both sides to a map, or else 0."""
    before, after = row[0].inputs[0].shape[2:], row[-1].outputs[0].shape[2:]
    fitting = (n for n in (1, 2, 4, 8, 16, 32, 64) if tuple(-(-side // n) for side in before) == after)
    return next(fitting, 0) if min(after) > 1 else 0
