"""Who qualifies, and who is the best rival, from the rows of one model."""

from benchmarks.results import Row

MOST_LOST, LEAST_COSINE = 1.5, 0.99
OURS = {"thinner-onnxruntime": ("onnxruntime", "int8"), "thinner-openvino": ("openvino", "auto")}
"""thinner's tools, each with the runtime and the precision that it asks for."""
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


def bar_for(tool: str, target: float, rows: list[Row]) -> tuple[Row | None, float]:
    """The rival that one of thinner's tools must beat, and by what factor.

    A user who is bound to ONNX Runtime has only the rivals that run in it.
    """
    if OURS[tool][0] == "onnxruntime":
        return best_rival([row for row in rows if row["runtime"] == "onnxruntime"]), 1.0
    return best_rival(rows), target


def by_tool(rows: list[Row]) -> dict[str, Row]:
    """Each tool in its best precision."""
    return {row["tool"]: fastest([same for same in rows if same["tool"] == row["tool"]]) for row in rows}
