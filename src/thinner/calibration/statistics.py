"""Calibration: one forward and backward pass over the sample, which gathers every layer's statistics.

The damage of a change is how far it moves the model's outputs. It is predicted by a Kronecker-factored Fisher
(K-FAC) estimate (Martens and Grosse, 2015): changing a layer's weight by D does the damage trace(G D A D^T),
where A is the covariance of the layer's inputs x, and G the second moment of the gradient g at its output.
The gradient is that of a random projection of the outputs (see `Probe`), so it needs no labels.

The exact damage is the mean square of the sum over positions t of g_t . D x_t. With the plain covariance as
A, errors at different positions would count as independent. They are not: before a global pooling, an error
that is alike everywhere adds up. So most of A's rows are sums of one sample's inputs, weighted by a map of
its gradient, which also stresses the positions and samples that matter.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, nn

from thinner.calibration.backward import Backward, Probe
from thinner.calibration.moments import DiskMoments, Gram, Moments, Squares
from thinner.calibration.taps import choose_rows, input_rows, output_rows, pooled_rows, positions
from thinner.core.batches import Batch
from thinner.core.distributed import all_reduce, share
from thinner.core.errors import DataError, ThinnerError
from thinner.core.linalg import damp, definite
from thinner.core.memory import free_memory
from thinner.core.outputs import Outputs
from thinner.core.progress import track
from thinner.core.state import differentiating, observing, seeded
from thinner.core.weights import at_least_float32, device_of, is_finite
from thinner.graph import Group, Member
from thinner.graph.layers import Layer, Table

_FEWEST_ROWS, _ROWS_PER_INPUT = 16_384, 5
_PLAIN, _PLAIN_IF_DENSE = 0.3, 0.8
"""The share of A that comes from single positions. It is higher where each makes a prediction of its own."""
_PLAIN_IF_POINTWISE = 0.95
"""It is higher still for 1x1 convolutions, where sums over positions measured worse."""
_INPUT_DAMPING = 0.05
"""A's damping when there are as many rows as inputs. It falls as the rows grow."""
_UNSEEN = 0.6
"""The variance, as a share of a typical one, that A gains in every direction when the gradient lies on no
more rows than there are inputs. A unit that is idle on so few rows may well be busy on others."""
_GRADIENT_DAMPING, _MOST_SHRINKAGE = 25, 0.6
"""G's damping when there are as many rows as directions in G, and the most that it may be."""
_MANY_CLASSES = 2048
"""An output layer with more keeps only the diagonal of G, which a sample could not fill in anyway."""
_SOLVING = 24
"""The bytes for each entry of a covariance while it is inverted: three copies in float64."""
_ROOM, _ROOM_PER_WEIGHT = 2**31, 0.5
"""The bytes of the sums that one pass holds: so many, or this share of the weights' if that is more."""
_EVEN_TOKENS = 0.1
"""The share of a table's w that all tokens get alike, since the sample misses most of the rare ones."""


@dataclass(frozen=True)
class Statistics:
    """The result of calibration: the moments A and G of each layer and each table of tokens."""

    moments: Mapping[Layer, Moments]
    gates: dict[Group, Tensor]
    """For each gated group, the damage of zeroing each unit alone, with nothing making up for it."""
    tables: Mapping[Layer, Moments]

    @property
    def in_memory(self) -> bool:
        """Whether the moments are in memory. Those on disk are best read one at a time and not kept."""
        return not isinstance(self.moments, DiskMoments)


def rows_wanted(layer: Layer) -> int:
    """Return how many positions to sample for the covariance of a layer's inputs."""
    return max(_FEWEST_ROWS, _ROWS_PER_INPUT * layer.fan_in)


def gather(
    model: nn.Module,
    layers: Sequence[Layer],
    batches: Sequence[Batch],
    outputs: Outputs,
    *,
    gated: Sequence[Group] = (),
    seed: int = 0,
    backward: Backward | None = None,
) -> Statistics:
    """Calibrate a model in eval mode, and leave it as it was. Several processes share the batches.

    A large model takes one pass for each run of layers that fits in memory, and its moments go to disk.
    The `gated` groups are read by more than plain layers, and get an entry in `Statistics.gates`.
    """
    if not (layers or gated):
        return Statistics({}, {}, {})
    parts = _split_for_memory(model, [layer for layer in layers if not isinstance(layer, Table)])
    on_disk = sum(_bytes_of([layer]) for part in parts for layer in part)  # there, no two share their A
    moments = DiskMoments(on_disk, device_of(model)) if len(parts) > 1 else dict[Layer, Moments]()
    tables = [layer for layer in layers if isinstance(layer, Table)]
    with observing(model), differentiating(model, ()), torch.inference_mode(False):
        backward = backward or Backward.suited(model, layers, outputs, batches[0])
        first = _one_pass(backward, parts[0], batches, seed, gated, tables)
        moments.update(first.moments)
        first = replace(first, moments=moments)
        for part in parts[1:]:
            moments.update(_one_pass(backward, part, batches, seed).moments)
    return first


def _one_pass(
    backward: Backward,
    layers: Sequence[Layer],
    batches: Sequence[Batch],
    seed: int,
    gated: Sequence[Group] = (),
    tables: Sequence[Layer] = (),
) -> Statistics:
    model, outputs, samples = backward.model, backward.outputs, sum(batch.size for batch in batches)
    with torch.no_grad():
        selected = outputs.select(batches[0].attempt(model), batches[0])
    probe, logits = Probe(outputs, selected), selected.get(outputs.logits or "")
    is_dense = logits is not None and logits[..., 0].numel() > 4 * batches[0].size
    sums = _LayerSums(model, layers, samples, _PLAIN_IF_DENSE if is_dense else _PLAIN)
    gates, tokens = _GateSums(model, gated, samples), _TableSums(model, tables, samples)
    backward = replace(backward, layers=[*layers, *tables])

    def watch(layer: Layer, x: Tensor, y: Tensor) -> None:
        if y.requires_grad:
            observe = tokens.observe if isinstance(layer, Table) else partial(sums.observe, batch, generator)
            # The model may go on to overwrite x, as in x += layer(x).
            y.register_hook(partial(observe, layer, x.detach().clone()))

    with differentiating(model, gates.weights):
        for index, batch in track(share(batches), "Calibrating"):
            generator = torch.Generator().manual_seed(seed + index)
            project = partial(probe.project, generator=generator)
            with seeded(seed + index):
                gates.add(backward.gradients(batch, project, gates.weights.values(), watch))
    return Statistics(sums.finish(), gates.finish(), tokens.finish())


def _split_for_memory(model: nn.Module, layers: Sequence[Layer]) -> list[list[Layer]]:
    """Split the layers into runs whose sums fit in one pass. Refuse a run that would exhaust the memory."""
    room = max(_ROOM, _ROOM_PER_WEIGHT * sum(parameter.nbytes for parameter in model.parameters()))
    parts: list[list[Layer]] = [[]]
    for layer in layers:
        if parts[-1] and _bytes_of([*parts[-1], layer]) > room:
            parts.append([])
        parts[-1].append(layer)
    need = max(map(_bytes_of, parts)) + _SOLVING * max(map(_side, layers), default=0) ** 2
    if need > (free := free_memory(device_of(model))):
        raise ThinnerError(
            f"Calibration needs about {decimal(need)} for the layers' covariances, and {decimal(free)} is "
            f"free. Leave some layers, such as {max(layers, key=_side).name!r}, to a second call with "
            "ignore=, or use prune."
        )
    return parts


def _side(layer: Layer) -> int:
    return max(layer.fan_in, _gradient_side(layer))


def _gradient_side(layer: Layer) -> int:
    """Return the side of a layer's G, or 0 if only its diagonal is kept."""
    if layer.window.kernel or len(layer.outputs) <= _MANY_CLASSES:
        return len(layer.outputs)
    value = layer.ops[0].outputs[0]
    while not value.returned and len(value.readers) == 1 and len(value.readers[0].inputs) == 1:
        value = value.readers[0].outputs[0]
    return 0 if value.returned else len(layer.outputs)


def _bytes_of(layers: Sequence[Layer]) -> int:
    read = {(layer.reads, layer.window): layer.fan_in for layer in layers}
    return 4 * sum(side**2 for side in (*read.values(), *map(_gradient_side, layers)))


class _LayerSums:
    def __init__(self, model: nn.Module, layers: Sequence[Layer], samples: int, plain: float) -> None:
        self.samples, self.plain = samples, plain
        # Layers that read the same tensor, as queries, keys and values do, share the first one's A.
        firsts: dict[Any, Layer] = {}
        self.first = {layer: firsts.setdefault((layer.reads, layer.window), layer) for layer in layers}
        self.sharers = Counter(self.first.values())
        self.inputs = {first: Gram(first.fan_in, first.matrix(model)) for first in self.sharers}
        self.gradients = {
            layer: (Gram if _gradient_side(layer) else Squares)(len(layer.outputs), layer.matrix(model))
            for layer in layers
        }

    def observe(self, batch: Batch, generator: torch.Generator, layer: Layer, x: Tensor, g: Tensor) -> None:
        """Add one call of a layer, given its input x and the gradient g at its output."""
        count, part = positions(layer, g), batch.size / self.samples
        rows = choose_rows(count, rows_wanted(layer) * part, batch.mask, generator)
        if not len(rows):
            return
        self.gradients[layer].add(_telling_rows(layer, g, len(rows), generator), 1 / self.samples)
        first = self.first[layer]
        plain = _PLAIN_IF_POINTWISE if layer.window.kernel and layer.area == 1 else self.plain
        if layer is first:
            self.inputs[first].add(input_rows(layer, x, rows), plain * part / len(rows))
        if not layer.window.kernel:
            g = g.reshape(batch.size if count % batch.size == 0 else 1, -1, g.shape[-1]).mT
        maps = _mixed_maps(g, len(rows) / 2, generator)
        weight = (1 - plain) * part / self.sharers[first]
        self.inputs[first].add(pooled_rows(layer, x, maps), weight, ones=maps.flatten(2).sum(2).flatten())

    def finish(self) -> dict[Layer, Moments]:
        for gram in (*self.inputs.values(), *self.gradients.values()):
            all_reduce(gram.sums)
        moments = {}
        for first in self.sharers:  # each sum is let go as soon as it has been used
            gram, covariances = self.inputs.pop(first), {}
            layers = [layer for layer in self.first if self.first[layer] is first]
            telling = max(float(self.gradients[layer].rows) for layer in layers)
            for layer in layers:
                if not (gradients := self.gradients.pop(layer)).rows:
                    continue  # nothing that counts depends on it
                if layer.shiftable not in covariances:
                    mean, covariance = gram.scatter(centred=layer.shiftable)
                    covariances[layer.shiftable] = mean, _damped(covariance, float(gram.rows), telling)
                found = Moments(*covariances[layer.shiftable], _shrunk(gradients))
                if not (is_finite(found.inputs) and is_finite(found.gradients)):
                    raise DataError(
                        f"Values overflow around {layer.name!r}. Check the data's scale, or use float32."
                    )
                moments[layer] = found
        return moments


def _damped(covariance: Tensor, rows: float, telling: float) -> Tensor:
    """Return A, damped in place for its number of rows, and for the fewer that carry the gradient."""
    scarcity = min(len(covariance) / telling, 1.0) ** 2
    own = _INPUT_DAMPING * (len(covariance) / rows + scarcity) + 1e-4
    return definite(damp(covariance, own, _UNSEEN * scarcity + 1e-3))


def _shrunk(gradients: Gram | Squares) -> Tensor:
    """Return G, shrunk towards its diagonal. The more directions it has, the more the sample has missed."""
    if isinstance(gradients, Squares):
        return gradients.diagonal.lerp(gradients.diagonal.mean(), _EVEN_TOKENS) + 1e-20
    matrix = gradients.scatter(centred=False)[1]
    scale = matrix.diagonal().rsqrt().nan_to_num(0.0, 0.0, 0.0)
    correlations = matrix * scale * scale[:, None]
    directions = float(scale.count_nonzero() ** 2 / correlations.square().sum().clamp(min=1))
    share = 0.01 + min(_MOST_SHRINKAGE, _GRADIENT_DAMPING * directions / float(gradients.rows))
    return damp(matrix, share, share / 6).div_(1 + share)


def _telling_rows(layer: Layer, g: Tensor, about: int, generator: torch.Generator) -> Tensor:
    """Draw rows of g in proportion to their energy, scaled so that their outer products sum to those of all.

    Drawn evenly, they would miss the few positions that count, such as a class token's.
    """
    norms = at_least_float32(g).norm(dim=1 if layer.window.kernel else -1)
    energy = norms.flatten().cpu().double().square()
    ends = energy.cumsum(0)
    if not 0 < ends[-1] < torch.inf:  # the sums are to show that, too
        return output_rows(layer, g, torch.arange(len(energy)))
    if about >= len(energy):
        return output_rows(layer, g, energy.nonzero()[:, 0])
    step = ends[-1] / about
    marks = (torch.arange(about) + torch.rand(about, generator=generator, dtype=torch.float64)) * step
    rows, times = torch.searchsorted(ends, marks).clamp_(max=len(ends) - 1).unique(return_counts=True)
    found = output_rows(layer, g, rows)
    return found * (times * step / energy[rows]).sqrt().nan_to_num(0.0, 0.0, 0.0)[:, None].to(found)


def _mixed_maps(g: Tensor, about: float, generator: torch.Generator) -> Tensor:
    """Return `about` so many random mixes of the channels of g (samples, channels, *positions), of norm 1."""
    g = at_least_float32(g)
    count = min(g.shape[1], ceil(about / len(g)))
    maps = torch.randn(len(g), count, g.shape[1], generator=generator).to(g) @ g.flatten(2)
    return (maps / maps.norm()).nan_to_num(0.0, 0.0, 0.0).view(len(g), count, *g.shape[2:])


class _GateSums:
    """For each unit, the square of the probe's slope as the weights that read it are scaled.

    The probe's sign is random for each sample, so a batch's square estimates the sum of its samples'.
    """

    def __init__(self, model: nn.Module, groups: Sequence[Group], samples: int) -> None:
        parameters = dict(model.named_parameters())
        self.samples = samples
        self.members = {
            g: [m for m in g.with_role("consumes") or g.members if m.tensor in parameters] for g in groups
        }
        self.weights = {m.tensor: parameters[m.tensor] for members in self.members.values() for m in members}
        self.totals = {g: torch.zeros(g.width, dtype=torch.float64, device=device_of(model)) for g in groups}

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        pairs = zip(self.weights.items(), gradients, strict=False)  # those of the weights come first
        products = {name: weight.detach().float() * g for (name, weight), g in pairs if g is not None}
        for group, members in self.members.items():
            slopes = sum(_by_unit(products[m.tensor], m) for m in members if m.tensor in products)
            self.totals[group] += slopes**2

    def finish(self) -> dict[Group, Tensor]:
        all_reduce(self.totals.values())
        return {group: total / self.samples for group, total in self.totals.items()}


def _by_unit(tensor: Tensor, member: Member) -> Tensor:
    along = tensor.movedim(member.axis, 0)
    return along.reshape(len(along), -1).sum(1)[member.positions].sum(1)


class _TableSums:
    """The running sums from which the moments of each table of tokens are made, for all its uses together.

    Changing row v by d_v does the damage sum_v w_v d_v A d_v^T, so G is the diagonal w. Where the table
    scores tokens, A is the second moment of its inputs; where it is looked up, that of the gradient at its
    output. Both uses stress the frequent tokens, so they share one w and their matrices add up.
    """

    def __init__(self, model: nn.Module, tables: Sequence[Layer], samples: int) -> None:
        self.samples = samples
        self.features = {table: Gram(len(table.inputs), table.matrix(model)) for table in tables}
        self.tokens = {
            table: table.matrix(model).new_zeros(2, len(table.outputs), dtype=torch.float64)
            for table in tables
        }

    def observe(self, table: Layer, x: Tensor, g: Tensor) -> None:
        """Add one use of a table, given its input x and the gradient g at its output."""
        g = at_least_float32(g.reshape(-1, g.shape[-1]))
        scored, looked_up = self.tokens[table]
        if x.is_floating_point():
            scored += g.norm(dim=0).square()
            rows = x.reshape(len(g), -1) * g.norm(dim=1, keepdim=True)
        else:
            looked_up.index_put_((x.flatten().long(),), g.norm(dim=1).square().double(), accumulate=True)
            rows = g
        self.features[table].add(rows, 1 / self.samples)

    def finish(self) -> dict[Layer, Moments]:
        """Return the moments of the tables on which anything depends."""
        moments = {}
        for table, gram in self.features.items():
            all_reduce([self.tokens[table], *gram.sums])
            if shares := [use / use.sum() for use in self.tokens[table] if use.sum() > 0]:
                weights = (1 - _EVEN_TOKENS) * torch.stack(shares).mean(0) + _EVEN_TOKENS / len(table.outputs)
                mean, matrix = gram.scatter(centred=False)
                moments[table] = Moments(mean, definite(damp(matrix, 0.01, 1e-3)), weights.to(matrix))
        return moments
