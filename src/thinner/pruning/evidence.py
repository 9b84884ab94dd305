"""What criteria can know about a model. Each piece is computed when first asked for, and kept."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from thinner.calibration.consumers import Consumer, consumers
from thinner.calibration.statistics import Statistics, gather
from thinner.core.batches import Batch
from thinner.core.errors import DataError, ThinnerError, brief
from thinner.core.outputs import Outputs
from thinner.core.state import observing, seeded
from thinner.core.torch_private import tree_leaves
from thinner.core.weights import named_tensors
from thinner.graph import Graph, Group
from thinner.graph.layers import Layer, find_layers
from thinner.pruning.activations import Readings, places_active, watch
from thinner.pruning.gradients import Objective, backward, weighted_gradients
from thinner.pruning.units import filters, outlets, unit_rows
from thinner.training.labels import Loss, Task, label_loss

T = TypeVar("T")

PASS_DATA = "Pass data=, a list or DataLoader of batches."
PASS_LOSS = "Pass batches of (inputs, labels), or loss=lambda output, labels: ..."


class Evidence:
    """What a criterion can ask about a graph's model: its weights and, given batches, how it behaves.

    One pass serves all groups. Every pass runs in eval mode and leaves the model as it was.
    """

    def __init__(
        self,
        graph: Graph,
        batches: Sequence[Batch] = (),
        outputs: Outputs | None = None,
        loss: Loss | None = None,
        seed: int = 0,
        *,
        ratio: float = 0.0,
    ) -> None:
        self.graph, self.model, self.loss, self.seed = graph, graph.model, loss, seed
        self.ratio = ratio
        """The share of each group that will go, or 0 if that is not yet known."""
        self.has_data, self.has_labels = bool(batches), are_labelled(batches)
        self.tensors = named_tensors(graph.model)
        self._batches, self._outputs = batches, outputs
        self._kept: dict[Callable[..., Any], Any] = {}

    def once(self, compute: Callable[["Evidence"], T]) -> T:
        """Return `compute(self)`, which is computed only once. This suits work that serves every group."""
        if compute not in self._kept:
            self._kept[compute] = compute(self)
        return self._kept[compute]

    @property
    def batches(self) -> Sequence[Batch]:
        """The calibration data. Asking for it without any raises a `DataError`."""
        if not self.has_data:
            raise DataError(f"The criterion needs data. {PASS_DATA}")
        return self._batches

    @cached_property
    def outputs(self) -> Outputs:
        """The outputs that count."""
        if self._outputs:
            return self._outputs
        with observing(self.model), seeded(self.seed):
            return Outputs.of(self.model, self.batches)

    def weights(self, group: Group) -> Tensor:
        """Return the filters that make each unit, side by side, in the shape (width, n)."""
        return unit_rows(filters(self.graph, group), self.tensors)

    def gradients(self, group: Group) -> Tensor:
        """Return the gradient of the mean loss for each of `weights`, in the shape (width, n)."""
        return unit_rows(filters(self.graph, group), self.once(_mean_gradients))

    def activations(self, group: Group) -> list[Tensor]:
        """Return the mean over positions, as (samples, width), for each site where the group is active."""
        return [torch.cat(seen.means)[:, at].mean(2) for seen, at in self._readings(group)]

    def activity(self, group: Group) -> Tensor:
        """Return the share of each unit's activations that is above zero, averaged over its sites."""
        shares = [seen.positive[at].double().mean(1) / seen.count for seen, at in self._readings(group)]
        return torch.stack(shares).mean(0)

    def slopes(self, group: Group, *, per_example: bool = False) -> Tensor:
        """Return dL/dz as (batches or examples, width), where z = 1 scales a unit wherever it is read."""
        return self.once(_example_slopes if per_example else _batch_slopes)[group]

    def slopes_of(self, objective: Objective, batches: Sequence[Batch]) -> dict[Group, Tensor]:
        """Return the `slopes` of another objective, for every group. The result is not cached."""
        gates = {group: outlets(self.graph, group) for group in self.graph.free}
        return weighted_gradients(self.model, gates, batches, objective)

    @cached_property
    def consumers(self) -> dict[Group, list[Consumer]]:
        """The layers that read each group, for the groups that only dense layers read."""
        return consumers(self.graph, find_layers(self.graph))

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers among the `consumers`, each once."""
        return list(dict.fromkeys(layer for found in self.consumers.values() for layer, _ in found))

    @cached_property
    def statistics(self) -> Statistics:
        """The moments of `layers`, and the damage of silencing each unit of the other groups."""
        gated = [group for group in self.graph.free if group not in self.consumers]
        return gather(self.model, self.layers, self.batches, self.outputs, gated=gated, seed=self.seed)

    def predict(self, batch: Batch) -> Tensor:
        """Run the model and return the output that labels are about."""
        selected = self.outputs.select(batch.attempt(self.model))
        return selected[self.outputs.logits or next(iter(selected))]

    def loss_on(self, batch: Batch) -> Tensor:
        """Run the model and return the caller's loss or, without one, the loss that the labels give."""
        if self.loss:
            return _checked(self.loss, batch.attempt(self.model), batch.labels)
        if batch.labels is None:
            raise DataError(f"The criterion needs a loss. {PASS_LOSS}")
        own = self._task(batch)[1] if self._task.passes_labels else None
        return label_loss(self.predict(batch), batch.labels) if own is None else own

    @cached_property
    def _task(self) -> Task:
        return Task(self.model, label_loss)

    def _readings(self, group: Group) -> list[tuple[Readings, Tensor]]:
        if found := self.once(_watch_groups)[group]:
            return found
        raise ThinnerError(
            f"No activation of {group.name!r} was seen on the data. Choose another criterion, "
            "or keep the group whole with ignore=."
        )


def are_labelled(batches: Sequence[Batch]) -> bool:
    """Return whether there are batches, and each has labels."""
    return bool(batches) and all(batch.labels is not None for batch in batches)


def _watch_groups(evidence: Evidence) -> dict[Group, list[tuple[Readings, Tensor]]]:
    places = places_active(evidence.graph)
    seen = watch(evidence.graph, (site for row in places.values() for site, _ in row), evidence.batches)
    return {group: [(seen[site], at) for site, at in row if site in seen] for group, row in places.items()}


def _mean_gradients(evidence: Evidence) -> dict[str, Tensor]:
    graph, batches = evidence.graph, evidence.batches
    names = {member.tensor for group in graph.free for member in filters(graph, group)}
    means = {name: torch.zeros_like(evidence.tensors[name]) for name in names}
    samples = sum(batch.size for batch in batches)

    def add(gradients: dict[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            means[name] += gradient

    backward(evidence.model, names, batches, lambda b: evidence.loss_on(b) * (b.size / samples), add)
    return means


def _batch_slopes(evidence: Evidence) -> dict[Group, Tensor]:
    return evidence.slopes_of(evidence.loss_on, evidence.batches)


def _example_slopes(evidence: Evidence) -> dict[Group, Tensor]:
    """Take one pass for each example, which is exact for any loss and inside fused ops such as an LSTM."""
    return evidence.slopes_of(evidence.loss_on, [one for b in evidence.batches for one in examples(b)])


def examples(batch: Batch) -> list[Batch]:
    """Return the batch's samples one by one, or the whole batch if its labels cannot be split with it."""
    labels = tree_leaves(batch.labels) if batch.labels is not None else []
    if all(isinstance(label, Tensor) and label.shape[:1] == (batch.size,) for label in labels):
        return [batch.rows(slice(row, row + 1)) for row in range(batch.size)]
    return [batch]


def _checked(loss: Loss, output: Any, labels: Any) -> Tensor:
    try:
        value = loss(output, labels)
    except Exception as error:
        hint = " The data has no labels, so it was given None." if labels is None else ""
        raise DataError(f"loss(output, labels) failed: {brief(error)}.{hint}") from error
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ThinnerError("loss(output, labels) must return a tensor with one number, such as a mean.")
    return value.reshape(())
