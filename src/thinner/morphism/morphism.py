"""What every morphism offers: the places where it applies, and a changed copy of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from torch import nn

from thinner.calibration.sample import Sample, some_of
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs
from thinner.graph import Graph, Group
from thinner.graph.couple import owner
from thinner.training.options import Options

_NORM_SAMPLES = 128


@dataclass(eq=False)
class Site:
    """A group, layer or block, with the modules that it belongs to."""

    modules: Sequence[str]
    part: Any
    refusal: str = ""
    """Why the morphism does not apply here, or has failed to verify."""
    risky: bool = False
    """Whether a change here is so hard to repair that a search should rather go elsewhere."""

    @classmethod
    def of_group(cls, group: Group, refusal: str = "", *, risky: bool = False) -> "Site":
        """A group belongs to every layer that makes its channels."""
        makers = [owner(member.tensor) for member in group.with_role("produces")]
        return cls([group.name, *makers], group, str(group.frozen or refusal), risky)

    @property
    def name(self) -> str:
        """What to call it."""
        return self.modules[0]

    def matches(self, pattern: str) -> bool:
        """Whether one of its modules matches, or lies in one that does."""
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in self.modules)


class Morphism(Options):
    """A change of architecture that inherits the weights. Its fields are its options.

    What it draws at random, it draws from the global generators.
    """

    exact: ClassVar[bool] = True
    """Whether the function stays as it was."""

    def sites(self, graph: Graph) -> list[Site]:
        """Every place of the right kind, those that it refuses included."""
        raise NotImplementedError

    def apply(self, graph: Graph, sites: Sequence[Site], batches: Sequence[Batch] = ()) -> nn.Module:
        """A verified copy of the graph's model, changed at the sites. One that fails gets a refusal.

        `batches` give new BatchNorm layers their statistics. Without any, none is added.
        """
        raise NotImplementedError

    def fit(self, graph: Graph, sites: Sequence[Site], sample: Sample, outputs: Outputs) -> nn.Module:
        """The same, with the weights that follow the graph's model best on a sample."""
        return self.apply(graph, sites, some_of(sample.fitting, _NORM_SAMPLES))

    def sketch(self, graph: Graph, sites: Sequence[Site], batches: Sequence[Batch] = ()) -> nn.Module:
        """The same architecture for the least work, whatever its weights."""
        return self.apply(graph, sites, batches)


def usable(sites: Sequence[Site]) -> list[Site]:
    """Those that are not refused."""
    return [site for site in sites if not site.refusal]
