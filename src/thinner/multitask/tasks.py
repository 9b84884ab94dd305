"""Tasks that are added, one by one, to a frozen backbone, and the score that sums up their errors."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.digests import digest_tensors
from thinner.core.errors import ThinnerError, check_count, suggest
from thinner.core.files import write_file
from thinner.core.forward import SignatureOf
from thinner.core.state import seeded
from thinner.core.verbs import verb
from thinner.graph.saving.manifest import damaged
from thinner.multitask.adaptation import Adaptation, adaptation_id, make_adaptation
from thinner.multitask.backbone import Backbone
from thinner.multitask.staged_training import StagedTraining, check_labels, labelled_sample
from thinner.multitask.task_file import TaskEntry, TaskFile, encode, pack, unpack
from thinner.registry import register
from thinner.training import TrainingOptions, TrainingSummary
from thinner.training.labels import Loss, label_loss

LONGEST = 200


class Tasks(nn.Module):
    """A frozen copy of a backbone, and tasks that each add a little to it and never change each other.

    `tasks[name]` is a task's network, which shares the backbone's weights. Calling `tasks` itself runs the
    task that is in `use`, or the backbone.

    Args:
        backbone: Any module. It is left as it was.
        example: One input.
        head: The module that a task's new last layer replaces. By default it is the layer or the Identity
            that the backbone ends in; without one, heads go after the backbone.

    >>> x = torch.randn(6, 4)
    >>> tasks = Tasks(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 5)), x)
    >>> summary = tasks.add("colour", [(x, torch.arange(6) % 3)], outputs=3, steps=2)
    >>> tasks["colour"](x).shape
    torch.Size([6, 3])
    """

    @torch.inference_mode(False)
    def __init__(self, backbone: nn.Module, example: Any, *, head: str | None = None) -> None:
        super().__init__()
        self._backbone = Backbone(backbone, example, head)
        self.backbone, self.networks = self._backbone.model.requires_grad_(False), nn.ModuleList()
        weights = self.backbone.state_dict().values()
        self._digest = digest_tensors(t for t in weights if isinstance(t, Tensor) and t.is_floating_point())
        self._entries: list[TaskEntry] = []
        self.active: str | None = None
        SignatureOf(self, self.backbone).install()
        self.eval()

    @property
    def names(self) -> list[str]:
        """The names of the tasks, in the order in which they were added."""
        return [entry.name for entry in self._entries]

    def __getitem__(self, name: str) -> nn.Module:
        return self.networks[index_of(name, self.names)]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self.backbone if self.active is None else self[self.active])(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. The backbone stays in eval mode, as do tasks that share its norms' statistics."""
        super().train(mode)
        self.backbone.eval()
        for entry, network in zip(self._entries, self.networks, strict=True):
            network.train(mode and _adaptation_of(entry).owns_norms)
        return self

    def use(self, name: str | None) -> Self:
        """Switch to a task or, with None, back to the backbone."""
        self.active = None if name is None else self.names[index_of(name, self.names)]
        return self

    @verb
    def add(
        self,
        name: str,
        data: Iterable[Any],
        *,
        outputs: int | None,
        steps: int,
        method: str | Adaptation = "parallel-adapter",
        options: Mapping[str, Any] | None = None,
        loss: Loss = label_loss,
        seed: int = 0,
        **training: Any,
    ) -> TrainingSummary:
        """Train a new task for `steps` optimizer steps. After an error, nothing has been added.

        Args:
            name: A name that no other task has.
            data: Batches of (inputs, labels), read for as many passes as needed.
            outputs: The number of the task's classes or values. None keeps the backbone's own head.
            steps: Optimizer steps.
            method: An id from `thinner.methods("adaptation")`, or the baseline "head" or "fine-tune".
            options: The method's own, such as `layers` and `rank`.
            loss: From the network's output and the labels to a loss.
            seed: The same seed gives the same task.
            training: Further fields of TrainingOptions, such as `learning_rate`.
        """
        check_new(name, self.names)
        if outputs is not None:
            check_count("outputs", outputs, 1)
        backbone, settings = self._backbone, TrainingOptions(steps=steps, seed=seed, **training)
        adaptation = make_adaptation(method, options).resolved(backbone)
        model = adaptation.build(backbone, outputs)
        sample = labelled_sample(model, data, seed, repr(name))
        check_labels(model, loss, sample, name)
        labels = sample[0].labels
        if outputs and isinstance(labels, Tensor) and labels.is_floating_point():
            loss = partial(loss)  # a model that computes its own loss would take values for classes
        staged = StagedTraining(backbone, data, settings, loss)
        adaptation = adaptation.train(model, outputs, staged)
        entry = TaskEntry(
            name=name,
            backbone=self._digest,
            head=backbone.head,
            outputs=outputs,
            method=adaptation_id(adaptation),
            options=adaptation.model_dump(mode="json"),
        )
        network, tensors = self._build(entry)  # so that the task is exactly what its file will hold
        unpack(pack(adaptation.own_tensors(model, backbone)), tensors)
        self._enter(entry, network)
        return staged.summary

    def remove(self, name: str) -> None:
        """Forget a task."""
        index = index_of(name, self.names)
        del self.networks[index], self._entries[index]
        self.active = None if self.active == name else self.active

    def save(self, name: str, file: str | os.PathLike[str], *, overwrite: bool = False) -> int:
        """Write one task to a safetensors file, without the backbone, and return the file's size."""
        entry = self._entries[index_of(name, self.names)]
        content = encode(entry, _adaptation_of(entry).own_tensors(self[name], self._backbone))
        if distributed.is_main():
            write_file(Path(file), content, overwrite=overwrite)
        return len(content)

    @torch.inference_mode(False)
    def load(self, file: str | os.PathLike[str], name: str | None = None) -> str:
        """Add the task of a file, under its own name or another, and return the name."""
        stored = TaskFile(Path(file))
        entry = stored.entry if name is None else stored.entry.model_copy(update={"name": name})
        check_new(entry.name, self.names)
        if entry.backbone != self._digest:
            raise ThinnerError(
                f"{file} was trained on another backbone. Build Tasks from the very weights that it was "
                "trained on, in the same dtype."
            )
        if entry.head != self._backbone.head:
            raise ThinnerError(f"{file} replaces another head. Build Tasks with head={entry.head!r}.")
        head_size = self._backbone.head_edit(entry.outputs).layer.size if entry.outputs else 0
        if head_size > len(stored.packed["values"]):
            raise damaged(stored.path, "its head is larger than its values")
        network, tensors = self._build(entry)
        stored.fill(tensors)
        self._enter(entry, network)
        return entry.name

    @torch.inference_mode(False)
    def fuse(self, name: str) -> nn.Module:
        """Return one task as a plain model of the backbone's class, in eval mode."""
        entry = self._entries[index_of(name, self.names)]
        return _adaptation_of(entry).fuse(self[name], self._backbone, entry.outputs).eval()

    def _build(self, entry: TaskEntry) -> tuple[nn.Module, dict[str, Tensor]]:
        with seeded(0):
            network = _adaptation_of(entry).build(self._backbone, entry.outputs)
        return network, _adaptation_of(entry).own_tensors(network, self._backbone)

    def _enter(self, entry: TaskEntry, network: nn.Module) -> None:
        self.networks.append(network)
        self._entries.append(entry)
        self.train(self.training)


def _adaptation_of(entry: TaskEntry) -> Adaptation:
    return make_adaptation(entry.method, entry.options)


def check_new(name: str, taken: Sequence[str]) -> None:
    """Refuse a name that is not valid for a task, or that is taken."""
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST:
        raise ThinnerError(f"A task's name is text of 1 to {LONGEST} characters; got {name!r}.")
    if name in taken:
        raise ThinnerError(f"There already is a task {name!r}. Choose another name, or remove that one.")


def index_of(name: str, names: Sequence[str]) -> int:
    """Return a task's place among the names, and refuse an unknown one."""
    if name not in names:
        raise ThinnerError(f"There is no task {name!r}.{suggest(str(name), names) or ' Add one first.'}")
    return names.index(name)


@register("decathlon", "score", paper="Learning Multiple Visual Domains with Residual Adapters, Rebuffi 2017")
def decathlon(errors: Mapping[str, float], baseline: Mapping[str, float]) -> float:
    """The sum over tasks of 1000 [1 - error / (2 baseline error)]+^2. The baseline itself earns 250 a task.

    Where the baseline makes no error, none earns 250 and any earns nothing.
    """
    if errors.keys() != baseline.keys():
        raise ThinnerError(f"The errors are of {sorted(errors)} and the baseline's of {sorted(baseline)}.")
    if not all(error >= 0 for error in (*errors.values(), *baseline.values())):
        raise ThinnerError("An error rate is a number of at least 0.")
    return sum(_points(error, baseline[task]) for task, error in errors.items())


def _points(error: float, baseline: float) -> float:
    if not baseline:
        return 0.0 if error else 250.0
    return 1000 * max(1 - error / (2 * baseline), 0) ** 2
