"""The interface of a morphism, and the base of those that act on one plain layer at a time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import torch
from torch import nn

from thinner.calibration.sample import Sample, some_of
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs, outputs_on, same_outputs
from thinner.core.state import clone, differentiating, drop_caches
from thinner.core.torch_private import AnyBatchNorm
from thinner.graph import Graph, Group
from thinner.graph.coupling import owner
from thinner.graph.edits import Factor, apply_edits
from thinner.graph.edits.plan import Edit
from thinner.graph.edits.substitutions import replaceable
from thinner.graph.layers import Layer, find_layers
from thinner.training.batchnorm import match_batchnorm
from thinner.training.options import Options

_NORM_SAMPLES = 128
_PLAIN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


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


class Layerwise(Morphism):
    """The base of such morphisms. A subclass gives its refusals, its edit and its new weights."""

    def refusal(self, graph: Graph, layer: Layer, old: Factor) -> str:
        """Say why the morphism does not apply to a layer, or return "" if it does."""
        return ""

    def edit(self, layer: Layer, old: Factor, norm: bool) -> Edit:
        """Return the change of structure. `norm` says whether new layers may have a BatchNorm."""
        raise NotImplementedError

    def initialise(self, new: Any, old: Any) -> None:
        """Set the weights of the module that now stands in the old one's place."""

    def sites(self, graph: Graph) -> list[MorphSite]:
        return [
            MorphSite([layer.name], layer, refusal or self.refusal(graph, layer, factor_of(graph, layer)))
            for layer, refusal in plain_layers(graph).items()
        ]

    def apply(self, graph: Graph, sites: Sequence[MorphSite], batches: Sequence[Batch] = ()) -> nn.Module:
        want = outputs_on(graph.model, graph.batches) if self.exact else None

        def attempt(sites: Sequence[MorphSite]) -> nn.Module | None:
            model = self._changed(graph, [site.part for site in sites], batches)
            with suppress(Exception):  # the model's code needs the layer as it was
                got = outputs_on(model, graph.batches)
                return model if want is None or same_outputs(got, want) else None
            return None

        def passing(sites: Sequence[MorphSite]) -> list[MorphSite]:
            """Bisect sites that fail together, and return those that verify."""
            halves = (sites[: len(sites) // 2], sites[len(sites) // 2 :]) if len(sites) > 1 else ()
            return [site for half in halves for site in (passing(half) if attempt(half) is None else half)]

        if (model := attempt(sites)) is not None:
            return model
        kept = passing(sites)
        model = attempt(kept)
        for site in sites:
            if model is None or site not in kept:
                site.refusal = "the changed model fails, or its outputs differ"
        return clone(graph.model) if model is None else model

    def _changed(self, graph: Graph, layers: list[Layer], batches: Sequence[Batch]) -> nn.Module:
        model = clone(graph.model)
        norms = _norms(model)
        edits = []
        for layer in layers:
            channels_second = all(x.ndim == 2 + len(layer.window.kernel) for x in layer.reads)
            norm = bool(batches and norms and channels_second)
            edits.append(self.edit(layer, factor_of(graph, layer), norm))
        apply_edits(model, edits)
        with torch.no_grad():
            for layer in layers:
                self.initialise(model.get_submodule(layer.name), graph.model.get_submodule(layer.name))
        if added := [name for norm, name in _norms(model).items() if norm not in norms]:
            with differentiating(model, {f"{name}.{part}" for name in added for part in ("weight", "bias")}):
                match_batchnorm(model, batches)
            drop_caches(model)
        return model


def plain_layers(graph: Graph) -> dict[Layer, str]:
    """Map every layer to the reason why no other module can take its place, or to "" if one can."""
    layers = find_layers(graph, grouped=True)
    plain = [
        layer
        for layer in layers
        if isinstance(graph.model.get_submodule(layer.name), _PLAIN) and not layer.transposed
    ]
    free = set(replaceable(graph, plain))
    why = "it is more than a plain layer of torch.nn, or other code reads its weights or settings"
    return {layer: "" if layer in free else why for layer in layers}


def factor_of(graph: Graph, layer: Layer) -> Factor:
    """Describe a plain layer by its sizes."""
    groups = getattr(graph.model.get_submodule(layer.name), "groups", 1)
    inputs, outputs = len(layer.inputs) * groups, len(layer.outputs)
    return Factor(
        inputs=inputs, outputs=outputs, bias=bool(layer.bias), groups=groups, **layer.window._asdict()
    )


def centred(
    inputs: int, outputs: int, kernel: Sequence[int], *, bias: bool = False, groups: int = 1
) -> Factor:
    """Describe a layer whose padding keeps the size of its input's maps."""
    ones, padding = [1] * len(kernel), [side // 2 for side in kernel]
    window: dict[str, Any] = {"kernel": kernel, "stride": ones, "padding": padding, "dilation": ones}
    return Factor(inputs=inputs, outputs=outputs, bias=bias, groups=groups, **window)


def _norms(model: nn.Module) -> dict[nn.Module, str]:
    return {module: name for name, module in model.named_modules() if isinstance(module, AnyBatchNorm)}
