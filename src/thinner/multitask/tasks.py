"""Tasks that are added, one by one, to a frozen backbone, and the file in which each is saved.

That is one safetensors file of data, with the task's description as JSON in its header. `values` holds the
task's floating-point tensors end to end, in the order of their names, and `bits` its masks, eight to a byte.
A header entry for each of them would outweigh the adapters of a small backbone.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from pydantic import PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.digests import digest_bytes, digest_tensors
from thinner.core.errors import ThinnerError, brief, check_count, first_problem, suggest
from thinner.core.files import write_file
from thinner.core.forward import SignatureOf
from thinner.core.state import seeded
from thinner.core.verbs import verb
from thinner.graph.edits.base import Strict
from thinner.graph.saving.manifest import damaged
from thinner.multitask.adaptation import Adaptation, adaptation_id, make_adaptation
from thinner.multitask.backbone import Backbone
from thinner.multitask.staged_training import StagedTraining, check_labels, labelled_sample
from thinner.training import TrainingOptions, TrainingSummary
from thinner.training.labels import Loss, label_loss

_LONGEST_NAME = 200
Packed: TypeAlias = dict[str, Tensor]

_HEADER_KEY = "thinner task"


class TaskEntry(Strict):
    """The description of a task: all that its file holds but the tensors."""

    format: Literal[1] = 1
    name: str
    backbone: str
    """The digest of the backbone's weights."""
    head: str
    outputs: PositiveInt | None
    method: str
    options: dict[str, Any]

    @property
    def adaptation(self) -> Adaptation:
        return make_adaptation(self.method, self.options)


class _Header(Strict):
    task: TaskEntry
    layout: str
    """The digest of the tensors' names and shapes."""
    content: str
    """The digest of their values."""


def pack(tensors: Mapping[str, Tensor]) -> Packed:
    """Lay the tensors end to end, as `values` and `bits`."""
    values, masks = ([t.detach().cpu().flatten() for t in part] for part in _parts(tensors))
    bits = np.packbits(torch.cat([torch.zeros(0, dtype=torch.bool), *masks]).numpy())
    return {"values": torch.cat(values) if values else torch.zeros(0), "bits": torch.from_numpy(bits)}


@torch.no_grad()
def unpack(packed: Packed, tensors: Mapping[str, Tensor]) -> None:
    """Fill in tensors like those that were packed."""
    values, masks = _parts(tensors)
    bits = np.unpackbits(packed["bits"].numpy(), count=sum(mask.numel() for mask in masks))
    for part, flat in ((values, packed["values"]), (masks, torch.from_numpy(bits))):
        for tensor, piece in zip(part, flat.split([tensor.numel() for tensor in part]), strict=False):
            tensor.copy_(piece.view(tensor.shape))


class TaskFile:
    """A task's file that has been read and checked against its digests."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ThinnerError(f"There is no file {path}. Name one that Tasks.save wrote.")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if _HEADER_KEY not in metadata:
                    raise ThinnerError(f"{path} holds no task. Name a file that Tasks.save wrote.")
                header = _Header.model_validate_json(metadata[_HEADER_KEY])
                self.packed = {name: file.get_tensor(name) for name in ("values", "bits")}
        except ValidationError as error:
            raise damaged(path, f"{first_problem(error)}, or it is from a newer thinner") from error
        except (OSError, SafetensorError) as error:
            raise damaged(path, brief(error)) from error
        values, bits = self.packed.values()
        is_flat = (values.ndim, bits.ndim, bits.dtype) == (1, 1, torch.uint8)
        if not is_flat or digest_tensors([values, bits]) != header.content:
            raise damaged(path, "its values have changed")
        self.path, self.entry, self.layout = path, header.task, header.layout

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Put the values into the tensors of a network that was built from `entry`."""
        values, masks = (sum(tensor.numel() for tensor in part) for part in _parts(tensors))
        lengths = [len(flat) for flat in self.packed.values()]
        if _layout(tensors) != self.layout or lengths != [values, -(-masks // 8)]:
            raise damaged(self.path, "its tensors are not those that its description builds")
        unpack(self.packed, tensors)


def _parts(tensors: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    values = [tensor for tensor in tensors.values() if tensor.dtype != torch.bool]
    masks = [tensor for tensor in tensors.values() if tensor.dtype == torch.bool]
    return values, masks


def _layout(tensors: Mapping[str, Tensor]) -> str:
    return digest_bytes(repr([(name, *tensor.shape) for name, tensor in tensors.items()]), 64)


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
            network.train(mode and entry.adaptation.owns_norms)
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
        tensors = entry.adaptation.own_tensors(self[name], self._backbone)
        packed = pack(tensors)
        header = _Header(task=entry, layout=_layout(tensors), content=digest_tensors(packed.values()))
        content = save(packed, {_HEADER_KEY: header.model_dump_json()})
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
        return entry.adaptation.fuse(self[name], self._backbone, entry.outputs).eval()

    def _build(self, entry: TaskEntry) -> tuple[nn.Module, dict[str, Tensor]]:
        with seeded(0):
            network = entry.adaptation.build(self._backbone, entry.outputs)
        return network, entry.adaptation.own_tensors(network, self._backbone)

    def _enter(self, entry: TaskEntry, network: nn.Module) -> None:
        self.networks.append(network)
        self._entries.append(entry)
        self.train(self.training)


def check_new(name: str, taken: Sequence[str]) -> None:
    """Refuse a name that is not valid for a task, or that is taken."""
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
        raise ThinnerError(f"A task's name is text of 1 to {_LONGEST_NAME} characters; got {name!r}.")
    if name in taken:
        raise ThinnerError(f"There already is a task {name!r}. Choose another name, or remove that one.")


def index_of(name: str, names: Sequence[str]) -> int:
    """Return a task's place among the names, and refuse an unknown one."""
    if name not in names:
        raise ThinnerError(f"There is no task {name!r}.{suggest(str(name), names) or ' Add one first.'}")
    return names.index(name)
