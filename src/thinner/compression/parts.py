"""The parts of a model that may shrink, and carrying out a choice for them without data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from thinner.core.state import clone
from thinner.graph import Cut, Graph, Group
from thinner.graph.edits import cut_safely
from thinner.graph.edits.blocks import drop, droppable
from thinner.graph.layers import Table
from thinner.transforms import TRANSFORMS, Transform
from thinner.transforms.channels import cut_to
from thinner.transforms.config import CompressionConfig, SlicedModel, name_of

SLICING = ("channels", "blocks")
"""The transforms that slicing carries out. The others then work on the sliced model."""
CORE = (*SLICING, "rank")
"""The transforms whose parts and prices are made to fit together. Those of any other are checked."""


class Tie(NamedTuple):
    """Groups that must keep one width, of those that it `allows`."""

    groups: Sequence[Group]
    allows: Callable[[int], bool]


class Kind(NamedTuple):
    """Those of a part's options that the report calls by one word, such as the sizes at one placement."""

    way: str
    part: Any
    word: str


@dataclass(frozen=True)
class PrunableParts:
    """What each transform may change in a model, such as `parts["channels"]`, its groups of channels."""

    graph: Graph
    found: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    """The transforms by name, where they are not the registered ones with their default settings."""
    round_to: int | None = None
    ties: Sequence[Tie] = ()
    allows: Mapping[str, Callable[[Any, Any], bool]] = field(default_factory=dict)
    """For some transforms, a test of a part and an option that narrows what is offered."""
    gains: dict[Kind, float] = field(default_factory=dict)
    """For the kinds of option that were timed, how much of the predicted saving is real. Copies share it."""

    @classmethod
    def of(
        cls, graph: Graph, ways: Iterable[str | Transform] | None = None, round_to: int | None = None
    ) -> Self:
        """Ask each of these transforms for its parts. By default they are the usual ones."""
        chosen = [
            TRANSFORMS[way]() if isinstance(way, str) else way
            for way in (usual_ways() if ways is None else ways)
        ]
        transforms = {transform.name: transform for transform in chosen}
        found = {way: transform.find_parts(graph) for way, transform in transforms.items()}
        return cls(graph, found, transforms, round_to)._unprotected()._without_clashes()

    def __getitem__(self, way: str) -> Sequence[Any]:
        return self.found.get(way, ())

    def transform(self, way: str) -> Transform:
        """Return the transform of this name."""
        return self.transforms.get(way) or TRANSFORMS[way]()

    def in_order(self, ways: Iterable[str]) -> list[Transform]:
        """Return the transforms of these names, in the order in which they are applied."""
        return sorted(map(self.transform, ways), key=lambda transform: (transform.order, transform.name))

    def of_positions(self, ways: Iterable[str]) -> set[str]:
        """Return those of the ways that shrink positions."""
        return {way for way in ways if self.transform(way).shrinks_positions}

    def kind_of(self, way: str, part: Any, option: Any) -> Kind:
        """Return the kind of one of a part's options."""
        return Kind(way, part, self.transform(way).describe(part, option)[0])

    def with_parts(self, **found: Sequence[Any]) -> Self:
        """Return a copy in which some transforms have other parts."""
        return replace(self, found={**self.found, **found})

    def slice(
        self,
        choose: Callable[[], CompressionConfig],
        order: Callable[[Group], Tensor] = lambda group: torch.arange(group.width),
        *,
        shims: bool = True,
    ) -> SlicedModel:
        """Remove a config's channels and blocks from a copy of the model, and verify the result.

        Args:
            choose: Gives the config. A part that fails to verify is frozen, and `choose` is called again.
            order: Gives a group's units in the order in which they go.
            shims: Whether sizes that are written into a module's code may be corrected as it runs.
        """
        config = CompressionConfig()

        def choose_cut() -> Cut:
            nonlocal config
            config = choose()
            return cut_to(self.graph, config["channels"], order)

        while True:
            model, cut = cut_safely(self.graph, choose_cut, shims=shims)
            blocks = list(config["blocks"])
            if drop(model, blocks, self.graph.runs):
                return SlicedModel(self.adjusted(config, cut), model, cut)
            culprits = [block for block in blocks if not droppable(self.graph, [block])]
            for block in culprits or blocks:
                assert not block.frozen, "a config leaves frozen blocks alone"
                block.frozen = True

    def adjusted(self, config: CompressionConfig, cut: Cut) -> CompressionConfig:
        """Return a config without the options that its own cut and removed blocks have made void."""
        options: dict[str, dict[Any, Any]] = {}
        for transform in self.in_order(config.options):
            way = transform.name
            for part, chosen in config[way].items():
                option = transform.adjusted(part, chosen, cut)
                if option is not None and (way in SLICING or not config.drops(name_of(part))):
                    options.setdefault(way, {})[part] = option
        damage = {
            (way, part): lost for (way, part), lost in config.damage.items() if part in options.get(way, ())
        }
        return CompressionConfig(options, damage)

    def surviving(self, cut: Cut) -> Self:
        """Return a copy that offers, besides widths and blocks, only the options that a cut leaves whole."""

        def survives(way: str, part: Any, option: Any) -> bool:
            allows = self.allows.get(way)
            return (not allows or allows(part, option)) and self.transform(way).adjusted(
                part, option, cut
            ) == option

        narrowed = {way: partial(survives, way) for way in self.found.keys() - SLICING}
        return replace(self, allows={**self.allows, **narrowed})

    def mock(self, sliced: SlicedModel) -> nn.Module:
        """Return a model that takes as long as the finished one will, but whose weights are not fitted."""
        transforms = self.in_order(sliced.config.options)
        shares_weights = not any(transform.writes_weights for transform in transforms)
        mock = replace(sliced, model=clone(sliced.model, share_weights=shares_weights))
        for transform in transforms:
            for part, option in sliced.config[transform.name].items():
                transform.apply(mock, part, option)
        return mock.model

    def _unprotected(self) -> Self:
        """Leave out the parts that touch a protected tensor."""
        graph = self.graph
        free = {
            way: [part for part in self[way] if graph.protected.isdisjoint(transform.touched(part, graph))]
            for way, transform in self.transforms.items()
            if way not in CORE
        }
        return self.with_parts(**free)

    def _without_clashes(self) -> Self:
        """Leave unfactorized the weights that another transform changes, and the tables that a block uses."""
        others = [transform for way, transform in self.transforms.items() if way not in CORE]
        taken = {
            item for other in others for part in self[other.name] for item in other.touched(part, self.graph)
        }

        def is_free(layer: Any) -> bool:
            in_block = isinstance(layer, Table) and any(
                b.holds(op) for b in self["blocks"] for op in layer.ops
            )
            return layer.weight not in taken and not in_block

        return self.with_parts(rank=list(filter(is_free, self["rank"]))) if self["rank"] else self


def usual_ways(*, positions: bool = False) -> list[str]:
    """Return the names of the transforms that are used unless the caller names others."""
    usual = (each for each in TRANSFORMS.values() if each.by_default)
    return [each.name for each in usual if positions or not each.shrinks_positions]
