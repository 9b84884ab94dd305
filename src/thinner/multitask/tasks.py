"""Tasks that are added, one by one, to a frozen backbone."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.errors import ThinnerError, check_count
from thinner.core.files import write_file
from thinner.core.state import digest_tensors, seeded
from thinner.graph.saving.manifest import damaged
from thinner.multitask.adaptation import Adaptation, make_adaptation
from thinner.multitask.backbone import Backbone
from thinner.multitask.names import check_new, index_of
from thinner.multitask.task_file import Entry, TaskFile, encode, pack, unpack
from thinner.multitask.trainer import Trainer, check_labels, labelled_sample
from thinner.multitask.wrappers import take_arguments_of
from thinner.training import TrainingOptions, TrainingSummary
from thinner.training.labels import Loss, label_loss


class Tasks(nn.Module):
    """A frozen copy of a backbone, and tasks that each add a little to it and never change each other.

    `tasks[name]` is a task's network, which shares the backbone's weights. Calling `tasks` itself runs the
    task that is in `use`, or the backbone. `head` names the module that a task's new last layer replaces.
    By default it is the layer or the Identity that the backbone ends in; without one, heads go after it.
    """

    @torch.inference_mode(False)
    def __init__(self, backbone: nn.Module, example: Any, *, head: str | None = None) -> None:
        super().__init__()
        self._backbone = Backbone(backbone, example, head)
        self.backbone, self.networks = self._backbone.model.requires_grad_(False), nn.ModuleList()
        weights = self.backbone.state_dict().values()
        self._digest = digest_tensors(t for t in weights if isinstance(t, Tensor) and t.is_floating_point())
        self._entries: list[Entry] = []
        self.active: str | None = None
        take_arguments_of(self, self.backbone)
        self.eval()

    @property
    def names(self) -> list[str]:
        """The tasks, in the order in which they came."""
        return [entry.name for entry in self._entries]

    def __getitem__(self, name: str) -> nn.Module:
        return self.networks[index_of(name, self.names)]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self.backbone if self.active is None else self[self.active])(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """The backbone stays in eval mode, as do tasks that use its statistics, which must never move."""
        super().train(mode)
        self.backbone.eval()
        for entry, network in zip(self._entries, self.networks, strict=True):
            network.train(mode and _recipe(entry).owns_norms)
        return self

    def use(self, name: str | None) -> Self:
        """Switch to a task or, with None, back to the backbone."""
        self.active = None if name is None else self.names[index_of(name, self.names)]
        return self

    @torch.inference_mode(False)
    def add(
        self,
        name: str,
        data: Iterable[Any],
        *,
        outputs: int | None,
        steps: int,
        method: str = "parallel-adapter",
        options: Mapping[str, Any] | None = None,
        loss: Loss = label_loss,
        **training: Any,
    ) -> TrainingSummary:
        """Train a new task for `steps` optimizer steps. After an error, nothing has been added.

        Args:
            data: Batches of (inputs, labels), read for as many passes as needed.
            outputs: The number of the task's classes or values. None keeps the backbone's own head.
            method: An id from `thinner.methods("adaptation")`, or the baseline "head" or "fine-tune".
            options: The method's own, such as `layers` and `rank`.
            loss: From the network's output and the labels to a loss.
            training: Further fields of TrainingOptions, such as `seed` and `learning_rate`.
        """
        check_new(name, self.names)
        if outputs is not None:
            check_count("outputs", outputs, 1)
        backbone, settings = self._backbone, TrainingOptions(steps=steps, **training)
        recipe = make_adaptation(method, options).settled(backbone)
        with seeded(settings.seed):
            model = recipe.build(backbone, outputs)
            sample = labelled_sample(model, data, settings.seed, repr(name))
            check_labels(model, loss, sample, name)
            if outputs and isinstance(labels := sample[0].labels, Tensor) and labels.is_floating_point():
                loss = partial(loss)  # a model that computes its own loss would take values for classes
            recipe = recipe.train(model, outputs, trainer := Trainer(backbone, data, settings, loss))
        entry = Entry(
            name=name,
            backbone=self._digest,
            head=backbone.head,
            outputs=outputs,
            method=method,
            options=recipe.model_dump(mode="json"),
        )
        network, tensors = self._build(entry)  # so that the task is exactly what its file will hold
        unpack(pack(recipe.own_tensors(model, backbone)), tensors)
        self._enter(entry, network)
        return trainer.summary

    def remove(self, name: str) -> None:
        """Forget a task."""
        index = index_of(name, self.names)
        del self.networks[index], self._entries[index]
        self.active = None if self.active == name else self.active

    def save(self, name: str, file: str | os.PathLike[str], *, overwrite: bool = False) -> int:
        """Write one task to a safetensors file, without the backbone, and return the file's size."""
        entry = self._entries[index_of(name, self.names)]
        content = encode(entry, _recipe(entry).own_tensors(self[name], self._backbone))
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
        if entry.outputs and self._backbone.head_edit(entry.outputs).layer.size > len(
            stored.packed["values"]
        ):
            raise damaged(stored.path, "its head is larger than its values")
        network, tensors = self._build(entry)
        stored.fill(tensors)
        self._enter(entry, network)
        return entry.name

    @torch.inference_mode(False)
    def fuse(self, name: str) -> nn.Module:
        """One task as a model of its own, of the backbone's class and with nothing added, in eval mode."""
        entry = self._entries[index_of(name, self.names)]
        return _recipe(entry).fuse(self[name], self._backbone, entry.outputs).eval()

    def _build(self, entry: Entry) -> tuple[nn.Module, dict[str, Tensor]]:
        with seeded(0):
            network = _recipe(entry).build(self._backbone, entry.outputs)
        return network, _recipe(entry).own_tensors(network, self._backbone)

    def _enter(self, entry: Entry, network: nn.Module) -> None:
        self.networks.append(network)
        self._entries.append(entry)
        self.train(self.training)


def _recipe(entry: Entry) -> Adaptation:
    return make_adaptation(entry.method, entry.options)
