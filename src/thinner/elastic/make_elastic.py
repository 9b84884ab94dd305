"""The verb `make_elastic`: training one model that runs at several widths (a slimmable network)."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import nn

from thinner.calibration.context import ModelContext, read_evaluator
from thinner.calibration.metrics import MetricSpec
from thinner.compression.analyze import describe_groups
from thinner.compression.budget import Budget
from thinner.compression.parts import PrunableParts
from thinner.compression.shrinker import Shrinker
from thinner.compression.solve import point_of
from thinner.core.errors import ThinnerError
from thinner.core.outputs import OutputSpec
from thinner.core.verbs import verb
from thinner.elastic.samplers import Sharing, SubnetSampler, make_sampler
from thinner.elastic.subnets import calibrate, extract
from thinner.graph import Graph
from thinner.graph.costs import Counted
from thinner.graph.edits import freeze_unsafe
from thinner.graph.edits.adaptive import MOST_LISTED
from thinner.nn.switch import Switch, nearest
from thinner.report.result import Result, finish
from thinner.report.wording import plural
from thinner.strategies.context import Imitation
from thinner.training import Trainer, TrainingOptions, check_repeatable
from thinner.training.labels import Loss, label_loss

_WITHIN_REACH = 0.7
"""Groups under a norm stay whole if the others alone can bring the MACs down to this share."""


@verb
@torch.no_grad()
def make_elastic(
    model: nn.Module,
    data: Iterable[Any],
    *,
    steps: int,
    widths: Sequence[float] = (0.25, 0.5, 0.75, 1.0),
    method: str | SubnetSampler = "us-net",
    options: Mapping[str, Any] | None = None,
    eval_data: Any = None,
    metric: MetricSpec = None,
    higher_is_better: bool | None = None,
    loss: Loss | None = None,
    ignore: str | Iterable[str] = (),
    round_to: int | None = None,
    outputs: OutputSpec = None,
    extra_examples: Sequence[Any] = (),
    samples: int = 1024,
    seed: int = 0,
    **training: Any,
) -> Result:
    """Train a copy of the model to run at several widths on one set of weights, and report on each width.

    `thinner.elastic.switch` sets the width, and `thinner.elastic.extract` gives a subnet as a plain model.

    Args:
        model: Any module. It is left as it was.
        data: Batches of inputs, or of (inputs, labels).
        steps: Optimizer steps. With 0 the full width is unchanged, and the training is left to you.
        widths: The shares of the channels that are ready for use. The least is the end of the range.
        method: "us-net", "slimmable", "autoslim" or "ofa", or such a method's object.
        options: The method's own, such as `weight`.
        eval_data: Data on which to take the metric of each width.
        metric: As for `evaluate`. Without labels it is the agreement with the original's predictions.
        higher_is_better: The direction of a metric that is a function.
        loss: `loss(output, labels)`. By default, cross-entropy where there are logits and labels.
        ignore: Names or patterns of modules to leave unchanged.
        round_to: Make widths multiples of this. By default, of up to 16 as the width allows.
        outputs: Which of the model's outputs count, and as what.
        extra_examples: Inputs that take other paths through the model.
        samples: The most samples to draw from `data`, for ranking channels and for BatchNorm.
        seed: The same seed gives the same model.
        **training: Further fields of TrainingOptions, such as `learning_rate` and `checkpoint`.

    >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    >>> result = make_elastic(model, [torch.randn(32, 8)], steps=0, widths=(0.5, 1.0))
    >>> extract(result.model, 0.5)[0].out_features
    16
    """
    listed, sampler = _read_widths(widths), make_sampler(method, options)
    settings = TrainingOptions(steps=max(steps, 1), seed=seed, **training)
    evaluator = read_evaluator(eval_data, metric, higher_is_better)
    check_repeatable(data, steps)

    context = ModelContext.of(
        model,
        data,
        samples,
        seed,
        extra_examples=extra_examples,
        ignore=ignore,
        outputs=outputs,
        evaluator=evaluator,
    )
    sample, graph = context.sample, context.graph
    freeze_unsafe(graph, shims=False)
    parts = PrunableParts.of(graph, sampler.ways, round_to=round_to)
    shrinker = Shrinker(parts, Counted(graph, "macs"), sample, context.outputs, seed=seed)
    shrinker.aim_at(_WITHIN_REACH)
    offered = {group: variable.options for group, variable in shrinker.space().offered("channels").items()}
    choices = {
        group: sizes[sizes >= nearest(sizes.tolist(), listed[0] * group.width)].tolist()
        for group, sizes in offered.items()
    }
    _check_any(graph, [sizes for sizes in choices.values() if len(sizes) > 1])
    net = sampler.supernet(shrinker, choices, listed)
    _check_any(graph, net.orders)
    summary = None
    if steps:
        loss = loss or (label_loss if context.outputs.logits else None)
        hooks = [
            Imitation(context.original, context.outputs),
            Sharing(sampler, context.outputs, loss, batch_statistics=True),
        ]
        trainer = Trainer(data, settings, context.original, sample, graph.protected)
        summary = trainer.train(net.model, hooks, loss=loss, match_norms=True)
    changed = [*net.switch.listed, net.switch.whole] if steps else net.switch.listed
    calibrate(net.switch, sample.fitting, changed)

    subnets = {width: finish(context, extract(net.model, width)) for width in reversed(listed)}
    result = finish(
        context,
        net.model,
        outcome=f"The model now also runs at {plural(len(listed), 'lesser width')}. At full width",
        training=summary,
        frozen=[group for group in describe_groups(graph) if group.frozen],
        notes=[_note(net.switch)],
    )
    results = {1: result} | subnets
    result.report.curve = [point_of(Budget("width", width), each) for width, each in results.items()]
    return result


def _read_widths(widths: Any) -> list[float]:
    """Check `widths`, and return those below 1 in rising order."""
    given = list(widths) if isinstance(widths, Iterable) else [widths]
    are_shares = all(isinstance(width, Real) and 0 < float(width) <= 1 for width in given)
    if not are_shares or min(given, default=1) == 1:
        raise ThinnerError(
            f"widths are shares in (0, 1], with one below 1, such as (0.5, 1); got {widths!r}."
        )
    listed = sorted(set(map(float, given)) - {1.0})
    if len(listed) > MOST_LISTED:
        raise ThinnerError(
            f"List at most {MOST_LISTED} widths below 1. 'us-net' serves those between them too."
        )
    return listed


def _check_any(graph: Graph, groups: Any) -> None:
    if not groups:
        reasons = dict.fromkeys(str(group.frozen) for group in graph.groups if group.frozen)
        causes = "; ".join(list(reasons)[:5])
        raise ThinnerError(
            f"No width can be switched. Channels are frozen by: {causes or 'nothing'}. "
            "The options widths, ignore and round_to narrow what can change."
        )


def _note(switch: Switch) -> str:
    layout = switch.layout
    counts = {
        "groups of channels": len(layout.groups),
        "blocks": sum(map(len, switch.stages)),
        "kernels": len(layout.kernels),
        "lower resolutions": len(layout.resolutions),
    }
    found = ", ".join(f"{name}: {count}" for name, count in counts.items() if count)
    return f"The first table is of the full width, and the second of extracted subnets. Elastic {found}."
