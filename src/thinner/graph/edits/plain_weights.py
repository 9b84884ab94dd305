"""Folding `weight_norm` and other parametrizations, so that their layers can be fitted like any other."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from torch import nn

from thinner.core.batches import Batch
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.ties import Ties
from thinner.graph.channels import protected_by
from thinner.graph.edits.parametrized import Unparametrize, computes_weights
from thinner.graph.edits.plan import apply_edits


def fold_parametrizations(
    model: nn.Module, batches: Sequence[Batch], ignore: str | Iterable[str] = ()
) -> nn.Module:
    """A copy with the same outputs in eval mode and plain weights, or the model itself if there is none.

    A module stays as it is if it is ignored, shares a parameter, or would gain parameters.
    """
    protected, ties = protected_by(model, ignore), Ties(model)
    modules = {
        name: module
        for name, module in model.named_modules()
        if computes_weights(module)
        and not any(ties.is_shared(p) or key in protected for key, p in module.named_parameters(name))
    }
    if names := [name for name, module in modules.items() if _is_no_larger_when_folded(module)]:
        apply_edits(folded := clone(model), [Unparametrize(module=name) for name in names])
        with suppress(Exception):  # the model's code reads the parts of a weight
            if same_outputs(outputs_on(folded, batches), outputs_on(model, batches)):
                return folded
    return model


def _is_no_larger_when_folded(module: nn.Module) -> bool:
    Unparametrize(module="").apply(folded := clone(module))
    return sum(p.numel() for p in folded.parameters()) <= sum(p.numel() for p in module.parameters())
