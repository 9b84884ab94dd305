"""Who qualifies, and who is the best rival, from the rows of one model."""

from typing import NamedTuple

from benchmarks.results import Row


class Request(NamedTuple):
    """What one of thinner's tools asks `compress` for, besides a speed."""

    runtime: str | None = None
    precision: str | None = None
    steps: int = 0


MOST_LOST, LEAST_COSINE = 1.5, 0.99
MOST_SHOWN = 5
"""The estimate of the loss is judged on results that lose under so many points."""
OURS = {
    "thinner": Request(),
    "thinner-onnxruntime": Request("onnxruntime", "int8"),
    "thinner-openvino": Request("openvino", "auto"),
    "thinner-faster": Request("openvino", "auto"),
    "thinner-trained": Request("openvino", "auto", steps=400),
}
FLOAT32 = {"onnxruntime": "original", "openvino": "openvino-f32"}
"""The tool that is the float32 original in each runtime."""


def qualifies(row: Row, most_lost: float = MOST_LOST) -> bool:
    """Whether a file has been scored, and is close enough to the original."""
    if "long" in row:
        return min(row["score"], row["long"]) >= LEAST_COSINE
    return "lost" in row and round(row["lost"], 6) <= most_lost


def fastest(rows: list[Row]) -> Row:
    """The fastest that qualifies or, if none does, the fastest of all."""
    return max(rows, key=lambda row: (qualifies(row), row.get("speed", 0)))


def best_rival(rows: list[Row]) -> Row | None:
    """The fastest file that qualifies and is not thinner's, once all are timed. It may be the original."""
    rivals = [row for row in rows if row["tool"] not in OURS and qualifies(row)]
    return fastest(rivals) if rivals and all("speed" in row for row in rivals) else None


def rival_of(tool: str, rows: list[Row]) -> Row | None:
    """The rival that a tool of thinner's must beat. ONNX Runtime's users have only those that run in it."""
    if OURS[tool].runtime == "onnxruntime":
        return best_rival([row for row in rows if row["runtime"] == "onnxruntime"])
    return best_rival(rows)


def by_tool(rows: list[Row]) -> dict[str, Row]:
    """Each tool in its best precision."""
    return {row["tool"]: fastest([same for same in rows if same["tool"] == row["tool"]]) for row in rows}


def estimated(rows: list[Row]) -> list[Row]:
    """The results whose loss was both estimated and measured, and is small enough for that to matter."""
    return [row for row in rows if "estimate" in row and row.get("lost", MOST_SHOWN) < MOST_SHOWN]
