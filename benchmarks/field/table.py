"""The field's results in Markdown."""

from statistics import geometric_mean

from benchmarks.field.models import FIELD, entry_of
from benchmarks.field.rivals import RIVALS
from benchmarks.field.standings import LEAST_COSINE, OURS, best_rival, by_tool, estimated, qualifies, rival_of
from benchmarks.results import Row, cell, markdown_table

MARGIN = 0.5
"""The points that thinner may lose beyond the best rival, where a model has no limit of its own."""


def report(field: dict[str, list[Row]]) -> str:
    """Every tool on every model, then thinner against its targets, then its refusals."""
    header = ["Model", "Tool", "Floats", "Speed", "Score", "Samples", "MB"]
    parts = [
        markdown_table(header, (line for name, rows in field.items() for line in _lines(name, rows))),
        "Speed is over the float32 original in ONNX Runtime, and the best rival is in bold. The score is "
        "top-1, or the cosine on short and on long texts. openvino-f32 is given the original's.",
    ]
    ours = [(name, row) for name, rows in field.items() for row in rows if row["tool"] in OURS]
    if lines := [_against(name, row, field[name]) for name, row in ours if "score" in row]:
        header = ["Model", "Tool", "Over the best rival", "Target", "Points lost", "At most", "Met"]
        details = ["Asked for", "MACs kept", "Precision", "In float", "Damage", "Simulated", "Estimate"]
        parts.append(markdown_table([*header, *details, "Seconds", "Passes", "GB"], lines))
    if leads := [
        row["speed"] / best["speed"] for name, row in ours if (best := _lead_over(name, row, field))
    ]:
        parts.append(f"With no budget, the geometric mean of the lead is {geometric_mean(leads):.2f}.")
    if errors := [abs(row["estimate"] - row["lost"]) for row in estimated([row for _, row in ours])]:
        parts.append(
            f"The estimate is within a point for {sum(e <= 1 for e in errors)} of {len(errors)} results."
        )
    parts += [f"{name}, {row['tool']}: {row['error']}" for name, row in ours if "error" in row]
    return "\n\n".join(parts)


def _lead_over(name: str, row: Row, field: dict[str, list[Row]]) -> Row | None:
    return best_rival(field[name]) if name in FIELD and row["tool"] == "thinner" and "speed" in row else None


def _lines(name: str, rows: list[Row]) -> list[list[str]]:
    tools, best = by_tool(rows), best_rival(rows)
    return [
        [
            "" if position else entry_of(name).title,
            f"**{row['tool']}**" if row is best else row["tool"],
            row["precision"],
            "refused" if "error" in row else cell(row, "speed", "{:.2f}"),
            _cosines(row) if "long" in row else cell(row, "score", "{:.2f}"),
            cell(row, "samples", "{}"),
            _megabytes(row) if "bytes" in row else "",
        ]
        for position, row in enumerate(tools[tool] for tool in (*RIVALS, *OURS) if tool in tools)
    ]


def _against(name: str, row: Row, rows: list[Row]) -> list[str]:
    entry = entry_of(name)
    (target, most), best = entry.goals[row["tool"]], rival_of(row["tool"], rows) or {}
    ratio = row["speed"] / best["speed"] if "speed" in row and best else None
    if "long" in row:
        kept = qualifies(row) and (bool(most) or row["bytes"] <= best.get("bytes", 0))
        lost = f"cosine {_cosines(row)}, {_megabytes(row)} MB"
        limit = f"cosine {LEAST_COSINE}" + (f", {_megabytes(best)} MB" if best and not most else "")
    else:
        most = most or best.get("lost", 0) + MARGIN
        kept, lost, limit = qualifies(row, round(most, 6)), f"{row['lost']:.2f}", f"{most:.2f}"
    details = {
        "asked": "{:.2f}",
        "macs": "{:.2f}",
        "reported_precision": "{}",
        "unquantized": "{}",
        "damage": "{:.2g}",
        "simulated_damage": "{:.2g}",
        "estimate": "{:.2f}",
        "seconds": "{:.0f}",
        "passes": "{:.0f}",
        "gigabytes": "{:.1f}",
    }
    return [
        entry.title,
        row["tool"],
        "" if ratio is None else f"{ratio:.2f}",
        f"{target:.1f}",
        lost,
        limit,
        "" if ratio is None else "yes" if kept and ratio >= target else "no",
        *(cell(row, *column) for column in details.items()),
    ]


def _cosines(row: Row) -> str:
    return f"{row['score']:.4f} / {row['long']:.4f}"


def _megabytes(row: Row) -> str:
    return f"{row['bytes'] / 1e6:.1f}"
