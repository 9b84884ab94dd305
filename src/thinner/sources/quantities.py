"""Read labels that are quantities, for a regressor or a model that returns one score."""

import math
import unicodedata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinner.core.errors import DataError
from thinner.sources.labels import NO_LABEL
from thinner.sources.samples import Samples


def match_values(samples: Samples, shape: tuple[int, ...], where: Path) -> Tensor | None:
    """Return each sample's targets as floats in the `shape` of its output, or None if no sample has any."""
    rows = [label if isinstance(label, list) else [label] for label in samples.labels or ()]
    if all(str(cell) in NO_LABEL or as_number(cell) == -1 for row in rows for cell in row):
        return None
    outputs = math.prod(shape)
    values = [list(map(as_number, row)) for row in rows]
    for number, (row, numbers) in enumerate(zip(rows, values, strict=True), 1):
        for cell, value in zip(row, numbers, strict=True):
            if not math.isfinite(value):
                raise DataError(
                    f"Sample {number} of {where} has the label {cell!r:.80}, but the model returns numbers. "
                    "Write it as in -1234.5, with a decimal point and no unit, or remove that sample."
                )
        if len(row) != outputs:
            raise DataError(
                f"The model returns {outputs} numbers, but sample {number} of {where} has labels for "
                f"{len(row)}. Name one column for each, in the order of the outputs: --label-column a,b."
            )
    return torch.tensor(values).reshape(-1, *shape)


def are_binary(labels: Tensor) -> bool:
    """Tell whether every label is 0 or 1."""
    return bool(((labels == 0) | (labels == 1)).all())


def are_one_hot(labels: Tensor) -> bool:
    """Tell whether each row marks one class with a 1, and the others with 0."""
    return are_binary(labels) and bool((labels.sum(1) == 1).all())


def as_number(cell: Any) -> float:
    """Return the number in a cell, or NaN if it holds none."""
    if isinstance(cell, str):
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return math.nan
