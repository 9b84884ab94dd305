"""One pass over the sample, forward and backward, that gathers all the statistics.

Changing a layer's weight by D moves the model's output, along a random probe, by the sum over positions
t of g_t . D x_t. The damage is the mean square of that, which trace(G D A D^T) approximates. Were A the
plain covariance of x, errors at different positions would count as independent. They are not: before a
global pooling, an error that is alike everywhere adds up. So most of A's rows are sums of one sample's
inputs under a map of its gradient, which also stresses the positions and samples that matter.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, nn

from thinner.calibration.backward import Backward
from thinner.calibration.disk_moments import DiskMoments
from thinner.calibration.moments import Gram, Moments
from thinner.calibration.probe import Probe
from thinner.calibration.tables import TableSums
from thinner.calibration.taps import choose_rows, input_rows, output_rows, pooled_rows, positions
from thinner.core.batches import Batch
from thinner.core.distributed import all_reduce, share
from thinner.core.errors import DataError, ThinnerError
from thinner.core.linalg import damp, definite
from thinner.core.memory import free_memory
from thinner.core.outputs import Outputs
from thinner.core.progress import track
from thinner.core.state import device_of, differentiating, evaluating, is_finite, sandbox, seeded
from thinner.graph import Group, Member
from thinner.graph.layers import Layer
from thinner.graph.tables import Table

_FEWEST_ROWS, _ROWS_PER_INPUT = 16_384, 5
_PLAIN, _PLAIN_IF_DENSE = 0.3, 0.8
"""The share of A that comes from single positions. It is higher where each makes a prediction of its own."""
_PLAIN_IF_POINTWISE = 0.95
"""And higher still for 1x1 convolutions, whose sums over positions measured worse than the positions."""
_DISTRUST = 0.05
"""A's damping when there are as many rows as inputs. It falls as the rows grow."""
_GRADIENT_DISTRUST, _MOST_SHRINKAGE = 25, 0.6
"""The same for G, when there are as many rows as directions in it, and the limit to that."""
_SOLVING = 24
"""The bytes for each entry of a covariance while it is inverted: three copies in float64."""
_ROOM, _ROOM_PER_WEIGHT = 2**31, 0.5
"""The bytes of the sums that one pass holds: so many, or this share of the weights' if that is more."""


@dataclass(frozen=True)
class Statistics:
    """What one pass found."""

    moments: Mapping[Layer, Moments]
    gates: dict[Group, Tensor]
    """For the groups asked for, the damage of silencing each unit alone, with nothing making up for it."""
    tables: Mapping[Layer, Moments]

    @property
    def in_memory(self) -> bool:
        """False for a large model, whose moments are best taken one at a time and not held."""
        return not isinstance(self.moments, DiskMoments)


def rows_wanted(layer: Layer) -> int:
    """How many positions to sample for the covariance of a layer's inputs."""
    return max(_FEWEST_ROWS, _ROWS_PER_INPUT * len(layer.inputs) * layer.area)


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
    """Run the model in eval mode on `batches`, shared among the processes. The model is left as it was.

    A large model takes a pass for each run of layers, whose moments then go to disk.
    """
    if not (layers or gated):
        return Statistics({}, {}, {})
    parts = _parts(model, [layer for layer in layers if not isinstance(layer, Table)])
    on_disk = sum(_size([layer]) for part in parts for layer in part)  # there, no two share their A
    moments: Any = DiskMoments(on_disk, device_of(model)) if parts[1:] else {}
    tables = [layer for layer in layers if isinstance(layer, Table)]
    with sandbox(model), evaluating(model), differentiating(model, ()), torch.inference_mode(False):
        backward = backward or Backward.suited(model, layers, outputs, batches[0])
        first = _pass(backward, parts[0], batches, outputs, seed, gated, tables)
        moments.update(first.moments)
        first = replace(first, moments=moments)
        for part in parts[1:]:
            moments.update(_pass(backward, part, batches, outputs, seed).moments)
    return first


def _pass(
    backward: Backward,
    layers: Sequence[Layer],
    batches: Sequence[Batch],
    outputs: Outputs,
    seed: int,
    gated: Sequence[Group] = (),
    tables: Sequence[Layer] = (),
) -> Statistics:
    model, samples = backward.model, sum(batch.size for batch in batches)
    with torch.no_grad():
        selected = outputs.select(batches[0].attempt(model), batches[0])
    probe, logits = Probe(outputs, selected), selected.get(outputs.logits or "")
    is_dense = logits is not None and logits[..., 0].numel() > 4 * batches[0].size
    sums = _LayerSums(model, layers, samples, _PLAIN_IF_DENSE if is_dense else _PLAIN)
    gates, tokens = _GateSums(model, gated, samples), TableSums(model, tables, samples)
    backward, anchor = backward.through([*layers, *tables]), torch.zeros((), requires_grad=True)

    def tap(layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        # The sum leads backward to the anchor, and is no view, whose hook an in-place op would lose.
        y = compute() + anchor
        if y.numel() and y.requires_grad:
            observe = tokens.observe if isinstance(layer, Table) else partial(sums.observe, batch, generator)
            # The model may go on to overwrite x, as in x += layer(x).
            y.register_hook(partial(observe, layer, x.detach().clone()))
        return y

    with differentiating(model, gates.weights):
        for index, batch in track(share(batches), "Calibrating"):
            generator = torch.Generator().manual_seed(seed + index)
            project = partial(probe.project, generator=generator)
            with seeded(seed + index):
                gates.add(backward.gradients(batch, tap, project, [anchor, *gates.weights.values()])[1:])
    return Statistics(sums.finish(), gates.finish(), tokens.finish())


def _parts(model: nn.Module, layers: Sequence[Layer]) -> list[list[Layer]]:
    """Runs of layers whose sums fit in the room. What would end in the process being killed is refused."""
    room = max(_ROOM, _ROOM_PER_WEIGHT * sum(parameter.nbytes for parameter in model.parameters()))
    parts: list[list[Layer]] = [[]]
    for layer in layers:
        if parts[-1] and _size([*parts[-1], layer]) > room:
            parts.append([])
        parts[-1].append(layer)
    need = max(map(_size, parts)) + _SOLVING * max(map(_side, layers), default=0) ** 2
    if need > (free := free_memory(device_of(model))):
        raise ThinnerError(
            f"Calibration needs about {decimal(need)} for the layers' covariances, and {decimal(free)} is "
            f"free. Leave some layers, such as {max(layers, key=_side).name!r}, to a second call with "
            "ignore=, or use prune."
        )
    return parts


def _side(layer: Layer) -> int:
    return max(len(layer.inputs) * layer.area, len(layer.outputs))


def _size(layers: Sequence[Layer]) -> int:
    read = {(layer.reads, layer.window): len(layer.inputs) * layer.area for layer in layers}
    return 4 * sum(side**2 for side in (*read.values(), *(len(layer.outputs) for layer in layers)))


class _LayerSums:
    """The sums behind each layer's A and G."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], samples: int, plain: float) -> None:
        self.samples, self.plain = samples, plain
        # Layers that read the same tensor, as queries, keys and values do, share the first one's A.
        firsts: dict[Any, Layer] = {}
        self.first = {layer: firsts.setdefault((layer.reads, layer.window), layer) for layer in layers}
        self.sharers = Counter(self.first.values())
        self.inputs = {
            first: Gram(len(first.inputs) * first.area, first.matrix(model)) for first in self.sharers
        }
        self.gradients = {layer: Gram(len(layer.outputs), layer.matrix(model)) for layer in layers}

    def observe(self, batch: Batch, generator: torch.Generator, layer: Layer, x: Tensor, g: Tensor) -> None:
        count, part = positions(layer, g), batch.size / self.samples
        real = int(batch.mask.sum()) if batch.mask is not None and batch.mask.numel() == count else count
        if not len(rows := choose_rows(count, rows_wanted(layer) * part, batch.mask, generator)):
            return
        self.gradients[layer].add(output_rows(layer, g, rows), real / len(rows) / self.samples)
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
        all_reduce(
            tensor for gram in (*self.inputs.values(), *self.gradients.values()) for tensor in gram.sums
        )
        moments = {}
        for first in self.sharers:  # each sum is let go as soon as it has been used
            gram, covariances = self.inputs.pop(first), {}
            for layer in (layer for layer in self.first if self.first[layer] is first):
                if not (gradients := self.gradients.pop(layer)).rows:
                    continue  # nothing that counts depends on it
                if layer.shiftable not in covariances:
                    mean, covariance = gram.scatter(centred=layer.shiftable)
                    distrust = _DISTRUST * len(mean) / float(gram.rows) + 1e-4
                    covariances[layer.shiftable] = mean, definite(damp(covariance, distrust, 1e-3))
                found = Moments(*covariances[layer.shiftable], _shrunk(gradients))
                if not (is_finite(found.inputs) and is_finite(found.gradients)):
                    raise DataError(
                        f"Values overflow around {layer.name!r}. Check the data's scale, or use float32."
                    )
                moments[layer] = found
        return moments


def _shrunk(gradients: Gram) -> Tensor:
    """G, drawn towards its diagonal. The more directions it has, the more of them the sample has missed."""
    matrix = gradients.scatter(centred=False)[1]
    scale = matrix.diagonal().rsqrt().nan_to_num(0.0, 0.0, 0.0)
    directions = float(
        scale.count_nonzero() ** 2 / (matrix * scale * scale[:, None]).square().sum().clamp(min=1)
    )
    share = 0.01 + min(_MOST_SHRINKAGE, _GRADIENT_DISTRUST * directions / float(gradients.rows))
    return damp(matrix, share, share / 6).div_(1 + share)


def _mixed_maps(g: Tensor, about: float, generator: torch.Generator) -> Tensor:
    """About so many random mixes, in all, of the channels of g (samples, channels, *positions). Of norm 1."""
    g = g.to(torch.promote_types(g.dtype, torch.float32))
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
        pairs = zip(self.weights.items(), gradients, strict=True)
        products = {name: weight.detach().float() * g for (name, weight), g in pairs if g is not None}
        for group, members in self.members.items():
            self.totals[group] += (
                sum(_by_unit(products[m.tensor], m) for m in members if m.tensor in products) ** 2
            )

    def finish(self) -> dict[Group, Tensor]:
        all_reduce(self.totals.values())
        return {group: total / self.samples for group, total in self.totals.items()}


def _by_unit(tensor: Tensor, member: Member) -> Tensor:
    along = tensor.movedim(member.axis, 0)
    return along.reshape(len(along), -1).sum(1)[member.positions].sum(1)
