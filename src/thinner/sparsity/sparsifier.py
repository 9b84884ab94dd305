"""The hook that makes a model sparse as it trains."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from thinner.calibration.sample import Sample, draw, some_of
from thinner.core.batches import Batch, as_example
from thinner.core.outputs import Outputs, OutputSpec
from thinner.core.state import clone, sandbox, seeded
from thinner.graph import Graph
from thinner.pruning import Evidence
from thinner.registry import make_method
from thinner.sparsity.goal import Goal, Request, SparsitySpec
from thinner.sparsity.masks import FixedMasks, Masks
from thinner.sparsity.method import SparsityMethod
from thinner.training import Run, Terms
from thinner.training.labels import Loss
from thinner.training.stream import derive_seed

_SAMPLES = 256


class Sparsifier(FixedMasks):
    """A hook that makes weights of linear layers and dense convolutions zero, in place, and keeps them so.

    Args:
        example: An input of the model, on which its layers are found.
        sparsity: The share of those layers' weights to make zero, or a share for each of some layers' names.
        method: An id from `thinner.methods("sparsity")`, or a method object.
        data: Batches for the methods and scores that look at data.
        options: The method's own. The other arguments are those of `sparsify`.

    >>> from thinner.training import TrainingOptions, fit
    >>> model, x, y = nn.Linear(8, 4), torch.randn(16, 8), torch.randn(16, 4)
    >>> _ = fit(model, [(x, y)], TrainingOptions(steps=4), hooks=[Sparsifier(x, 0.75)])
    >>> int(model.weight.count_nonzero())
    8
    """

    def __init__(
        self,
        example: Any,
        sparsity: SparsitySpec = None,
        method: str | SparsityMethod = "gradual",
        *,
        pattern: str | None = None,
        ignore: str | Iterable[str] = (),
        data: Iterable[Any] | Sample | None = None,
        loss: Loss | None = None,
        outputs: OutputSpec | Outputs = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        self.request = Request.read(sparsity, pattern)
        self.method = make_method(method, SparsityMethod, "sparsity", options=options)
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self.example, self.data, self.seed = example, data, seed
        self._loss, self._outputs = loss, outputs

    def setup(self, run: Run) -> None:
        self.method.check_steps(run.steps)
        with seeded(self.seed), torch.no_grad():
            self._goal = Goal.of(self.request, self._evidence(run.model))
            self.method.check(self._goal)
            self.masks = Masks(run, self._goal.layers, self._goal.pattern)
            self.method.begin(self.masks, self._goal)
        self.optimizer = self.masks.optimizer

    @property
    def rewired(self) -> list[str]:
        """The weights whose zeros the method decides, whichever they had before."""
        return [layer.weight for layer in self._goal.layers]

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        return terms | self.method.penalty(self.masks)

    @torch.no_grad()
    def after_backward(self) -> None:
        with self._seeded("before"):
            self.method.before_update(self.masks, self._goal)

    @torch.no_grad()
    def after_step(self) -> None:
        for theirs, ours in self._buffers:
            ours.data = theirs.clone()
        with self._seeded("after"):
            self.method.after_update(self.masks, self._goal)

    def __repr__(self) -> str:
        return f"Sparsifier({self.request}, {self.method!r}, ignore={self.ignore}, seed={self.seed})"

    def _evidence(self, model: nn.Module) -> Evidence:
        """Work on a copy that shares the weights, so that no other hook takes its passes for training."""
        shared = clone(model, share_weights=True).eval()
        graph = Graph(shared, as_example(shared, self.example), ignore=self.ignore)
        sample = self.data
        if sample is not None and not isinstance(sample, Sample):
            sample = draw(shared, sample, _SAMPLES, self.seed)
        batches = some_of(sample.fitting, _SAMPLES) if sample else []
        self._buffers = list(zip(model.buffers(), shared.buffers(), strict=True)) if batches else []
        outputs = self._outputs
        if not isinstance(outputs, Outputs | None):
            with sandbox(shared):
                outputs = Outputs.of(shared, batches or graph.batches, outputs)
        return Evidence(graph, batches, outputs, self._loss, self.seed)

    def _seeded(self, moment: str) -> AbstractContextManager[None]:
        """Seed alike in every process and in a resumed run, apart from the caller's generators."""
        return seeded(derive_seed(self.seed, self.masks.run.step, moment))
