"""Mending the Python integers that a cut leaves stale, such as a count of heads.

New values are first sought for the modules' attributes. Sizes that the code spells out get a `Shim`.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction

from torch import nn

from thinner.core.forward import has_own_forward
from thinner.graph import Call, Cut, Op, Trace
from thinner.graph.edits.primitives import SetShim, SetSize, Size, as_size
from thinner.graph.edits.replay import Audit, Divergence, Stale
from thinner.nn.shim import Rewrite, Shim

_MAX_ROUNDS = 400
_Errors = list[tuple[Size, Size]]


def repair(model: nn.Module, cut: Cut, *, shims: bool) -> tuple[list[SetSize | SetShim], list[Divergence]]:
    """Mend the sliced `model` in place. Return the edits made, and the faults that remain."""
    edits: list[SetSize | SetShim] = []
    for name, module in model.named_modules():
        if Shim.find(module):  # from an earlier cut; derived afresh below
            edits.append(SetShim(module=name, rewrites=[]))
            edits[-1].apply(model)

    audits: list[Audit] = []
    for trace in cut.graph.traces:
        search = _AttributeSearch(model, trace, cut)
        if search.run():
            audits = _audit_again(model, audits)
        edits += search.kept
        audits.append(search.audit)
        if search.audit.stop:
            break

    # Attributes stay where a shim does the rest: unlike it, they also hold on paths that no run took.
    if shims and not any(audit.stop for audit in audits) and (added := _derive_shims(model, audits)):
        for shim in added:
            shim.apply(model)
        edits += added
        audits = _audit_again(model, audits)
    return edits, [fault for audit in audits for fault in _faults(audit)]


def _audit_again(model: nn.Module, audits: list[Audit]) -> list[Audit]:
    return [Audit(model, audit.trace, audit.cut) for audit in audits]


def _faults(audit: Audit) -> Iterator[Divergence]:
    yield from audit.changed
    if audit.stop:
        yield audit.stop
    elif not audit.changed:
        yield from (Divergence(stale.op, "the module's code fixes this size") for stale in audit.stale)


class _AttributeSearch:
    """A search that tries new values for integer attributes, and keeps those that improve the replay.

    One replay judges a trial in every module at once, so their number does not grow with depth.
    """

    def __init__(self, model: nn.Module, trace: Trace, cut: Cut) -> None:
        self.model, self.trace, self.cut = model, trace, cut
        self.audit = Audit(model, trace, cut)
        self.kept: list[SetSize] = []
        self.tried: set[str] = set()
        self.proven: set[tuple[type, str]] = set()
        self.order = {op: i for i, op in enumerate(trace.steps)}

    def run(self) -> bool:
        """Search until no trial is left. Return whether anything was kept."""
        for _ in range(_MAX_ROUNDS):
            # A module's own attributes come before its parent's.
            if not (self._round(up=0) or self._round(up=1)):
                break
        return bool(self.kept)

    def _round(self, up: int) -> bool:
        before = self.audit
        stale: dict[str, list[Stale]] = defaultdict(list)
        for item in before.stale:
            stale[_above(item.op.call, up).module].append(item)
        blocked = _above(before.stop.call, up).module if before.stop else None
        trials = {}
        for name in stale if blocked is None else stale | {blocked: []}:
            candidates = self._candidates(name, stale.get(name, []), before.stop if name == blocked else None)
            if trial := next((edit for edit in candidates if repr(edit) not in self.tried), None):
                trials[name] = trial
                trial.apply(self.model)
        if not trials:
            return False

        after = Audit(self.model, self.trace, self.cut)
        reach = min(before.position, after.position)
        was, now = (self._errors(audit, up, reach) for audit in (before, after))
        stops_sooner = after.position < before.position
        culprit = _above(after.stop.call, up).module if after.stop and stops_sooner else None
        keep = []
        for name, trial in trials.items():
            unblocked = name == blocked and after.position > before.position
            if name != culprit and (unblocked or _is_better(trial, was[name], now[name])):
                keep.append(trial)
                self.proven.add((type(self.model.get_submodule(name)), trial.attribute))
            else:
                trial.model_copy(update={"old": trial.new, "new": trial.old}).apply(self.model)  # undo it
            unseen = culprit in trials and name != culprit and not was[name]
            if not unseen:
                self.tried.add(repr(trial))
        self.kept += keep
        if keep:
            self.audit = after if len(keep) == len(trials) else Audit(self.model, self.trace, self.cut)
        return True

    def _errors(self, audit: Audit, up: int, reach: int) -> defaultdict[str, _Errors]:
        """Return, for each module, the wrong numbers in its ops, as far as both replays got."""
        errors: defaultdict[str, _Errors] = defaultdict(list)
        scales = [(fault.op, [(0, 0)] * 2) for fault in audit.changed]  # twice, as no shim mends them
        for op, pairs in [(stale.op, stale.pairs) for stale in audit.stale] + scales:
            if self.order[op] <= reach:
                errors[_above(op.call, up).module] += pairs
        return errors

    def _candidates(self, name: str, stale: list[Stale], stop: Divergence | None) -> list[SetSize]:
        """Propose new values for the module's attributes, the likeliest first."""
        pairs = [pair for item in stale for pair in item.pairs]
        if stop:
            pairs += self._lengths(stop)
        mine = [edit for edit in self.kept if edit.module == name]
        pairs += [
            (edit.old, edit.new) for edit in mine if isinstance(edit.old, int) and isinstance(edit.new, int)
        ]
        exact = list(dict.fromkeys(pairs))
        ratios = list(dict.fromkeys(Fraction(new, old) for old, new in exact if old > 0))
        module = self.model.get_submodule(name)
        mentioned = _names_in_code(module)
        done = {edit.attribute for edit in mine}
        ranked: list[tuple[tuple[bool, ...], SetSize]] = []
        for attribute, value in vars(module).items():
            if (old := as_size(value)) is None or attribute in done:
                continue
            if isinstance(old, int):
                news: list[tuple[bool, Size]] = [(False, new) for given, new in exact if given == old]
                news += [(True, int(old * r)) for r in ratios if (old * r).denominator == 1 and r]
            else:
                news = [(False, item.wanted) for item in stale if item.given == old]
                news.append((True, [dict(exact).get(item, item) for item in old]))
            for loose, new in news:
                rank = (type(module), attribute) not in self.proven, attribute not in mentioned, loose
                if new != old and not (loose and attribute not in mentioned):
                    ranked.append((rank, SetSize(module=name, attribute=attribute, old=old, new=new)))
        return [edit for _, edit in sorted(ranked, key=lambda item: item[0])]

    def _lengths(self, stop: Divergence) -> list[tuple[int, int]]:
        """Return the old and new lengths of the cut axes around an op at which the run stopped."""
        values = [*stop.op.inputs, *stop.op.outputs, *stop.call.inputs]
        pairs = [pair for value in values for pair in zip(value.shape, self.cut.shape(value), strict=True)]
        return [(old, new) for old, new in pairs if old != new]


def _is_better(trial: SetSize, was: _Errors, now: _Errors) -> bool:
    """Return whether a trial left fewer errors, or traded its own, as `heads` does until `dim` follows."""
    own = trial.old, trial.new
    return len(now) < len(was) or (len(now) == len(was) and now.count(own) < was.count(own))


def _above(call: Call, up: int) -> Call:
    return call.parent if up and call.parent else call


def _names_in_code(module: nn.Module) -> set[str]:
    """Return the attribute names that the module's methods mention after construction."""
    names: set[str] = set()
    for kind in type(module).__mro__:
        if kind is not nn.Module:
            for key, member in vars(kind).items():
                function = inspect.unwrap(member) if inspect.isfunction(member) else None
                if function and key not in ("__init__", "extra_repr") and hasattr(function, "__code__"):
                    names.update(function.__code__.co_names)
    return names


def _derive_shims(model: nn.Module, audits: list[Audit]) -> list[SetShim]:
    """Return a shim for each module whose stale sizes can all be told from its other sizes."""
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
    """Return whether all runs need the same rewrites. One that differs holds a batch size or a length."""
    for place in {rewrite[:4] for run in runs for rewrite in run}:
        seen = {frozenset(rewrite for rewrite in run if rewrite[:4] == place) for run in runs}
        if len(seen - {frozenset()}) > 1:
            return False
    return True


def _has_lookalike(module: str, rewrites: list[Rewrite], audit: Audit) -> bool:
    """Return whether a like call holds, at a rewritten place, a size that another input could make match.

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
    """Return whether the number can only be the length of some channels, before or after the cut."""
    graph, cut = audit.cut.graph, audit.cut
    output_axes = (axis for value in op.outputs for axis in graph.axes[value])
    axes = [axis for axis in output_axes if number in (len(axis), cut.length(axis))]
    return bool(axes) and all(map(graph.groups_on, axes))
