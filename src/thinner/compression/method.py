"""Reading `method=` and `using=`: which transforms `compress` uses, and what chooses among their options."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from inspect import getattr_static
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, TypeAlias

from torch import nn

from thinner.backends.resolve import ServingTarget
from thinner.compression.parts import SLICING, PrunableParts, usual_ways
from thinner.compression.shrinker import BuiltModel, Shrinker
from thinner.core.errors import BudgetError, ThinnerError, suggest
from thinner.core.plugins import Plugins
from thinner.graph import Graph
from thinner.graph.edits import freeze_unsafe
from thinner.pruning import Criterion
from thinner.registry import entry_of, id_of, lookup, make_method
from thinner.training import TrainingSummary
from thinner.training.labels import Loss
from thinner.training.options import Options
from thinner.transforms import TRANSFORMS, Transform
from thinner.transforms.lowrank import COMPANIONS, Factorization, LowRank, LowRankFactorization, SpatialSplit
from thinner.transforms.positions import Crop, Resolution

Recover: TypeAlias = Callable[..., TrainingSummary]
"""`recover(model, steps, checkpoint, hooks=())` trains a model in place to copy the original."""


class StrategyRun(Protocol):
    """A strategy at work on one model."""

    spent: int
    """The optimizer steps that its search has used."""

    def build(self, share: float) -> BuiltModel:
        """Return a model that keeps at most this share of the cost."""

    def finish(
        self, recover: Recover, model: nn.Module, steps: int, checkpoint: Path | None
    ) -> TrainingSummary | None:
        """Spend the remaining steps on that model."""


class BaseStrategy(Options):
    """What `compress` needs of a method that takes the allocator's place. See `strategies.Strategy`."""

    way: ClassVar[str] = "channels"
    """The transform that it works on."""
    other_ways: ClassVar[tuple[str, ...]] = ()
    """The transforms that it works on as well, unless `using` leaves them out."""
    forms: ClassVar[tuple[type[Factorization], ...]] = (LowRank, SpatialSplit)
    """If the way is "rank", each layer takes the last of these that suits it."""

    def start_run(
        self,
        ways: Collection[str],
        shrinker: Shrinker,
        data: Iterable[Any],
        loss: Loss | None,
        steps: int,
        checkpoint: Path | None,
    ) -> StrategyRun:
        """Begin work on the shrinker's model."""
        raise NotImplementedError


STRATEGY_FOR_KIND = Plugins[Callable[..., BaseStrategy]]("strategy for the kind", "thinner.strategies.evolve")
"""For a kind of method that only searches, such as "evolution", the strategy that takes it as `method`."""

MethodSpec: TypeAlias = str | Criterion | BaseStrategy | None
Way: TypeAlias = str | Transform | type[Transform]
_REQUIRED = ("name", "find_parts", "options", "apply")
"""What every transform defines."""


@dataclass(frozen=True)
class CompressionMethod:
    """How `compress` goes about its job. Without a criterion or a strategy, the allocator decides all."""

    transforms: Mapping[str, Transform]
    criterion: str | Criterion | None = None
    """Orders the units of each group."""
    strategy: BaseStrategy | None = None
    name: str = ""
    needs: Collection[str] = ()

    @classmethod
    def read(
        cls,
        method: MethodSpec,
        options: Mapping[str, Any] | None,
        using: Way | Iterable[Way] | None,
        target: ServingTarget,
        positions: bool,
    ) -> Self:
        """Read the arguments of these names. A method fixes the way to shrink, unless `using` names more.

        Without `using`, `positions` says whether the usual ways include resolution and tokens.
        """
        backend, usual = target.backend, usual_ways(positions=positions)
        found = cls._of_method(method, options, using, usual) if method else None
        if options and not (found and found.strategy):
            raise ThinnerError("options holds a strategy's own options. Name one as method, or leave it out.")
        found = found or cls(_read_ways((backend.ways or usual) if using is None else using))
        if backend.ways and not found.transforms.keys() <= set(backend.ways):
            raise ThinnerError(
                f"runtime={backend.name!r} gains only from {' and '.join(backend.ways)}, so it takes no "
                f"{'method' if method else 'using'} like this. Leave that out, or choose another runtime."
            )
        transforms = {way: copy(each).for_backend(backend) for way, each in found.transforms.items()}
        if isinstance(crop := transforms.get(Crop.name), Crop) and Resolution.name in transforms:
            del transforms[Resolution.name]
            crop.resizes = True
        return replace(found, transforms=transforms)

    @classmethod
    def _of_method(
        cls, method: MethodSpec, options: Mapping[str, Any] | None, using: Any, usual: Sequence[str]
    ) -> Self:
        if isinstance(method, BaseStrategy):
            return cls._of_strategy(make_method(method, BaseStrategy, options=options), using)
        if callable(method):
            return cls(_ways_of(method, "channels", using), method)
        entry = lookup(
            str(method),
            "criterion",
            "reconstruction",
            "factorization",
            "strategy",
            "structured",
            "cost",
            "evolution",
        )
        match entry.kind:
            case "strategy" | "structured":
                return cls._of_strategy(
                    make_method(entry.id, BaseStrategy, entry.kind, options=options), using
                )
            case "evolution":
                return cls._of_strategy(
                    STRATEGY_FOR_KIND[entry.kind](method=entry.id, **(options or {})), using
                )
            case "cost":
                return cls(_read_ways(usual if using is None else using), name=entry.id, needs=entry.needs)
            case "factorization":
                forms = [
                    form for form in (entry.implementation, COMPANIONS.get(entry.implementation)) if form
                ]
                return cls(
                    _ways_of(method, "rank", using) | {"rank": LowRankFactorization(forms)}, name=entry.id
                )
        # The allocator's own order of units is that of `obs`.
        return cls(_ways_of(method, "channels", using), None if method == "obs" else entry.id)

    @classmethod
    def _of_strategy(cls, strategy: BaseStrategy, using: Any) -> Self:
        name, entry, able = id_of(strategy), entry_of(strategy), (strategy.way, *strategy.other_ways)
        transforms = _ways_of(name, strategy.way, using or able)
        if not transforms.keys() <= set(able):
            raise ThinnerError(
                f"method={name!r} works on {' and '.join(able)} alone. Drop using, or the method."
            )
        if "rank" in transforms:
            transforms["rank"] = LowRankFactorization(strategy.forms)
        return cls(transforms, None, strategy, name, entry.needs if entry else ())

    def check(
        self, budget: str, target: ServingTarget, steps: int, meter: Any, portable: bool, train_on: Any
    ) -> None:
        """Refuse arguments that leave the method, a transform or the meter without what it needs."""
        ways = self.transforms.keys()
        if portable and (self.strategy or ways.isdisjoint(SLICING) or not ways <= set(usual_ways())):
            raise ThinnerError(
                "portable=True removes channels and blocks, in the order of a criterion if you name one. "
                "Leave out method and using, or portable."
            )
        for way, transform in self.transforms.items():
            if transform.shrinks_positions and (
                budget in ("params", "energy", "max_bytes") or target.remote_table
            ):
                raise BudgetError(
                    f"Shrinking by {way} takes macs, a max_drop, or a speedup that is timed on this machine. "
                    "Pass one of those, or leave it out of using."
                )
            if transform.saves_only_time and (budget not in ("speedup", "max_drop") or target.remote_table):
                raise BudgetError(
                    f"Shrinking by {way} takes a speedup or a max_drop, timed on this machine. "
                    "Pass one of those, or choose another runtime."
                )
        if train_on and self.strategy:
            raise ThinnerError(
                f"method={self.name!r} trains where the model is. Leave out train_on and move the model. To "
                "aim at another device's speed, pass the table that thinner.profile writes there as runtime."
            )
        if "steps" in self.needs and not steps:
            raise ThinnerError(
                f"method={self.name!r} trains the model as it searches. Pass steps=, such as 400, "
                "or choose 'amc', which needs none."
            )
        if "steps" in self.needs and budget in ("max_drop", "max_bytes"):
            raise ThinnerError(
                f"method={self.name!r} trains towards one size, which {budget} does not give, nor does "
                "a call with no budget. Pass a list of values for macs, params, energy or speedup."
            )
        if ("meter" in self.needs or meter is not None) and not (callable(meter) and budget == "energy"):
            raise ThinnerError(
                "Measured energy needs both energy=, the share to keep, and meter=, a function "
                "meter(model, example) -> joules."
            )

    def strategy_for(
        self, shrinker: Shrinker, data: Iterable[Any], loss: Loss | None
    ) -> Callable[[int, Path | None], StrategyRun] | None:
        """Return a function that starts the strategy, if there is one, from its steps and checkpoint."""
        if not self.strategy:
            return None
        return partial(self.strategy.start_run, list(self.transforms), shrinker, data, loss)

    def find_parts(self, graph: Graph, round_to: int | None, shims: bool) -> PrunableParts:
        """Return what may shrink. A strategy looks for the parts of any unusual transforms itself."""
        if "channels" in self.transforms:
            freeze_unsafe(graph, shims=shims)
        transforms = [each for each in self.transforms.values() if each.by_default or not self.strategy]
        parts = PrunableParts.of(graph, transforms, round_to)
        if len(transforms) == 1 and isinstance(transforms[0], LowRankFactorization):
            transforms[0].check_alone(graph, parts["rank"])
        return parts


def _read_ways(using: Way | Iterable[Way]) -> dict[str, Transform]:
    ways: Sequence[Any] = (
        list(using) if isinstance(using, Iterable) and not isinstance(using, str) else [using]
    )
    transforms = {}
    for way in ways:
        found = TRANSFORMS.get(way) if isinstance(way, str) else way
        transform = found() if isinstance(found, type) and issubclass(found, Transform) else found
        if not isinstance(transform, Transform):
            names = ", ".join(map(repr, TRANSFORMS))
            raise ThinnerError(
                f"using takes {names} or a Transform, not {way!r}.{suggest(str(way), TRANSFORMS)}"
            )
        if lacks := [
            key for key in _REQUIRED if getattr_static(transform, key, None) is vars(Transform).get(key)
        ]:
            raise ThinnerError(f"The transform {type(transform).__name__} must define {', '.join(lacks)}.")
        transforms[transform.name] = transform
    if not transforms:
        raise ThinnerError(f"using is empty. Name at least one of {', '.join(usual_ways())}.")
    return transforms


def _ways_of(method: Any, way: str, using: Any) -> dict[str, Transform]:
    transforms = _read_ways(using or way)
    if way not in transforms:
        raise ThinnerError(f"method={method!r} works on {way}, which using leaves out. Drop one of the two.")
    return transforms
