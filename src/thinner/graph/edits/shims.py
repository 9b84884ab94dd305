"""Turning stale sizes into rewrites that hold for every input."""

from collections import defaultdict

from torch import nn

from thinner.core.forward import has_own_forward
from thinner.graph import Op
from thinner.graph.edits.primitives import SetShim
from thinner.graph.edits.replay import Audit, Stale
from thinner.nn import Rewrite


def derive_shims(model: nn.Module, audits: list[Audit]) -> list[SetShim]:
    """A shim for each module whose stale sizes can all be told from its other sizes."""
    stale: dict[str, dict[Audit, list[Stale]]] = defaultdict(lambda: defaultdict(list))
    for audit in audits:
        for item in audit.stale:
            stale[item.op.module][audit].append(item)
    shims = []
    for name, by_run in stale.items():
        found = [[_rewrites(item) for item in items] for items in by_run.values()]
        if has_own_forward(model.get_submodule(name)) or not all(map(all, found)):
            continue
        runs = [{rewrite for rewrites in run for rewrite in rewrites} for run in found]
        rewrites = sorted(set().union(*runs))
        if _is_steady(runs) and not any(_has_lookalike(name, rewrites, audit) for audit in audits):
            shims.append(SetShim(module=name, rewrites=rewrites))
    return shims


def _rewrites(stale: Stale) -> list[Rewrite]:
    """Find the op's argument among the integers of the Python call that led to it."""
    if stale.site is None:
        return []
    function, rank, numbers = stale.site
    count = len(stale.given)
    starts = [i for i in range(len(numbers)) if list(numbers[i : i + count]) == stale.given]
    return [
        Rewrite(function, rank, len(numbers), start + i, old, new)
        for start in starts[-1:]
        for i, (old, new) in enumerate(zip(stale.given, stale.wanted, strict=True))
        if old != new
    ]


def _is_steady(runs: list[set[Rewrite]]) -> bool:
    """A number that differs between runs holds a batch size or a length, and would differ again."""
    for place in {rewrite[:4] for run in runs for rewrite in run}:
        seen = {frozenset(rewrite for rewrite in run if rewrite[:4] == place) for run in runs}
        if len(seen - {frozenset()}) > 1:
            return False
    return True


def _has_lookalike(module: str, rewrites: list[Rewrite], audit: Audit) -> bool:
    """Whether a like call holds, at a rewritten place, a size that another input could make match.

    The calls of the modules inside count too, since they run under the shim.
    """
    calls = (call for call in audit.trace.calls if call.module == module)
    for op in (op for call in calls for op in audit.trace.ops[call.start : call.stop]):
        if site := audit.sites.get(op):
            for rewrite in rewrites:
                if rewrite[:3] == (site.function, site.rank, len(site.numbers)):
                    number = site.numbers[rewrite.position]
                    if number > 1 and number != rewrite.old and not _is_width(op, number, audit):
                        return True
    return False


def _is_width(op: Op, number: int, audit: Audit) -> bool:
    """Whether the number can only be the length of some channels, before or after the cut."""
    graph, cut = audit.cut.graph, audit.cut
    axes = [
        axis for value in op.outputs for axis in graph.axes[value] if number in (len(axis), cut.length(axis))
    ]
    return bool(axes) and all(map(graph.groups_on, axes))
