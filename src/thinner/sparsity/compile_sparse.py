"""The verb `compile_sparse`, which makes the zeros in a model's weights save time on the CPU."""

from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from thinner.backends import read_backend
from thinner.backends.harness import LatencyHarness
from thinner.backends.sparse import attach_report
from thinner.core.batches import as_example
from thinner.core.errors import ThinnerError, require
from thinner.core.state import clone
from thinner.core.timing import ratio_of
from thinner.core.torch_private import forward_pre_hooks, pruned_tensor_name
from thinner.core.verbs import verb
from thinner.core.weights import check_weights
from thinner.kernels.convolutions import altered
from thinner.nn.routers import check_static
from thinner.nn.sparse import Choice
from thinner.registry import lookup
from thinner.report import NOTICEABLE


@verb
@torch.no_grad()
def compile_sparse(
    model: nn.Module,
    example: Any,
    *,
    method: str | None = None,
    threshold: float | None = None,
    run: int = 1,
    bits: int = 32,
) -> nn.Module:
    """Return a copy for inference on the CPU that skips its zero weights. Its `sparse_report` says how.

    Each layer gets the kernel that is fastest on `example` with torch's current thread count. The copy is
    checked against the model, and whatever would be wrong or slower is left as it was.

    Args:
        model: Any module. It is left as it was.
        example: An input of the size that matters most. Other sizes work too.
        method: "sparse-conv", "winograd" or "dsc", to use that kernel even where it is slower. A layer that
            it does not take gets "sparse-conv".
        threshold: For "dsc", the density up to which a 3x3 kernel counts as sparse.
        run: 2 or 4 keeps only each layer's heaviest aligned runs of so many output channels, with as many
            places in all as it has non-zeros. That is faster, and changes the outputs unless the zeros
            already come in such runs.
        bits: 8 rounds the compiled weights to 8 bits. That takes less memory, and changes the outputs.

    >>> model = nn.Sequential(nn.Linear(8, 4))
    >>> compile_sparse(model, torch.ones(1, 8)).sparse_report.notes
    ['The model is as it was, since its weights have next to no zeros, which thinner.sparsify makes.']
    """
    _check(method, threshold, run, bits)
    require("numba", "sparse")
    from thinner.kernels.native.installer import compile_model
    from thinner.kernels.native.tuning import Tuner

    tuner = Tuner(method, run, Choice().threshold if threshold is None else threshold)  # type: ignore[arg-type]
    alter = partial(altered, run=run, bits=bits) if run > 1 or bits < 32 else None
    original = _without_masks(clone(model).eval())
    check_weights(original)
    check_static(original)
    harness = LatencyHarness(read_backend(), original, as_example(original, example))
    outcome = compile_model(original, harness.example, tuner, alter)
    times = None if outcome.why else harness.time_pair(harness.build(outcome.result), precise=False)
    if times is not None and (gain := ratio_of(*times)[1]) < NOTICEABLE and not method:
        outcome = outcome.undone(f"with the sparse kernels it ran at only {gain:.2f}x")
    attach_report(outcome, times, harness.backend.threads)
    return outcome.result


def _check(method: str | None, threshold: float | None, run: int, bits: int) -> None:
    if method is not None:
        lookup(method, "kernel")
    if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise ThinnerError(f"threshold is a kernel's share of non-zeros, from 0 to 1; got {threshold!r}.")
    if run not in (1, 2, 4):
        raise ThinnerError(f"run is 1, 2 or 4 output channels; got {run!r}.")
    if bits not in (8, 32):
        raise ThinnerError(f"bits is 8, or 32 to keep the weights exact; got {bits!r}.")


def _without_masks(model: nn.Module) -> nn.Module:
    """Make the masks of `torch.nn.utils.prune` part of the weights."""
    for module in model.modules():
        for hook in list(forward_pre_hooks(module).values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, pruned_tensor_name(hook))
    return model
