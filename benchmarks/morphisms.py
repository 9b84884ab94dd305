"""Every exact morphism, wherever it applies, on the 60 models of the zoo in float64."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

import thinner
from benchmarks.architectures import Architecture, Inputs, call
from benchmarks.results import Results, Row, markdown_table
from benchmarks.trial import ENOUGH, command_line, removed, seconds
from thinner.graph.edits import plan_of

TOLERANCE = 1e-6
SIDE = 64
WIDENING = ["net2wider"]
LAYERWISE = ["net2deeper", "separable-morph", "widen-kernel", "insert-skip", "branch"]


@torch.no_grad()
def lively(architecture: Architecture) -> tuple[nn.Module, Architecture]:
    """The model with no weight at zero and with true statistics, so that a fault would reach the output.

    A model that takes small images gets them.
    """
    model = architecture.build()
    for parameter in model.parameters():
        if parameter.squeeze().ndim == 1:
            parameter.add_(torch.rand_like(parameter), alpha=0.2)
        elif not parameter.any():
            parameter.normal_(std=0.02)
    if isinstance(architecture.input, list):
        with suppress(Exception):
            call(model, (small := replace(architecture, input=[3, SIDE, SIDE])).inputs())
            architecture = small
    if norms := [module for module in model.modules() if isinstance(module, _BatchNorm)]:
        for norm in norms:
            norm.train().momentum = 0.9
        call(model, architecture.inputs(2))
    return model.double().eval(), architecture


@torch.no_grad()
def outputs(model: nn.Module, inputs: Inputs) -> Tensor:
    """All that a model returns, in one row."""
    leaves = tree_leaves(call(model, inputs))
    return torch.cat([leaf.flatten() for leaf in leaves if isinstance(leaf, Tensor)])


def morph(methods: list[str], architecture: Architecture) -> Row:
    """For each method that applies, the largest change of an output on an input that it has not seen."""
    model, architecture = lively(architecture)
    example, unseen = (architecture.inputs(dtype=torch.float64) for _ in range(2))
    want, row = outputs(model, unseen), {}
    for method in methods:
        try:
            child, taken = seconds(partial(thinner.morph, model, example, method))
        except thinner.ThinnerError as error:
            row[method] = {"refusal": str(error)}
            continue
        row[method] = {
            "change": float((outputs(child, unseen) - want).abs().max()),
            "gained": -removed(child, model),
            "edits": len(plan_of(child).edits),
            "seconds": taken,
        }
    return row


def report(results: Results) -> str:
    """A row for each method, and then whatever is amiss."""
    rows, remarks = [], [f"{row['model']}: {row['error']}" for row in results.rows if "error" in row]
    for method in WIDENING + LAYERWISE:
        tried = {row["model"]: row[method] for row in results.rows if method in row}
        if not (done := {name: found for name, found in tried.items() if "change" in found}):
            continue
        changes, gains, taken = (
            [row[key] for row in done.values()] for key in ("change", "gained", "seconds")
        )
        exact = sum(change < TOLERANCE for change in changes)
        figures = f"{max(changes):.0e}", f"{abs(median(gains)):.0%}", f"{median(taken):.1f}"
        rows.append((f"`{method}`", f"{len(done)} of {len(tried)}", exact, *figures))
        remarks += [f"{name}: {method} is off" for name, row in done.items() if not row["change"] < TOLERANCE]
        if method in WIDENING:
            few = [
                f"{name} ({row.get('gained', 0):.0%})"
                for name, row in tried.items()
                if row.get("gained", 0) < ENOUGH
            ]
            remarks.append(
                f"{method} adds under {ENOUGH:.0%} of the parameters to: {', '.join(few) or 'none'}."
            )
    header = "Method", "Applies to", "Under 1e-6", "Largest change", "Parameters added", "Seconds"
    return "\n".join([markdown_table(header, rows), "", *remarks])


if __name__ == "__main__":
    trials = {"widening": partial(morph, WIDENING), "layerwise": partial(morph, LAYERWISE)}
    print(report(command_line(__doc__, "zoo", trials)))
