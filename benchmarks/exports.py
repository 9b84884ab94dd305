"""Export the sweep's 100 architectures to ONNX, and run each file at three sizes that export did not try."""

import gc
import tempfile
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

import thinner
from benchmarks.architectures import Architecture, Inputs, call
from benchmarks.results import Results, Row, cell, markdown_table
from benchmarks.trial import command_line, seconds
from thinner.core.nests import walk

TOLERANCE = 1e-3
SIZES = ((1, 1.6, True), (4, 0.8, True), (5, 2.0, False))
"""The batch size, the factor on each length, and whether the lengths are made odd."""


def awake(architecture: Architecture) -> nn.Module:
    """The model, changed so that all of it shows in its outputs, as it would after training.

    Fresh weights switch branches off with scales of zero, and let the signal die out under BatchNorm.
    """
    model = architecture.build().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            parameter.normal_(0, 0.1 if parameter.ndim == 1 else 0.02)
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    if norms:
        for norm in norms:
            norm.train().momentum = 1.0
        call(model, architecture.inputs(4))
        for norm in norms:
            norm.running_var += norm.running_var.mean() / 10
    return model.eval()


def resized(architecture: Architecture, factor: float, odd: bool, extra: int) -> Architecture:
    """The same model with another length, or another height and width. Odd sides differ from each other."""

    def scaled(shape: list[int]) -> list[int]:
        axes = (len(shape) - 2, len(shape) - 1) if len(shape) > 2 else (0,)
        new = list(shape)
        for position, axis in enumerate(axes):
            length = int(shape[axis] * factor) + extra
            new[axis] = length // 2 * 2 + 1 + 6 * position if odd else length
        return new

    if isinstance(architecture.input, list):
        return replace(architecture, input=scaled(architecture.input))
    return replace(architecture, input={key: scaled(shape) for key, shape in architecture.input.items()})


def tensors_of(inputs: Inputs) -> list[Tensor]:
    """The inputs in the order in which the file takes them."""
    return list(inputs.values()) if isinstance(inputs, dict) else [inputs]


def untried(architecture: Architecture, size: tuple[int, float, bool], tried: Collection[str]) -> Inputs:
    """A random batch of that size, or a little larger if export has tried that."""
    batch, factor, odd = size
    options = (resized(architecture, factor, odd, extra).inputs(batch) for extra in range(0, 100, 2))
    return next(x for x in options if ", ".join(str(list(t.shape)) for t in tensors_of(x)) not in tried)


def outcome(model: nn.Module, session: Any, inputs: Inputs) -> str:
    """One of "equal", "refused" (by the file alone), "invalid" (for both) and "WRONG"."""
    feed = {
        x.name: tensor.numpy() for x, tensor in zip(session.get_inputs(), tensors_of(inputs), strict=True)
    }
    try:
        want = [tensor.double() for _, tensor in walk(call(model, inputs))]
    except Exception:
        want = None
    try:
        got = [torch.from_numpy(array).double() for array in session.run(None, feed)]
    except Exception:
        return "invalid" if want is None else "refused"
    if want is None or [t.shape for t in got] != [t.shape for t in want]:
        return "WRONG"
    if isinstance(getattr(model, "transform", None), GeneralizedRCNNTransform):
        # A detector may swap two boxes whose scores differ by a rounding.
        got, want = ([tensor.sort(0)[0] for tensor in tensors] for tensors in (got, want))
    close = all((a - b).norm() <= TOLERANCE * b.norm() for a, b in zip(got, want, strict=True))
    return "equal" if close else "WRONG"


def trial(architecture: Architecture) -> Row:
    """Export with no option. Where a size gets no answer, its batch is tried at the example's lengths."""
    model, example = awake(architecture), architecture.inputs()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with tempfile.TemporaryDirectory() as scratch:
        exported, taken = seconds(lambda: thinner.export(model, example, Path(scratch, "model.onnx")))
        session = onnxruntime.InferenceSession(exported.files[0], options)
    sizes = [outcome(model, session, untried(architecture, size, exported.checked)) for size in SIZES]
    batches = [
        outcome(model, session, architecture.inputs(size[0]))
        for size, found in zip(SIZES, sizes, strict=True)
        if found in ("refused", "invalid")
    ]
    return {
        "seconds": taken,
        "shapes": list(exported.inputs.values()),
        "conditions": exported.conditions,
        "notes": exported.notes,
        "sizes": sizes,
        "batches": batches,
    }


def report(results: Results) -> str:
    """A row for each model, then the totals."""
    rows = sorted(results.rows, key=lambda row: row["model"].lower())
    files = [row for row in rows if "error" not in row]
    table = [
        (
            row["model"],
            "; ".join(" ".join(str(n or "*") for n in shape) for shape in row.get("shapes", [])) or "no file",
            len(row.get("conditions", [])) or "",
            ", ".join(row.get("sizes", [])),
            cell(row, "seconds", "{:.0f}"),
        )
        for row in rows
    ]
    wrong = sum("WRONG" in row["sizes"] + row["batches"] for row in files)
    lines = [
        markdown_table(("Model", "Inputs", "Conditions", "At three sizes", "Seconds"), table),
        "",
        f"{len(files)} of {len(rows)} give a file; {wrong} of those are wrong at some size.",
        f"{sum(bool(row['notes']) for row in files)} fell back to fewer free axes.",
    ]
    for field, title in (("sizes", "At other sizes"), ("batches", "Then at the example's lengths")):
        counts = Counter(found for row in files for found in row[field])
        lines.append(f"{title}: {', '.join(f'{count} {name}' for name, count in counts.most_common())}.")
    if taken := [row["seconds"] for row in files]:
        lines.append(f"The median export takes {median(taken):.1f} s, and the slowest {max(taken):.0f} s.")
    return "\n".join(lines + [f"{row['model']}: {row['error']}" for row in rows if "error" in row])


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:  # so that the exporter is imported once, before the forks
        thinner.export(nn.Conv1d(2, 2, 3), torch.ones(1, 2, 8), Path(folder, "warm-up.onnx"))
    gc.freeze()
    print(report(command_line(__doc__, "sweep", {"onnx": trial})))
