"""The interface of a way to shrink a model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

from numpy.typing import ArrayLike

from thinner.backends import Backend
from thinner.calibration.backward import measure_damage
from thinner.core.plugins import Plugins
from thinner.core.state import clone
from thinner.graph import Cut, Graph, Group, Op
from thinner.graph.costs import Charge, Cost, Widths, Work
from thinner.graph.edits.plan import by_edits_only
from thinner.graph.layers import Layer
from thinner.training import Hook
from thinner.transforms.calibrator import Calibrator
from thinner.transforms.config import CompressionConfig, SlicedModel, name_of

Part = TypeVar("Part")
Option = TypeVar("Option")
ChangedLayers: TypeAlias = Mapping[Layer, Layer | None]
"""For each layer that a transform changed, the layer to refit in its place, or None if there is none."""


class SizeGrid(NamedTuple):
    """How finely sizes are offered, and for which cost."""

    cost: Cost
    steps: int
    """The least number of steps from a part's full size down to nothing."""
    round_to: int | None

    def step(self, size: int) -> int:
        """Return the distance between the sizes to offer for a part: `round_to`, or a power of 2 up to 16."""
        natural = min(16, 2 ** max(0, (size // self.steps).bit_length() - 1))
        return self.round_to or max(natural, self.cost.step)


class Pricing(NamedTuple):
    """The cost of a part's options, where that is not simply a share of the cost of the unchanged part."""

    groups: Sequence[Group]
    """The groups on whose widths the cost depends."""
    cost: Callable[[Any, Any, Widths], Any]
    """From an option's number (0 for none), the unchanged cost and the widths. Arrays broadcast."""


class Transform(Generic[Part, Option]):
    """A way to shrink a model: it finds parts, and offers each some options that have a cost and a damage.

    The allocator chooses among the options of all transforms together. A new transform sets `name` and
    defines `find_parts`, `options`, `cost_share` and `apply`. The other methods have defaults. Pass it in
    `using=`, or add it to `TRANSFORMS`.

    A part is a module's name, or a hashable object with such a `name`. An option is any hashable value.

    A weight that one of its parts touches is not offered to "rank", whether or not that part is then changed.
    """

    name: ClassVar[str]
    by_default: ClassVar[bool] = False
    """Whether `compress` uses it when `using` is left out."""
    order: ClassVar[int] = 100
    """Transforms are applied from the lowest order to the highest."""
    saves_only_time: ClassVar[bool] = False
    """Whether it lowers no MACs, parameters or energy, and its time can only be measured on this machine."""
    shrinks_positions: ClassVar[bool] = False
    """Whether it changes the positions that layers work on. It then saves only MACs and time, and is applied
    after the refit."""
    writes_weights: ClassVar[bool] = True
    """Whether `apply` may write into weights, which a copy can then not share with the original."""
    soft_weight: ClassVar[float | None] = None
    """The `soft_weight` with which a model recovers from this transform, if not the usual one."""

    def for_backend(self, backend: Backend) -> Self:
        """Return the transform as it works for a back end, or raise a ThinnerError if it cannot."""
        return self

    # What there is to choose from. None of this needs data.

    def find_parts(self, graph: Graph) -> Sequence[Part]:
        """Return the parts that may change. Those that touch what `ignore` protects are dropped from them."""
        raise NotImplementedError

    def options(self, part: Part, grid: SizeGrid) -> Sequence[Option]:
        """Return what may be done to a part, the mildest first. Leaving it unchanged is always allowed."""
        raise NotImplementedError

    # What the options cost.

    def touched(self, part: Part, graph: Graph) -> Collection[Op | str]:
        """Return the ops and the names of the parameters whose cost changes: by default the module's."""
        if isinstance(part, Layer):
            return [part.weight, *part.ops]
        prefix = f"{name_of(part)}.".removeprefix(".")
        ops = [op for op in graph.traces[0].ops if f"{op.module}.".startswith(prefix)]
        return [*ops, *(name for name, _ in graph.model.named_parameters() if name.startswith(prefix))]

    def cost_share(self, part: Part, option: Option, widths: Widths) -> float:
        """Return the share of their cost that the touched ops and parameters keep, at these group widths."""
        raise NotImplementedError

    def share_of(self, item: Op | str, part: Part, option: Option, widths: Widths) -> float:
        """Return the share that one touched op or parameter keeps. Override this if they are not alike."""
        return self.cost_share(part, option, widths)

    def added_work(self, part: Part, option: Option) -> Work | None:
        """Return the work of any new ops that the shares leave out."""
        return None

    def pricing(
        self, part: Part, options: Sequence[Option], charges: Sequence[Charge], graph: Graph, cost: Cost
    ) -> Pricing | None:
        """Return what the options make of some of the part's charges, if `cost_share` cannot express that."""
        return None

    def nearest(self, options: Sequence[Option], option: Option) -> int | None:
        """Return the place in `options` of the one that `pricing` should take for `option`, if any."""
        return options.index(option) if option in options else None

    # What the options do to the answers.

    def calibrated(self, parts: Sequence[Part], calibrator: Calibrator) -> Sequence[Part]:
        """Return those of the parts whose damage can be predicted. The others stay unchanged."""
        return parts

    def damage(self, part: Part, options: Sequence[Option], calibrator: Calibrator) -> ArrayLike:
        """Return each option's damage. By default each is applied alone, and measured on a few samples."""
        return [calibrator.once(self._measure, part, option) for option in options]

    def damage_after_cut(
        self, part: Part, options: Sequence[Option], calibrator: Calibrator, sliced: SlicedModel
    ) -> ArrayLike:
        """Return each option's damage, now that it is known which channels and blocks are gone."""
        return self.damage(part, options, calibrator)

    # Carrying out the choice.

    def adjusted(self, part: Part, option: Option, cut: Cut) -> Option | None:
        """Return what is left of an option once channels are cut, or None if it now changes nothing.

        The allocator's last choice, after the cut, is among the options that this returns as they are.
        """
        return option

    def apply(self, sliced: SlicedModel, part: Part, option: Option) -> None:
        """Change `sliced.model` in place, without data. Structure changes by `apply_edits`, so that it saves.

        The search for a speed-up times this model, so it must be as fast as the fitted one.
        """
        raise NotImplementedError

    def apply_fitted(self, sliced: SlicedModel, calibrator: Calibrator) -> ChangedLayers:
        """Make all of this transform's changes to the final model. Override this to fit them to the data."""
        touched: set[Op | str] = set()
        for part, option in sliced.config[self.name].items():
            self.apply(sliced, part, option)
            touched.update(self.touched(part, calibrator.graph))
        return {layer: None for layer in calibrator.layers if touched.intersection(layer.ops)}

    def recovery_hooks(self, chosen: Mapping[Part, Option]) -> list[Hook]:
        """Return any hooks that must keep these changes in place while the model trains."""
        return []

    # Reporting.

    def describe(self, part: Part, option: Option) -> tuple[str, int, int]:
        """Return a word for the change, and the part's size before and after. By default in percent."""
        return f"{self.name} (% of cost)", 100, round(100 * self.cost_share(part, option, {}))

    def report_fields(self, chosen: Mapping[Part, Option]) -> dict[str, Any]:
        """Return any further fields of the report, which may include `notes`."""
        return {}

    def _measure(self, calibrator: Calibrator, part: Part, option: Option) -> float:
        graph, config = calibrator.graph, CompressionConfig({self.name: {part: option}})
        trial = SlicedModel(config, clone(graph.model), Cut(graph, {}))
        with by_edits_only(trial.model, self.name):
            self.apply(trial, part, option)
        return measure_damage(
            graph.model, trial.model, calibrator.sample.fitting, calibrator.outputs, calibrator.seed
        )


TRANSFORMS = Plugins[type[Transform]]("transform", "thinner.transforms")
"""The transforms that `using=` can name. Each enters itself from its own file or folder in this package."""
