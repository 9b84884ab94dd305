"""The verb `prune`: structured pruning by a ratio and a criterion, with no refit and no training."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from numbers import Real
from typing import Any, get_args

from torch import nn

from thinner.calibration.data_check import check_data
from thinner.calibration.sample import draw
from thinner.core.batches import Batch, as_example, as_examples
from thinner.core.errors import BudgetError, ThinnerError, check_count
from thinner.core.output_spec import OutputSpec
from thinner.core.outputs import Outputs
from thinner.core.state import clone, observing
from thinner.core.verbs import verb
from thinner.core.weights import check_weights
from thinner.graph import Graph
from thinner.graph.edits import cut_safely
from thinner.pruning.evidence import Evidence
from thinner.pruning.normed import absorb_gains, keep_scales
from thinner.pruning.ranking import Quota, Ranking
from thinner.pruning.scoring import Criterion, check_criterion, may_read_data, score_groups
from thinner.report.analysis import first_few
from thinner.training.labels import Loss

_REASONS_SHOWN = 8


@verb
def prune(
    model: nn.Module,
    example: Any,
    ratio: float,
    *,
    criterion: str | Criterion = "l1-norm",
    data: Iterable[Any] | None = None,
    loss: Loss | None = None,
    ranking: Ranking = "group",
    rounds: int = 1,
    round_to: int = 1,
    ignore: str | Iterable[str] = (),
    extra_examples: Iterable[Any] = (),
    shims: bool = True,
    outputs: OutputSpec = None,
    samples: int = 1024,
    seed: int = 0,
) -> nn.Module:
    """Return a verified copy of the model without its least important channels. The rest keep their values.

    Args:
        model: Any module. It is left as it was.
        example: One input: a tensor, a tuple of arguments or a mapping of keyword arguments.
        ratio: The share of each group's units (channels, heads) to remove. Each group keeps one.
        criterion: An id from `thinner.methods`, or a function `(group, evidence) -> scores`.
        data: Batches, for the criteria that need them.
        loss: `loss(output, labels)`, for the criteria that need one. By default the labels give it.
        ranking: "group" cuts each group by `ratio`; "global" cuts the lowest `ratio` of all units.
        rounds: Reach `ratio` in this many equal steps, scoring anew before each.
        round_to: Leave each group that is cut a multiple of this many channels.
        ignore: Names or patterns of modules to keep whole.
        extra_examples: Inputs that take other paths through the model.
        shims: Whether sizes that are written into a module's code may be corrected as it runs.
        outputs: The outputs that count, where a criterion looks at them.
        samples: The most samples to draw from `data`.
        seed: For drawing samples, and for criteria that use chance.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    >>> prune(model, torch.randn(1, 8), 0.25)[0].out_features
    24
    """
    _check_options(ratio, ranking, loss, rounds)
    check_criterion(criterion, has_data=data is not None)
    model = clone(model)
    check_weights(model)
    example, extra = as_example(model, example), as_examples(model, extra_examples)
    batches: list[Batch] = []
    counted = None
    if data is not None and may_read_data(criterion):
        batches, counted = _sample(model, data, outputs, samples, seed)

    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    analyze = partial(Graph, example=example, ignore=ignore, extra=extra)
    first = graph = analyze(model)
    absorb_gains(model, first.protected)
    quota = Quota(first, ranking, round_to)
    for done in range(rounds):
        graph = graph if graph.model is model else analyze(model)
        before, after = ratio * (done / rounds), ratio * ((done + 1) / rounds)
        evidence = Evidence(graph, batches, counted, loss, seed, ratio=1 - (1 - after) / (1 - before))
        scores = score_groups(criterion, evidence, graph.free)
        small, cut = cut_safely(graph, partial(quota.choose, graph, scores, after), shims=shims)
        keep_scales(model, small, graph.protected)
        quota.spend(cut)
        model = small if cut.removed else model
    if model is first.model:
        raise _nothing_cut(first, ratio, round_to)
    return model


def _check_options(ratio: Any, ranking: Any, loss: Any, rounds: Any) -> None:
    if not isinstance(ratio, Real) or not 0 < float(ratio) < 1:
        raise BudgetError(f"ratio is the share to remove, above 0 and below 1, such as 0.3; got {ratio!r}.")
    if ranking not in get_args(Ranking):
        raise ThinnerError(f"ranking is 'group' or 'global'; got {ranking!r}.")
    if loss is not None and not callable(loss):
        raise ThinnerError(f"loss is a function (output, labels) -> number; got {loss!r}.")
    check_count("rounds", rounds, 1)


def _sample(
    model: nn.Module, data: Iterable[Any], outputs: OutputSpec, samples: int, seed: int
) -> tuple[list[Batch], Outputs]:
    """Return the batches to score on, with none held out, and the outputs that count."""
    with observing(model):
        sample = draw(model, data, samples, seed)
        batches = sample.fitting + sample.unseen
        counted = Outputs.of(model, batches, outputs)
        check_data(model, sample, counted, learns=False)
    return batches, counted


def _nothing_cut(graph: Graph, ratio: float, round_to: int) -> ThinnerError:
    if graph.free:
        widest = max(graph.free, key=lambda group: group.width)
        return BudgetError(
            f"ratio={ratio} removes nothing: the widest group that can be cut, {widest.name!r}, has "
            f"{widest.width} units. Raise ratio{' or lower round_to' if round_to > 1 else ''}."
        )
    if not graph.groups:
        return ThinnerError("Nothing can be cut: no layer of the model makes two or more channels.")
    names = defaultdict(list)
    for group in graph.groups:
        names[str(group.frozen)].append(group.name)
    lines = [f"  {first_few(row)}: {reason}" for reason, row in list(names.items())[:_REASONS_SHOWN]]
    return ThinnerError(
        "\n".join(["Nothing can be cut, as every group of channels is frozen:", *lines])
        + "\nOnly channels between two layers can go. Give an op that has no rule one with thinner.op_rule, "
        "reach an unused parameter with extra_examples=, or narrow ignore=. thinner.analyze lists all groups."
    )
