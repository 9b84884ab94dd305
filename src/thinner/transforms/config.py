"""What is to be done to a model, and the model while that is being carried out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from thinner.graph import Cut


@dataclass(frozen=True)
class CompressionConfig:
    """The option that each changed part of a model takes, such as `{"channels": {group: 48}}`."""

    options: Mapping[str, Mapping[Any, Any]] = field(default_factory=dict)
    """For the name of each transform, its parts with their options. Other parts stay as they are."""
    damage: Mapping[tuple[str, Any], float] = field(default_factory=dict, compare=False)
    """The predicted damage by transform and part, if the allocator made the choice."""

    def __getitem__(self, way: str) -> Mapping[Any, Any]:
        return self.options.get(way, {})

    @property
    def total_damage(self) -> float:
        """The predicted damage of all the changes."""
        return sum(self.damage.values())

    def damage_by(self, ways: Collection[str]) -> float:
        """Return the predicted damage of the changes that some transforms make."""
        return sum(lost for (way, _), lost in self.damage.items() if way in ways)

    def drops(self, name: str) -> bool:
        """Return whether a module or a tensor lies in a block that is removed."""
        return any(block.holds(name) for block in self["blocks"])


@dataclass(eq=False)
class SlicedModel:
    """A copy of a model without the channels and blocks that a config removes.

    The remaining changes of the config are then made to `model`, each by its transform.
    """

    config: CompressionConfig
    model: nn.Module
    cut: Cut
    """Which units of the original are gone."""
    trained: bool = False
    """Whether the weights were trained for this cut, so that they need no correction for it."""
    cache: dict[Any, Any] = field(default_factory=dict, init=False)
    """Whatever a transform has worked out about this copy."""


def name_of(part: Any) -> str:
    """Return the name of a part, which is either a module's name or an object that has one."""
    return part if isinstance(part, str) else part.name
