"""Reading `method=` and `using=`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

from thinner.compression.budget import read_ways
from thinner.compression.parts import PrunableParts
from thinner.core.errors import ThinnerError
from thinner.elastic import ElasticContext, ElasticStrategy
from thinner.graph import Graph
from thinner.graph.edits import freeze_unsafe
from thinner.pruning import Criterion
from thinner.registry import Kind, lookup, methods
from thinner.strategies import Evolve, Strategy, StrategyContext
from thinner.transforms.lowrank import COMPANIONS, USUAL_FORMS, Factorization

MethodSpec: TypeAlias = str | Criterion | Strategy | None
_KINDS: tuple[Kind, ...] = (
    "criterion",
    "reconstruction",
    "factorization",
    "strategy",
    "structured",
    "cost",
    "evolution",
)


@dataclass(frozen=True)
class Approach:
    """How `compress` goes about its job."""

    ways: Collection[str]
    criterion: str | Criterion | None = None
    forms: Sequence[type[Factorization]] = USUAL_FORMS
    strategy: Strategy | None = None
    name: str = ""
    needs: Collection[str] = ()

    @classmethod
    def of(cls, method: MethodSpec, using: str | Iterable[str] | None) -> Self:
        """A method fixes the way to shrink, unless `using` names more. Our own `obs` needs no scores."""
        if method is None:
            return cls(read_ways(using))
        if isinstance(method, Strategy):
            return cls._of_strategy(method, using)
        if callable(method):
            return cls(_ways(method, "channels", using), method)
        entry = lookup(method, *_KINDS)
        match entry.kind:
            case "strategy" | "structured":
                return cls._of_strategy(entry.implementation(), using)
            case "evolution":
                return cls._of_strategy(Evolve(method=method), using)
            case "cost":
                return cls(read_ways(using), name=method, needs=entry.needs)
            case "factorization":
                forms = [*filter(None, (entry.implementation, COMPANIONS.get(entry.implementation)))]
                return cls(_ways(method, "rank", using), forms=forms, name=method)
        return cls(_ways(method, "channels", using), None if method == "obs" else method)

    @classmethod
    def _of_strategy(cls, strategy: Strategy, using: str | Iterable[str] | None) -> Self:
        known = methods("strategy", "structured")
        entry = next((m for m in known if isinstance(strategy, m.implementation)), None)
        name = entry.id if entry else type(strategy).__name__
        able = strategy.ways if isinstance(strategy, ElasticStrategy) else (strategy.way,)
        if not (ways := _ways(name, strategy.way, using) if using else set(able)) <= set(able):
            raise ThinnerError(
                f"method={name!r} works on {' and '.join(able)} alone. Drop using, or the method."
            )
        return cls(ways, None, strategy.forms, strategy, name, entry.needs if entry else ())

    @property
    def workshop(self) -> Callable[..., StrategyContext]:
        """The kind of workshop that the strategy needs."""
        return (
            partial(ElasticContext, self.ways)
            if isinstance(self.strategy, ElasticStrategy)
            else StrategyContext
        )

    def check(self, budget: str, steps: int, meter: Any, portable: bool, train_on: Any) -> None:
        """Refuse arguments that leave the method, or the meter, without what it needs."""
        if portable and (self.strategy or self.ways == {"rank"}):
            raise ThinnerError(
                "portable=True removes channels and blocks, in the order of a criterion if you name one. "
                "Leave out method and using, or portable."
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
        if "steps" in self.needs and budget == "max_drop":
            raise ThinnerError(
                f"method={self.name!r} trains towards one size, which max_drop does not give. "
                "Pass a list of values for macs, params, energy or speedup."
            )
        if ("meter" in self.needs or meter is not None) and not (callable(meter) and budget == "energy"):
            raise ThinnerError(
                "Measured energy needs both energy=, the share to keep, and meter=, a function "
                "meter(model, example) -> joules."
            )

    def menu(self, graph: Graph, round_to: int | None, shims: bool) -> PrunableParts:
        """What may shrink. A factorization that suits none of the layers is refused."""
        if "channels" in self.ways:
            freeze_unsafe(graph, shims=shims)
        menu = PrunableParts.of(graph, self.ways, self.forms, round_to)
        suited = (form.suits(layer.window) for form in self.forms for layer in menu.factorable)
        if self.name and self.ways == {"rank"} and menu.factorable and not any(suited):
            raise ThinnerError(
                f"method={self.name!r} factorizes dense convolutions that are larger than 1x1, and the model "
                "has none that can be replaced. Choose 'svd', which takes linear layers too."
            )
        return menu


def _ways(method: Any, way: str, using: str | Iterable[str] | None) -> set[str]:
    if way not in (ways := read_ways(using or way)):
        raise ThinnerError(f"method={method!r} works on {way}, which using leaves out. Drop one of the two.")
    return ways
