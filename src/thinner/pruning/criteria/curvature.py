"""Second-order criteria.

Their loss is the damage: the distance from the model's own outputs. It needs no labels, and the model
sits exactly at its minimum, as both papers assume.
"""

import torch
from torch import Tensor

from thinner.calibration.probe import Probe
from thinner.core.batches import Batch
from thinner.core.state import observing, seeded
from thinner.graph import Group
from thinner.pruning.evidence import Evidence
from thinner.pruning.gradients import weighted_gradients
from thinner.pruning.surgeon import GroupReader, greedy, invert
from thinner.pruning.units import outlets
from thinner.registry import register


@register("obd", "criterion", paper="Optimal Brain Damage, LeCun 1990", needs=("data",))
def obd(group: Group, evidence: Evidence) -> Tensor:
    """The sum of H_ii w_i^2 / 2 over the weights that read a unit, with H the Hessian of the damage.

    The diagonal is estimated from one random projection of the outputs for each batch.
    """
    return evidence.once(_saliencies)[group]


def _saliencies(evidence: Evidence) -> dict[Group, Tensor]:
    model, outputs, batches = evidence.model, evidence.outputs, evidence.batches
    with observing(model), seeded(evidence.seed):
        probe = Probe(outputs, outputs.select(batches[0].attempt(model), batches[0]))
    generator = torch.Generator().manual_seed(evidence.seed)

    def projection(batch: Batch) -> Tensor:
        return probe.project(outputs.select(batch.attempt(model), batch), generator)

    members = {group: outlets(evidence.graph, group) for group in evidence.graph.free}
    squares = weighted_gradients(model, members, batches, projection, Tensor.square)
    return {group: rows.sum(0) / sum(batch.size for batch in batches) for group, rows in squares.items()}


@register("obs", "criterion", paper="Optimal Brain Surgeon, Hassibi 1993", needs=("data",))
def obs(group: Group, evidence: Evidence) -> Tensor:
    """The damage that a unit's removal leaves once the layers that read it have made up for it.

    Units are removed greedily, and each scores the most that it or any before it added. The Hessian is
    taken layer by layer, as a Kronecker product. A group that is read by anything but dense layers gets
    the damage of silencing each unit alone.
    """
    moments, gates = evidence.statistics.moments, evidence.statistics.gates
    if group in gates:
        return gates[group]
    readers = [
        GroupReader.of(layer.matrix(evidence.model), moments[layer], invert(moments[layer]), columns)
        for layer, columns in evidence.consumers[group]
        if layer in moments
    ]
    if not readers:
        return torch.zeros(group.width)  # no output that counts depends on the group
    order, added = greedy(readers)
    rising = added.cummax(0).values * (1 + 1e-12 * torch.arange(len(added)).to(added))  # ties keep the order
    return rising[order.argsort()]
