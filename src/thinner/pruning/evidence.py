"""Running a pruning criterion, and the evidence that it can ask for, which is computed once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from thinner.calibration.statistics import Statistics, gather
from thinner.calibration.taps import Consumer, consumers
from thinner.core.batches import Batch
from thinner.core.errors import DataError, ThinnerError, brief
from thinner.core.outputs import Outputs
from thinner.core.progress import track
from thinner.core.state import differentiating, observing, seeded
from thinner.core.torch_private import tree_leaves
from thinner.core.weights import at_least_float32, is_finite, named_tensors
from thinner.graph import Graph, Group, Member
from thinner.graph.layers import Layer, find_layers
from thinner.pruning.units import Readings, along, filters, outlets, places_active, unit_rows, watch
from thinner.registry import Kind, lookup
from thinner.training.labels import Loss, Task, label_loss

T = TypeVar("T")

CRITERION_KINDS: tuple[Kind, ...] = ("criterion", "reconstruction")
PASS_DATA = "Pass data=, a list or DataLoader of batches."
PASS_LOSS = "Pass batches of (inputs, labels), or loss=lambda output, labels: ..."
Objective: TypeAlias = Callable[[Batch], Tensor]
"""Runs the model on a batch and returns one number."""
Criterion: TypeAlias = Callable[[Group, "Evidence"], Any]
"""Gives each unit of a group a score, as a tensor, array or list. The lowest goes first."""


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
            return _checked_loss(self.loss, batch.attempt(self.model), batch.labels)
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


def _checked_loss(loss: Loss, output: Any, labels: Any) -> Tensor:
    try:
        value = loss(output, labels)
    except Exception as error:
        hint = " The data has no labels, so it was given None." if labels is None else ""
        raise DataError(f"loss(output, labels) failed: {brief(error)}.{hint}") from error
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ThinnerError("loss(output, labels) must return a tensor with one number, such as a mean.")
    return value.reshape(())


def backward(
    model: nn.Module,
    names: Collection[str],
    batches: Sequence[Batch],
    objective: Objective,
    take: Callable[[dict[str, Tensor]], None],
) -> None:
    """Hand `take` each batch's gradients of the named tensors. The model is left as it was."""
    tensors = named_tensors(model)
    wanted = {name: tensors[name] for name in names}
    with torch.inference_mode(False), observing(model), seeded(0), differentiating(model, names):
        for batch in track(batches, "Taking gradients"):
            take(_gradients(objective, batch, wanted))


def _gradients(objective: Objective, batch: Batch, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    with torch.enable_grad():
        value = objective(batch.map(Tensor.clone))
    if not is_finite(value):
        raise DataError("The loss is NaN or infinite on some samples. Check the loss, or remove them.")
    if not value.requires_grad:
        raise DataError("No gradient reaches the loss. Remove no_grad or detach from it and from forward.")
    gradients = torch.autograd.grad(value, list(tensors.values()), materialize_grads=True)
    return dict(zip(tensors, gradients, strict=True))


def weighted_gradients(
    model: nn.Module,
    members: Mapping[Group, list[Member]],
    batches: Sequence[Batch],
    objective: Objective,
    each: Callable[[Tensor], Tensor] = lambda product: product,
) -> dict[Group, Tensor]:
    """Sum `each(weight * gradient)` over every unit's part of `members`, in the shape (batches, width)."""
    tensors = named_tensors(model)
    axes = {(member.tensor, member.axis) for row in members.values() for member in row}
    sums = defaultdict(list)

    def take(gradients: dict[str, Tensor]) -> None:
        for name, axis in axes:
            product = at_least_float32(tensors[name].detach()) * gradients[name]
            sums[name, axis].append(along(each(product), axis))

    backward(model, {name for name, _ in axes}, batches, objective, take)
    tables = {key: torch.stack(rows).cpu().double() for key, rows in sums.items()}

    def by_unit(member: Member) -> Tensor:
        return tables[member.tensor, member.axis][:, torch.as_tensor(member.positions)].sum(2)

    return {group: torch.stack(list(map(by_unit, row))).sum(0) for group, row in members.items()}


def check_criterion(
    criterion: str | Criterion, *, has_data: bool, has_labels: bool = True, has_loss: bool = True
) -> Criterion:
    """Return the function behind a criterion, or refuse if it lacks the data, labels or loss it needs."""
    if callable(criterion):
        return criterion
    if not isinstance(criterion, str):
        raise ThinnerError(
            f"A criterion is an id such as 'l1-norm' or a function (group, evidence) -> scores, "
            f"not a {type(criterion).__name__}."
        )
    method = lookup(criterion, *CRITERION_KINDS)
    if "data" in method.needs and not has_data:
        raise DataError(f"{method.id!r} needs data. {PASS_DATA} Or choose 'l1-norm', which needs none.")
    instead = "Or choose 'obd', which needs only inputs."
    if "labels" in method.needs and not has_labels:
        raise DataError(f"{method.id!r} needs labels. Pass batches of (inputs, labels). {instead}")
    if "loss" in method.needs and not (has_labels or has_loss):
        raise DataError(f"{method.id!r} needs a loss, and the data has no labels. {PASS_LOSS} {instead}")
    return method.implementation


def score_groups(
    criterion: str | Criterion, evidence: Evidence, groups: Iterable[Group]
) -> dict[Group, Tensor]:
    """Return the scores of each group's units, in float64 on the CPU. The lowest goes first."""
    function = check_criterion(
        criterion, has_data=evidence.has_data, has_labels=evidence.has_labels, has_loss=bool(evidence.loss)
    )
    groups = track(list(groups), "Scoring")
    with seeded(evidence.seed):
        return {group: _checked_scores(function(group, evidence), group) for group in groups}


def _checked_scores(result: Any, group: Group) -> Tensor:
    wanted = f"It must return one score for each of the {group.width} units of {group.name!r}."
    try:
        scores = torch.as_tensor(result, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ThinnerError(f"The criterion returned a {type(result).__name__}. {wanted}") from error
    if scores.shape != (group.width,):
        raise ThinnerError(f"The criterion returned shape {list(scores.shape)}. {wanted}")
    if scores.isnan().any():
        raise ThinnerError(f"The criterion returned NaN for {group.name!r}. Check it, and the data's scale.")
    return scores
