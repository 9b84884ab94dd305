"""The sentences and tables of a report, as plain text that the terminal and the page share."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.filesize import decimal

from thinner.calibration.agreement import Agreement
from thinner.core.printable import PrintedTable
from thinner.report.findings import Findings, GroupInfo, Part, Scores

LEFT_IN_FLOAT = "Left in float"
KERNELS = "Kernels that the runtime runs"
_LISTED = 3
_FLATTERS = "If the original was trained on them, that flatters: pass other data as eval_data to confirm it."


class Likeness(NamedTuple):
    """An agreement as one figure."""

    name: str
    value: float
    figure: str
    perfect: float
    interval: str


def plural(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 thread" and "2 threads"."""
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Iterable[str], listed: int = _LISTED) -> str:
    """List the first distinct names, and count the rest."""
    names = list(dict.fromkeys(names))
    more = len(names) - listed
    return ", ".join(names[:listed]) + (f" and {more} more" if more > 0 else "")


def kernels(report: Findings) -> dict[str, list[str]]:
    """Return each type's kernels with their counts, as in "20 Conv". The report's precision comes first."""
    found = defaultdict(list)
    for kernel, count in report.kernels.items():
        op, _, dtype = kernel.rpartition(" ")
        found[dtype].append(f"{count:,} {op}")
    return dict(sorted(found.items(), key=lambda item: item[0] != report.precision))


def in_float(report: Findings) -> list[str]:
    """Name the layers in float. Many that differ only in their numbers become one, as "blocks.*.fc (12)"."""
    alike = defaultdict(list)
    for name in report.unquantized:
        alike[_pattern(name)].append(name)
    merged = (
        [f"{key} ({len(names)})"] if len(names) > _LISTED and key.strip("*.") else names
        for key, names in alike.items()
    )
    return [name for names in merged for name in names]


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def weight_types(report: Findings) -> PrintedTable:
    """Tabulate how many matrices of each kind have each type."""
    alike = defaultdict[str, Counter[str]](Counter)
    for name, kind in report.weight_types.items():
        alike[_pattern(name)][kind] += 1
    rows = (
        [name, ", ".join(f"{n} {kind}" for kind, n in kinds.most_common())] for name, kinds in alike.items()
    )
    return PrintedTable(["matrices", "types"], rows)


def texts(report: Findings) -> PrintedTable:
    """Tabulate a language model's scores on each kind of text."""
    headers = ["held-out text", ">tokens", ">divergence", ">same top token", ">perplexity before", ">after"]
    rows = (
        [
            t.kind,
            f"{t.tokens:,}",
            f"{t.divergence:.3g}",
            f"{t.same_top:.1f}%",
            *(f"{p:.2f}" for p in t.perplexity),
        ]
        for t in report.texts
    )
    return PrintedTable(headers, rows)


def answers(report: Findings) -> PrintedTable:
    """Tabulate what a language model writes, before and after. Control characters are left out."""
    cells = ([each.prompt, each.before, each.after] for each in report.answers)
    rows = ([re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text).strip() for text in row] for row in cells)
    return PrintedTable(["prompt", "before", "after"], rows)


def kept(report: Findings, figure: str) -> float:
    """Return the share that is left of "macs", "parameters" or "bytes"."""
    return getattr(report.after, figure) / max(getattr(report.before, figure), 1)


def shares(report: Findings) -> list[tuple[str, float]]:
    """Return the names and values of the two shares that sum the result up."""
    own = [(figure.name, figure.share) for figure in report.figures]
    usual = "bytes" if report.weight_types else "MACs", "parameters"
    return [*own, *((name, kept(report, name.lower())) for name in usual)][:2]


def change(metric: Scores) -> str:
    """Write how far the metric moved, with its sign."""
    return f"{metric.after.value - metric.before.value:+.3g}"


def likeness(agreement: Agreement) -> Likeness:
    """Reduce an agreement to one figure: the share of equal predictions for logits, and R² for values."""
    top1, r2 = agreement.top1, agreement.r2 or 0.0
    interval = " to ".join(f"{end:.{4 if top1 is None else 1}f}" for end in agreement.interval or ())
    if top1 is None:
        return Likeness("R²", r2, f"{r2:.4f}", 1, interval)
    return Likeness("same answers", top1, f"{top1:.1f}%", 100, interval)


def comparison(report: Findings) -> PrintedTable:
    """Tabulate size, speed and metric, before and after."""
    changes = {label: f"{kept(report, label.lower()):.1%}" for label in ("parameters", "MACs", "bytes")}
    changes["latency"] = f"{report.speedup.median:.2f}x speed" if report.speedup else ""
    before, after = report.before.figures(), report.after.figures()
    rows = [[label, figure, after[label], changes.get(label, "")] for label, figure in before.items()]
    for own in report.figures:
        show = decimal if own.unit == "bytes" else "{:,}".format
        rows.append([own.name, show(own.before), show(own.after), f"{own.share:.1%}"])
    if metric := report.metric:
        label = f"{metric.before.name} on {metric.on}"
        rows.append([label, metric.before.figure, metric.after.figure, change(metric)])
    return PrintedTable(["", ">before", ">after", ">"], rows)


def remarks(report: Findings) -> Iterator[str]:
    """Yield sentences on the agreement, and on what training did."""
    found, figure = report.agreement, likeness(report.agreement).figure
    where = f" in {found.output!r}" if found.output else ""
    if found.top1 is None:
        alike = f"R²{where} is {figure}"
    else:
        alike = f"{figure} of predictions{where} are the same, divergence {found.damage:.3g}"
    confirmed = report.metric and report.metric.on == "eval_data"
    yield (
        f"Agreement with the original on {plural(found.samples, 'sample')} of the data: {alike}."
        f"{'' if confirmed else ' ' + _FLATTERS}"
    )
    if found.drop and not confirmed:
        yield f"The estimated loss is {found.drop} points, where one is {found.drop.point}."
    if found.worst:
        each = ", ".join(f"{one.damage:.3g} on sample {one.sample}" for one in found.worst)
        yield f"The most damage, with the data's samples counted from 0: {each}."
    if (run := report.training) and run.held_out_before is not None and run.held_out_after is not None:
        outcome = f"took the held-out loss from {run.held_out_before:.3g} to {run.held_out_after:.3g}"
        yield f"Training for {run.steps:,} steps {outcome if run.kept else 'did not help and was undone'}."


def budgets(report: Findings) -> PrintedTable:
    """Tabulate the points of the curve."""
    points = report.curve
    headers = ["model" if report.choice else "budget", ">measured speed", ">MACs kept"]
    headers.append(f">{likeness(points[0].agreement).name}")
    rows = [[p.budget, p.speedup, f"{p.macs:.1%}", likeness(p.agreement).figure] for p in points]
    if names := [p.metric.name for p in points if p.metric]:
        headers.append(f">{names[0]}")
        rows = [[*row, p.metric.figure if p.metric else ""] for row, p in zip(rows, points, strict=True)]
    if report.choice:
        headers.append(">points lost")
        rows = [[*row, f"{p.lost:.2f}"] for row, p in zip(rows, points, strict=True)]
        if report.choice.index is not None:
            rows[report.choice.index][0] += " (chosen)"  # type: ignore[operator]
    return PrintedTable(headers, rows)


def choice(report: Findings) -> Iterator[str]:
    """Yield sentences on which model of the curve was chosen, and on how to ask for another."""
    chosen, latency = report.choice, report.after.latency
    if not (chosen and latency):
        return
    how = (
        "measured on the labels"
        if chosen.measured
        else "estimated without labels, plus half a standard error"
    )
    limit = f"loses at most {chosen.point} ({how})"
    if chosen.index is None:
        yield f"No faster model was found that {limit}."
    else:
        yield f'The result is "{report.curve[chosen.index].budget}", the fastest of these that {limit}.'
    if chosen.runtimes:
        each = ", ".join(f"{ms:.3g} ms in {name}" for name, ms in chosen.runtimes.items())
        yield f"With nothing cut, and in its fastest precision, the model took {each}."
    faster = 1.25 * (report.speedup.median if report.speedup else 1)
    rounding = " and precision='auto'" if report.precision else ""
    yield (
        f"For another point, pass a speed or a loss, such as speedup={faster:.2g} or max_drop=2, with "
        f"runtime={latency.runtime!r}{rounding}."
    )


def lengths(report: Findings) -> PrintedTable:
    """Tabulate speed and quality for each size of input."""
    headers = ["input", ">samples", ">latency", ">measured speed", ">damage", ">points lost"]
    rows = (
        [n.shapes, n.samples, f"{n.milliseconds:.3g} ms", n.speedup, f"{n.damage:.3g}", f"{n.drop:.2f}"]
        for n in report.lengths
    )
    return PrintedTable(headers, rows)


def parts(report: Findings) -> PrintedTable:
    """Tabulate the parts, with their damage if that is known."""
    headers = ["part", "way", ">before", ">kept"]
    if all(part.damage is None for part in report.parts):
        return PrintedTable(headers, ([p.name, p.way, p.before, p.after] for p in report.parts))
    return PrintedTable(
        [*headers, ">damage"], ([p.name, p.way, p.before, p.after, damage(p)] for p in report.parts)
    )


def damage(part: Part) -> str:
    """Write a part's share of the damage."""
    return "" if part.damage is None else f"{part.damage:.1%}"


def groups_table(groups: Sequence[GroupInfo]) -> PrintedTable:
    """Tabulate the groups that can be cut."""
    rows = []
    for g in groups:
        modules = first_few(member.rpartition(".")[0] or member for member in g.members)
        cut = "exact" if g.exact else "renorm"
        rows.append([g.name, g.width, g.step, f"{g.macs:.1%}", f"{g.params:.1%}", cut, modules])
    return PrintedTable(["group", ">width", ">step", ">MACs", ">params", "cut", "members"], rows)


def frozen_table(groups: Sequence[GroupInfo]) -> Iterator[PrintedTable]:
    """Yield a table with one row for each kind of reason, or nothing if no group is frozen."""
    alike = defaultdict(list)
    for group in groups:
        if reason := group.frozen:
            alike[reason.why, reason.op].append((f"{group.name} ({group.width * group.step})", reason.module))
    rows = []
    for (why, op), found in alike.items():
        names, modules = zip(*found, strict=True)
        rows.append([first_few(names), why, op, first_few(filter(None, modules))])
    if rows:
        yield PrintedTable(["frozen", "why", "op", "module"], rows)
