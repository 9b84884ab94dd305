"""The interface of a morphism: it lists the places where it applies, and makes a changed model."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from torch import nn

from thinner.calibration.sample import Sample, some_of
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs
from thinner.graph import Graph, Group
from thinner.graph.coupling import owner
from thinner.training.options import Options

_NORM_SAMPLES = 128


@dataclass(eq=False)
class MorphSite:
    """A place where a morphism can act: a group, layer or block (`part`), and its modules."""

    modules: Sequence[str]
    part: Any
    refusal: str = ""
    """Why the morphism does not apply here, or has failed to verify."""
    risky: bool = False
    """Whether a change here is so hard to repair that a search should rather go elsewhere."""

    @classmethod
    def of_group(cls, group: Group, refusal: str = "", *, risky: bool = False) -> "MorphSite":
        """Make the site of a group, which belongs to every layer that produces its channels."""
        makers = [owner(member.tensor) for member in group.with_role("produces")]
        return cls([group.name, *makers], group, str(group.frozen or refusal), risky)

    @property
    def name(self) -> str:
        """The name by which messages refer to the site."""
        return self.modules[0]

    def matches(self, pattern: str) -> bool:
        """Tell whether one of the site's modules matches a pattern, or lies in a module that does."""
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in self.modules)


class Morphism(Options):
    """A change of architecture that inherits the weights. Its fields are its options.

    What it draws at random, it draws from the global generators.
    """

    exact: ClassVar[bool] = True
    """Whether the function stays as it was."""

    def sites(self, graph: Graph) -> list[MorphSite]:
        """List every place of the right kind, including those that the morphism refuses."""
        raise NotImplementedError

    def apply(self, graph: Graph, sites: Sequence[MorphSite], batches: Sequence[Batch] = ()) -> nn.Module:
        """Return a verified copy of the graph's model, changed at the sites. A site that fails is refused.

        `batches` give new BatchNorm layers their statistics. Without any, none is added.
        """
        raise NotImplementedError

    def fit(self, graph: Graph, sites: Sequence[MorphSite], sample: Sample, outputs: Outputs) -> nn.Module:
        """Do as `apply` does, with the weights that follow the graph's model best on a sample."""
        return self.apply(graph, sites, some_of(sample.fitting, _NORM_SAMPLES))

    def sketch(self, graph: Graph, sites: Sequence[MorphSite], batches: Sequence[Batch] = ()) -> nn.Module:
        """Build the architecture that `apply` gives as cheaply as possible, whatever its weights."""
        return self.apply(graph, sites, batches)


def usable(sites: Sequence[MorphSite]) -> list[MorphSite]:
    """Return the sites that are not refused."""
    return [site for site in sites if not site.refusal]
