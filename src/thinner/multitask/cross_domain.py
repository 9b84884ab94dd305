"""Twin networks that come to share the channels in which they are alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pydantic import Field
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor, nn
from torch.nn.utils import parametrize

from thinner.core.batches import Batch
from thinner.core.torch_private import child_table, parameter_table
from thinner.core.weights import at_least_float32
from thinner.graph.layers import Layer
from thinner.multitask.backbone import Backbone, Head
from thinner.multitask.sharing import NEEDS, JointMethod, TrainStage
from thinner.registry import register
from thinner.training import Hook, Run, Terms

_GROUPINGS = 4


def channels_of(nets: list[nn.Module], layer: Layer) -> Tensor:
    """Return a row for each input channel of a layer in each network, with the weights that read it."""
    weights = [net.get_parameter(layer.weight) for net in nets]
    rows = torch.cat([(w if layer.transposed else w.transpose(0, 1)).flatten(1) for w in weights])
    return at_least_float32(rows)


def cluster_rows(rows: Tensor, count: int) -> Tensor:
    """Assign the rows to exactly `count` clusters by Ward's method: each merge adds the least scatter."""
    if count >= len(rows):
        return torch.arange(len(rows), device=rows.device)
    wide = rows.detach().cpu().double()
    tree = linkage(squareform(torch.cdist(wide, wide).numpy(), checks=False), "ward")
    tree[:, 2] = np.arange(len(tree))  # equal distances would leave fewer clusters
    return torch.as_tensor(fcluster(tree, count, "maxclust") - 1, device=rows.device).long()


def centres_of(rows: Tensor, clusters: Tensor, count: int) -> Tensor:
    """Return the mean of each cluster."""
    sums = rows.new_zeros(count, rows.shape[1]).index_add(0, clusters, rows)
    return sums / clusters.bincount(minlength=count)[:, None]


class SelectChannels(nn.Module):
    """Selects one network's weight from the pool of channels that all networks share."""

    clusters: Tensor

    def __init__(self, clusters: Tensor, transposed: bool) -> None:
        super().__init__()
        self.transposed = transposed
        self.register_buffer("clusters", clusters.clone())

    def forward(self, pool: Tensor) -> Tensor:
        return pool.index_select(0 if self.transposed else 1, self.clusters)


@torch.no_grad()
def tie(nets: list[nn.Module], layer: Layer, clusters: Tensor, count: int) -> None:
    """Replace the networks' weights in a layer by one parameter that holds each cluster's mean."""
    weight, name = nets[0].get_parameter(layer.weight), layer.weight.rpartition(".")[2]
    centres = centres_of(channels_of(nets, layer), clusters, count).to(weight.dtype)
    if not layer.transposed:
        centres = centres.view(count, len(weight), *weight.shape[2:]).transpose(0, 1).contiguous()
    pool = nn.Parameter(centres, weight.requires_grad)
    for net, own in zip(nets, clusters.chunk(len(nets)), strict=True):
        module = net.get_submodule(layer.name)
        setattr(module, name, pool)
        parametrize.register_parametrization(module, name, SelectChannels(own, layer.transposed), unsafe=True)


class _ClusterPenalty(Hook):
    """Pulls each channel towards its cluster, and clusters them anew now and then."""

    def __init__(self, nets: list[nn.Module], counts: dict[Layer, int], strength: float) -> None:
        self.nets, self.counts, self.strength = nets, counts, strength
        self.clusters: list[Tensor] = []

    def setup(self, run: Run) -> None:
        self.run = run

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        scatters = []
        for (layer, count), clusters in zip(self.counts.items(), self.clusters, strict=False):
            rows = channels_of(self.nets, layer)
            clusters = clusters.to(rows.device)
            centres = centres_of(rows.detach(), clusters, count)
            scatter = (rows - centres[clusters]).square().sum()
            scatters.append(scatter / (rows.detach().square().sum() + 1e-30))
        if not scatters:
            return terms
        return terms | {"scatter of channels": self.strength * torch.stack(scatters).sum()}

    def after_step(self) -> None:
        if self.run.step % max(1, self.run.steps // _GROUPINGS) == 0 and self.run.step < self.run.steps:
            self.clusters = [cluster_rows(channels_of(self.nets, key), n) for key, n in self.counts.items()]

    def state_dict(self) -> dict[str, Any]:
        return {"clusters": self.clusters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clusters = state["clusters"]


@register(
    "cross-domain-share",
    "multitask",
    paper="Cross Domain Model Compression by Structurally Weight Sharing, Gao 2019",
    needs=NEEDS,
)
class CrossDomainShare(JointMethod):
    """Each domain has a twin of the network. Input channels that are alike, in one twin or several, are tied.

    For half of the steps, a graph penalty, the sum of A_ij |w_i - w_j|^2, draws each layer's channels into
    clusters. Each cluster then becomes one set of weights, and the rest of the steps fine-tune. First layers,
    norms, biases and heads stay private.

    This follows the paper in outline only. A joins the channels of one cluster, found by Ward's method four
    times over, in place of its spectral embedding. Tying saves parameters here, and no MACs.
    """

    width: float = Field(default=1.5, gt=0)
    """The clusters in a layer, for all twins together, as a multiple of one twin's channels."""
    strength: float = Field(default=1.0, ge=0)

    def build(self, backbone: Backbone, heads: Mapping[str, Head]) -> list[nn.Module]:
        return backbone.branches(heads.values(), 0)

    def train(self, nets: list[nn.Module], backbone: Backbone, stage: TrainStage) -> None:
        counts = self._counts(backbone, len(nets))
        stage(hooks=[_ClusterPenalty(nets, counts, self.strength)], during=(0, 0.5))
        for layer, count in counts.items():
            tie(nets, layer, cluster_rows(channels_of(nets, layer), count), count)
        stage(during=(0.5, 1))

    def reshape(self, nets: list[nn.Module], backbone: Backbone) -> None:
        for layer, count in self._counts(backbone, len(nets)).items():
            rows = channels_of(nets, layer)
            tie(nets, layer, torch.arange(len(rows), device=rows.device) % count, count)

    def make_plain(self, net: nn.Module) -> None:
        for module in list(net.modules()):
            parts = child_table(module).get("parametrizations")
            if isinstance(parts, nn.ModuleDict) and isinstance(parts[next(iter(parts))][0], SelectChannels):  # type: ignore[index]
                weights = {name: nn.Parameter(getattr(module, name).detach()) for name in parts}
                # torch's own removal would also strip the class that this copy shares with the original.
                module.__class__ = parametrize.type_before_parametrizations(module)
                del child_table(module)["parametrizations"]
                table = parameter_table(module)
                ordered = weights | table
                table.clear()
                table.update(ordered)

    def _counts(self, backbone: Backbone, twins: int) -> dict[Layer, int]:
        layers = backbone.choose_layers(None)[1:]
        return {layer: max(1, round(min(self.width, twins) * len(layer.inputs))) for layer in layers}
