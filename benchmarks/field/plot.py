"""Accuracy against speed, with a panel for each model."""

import math
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.field.models import entry_of
from benchmarks.field.standings import LEAST_COSINE, MOST_LOST, MOST_SHOWN, best_rival, by_tool, estimated
from benchmarks.results import Row

STYLES = {
    "original": ("Float32, ONNX Runtime", "o", "black"),
    "openvino-f32": ("Float32, OpenVINO", "o", "darkgray"),
    "onnxruntime-static": ("ONNX Runtime int8, static", "s", "tab:blue"),
    "onnxruntime-dynamic": ("ONNX Runtime int8, dynamic", "D", "tab:cyan"),
    "openvino": ("OpenVINO as it comes", "^", "tab:purple"),
    "openvino-int8": ("OpenVINO on the int8 file", "P", "tab:brown"),
    "nncf": ("NNCF", "X", "tab:green"),
    "thinner": ("thinner, no budget", "*", "tab:red"),
    "thinner-onnxruntime": ("thinner, ONNX Runtime", "p", "tab:olive"),
    "thinner-openvino": ("thinner, uncut or at its first target", "d", "tab:orange"),
    "thinner-faster": ("thinner, asked for more", "d", "tab:pink"),
    "thinner-trained": ("thinner, with 400 steps", "d", "gold"),
}
"""Each tool's label, marker and colour."""
RING = {"marker": "o", "markersize": 15, "markerfacecolor": "none", "color": "black", "linestyle": ""}
LIMIT = {"color": "gray", "linestyle": "--", "linewidth": 0.8}
COLUMNS = 3
CROWDED = 1.2
"""The labels of speeds within this factor are stacked."""


def plot(field: dict[str, list[Row]], path: Path) -> None:
    """Draw the models whose original has been scored."""
    field = {name: rows for name, rows in field.items() if "score" in by_tool(rows).get("original", {})}
    lines = max(1, math.ceil(len(field) / COLUMNS))
    figure = Figure(figsize=(3.6 * COLUMNS, 2.7 * lines + 1), layout="constrained")
    for position, (name, rows) in enumerate(field.items(), start=1):
        _panel(figure.add_subplot(lines, COLUMNS, position, title=entry_of(name).title), rows)
    drawn = {row["tool"] for rows in field.values() for row in rows}
    keys = [
        Line2D([], [], label=label, **_style(tool)) for tool, (label, *_) in STYLES.items() if tool in drawn
    ]
    keys += [
        Line2D([], [], label="Best rival", **RING),
        Line2D([], [], label="Least that qualifies", **LIMIT),
    ]
    figure.legend(handles=keys, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel(
        "Speed over the float32 original in ONNX Runtime, on one thread at batch 1", size="medium"
    )
    _save(figure, path)


def plot_estimates(rows: list[Row], path: Path) -> None:
    """Draw the loss that each report estimated without labels against that on the test set."""
    figure = Figure(figsize=(4.8, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="Points lost on the test set", ylabel="Points that the report estimated")
    axes.fill_between([-1, MOST_SHOWN], [-2, MOST_SHOWN - 1], [0, MOST_SHOWN + 1], color="0.92")
    for tool, (label, *_) in STYLES.items():
        if pairs := [(row["lost"], row["estimate"]) for row in estimated(rows) if row["tool"] == tool]:
            axes.plot(*zip(*pairs, strict=True), label=label, **_style(tool))
    axes.set(xlim=(-1, MOST_SHOWN), ylim=(-1, MOST_SHOWN), aspect="equal")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", fontsize="small")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "field"}):
        figure.savefig(path, metadata={"Date": None})


def _panel(axes: Axes, rows: list[Row]) -> None:
    """Scores far below the limit are drawn at a floor, with their figure, so as not to squash the rest."""
    tools, best = by_tool(rows), best_rival(rows)
    top, is_cosine = _score(tools["original"]), "long" in tools["original"]
    limit = LEAST_COSINE if is_cosine else top - MOST_LOST
    floor = top - 4 * (top - limit)
    axes.axhline(limit, **LIMIT)
    labelled: list[float] = []
    for tool, row in sorted(tools.items(), key=lambda item: item[1].get("speed", 0)):
        if "speed" in row and "score" in row:
            point = row["speed"], max(_score(row), floor)
            axes.plot(*point, **_style(tool))
            if row is best:
                axes.plot(*point, **RING)
            if _score(row) < floor:
                text = f"↓{_score(row):.{2 if is_cosine else 0}f}"
                lift = 7 + 10 * sum(row["speed"] < CROWDED * other for other in labelled)
                axes.annotate(text, point, (0, lift), textcoords="offset points", ha="center", size="small")
                labelled.append(row["speed"])
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.set_ylabel("Cosine, the lower of two" if is_cosine else "Top-1")
    axes.spines[["top", "right"]].set_visible(False)


def _score(row: Row) -> float:
    return min(row["score"], row.get("long", math.inf))


def _style(tool: str) -> dict[str, object]:
    _, marker, color = STYLES[tool]
    return {"marker": marker, "color": color, "markersize": 12 if marker == "*" else 7, "linestyle": ""}
