"""The first step of a verb that learns from data: copying the model, and sampling and checking the data."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from thinner.calibration.data_check import check_data, check_labels
from thinner.calibration.decoder_targets import with_targets
from thinner.calibration.metrics import Evaluator, MetricSpec
from thinner.calibration.pinned_decisions import picks_outputs
from thinner.calibration.sample import Sample, draw
from thinner.core.batches import Batch, as_example, as_examples
from thinner.core.errors import ThinnerError
from thinner.core.outputs import Outputs, OutputSpec
from thinner.core.state import clone, modes_of, unwrap
from thinner.core.streams import repeatable
from thinner.core.weights import check_weights
from thinner.graph import Graph
from thinner.graph.edits.substitutions import fold_parametrizations


@dataclass(frozen=True)
class ModelContext:
    """A private copy of the caller's model, with what a verb knows about it before changing anything."""

    original: nn.Module
    """The copy, in eval mode."""
    modes: dict[str, bool]
    """The `training` flag of each module of the caller's model, which the result gets too."""
    sample: Sample
    example: Batch
    extra: list[Batch]
    ignore: list[str]
    outputs: Outputs
    stated: OutputSpec
    """The outputs as the caller named them."""
    learns: bool
    """Whether the verb trains on the labels, so that the original may start at chance."""
    traced: Graph | None
    evaluator: Evaluator | None = None
    """Scores models on `eval_data`, if the caller gave some."""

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
        portable: bool = False,
        learns: bool = True,
        trace: bool = True,
        evaluator: Evaluator | None = None,
        steers: bool = False,
        reserve: bool = False,
        typical: bool = False,
    ) -> Self:
        """Build the context from a verb's arguments, and refuse data that is plainly not the model's.

        Without `trace` no graph is recorded, and the model may be any callable module. `evaluator` and
        `steers` are as for `inform`, and `reserve` as for `draw`. Without an example, the largest sample is
        taken or, with `typical`, that of the median size.
        """
        original = clone(model).eval()
        check_weights(original)
        extra = [with_targets(original, other) for other in as_examples(original, extra_examples)]
        sample = draw(original, data, samples, seed, reserve=reserve)
        if example is None:
            example = (typical and sample.typical) or sample.example
        else:
            example = with_targets(original, as_example(original, example))
        ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        if trace:
            if not portable:
                original = fold_parametrizations(original, [example, *extra], ignore)
            graph = Graph(original, example, ignore=ignore, extra=extra)
            sample, counted = comparable(graph, sample, outputs)
        else:
            graph, counted = None, Outputs.of(original, sample.fitting, outputs)
        check_data(original, sample, counted, learns=learns)
        modes = modes_of(unwrap(model))
        context = cls(original, modes, sample, example, extra, ignore, counted, outputs, learns, graph)
        return replace(context, evaluator=context.inform(evaluator, steers=steers)) if evaluator else context

    @property
    def graph(self) -> Graph:
        """The graph of the original."""
        assert self.traced is not None, "the context was made with trace=False"
        return self.traced

    def inform(self, evaluator: Evaluator, *, steers: bool = False) -> Evaluator:
        """Return a copy of the evaluator that knows the original and its outputs, and check its labels.

        The check is stricter if the score `steers` the choice of a model.
        """
        # An evaluator makes plain calls, which lack the outputs that a pinned call adds.
        outputs = self.stated if self.sample.pinned else self.outputs
        evaluator = replace(evaluator, outputs=outputs, original=self.original)
        check_labels(evaluator, self.outputs, learns=self.learns, steers=steers)
        return evaluator


def read_evaluator(
    eval_data: Any, metric: MetricSpec, higher_is_better: bool | None = None, *, needed_by: str | None = None
) -> Evaluator | None:
    """Turn a verb's `eval_data` and `metric` into an evaluator, or None if the caller gave neither.

    `needed_by` names a budget or a verb that chooses among models by their scores. It cannot do without an
    evaluator, and has to know which way is better.
    """
    if eval_data is None:
        if metric is None and needed_by is None:
            return None
        raise ThinnerError(
            f"{needed_by or 'metric'} needs data to score on. Pass eval_data, which the model was not "
            "trained on."
        )
    if needed_by and callable(metric) and higher_is_better is None:
        raise ThinnerError(
            f"{needed_by} needs the direction of your metric. Pass higher_is_better=True or False."
        )
    return Evaluator(repeatable(eval_data), metric, higher_is_better)


@torch.no_grad()
def comparable(graph: Graph, sample: Sample, outputs: OutputSpec) -> tuple[Sample, Outputs]:
    """Return the sample and the outputs on which other models can be compared with the graph's."""
    if picks_outputs(graph.traces[0]) and not callable(outputs):
        sample = sample.pinned_to(graph.model)
    return sample, Outputs.of(graph.model, sample.fitting + sample.unseen, outputs)
