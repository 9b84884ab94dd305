"""Finding out which tasks are related, by whether they look at the same features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any, Self, TypeAlias

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import IGNORED, Batch
from thinner.core.errors import DataError, ThinnerError, check_count
from thinner.core.nests import walk
from thinner.core.outputs import outputs_on
from thinner.multitask.backbone import Backbone, Head
from thinner.multitask.sharing import NEEDS, JointMethod
from thinner.registry import register

Examples: TypeAlias = tuple[Tensor, Tensor]
"""Features (samples, features), and a class for each sample."""
Group: TypeAlias = tuple[int, ...]

_LIGHTEST, _STEPS, _RATE, _EXACT_UP_TO = 0.01, 50, 0.05, 10


@dataclass(frozen=True)
class TaskClusters:
    """Groups of related tasks."""

    groups: list[list[str]]
    metrics: list[Tensor]
    """For each group, the weight of each feature in the squared distance between two samples."""
    transfer: Tensor
    """At (i, j), the nearest-neighbour accuracy on task i under the metric of task j."""


def cluster_tasks(tasks: Mapping[str, Examples], count: int) -> TaskClusters:
    """Divide tasks into groups, each of which shares a nearest-neighbour metric.

    Args:
        tasks: For each task's name, its features (samples, features) and a class for each sample.
        count: The number of groups.

    >>> x = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    >>> left, low = (x < 2).long().T
    >>> cluster_tasks({"left": (x, left), "low": (x, low), "right": (x, 1 - left)}, 2).groups
    [['left', 'right'], ['low']]
    """
    check_count("The number of clusters", count, 1)
    if count > len(tasks):
        raise ThinnerError(f"{len(tasks)} tasks cannot make {count} clusters. Ask for fewer.")
    for name, (features, classes) in tasks.items():
        if features.ndim != 2 or classes.shape != features.shape[:1] or classes.is_floating_point():
            raise DataError(f"task-cluster needs one class a sample, and the task {name!r} has other labels.")
        if not 1 < len(classes.unique()) < len(classes):
            raise DataError(f"The task {name!r} needs two classes, and two samples of one. Pass more data.")
    given = [(features.detach().cpu().float(), classes.cpu()) for features, classes in tasks.values()]
    spread = torch.cat([features for features, _ in given]).std(0) + 1e-12
    scaled = [(features / spread, classes) for features, classes in given]
    metrics = [learn_metric([task]) for task in scaled]
    transfer = torch.tensor([[neighbour_accuracy(task, metric) for metric in metrics] for task in scaled])
    groups, names = best_partition(transfer, count), list(tasks)
    shared = [learn_metric([scaled[i] for i in group]) / spread**2 for group in groups]
    return TaskClusters([[names[i] for i in group] for group in groups], shared, transfer)


def learn_metric(tasks: Sequence[Examples]) -> Tensor:
    """Learn feature weights, from 0.01 to 1, that make distances small within classes and large between."""
    with torch.inference_mode(False), torch.enable_grad():
        weights = torch.full(tasks[0][0].shape[1:], 0.5, requires_grad=True)
        optimizer = torch.optim.Adam([weights], _RATE)
        signs = []
        for _, classes in tasks:
            same = (classes[:, None] == classes).fill_diagonal_(False)
            other = classes[:, None] != classes
            signs.append(same / same.sum() - other / other.sum())
        for _ in range(_STEPS):
            optimizer.zero_grad()
            for (features, _), sign in zip(tasks, signs, strict=True):
                (sign * _distances(features, weights)).sum().backward()
            optimizer.step()
            weights.detach().clamp_(_LIGHTEST, 1)
    return weights.detach()


def neighbour_accuracy(task: Examples, metric: Tensor) -> float:
    """Return how often a sample's nearest other sample has its class."""
    features, classes = task
    nearest = _distances(features, metric).fill_diagonal_(torch.inf).argmin(1)
    return float((classes[nearest] == classes).float().mean())


def _distances(features: Tensor, weights: Tensor) -> Tensor:
    centred = features - features.mean(0)
    products = (centred * weights) @ centred.T
    return (products.diagonal()[:, None] + products.diagonal() - 2 * products).clamp(min=1e-6).sqrt()


def best_partition(transfer: Tensor, count: int) -> list[Group]:
    """Find the groups under whose members' metrics tasks score best on average.

    It is exact for up to ten tasks. More are first merged greedily.
    """

    @cache
    def worth(group: Group) -> float:
        return float(transfer[list(group)][:, list(group)].sum()) / len(group)

    @cache
    def best(parts: tuple[Group, ...], count: int) -> tuple[float, tuple[Group, ...]]:
        if count == 1:
            whole = sum(parts, ())
            return worth(whole), (whole,)
        options = []
        for size in range(len(parts) - count + 1):
            for others in combinations(parts[1:], size):
                value, groups = best(tuple(part for part in parts[1:] if part not in others), count - 1)
                group = sum(others, parts[0])
                options.append((value + worth(group), (group, *groups)))
        return max(options, key=lambda option: option[0])

    parts: list[Group] = [(task,) for task in range(len(transfer))]
    while len(parts) > max(_EXACT_UP_TO, count):
        a, b = max(combinations(parts, 2), key=lambda p: worth(p[0] + p[1]) - worth(p[0]) - worth(p[1]))
        parts = [part for part in parts if part not in (a, b)] + [a + b]
    chosen = parts if len(parts) == count else best(tuple(parts), count)[1]
    return sorted(tuple(sorted(group)) for group in chosen)


@register(
    "task-cluster",
    "multitask",
    paper="Discovering Structure in Multiple Learning Tasks: The TC Algorithm, Thrun 1996",
    needs=NEEDS,
)
class TaskCluster(JointMethod):
    """Tasks that do well under each other's nearest-neighbour metrics form a cluster, and share a trunk.

    Each task learns feature weights that bring its classes' samples together and push the others apart.
    A_ij is the accuracy on task i with the metric of j, and the clusters maximise the mean A within them.

    This follows an outline of the paper, on the backbone's features. The paper goes on to classify a new
    task under the metric of its nearest cluster, which `cluster_tasks` returns; here each trains a network.
    """

    clusters: int = Field(default=2, ge=1)
    groups: tuple[tuple[str, ...], ...] | None = None
    """The clusters, which by default are found from the data."""

    def resolved(self, backbone: Backbone, samples: Mapping[str, list[Batch]]) -> Self:
        if self.groups:
            return self
        tasks = {name: _examples(backbone, batches, name) for name, batches in samples.items()}
        groups = cluster_tasks(tasks, self.clusters).groups
        return self.model_copy(update={"groups": tuple(map(tuple, groups))})

    def build(self, backbone: Backbone, heads: Mapping[str, Head]) -> list[nn.Module]:
        groups, nets = self.groups or (), dict[str, nn.Module]()
        if not all(groups) or sorted(sum(groups, ())) != sorted(heads):
            raise ThinnerError(f"groups must hold each of the tasks {list(heads)} once; got {self.groups}.")
        for group in groups:
            branches = backbone.apart().branches([heads[name] for name in group], backbone.end)
            nets |= dict(zip(group, branches, strict=True))
        return [nets[name] for name in heads]


def _examples(backbone: Backbone, batches: list[Batch], task: str) -> Examples:
    """Collect what the backbone's head reads, averaged over any positions, for the labelled samples."""
    rows, channels_first = [], bool(backbone.new_head and backbone.new_head.kernel)

    def record(module: nn.Module, args: Any) -> None:
        features = next(tensor for _, tensor in walk(args) if tensor.is_floating_point())
        features = features.movedim(1, -1) if channels_first else features
        rows.append(features.reshape(len(features), -1, features.shape[-1]).mean(1))

    with backbone.model.get_submodule(backbone.head).register_forward_pre_hook(record):
        outputs_on(backbone.model, batches)
    if not all(isinstance(b.labels, Tensor) and b.labels.shape == (b.size,) for b in batches):
        raise DataError(f"task-cluster needs one class a sample, and the task {task!r} has other labels.")
    classes = torch.cat([batch.labels for batch in batches])
    return torch.cat(rows)[classes != IGNORED], classes[classes != IGNORED]
