"""NetTailor: frozen blocks give way to small proxies where a task does not need them."""

from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.outputs import relative_error
from thinner.core.state import evaluating
from thinner.graph.links import Link
from thinner.multitask.adaptation import Adaptation
from thinner.multitask.backbone import Backbone
from thinner.multitask.staged_training import StagedTraining
from thinner.multitask.tailored import Paths, Tailored, choose_paths
from thinner.registry import register
from thinner.training import Hook, Run, Terms


class _TailoringLoss(Hook):
    """Pulls each link's output towards a teacher's, and the mixtures towards few parameters."""

    def __init__(self, student: Tailored, teacher: nn.Module, imitation: float, strength: float) -> None:
        self.student, self.teacher, self.imitation, self.strength = student, teacher, imitation, strength
        self.links = [mixture.link for mixture in student.mixtures if mixture.paths]
        self.maps: dict[tuple[nn.Module, Link], Tensor] = {}

    def setup(self, run: Run) -> None:
        self.listeners = ExitStack()
        for model in (self.student.model, self.teacher):
            for link in self.links:
                record = partial(self._record, model, link)
                self.listeners.enter_context(model.get_submodule(link.name).register_forward_hook(record))

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        with evaluating(self.teacher):
            batch.run(self.teacher)
        pairs = [
            [self.maps.pop((m, link)) for m in (self.student.model, self.teacher)] for link in self.links
        ]
        errors = torch.stack([relative_error(ours.float(), theirs.float()) for ours, theirs in pairs])
        terms = terms | {"teacher": self.imitation * errors.mean()}
        return terms | {"complexity": self.strength * self.student.complexity()} if self.strength else terms

    def finish(self) -> None:
        self.listeners.close()

    def _record(self, model: nn.Module, link: Link, module: nn.Module, args: Any, output: Any) -> None:
        self.maps[model, link] = link.maps(output)


@register(
    "nettailor",
    "adaptation",
    paper="NetTailor: Tuning the Architecture, Not Just the Weights, Morgado 2019",
    needs=("data", "labels", "steps"),
)
class NetTailor(Adaptation):
    """Mix each frozen block with pool + 1x1 + BN proxies of earlier blocks, then prune the weak paths.

    A third of the steps fine-tunes a teacher. The next learns softmax weights a, under the task's loss, the
    squared distance to the teacher's features, and strength * sum of cost (a - P(inputs dead) - P(outputs
    dead)), where cost is a share of the parameters. The last tunes what is left.

    Unlike the paper, the distance is relative to the features' size, the task has its own norms, and blocks
    are mixed after their last activation. The result has other connections, so it does not fuse.
    """

    reach: int = Field(default=3, ge=1, le=8)
    """From how many earlier blocks proxies come."""
    strength: float = Field(default=0.3, ge=0)
    imitation: float = Field(default=1.0, ge=0)
    """The factor on the distance to the teacher."""
    threshold: float = Field(default=0.05, ge=0, le=1)
    """Paths with a lower weight go."""
    remove: int = Field(default=0, ge=0)
    """This many of the weakest blocks go, whatever their weight."""
    paths: Paths | None = None
    """The paths that are kept. By default training finds them."""

    rate: ClassVar[float] = 0.045

    def attach(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        tailored = Tailored(model, backbone.chain(2, "nettailor"), self.reach)
        if self.paths is not None:
            tailored.keep(self.paths)
        return tailored

    def train(self, model: Any, outputs: int | None, staged: StagedTraining) -> Self:
        teacher = self.fine_tune_first(model.model, outputs, staged)
        search = _TailoringLoss(model, teacher, self.imitation, self.strength if self.paths is None else 0)
        self.run(model, outputs, staged, during=(1 / 3, 2 / 3), hooks=[search])
        shares = [mixture.shares().tolist() for mixture in model.mixtures]
        paths = self.paths or choose_paths(shares, self.threshold, self.remove)
        model.keep(paths)
        tuning = _TailoringLoss(model, teacher, self.imitation, 0)
        self.run(model, outputs, staged, during=(2 / 3, 1), hooks=[tuning])
        return self.model_copy(update={"paths": paths})

    def fuse(self, model: nn.Module, backbone: Backbone, outputs: int | None) -> nn.Module:
        raise ThinnerError(
            "A nettailor task has connections that the backbone lacks, so it does not fuse. "
            "Use tasks[name] as it is, or train the task with 'parallel-adapter'."
        )
