"""The verb `analyze`: what can be cut from a model, what cannot, and why."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from thinner.compression.notes import describe_changes
from thinner.compression.parts import PrunableParts, usual_ways
from thinner.compression.space import FINE, SearchSpace
from thinner.core.batches import as_example
from thinner.core.state import clone
from thinner.graph import Graph, Group
from thinner.graph.costs import Counted, Resource, counts, total
from thinner.graph.edits import freeze_unsafe
from thinner.graph.edits.substitutions import fold_parametrizations
from thinner.graph.runs import untraced_paths
from thinner.report import Analysis, GroupInfo
from thinner.transforms.config import CompressionConfig

_RESOURCES: tuple[Resource, ...] = ("macs", "params")


def analyze(
    model: nn.Module,
    example: Any,
    *,
    ignore: str | Iterable[str] = (),
    extra_examples: Sequence[Any] = (),
    shims: bool = True,
) -> Analysis:
    """Find what can be cut, what cannot, and why. Each group that is listed has passed a trial cut.

    Args:
        model: Any module. It is left as it was.
        example: An input of the model.
        ignore: Names or patterns of modules to leave unchanged.
        extra_examples: Inputs that take other paths through the model.
        shims: Whether sizes that are written into a module's code may be corrected as it runs.

    Example:
        >>> import thinner, torch
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> [group.width for group in thinner.analyze(model, torch.randn(1, 4)).groups]
        [8]
    """
    model = clone(model)
    extra = [as_example(model, item) for item in extra_examples]
    example, ignore = as_example(model, example), [ignore] if isinstance(ignore, str) else list(ignore)
    graph = Graph(
        fold_parametrizations(model, [example, *extra], ignore), example, ignore=ignore, extra=extra
    )
    freeze_unsafe(graph, shims=shims)
    described, parts = describe_groups(graph), PrunableParts.of(graph, usual_ways(positions=shims))
    return Analysis(
        groups=[group for group in described if not group.frozen],
        frozen=[group for group in described if group.frozen],
        smallest={r: SearchSpace(parts, Counted(graph, r), FINE).floor() for r in _RESOURCES},
        unknown_ops=graph.unknown_ops,
        notes=graph_notes(graph) + describe_changes(CompressionConfig(), parts)["notes"],
    )


def describe_groups(graph: Graph) -> list[GroupInfo]:
    """Describe every group for a report, with its share of the MACs and of the parameters."""
    shares: dict[tuple[Resource, Group], float] = defaultdict(float)
    for resource in _RESOURCES:
        parts = counts(graph, resource)
        whole = max(total(parts, {}), 1)
        for count in parts:
            for group in count.groups:
                shares[resource, group] += (count({}) - count({group: 0})) / whole
    return [
        GroupInfo(
            name=group.name,
            width=group.width,
            step=group.step,
            members=[f"{member.tensor}[{member.axis}]" for member in group.members],
            macs=shares["macs", group],
            params=shares["params", group],
            exact=group.exact,
            frozen=group.frozen,
        )
        for group in graph.groups
    ]


def graph_notes(graph: Graph) -> list[str]:
    """Return remarks on what the recorded runs could not cover."""
    notes = [
        f"No rule covers the op {op!r} (in {module or 'the model itself'}), so its channels are frozen and "
        "its MACs are not counted. thinner.op_rule registers one."
        for op, module in graph.unknown_ops.items()
    ]
    if not any(trace.training for trace in graph.traces):
        notes.append(
            "Train mode rejects the example, so it is unverified. Pass a training call in extra_examples."
        )
    if paths := untraced_paths(graph.model, graph.batches):
        notes.append(
            f"These ways to call the model were not traced: {', '.join(paths)}. After a cut they may take or "
            "give narrower tensors. To keep a call of forward as it is, pass it in extra_examples."
        )
    return notes
