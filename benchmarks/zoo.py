"""Prune the 60 models of the zoo, time that against their own forward pass, and compress and reload them."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import thinner
from benchmarks.architectures import Architecture, call
from benchmarks.oracle import TOLERANCE
from benchmarks.results import Results, Row, cell, markdown_table
from benchmarks.trial import command_line, cut, oracle_for, seconds, tally
from thinner.core.batches import as_example
from thinner.graph.costs import count_macs

BUDGET = 0.7


def prune(architecture: Architecture) -> Row:
    """Prune in float32, and ask the oracle."""
    model, small, row = cut(architecture)
    with torch.no_grad():
        call(model, architecture.inputs())
        _, forward = seconds(partial(call, model, architecture.inputs(8)))
    error = oracle_for(model, small).error(partial(call, inputs=architecture.inputs()))
    return row | {"forwards": row["seconds"] / forward, "oracle": error}


def prune_in_float64(architecture: Architecture) -> Row:
    """The same cut of the model in float64."""
    return cut(architecture, torch.float64)[2]


def compress(architecture: Architecture) -> Row:
    """Compress on four random samples, then save and load."""
    model, example = architecture.build(), architecture.inputs()
    data = [architecture.inputs(2) for _ in range(2)]
    result, taken = seconds(lambda: thinner.compress(model, data, macs=BUDGET))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        thinner.save(result, Path(folder, "small"))
        loaded = thinner.load(Path(folder, "small"), model)
        got, want = (
            [leaf for leaf in tree_leaves(call(m, example)) if isinstance(leaf, Tensor)]
            for m in (loaded, result.model)
        )
    after, before = (count_macs(m, as_example(m, example)) for m in (result.model, model))
    return {"macs": after / before, "seconds": taken, "reloads": all(map(torch.equal, got, want))}


def report(results: Results) -> str:
    """A row for each model, then the totals."""
    pruned, doubled, compressed = ({row["model"]: row for row in results.find(trial=name)} for name in TRIALS)
    rows = []
    for name in sorted(pruned | doubled | compressed, key=str.lower):
        a, b, c = (found.get(name, {}) for found in (pruned, doubled, compressed))
        formats = {
            "removed": "{:.0%}",
            "shims": "{}",
            "oracle": "{:.0e}",
            "seconds": "{:.1f}",
            "forwards": "{:.0f}",
        }
        figures = [cell(a, field, template) for field, template in formats.items()]
        rows.append((name, *figures, cell(b, "seconds", "{:.1f}"), cell(c, "macs", "{:.3f}")))
    header = ("Model", "Removed", "Shims", "Oracle", "Seconds", "Forwards", "Seconds, float64", "MACs kept")
    lines = [markdown_table(header, rows), ""]
    lines += [f"{row['model']}, {row['trial']}: {row['error']}" for row in results.rows if "error" in row]
    for title, found in (("prune", pruned), ("prune in float64", doubled)):
        if found:
            slowest = max(row.get("seconds", 0) for row in found.values())
            shares = [row.get("removed", 0) for row in found.values()]
            lines.append(f"{title}: {tally(shares)}; the slowest takes {slowest:.1f} s.")
    if done := [row for row in pruned.values() if "error" not in row]:
        lines.append(
            f"The oracle agrees with {sum(row['oracle'] < TOLERANCE for row in done)}. The median model "
            f"takes {median(row['forwards'] for row in done):.1f} of its forward passes at batch 8."
        )
    if compressed:
        met = sum(row.get("macs", 1) <= BUDGET and row["reloads"] for row in compressed.values())
        lines.append(f"compress(macs={BUDGET}): {met} of {len(compressed)} meet the budget and reload equal.")
    return "\n".join(lines)


TRIALS = {"prune": prune, "float64": prune_in_float64, "compress": compress}

if __name__ == "__main__":
    print(report(command_line(__doc__, "zoo", TRIALS)))
