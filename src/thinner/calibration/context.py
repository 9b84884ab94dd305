"""The first step of a verb that learns from data: a private original, a sample, and what counts in it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from thinner.calibration.data_check import check_data, check_labels
from thinner.calibration.metrics import Evaluator
from thinner.calibration.sample import Sample, draw
from thinner.calibration.selection import picks
from thinner.calibration.targets import completed
from thinner.core.batches import Batch, as_example, as_examples
from thinner.core.output_spec import OutputSpec
from thinner.core.outputs import Outputs
from thinner.core.state import check_weights, clone
from thinner.graph import Graph
from thinner.graph.edits.plain_weights import fold_parametrizations


@dataclass(frozen=True)
class ModelContext:
    """What such a verb knows before it changes anything."""

    original: nn.Module
    """A copy of the caller's model, in eval mode."""
    sample: Sample
    example: Batch
    extra: list[Batch]
    graph: Graph
    outputs: Outputs
    stated: OutputSpec
    """The outputs as the caller named them."""
    learns: bool
    """Whether the verb trains on the labels, so that the original may start at chance."""

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        model: nn.Module,
        data: Iterable[Any],
        samples: int,
        seed: int,
        *,
        example: Any = None,
        extra_examples: Iterable[Any] = (),
        ignore: str | Iterable[str] = (),
        outputs: OutputSpec = None,
        learns: bool = True,
        portable: bool = False,
    ) -> Self:
        """From the verb's arguments of these names. Data that is plainly not the model's is refused."""
        check_weights(original := clone(model).eval())
        extra = [completed(original, other) for other in as_examples(original, extra_examples)]
        sample = draw(original, data, samples, seed)
        example = sample.example if example is None else completed(original, as_example(original, example))
        ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        if not portable:
            original = fold_parametrizations(original, [example, *extra], ignore)
        graph = Graph(original, example, ignore=ignore, extra=extra)
        sample, counted = comparable(graph, sample, outputs)
        check_data(original, sample, counted, learns=learns)
        return cls(original, sample, example, extra, graph, counted, outputs, learns)

    def inform(self, evaluator: Evaluator, *, steers: bool = False) -> Evaluator:
        """Tell a judge the original and the outputs, and check its labels, above all if it `steers` a choice.

        It makes plain calls, without a held call's outputs.
        """
        outputs = self.stated if self.sample.held else self.outputs
        evaluator = replace(evaluator, outputs=outputs, original=self.original)
        check_labels(evaluator, self.outputs, learns=self.learns, steers=steers)
        return evaluator


@torch.no_grad()
def comparable(graph: Graph, sample: Sample, outputs: OutputSpec) -> tuple[Sample, Outputs]:
    """The sample and the outputs on which others can be compared with the graph's model, in eval mode."""
    if picks(graph.traces[0]) and not callable(outputs):
        sample = sample.held_to(graph.model)
    return sample, Outputs.of(graph.model, sample.fitting + sample.unseen, outputs)
