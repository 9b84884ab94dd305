"""The verb `train_jointly`, for multi-task learning on one backbone, and the networks that it returns."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError, ThinnerError, brief, first_problem
from thinner.core.forward import SignatureOf
from thinner.core.outputs import outputs_on
from thinner.core.state import clone, seeded
from thinner.core.torch_private import tree_map_only
from thinner.core.verbs import verb
from thinner.graph.edits.base import Strict
from thinner.graph.saving import store
from thinner.graph.saving.manifest import MANIFEST, read_manifest
from thinner.multitask.backbone import Backbone, Head
from thinner.multitask.sharing import JointMethod
from thinner.multitask.staged_training import StagedTraining, check_labels, labelled_sample
from thinner.multitask.tasks import check_new, index_of
from thinner.multitask.wrappers import HandledForward, Rewired, handling
from thinner.registry import id_of, make_method
from thinner.training import Hook, Terms, TrainingOptions, TrainingSummary
from thinner.training.labels import Loss, label_loss
from thinner.training.stream import derive_seed, endless


class JointDesign(Strict):
    """What builds a `Joint` again from the backbone and the heads."""

    method: str
    options: dict[str, Any]
    tasks: list[str]
    head: str | None
    domains: bool
    """Whether each task has its own inputs, and so its own running statistics."""

    @property
    def joint_method(self) -> JointMethod:
        return make_method(self.method, JointMethod, "multitask", options=self.options)


class Joint(nn.Module):
    """The result of `train_jointly`: a module that returns every task's output by name.

    `joint[name]` is one task's network.
    """

    summary: TrainingSummary | None = None

    def __init__(self, backbone: Backbone, heads: Mapping[str, Head], design: JointDesign) -> None:
        super().__init__()
        nets = design.joint_method.build(backbone, heads)
        self.networks = nn.ModuleList(clone(n, share_weights=True) if design.domains else n for n in nets)
        self.design = design
        SignatureOf(self, backbone.model).install()
        self.eval()

    @property
    def names(self) -> list[str]:
        """The names of the tasks."""
        return list(self.design.tasks)

    def __getitem__(self, name: str) -> nn.Module:
        return self.networks[index_of(name, self.design.tasks)]

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        outputs: dict[nn.Module, Any] = {}

        def once(module: nn.Module, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
            if module not in outputs:
                outputs[module] = proceed(*args, **kwargs)
            return tree_map_only(Tensor, Tensor.clone, outputs[module])  # an in-place op may follow

        shared = () if self.design.domains else filter(HandledForward.find, self.modules())
        with handling({module: partial(once, module) for module in shared}):
            return {name: Batch(args, kwargs).run(self[name]) for name in self.design.tasks}

    def fuse(self, name: str) -> nn.Module:
        """Return one task as a plain model of the backbone's class, in eval mode."""
        if isinstance(self[name], Rewired):
            raise ThinnerError(
                f"A {self.design.method} task has connections that the backbone lacks, so it does not fuse. "
                "Use joint[name] as it is, or train with 'mtl-baselines'."
            )
        plain = clone(self[name]).eval()
        for forward in filter(None, map(HandledForward.find, plain.modules())):
            forward.remove()
        self.design.joint_method.make_plain(plain)
        return plain

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write all the tasks as `thinner.save` does, with each shared weight once."""
        store.save(self, folder, overwrite=overwrite, source={"config": self.design.model_dump(mode="json")})

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], backbone: nn.Module, heads: Mapping[str, Head], example: Any
    ) -> "Joint":
        """Rebuild saved tasks from a backbone and heads like the first ones, whose weights do not matter."""
        try:
            design = JointDesign.model_validate((read_manifest(folder).source or {}).get("config"))
        except ValidationError as error:
            raise ThinnerError(
                f"{Path(folder, MANIFEST)} describes no joint tasks ({first_problem(error)}). "
                "Name a folder that Joint.save wrote."
            ) from error
        if sorted(design.tasks) != sorted(heads):
            raise ThinnerError(
                f"{folder} holds the tasks {design.tasks}. Pass a head for each, and no other."
            )
        with seeded(0):
            base = make_backbone(backbone, heads, example, design.head)
            joint = cls(base, {name: heads[name] for name in design.tasks}, design)
            design.joint_method.reshape(list(joint.networks), base)
        loaded: Any = store.load(folder, joint)
        return loaded


def make_backbone(model: nn.Module, heads: Mapping[str, Head], example: Any, head: str | None) -> Backbone:
    """Analyze the backbone. Heads that are modules read its output, unless `head` names their place."""
    whole = head is None and any(isinstance(each, nn.Module) for each in heads.values())
    return Backbone(model, example, head, whole=whole)


@verb
def train_jointly(
    backbone: nn.Module,
    heads: Mapping[str, Head],
    data: Iterable[Any] | Mapping[str, Iterable[Any]],
    *,
    steps: int,
    method: str | JointMethod = "mtl-baselines",
    options: Mapping[str, Any] | None = None,
    losses: Mapping[str, Loss] | None = None,
    head: str | None = None,
    hooks: Sequence[Hook] = (),
    seed: int = 0,
    **training: Any,
) -> Joint:
    """Train copies of a backbone and of heads on the sum of the tasks' losses, for `steps` optimizer steps.

    Args:
        backbone: Any module. It is left as it was.
        heads: For each task, a module that reads the backbone's output, or the number of outputs of a new
            layer that replaces the backbone's last.
        data: Batches of (inputs, {task: labels}) or, where tasks have their own inputs, batches of
            (inputs, labels) for each task. A step then takes one of each.
        steps: Optimizer steps.
        method: An id from `thinner.methods("multitask")`, or such a method's object.
        options: The method's own, such as `split`.
        losses: For some tasks, a function from the output and the labels to a loss.
        head: The module that heads replace, if not the one that the backbone ends in.
        hooks: Further training hooks, such as DynamicWeightAverage. Each task's loss is a term of its name.
        seed: The same seed gives the same networks.
        training: Further fields of TrainingOptions, such as `learning_rate`.

    >>> import torch
    >>> backbone, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 5)), torch.randn(6, 4)
    >>> data = [(x, {"colour": torch.arange(6) % 3, "size": torch.arange(6) % 2})]
    >>> joint = train_jointly(backbone, {"colour": 3, "size": 2}, data, steps=2)
    >>> joint(x)["colour"].shape
    torch.Size([6, 3])
    """
    settings = TrainingOptions(steps=steps, seed=seed, **training)
    chosen = make_method(method, JointMethod, "multitask", options=options)
    if not isinstance(heads, Mapping) or len(heads) < 2:
        raise ThinnerError("heads must map two or more task names to a number of outputs or a module each.")
    for name in heads:
        check_new(name, ())
    names = list(heads)
    for name in losses or ():
        index_of(name, names)
    task_losses = _Losses(dict.fromkeys(names, label_loss) | dict(losses or {}))
    samples = _samples(clone(backbone, share_weights=True), data, names, seed)
    base = make_backbone(backbone, heads, samples[names[0]][0], head)
    options, domains = chosen.resolved(base, samples).model_dump(mode="json"), isinstance(data, Mapping)
    design = JointDesign(method=id_of(chosen), options=options, tasks=names, head=head, domains=domains)
    joint = Joint(base, heads, design)
    for name in names:
        if head is None and isinstance(heads[name], nn.Module):
            _check_head(joint[name], samples[name][0], name)
        check_labels(joint[name], task_losses.losses[name], samples[name], name)

    owners = [joint[name] for name in names if heads[name] is not None]
    new_heads = [base.head_in(net) for net in owners]
    stream = _TaskBatches(joint, data, seed) if isinstance(data, Mapping) else data
    model = _SeparateInputs(joint) if domains else joint
    staged = StagedTraining(base, stream, settings, None, [task_losses, *hooks])
    design.joint_method.train(list(joint.networks), base, partial(staged.run, model, new_heads))
    joint.summary = staged.summary
    return joint.eval()


def _samples(model: nn.Module, data: Any, names: list[str], seed: int) -> dict[str, list[Batch]]:
    """Draw some batches of each task, with that task's labels alone."""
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
    """Adds a term to the loss for each task that the batch has labels for."""

    def __init__(self, losses: dict[str, Loss]) -> None:
        self.losses = losses

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        labels = _by_task(batch, list(self.losses))
        terms = {name: self.losses[name](output[name], labels[name]) for name in labels}
        for name, term in terms.items():
            if getattr(term, "ndim", None) != 0:
                raise ThinnerError(f"The loss of the task {name!r} must return a tensor of one number.")
        return terms


@dataclass
class _TaskBatches:
    """Endless batches that each hold a batch of every task."""

    joint: Joint
    data: Mapping[str, Iterable[Any]]
    seed: int

    def __iter__(self) -> Iterator[Batch]:
        names = self.joint.names
        streams = [endless(self.joint[name], self.data[name], derive_seed(self.seed, name)) for name in names]
        for weighted in zip(*streams, strict=True):
            calls = [(batch.args, batch.kwargs) for batch, _ in weighted]
            labels = {name: batch.labels for name, (batch, _) in zip(names, weighted, strict=True)}
            yield Batch((calls,), {}, labels)


class _SeparateInputs(nn.Module):
    def __init__(self, joint: Joint) -> None:
        super().__init__()
        self.joint = joint

    def forward(self, calls: list[tuple[Any, Any]]) -> dict[str, Any]:
        return {n: Batch(*call).feed(self.joint[n]) for n, call in zip(self.joint.names, calls, strict=True)}
