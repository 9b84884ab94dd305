"""Training tasks together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError, ThinnerError, brief
from thinner.core.outputs import outputs_on
from thinner.core.state import clone, seeded
from thinner.multitask.backbone import Head
from thinner.multitask.joint import Design, Joint, check_heads, open_backbone
from thinner.multitask.names import index_of
from thinner.multitask.trainer import Trainer, check_labels, labelled_sample
from thinner.multitask.wrappers import Around
from thinner.registry import lookup
from thinner.training import Hook, Terms, TrainingOptions
from thinner.training.labels import Loss, label_loss
from thinner.training.stream import derive_seed, endless


@torch.inference_mode(False)
def train_jointly(
    backbone: nn.Module,
    heads: Mapping[str, Head],
    data: Iterable[Any] | Mapping[str, Iterable[Any]],
    *,
    steps: int,
    method: str = "mtl-baselines",
    options: Mapping[str, Any] | None = None,
    losses: Mapping[str, Loss] | None = None,
    head: str | None = None,
    hooks: Sequence[Hook] = (),
    **training: Any,
) -> Joint:
    """Train copies of a backbone and of heads on the sum of the tasks' losses, for `steps` optimizer steps.

    Args:
        heads: For each task, a module that reads the backbone's output, or the number of outputs of a new
            layer that replaces the backbone's last.
        data: Batches of (inputs, {task: labels}) or, where tasks have their own inputs, batches of
            (inputs, labels) for each task. A step then takes one of each.
        method: An id from `thinner.methods("multitask")`.
        options: The method's own, such as `split`.
        losses: For some tasks, a function from the output and the labels to a loss.
        head: The module that heads replace, if not the one that the backbone ends in.
        hooks: Further training hooks, such as DynamicWeightAverage. Each task's loss is a term of its name.
        training: Further fields of TrainingOptions, such as `seed` and `learning_rate`.
    """
    settings = TrainingOptions(steps=steps, **training)
    recipe = lookup(method, "multitask").implementation(**options or {})
    check_heads(heads)
    names = list(heads)
    for name in losses or ():
        index_of(name, names)
    task_losses = _Losses(dict.fromkeys(names, label_loss) | dict(losses or {}))
    with seeded(settings.seed):
        samples = _samples(clone(backbone, share_weights=True), data, names, settings.seed)
        base = open_backbone(backbone, heads, samples[names[0]][0], head)
        options, domains = recipe.settled(base, samples).model_dump(mode="json"), isinstance(data, Mapping)
        joint = Joint(
            base, heads, Design(method=method, options=options, tasks=names, head=head, domains=domains)
        )
        for name in names:
            if head is None and isinstance(heads[name], nn.Module):
                _check_head(joint[name], samples[name][0], name)
            check_labels(joint[name], task_losses.losses[name], samples[name], name)

        nets = list(joint.networks)
        owners = [joint[name] for name in names if heads[name] is not None]
        new = [(net.model if isinstance(net, Around) else net).get_submodule(base.head) for net in owners]
        stream = _Rounds(joint, data, settings.seed) if isinstance(data, Mapping) else data
        model, trainer = _EachOnItsOwn(joint) if domains else joint, Trainer(base, stream, settings, None)
        given = hooks

        def stage(hooks: Sequence[Hook] = (), during: tuple[float, float] = (0, 1)) -> None:
            trainer.run(model, new, hooks=[task_losses, *given, *hooks], during=during)

        joint.design.recipe.train(nets, base, stage)
    joint.summary = trainer.summary
    return joint.eval()


def _samples(model: nn.Module, data: Any, names: list[str], seed: int) -> dict[str, list[Batch]]:
    """Some batches of each task, with its labels alone."""
    if isinstance(data, Mapping):
        for name in data:
            index_of(name, names)
        samples = {name: labelled_sample(model, data[name], seed, repr(name)) for name in data}
    else:
        samples = {}
        for batch in labelled_sample(model, data, seed, "the tasks"):
            for name, labels in _by_task(batch, names).items():
                samples.setdefault(name, []).append(replace(batch, labels=labels))
    if missing := [name for name in names if name not in samples]:
        raise DataError(
            f"The data has no labels for the task {missing[0]!r}. Add some, or leave its head out."
        )
    return samples


def _check_head(network: nn.Module, batch: Batch, task: str) -> None:
    try:
        outputs_on(network, [batch])
    except Exception as error:
        raise ThinnerError(
            f"The task {task!r} fails on its data ({brief(error)}). Its head reads what the backbone "
            "returns; to put it in place of the backbone's classifier, name that with head=."
        ) from error


def _by_task(batch: Batch, names: list[str]) -> Mapping[str, Any]:
    if not isinstance(batch.labels, Mapping):
        raise DataError(
            f"Labels must come by task, as in (inputs, {{{names[0]!r}: labels, ...}}). "
            f"For tasks with their own inputs, pass data={{{names[0]!r}: batches, ...}}."
        )
    for name in batch.labels:
        index_of(name, names)
    return batch.labels


class _Losses(Hook):
    """A term for each task that the batch has labels for."""

    def __init__(self, losses: dict[str, Loss]) -> None:
        self.losses = losses

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        labels = _by_task(batch, list(self.losses))
        terms = {name: self.losses[name](output[name], labels[name]) for name in labels}
        if name := next((name for name, term in terms.items() if getattr(term, "ndim", None) != 0), None):
            raise ThinnerError(f"The loss of the task {name!r} must return a tensor of one number.")
        return terms


@dataclass
class _Rounds:
    """Endless batches that each hold a batch of every task."""

    joint: Joint
    data: Mapping[str, Iterable[Any]]
    seed: int

    def __iter__(self) -> Iterator[Batch]:
        names = self.joint.names
        streams = [endless(self.joint[name], self.data[name], derive_seed(self.seed, name)) for name in names]
        for weighted in zip(*streams, strict=True):
            calls = [(batch.args, batch.kwargs) for batch, _ in weighted]
            yield Batch(
                (calls,), {}, {n: batch.labels for n, (batch, _) in zip(names, weighted, strict=True)}
            )


class _EachOnItsOwn(nn.Module):
    def __init__(self, joint: Joint) -> None:
        super().__init__()
        self.joint = joint

    def forward(self, calls: list[tuple[Any, Any]]) -> dict[str, Any]:
        return {n: Batch(*call).feed(self.joint[n]) for n, call in zip(self.joint.names, calls, strict=True)}
