"""`compile_sparse`."""

from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.utils import prune

from thinner.backends import read_runtime
from thinner.backends.harness import LatencyHarness
from thinner.backends.measurement import Speedup
from thinner.backends.table import machine_of
from thinner.core.batches import as_example
from thinner.core.errors import ThinnerError, require
from thinner.core.outputs import outputs_on, relative_error, walk
from thinner.core.state import check_weights, clone, seeded
from thinner.core.timing import Times, ratio_of
from thinner.kernels.dsc import altered
from thinner.kernels.regions import is_within
from thinner.nn.routers import check_static
from thinner.nn.sparse import Choice
from thinner.registry import lookup
from thinner.report import NOTICEABLE
from thinner.report.compiled import Compilation, LayerKernel

if TYPE_CHECKING:
    from thinner.kernels.native.compiler import Outcome


def compile_sparse(
    model: nn.Module,
    example: Any,
    *,
    method: str | None = None,
    threshold: float | None = None,
    run: int = 1,
    bits: int = 32,
) -> nn.Module:
    """A copy for inference on the CPU that skips the zeros in its weights. Its `sparse_report` says how.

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
    """
    _check(method, threshold, run, bits)
    require("numba", "sparse")
    from thinner.kernels.native.compiler import compile_model
    from thinner.kernels.native.tuning import Tuner

    tuner = Tuner(method, run, Choice().threshold if threshold is None else threshold)  # type: ignore[arg-type]
    alter = partial(altered, run=run, bits=bits) if run > 1 or bits < 32 else None
    with seeded(0), torch.inference_mode(False), torch.no_grad():
        original = _without_masks(clone(model).eval())
        check_weights(original)
        check_static(original)
        harness = LatencyHarness(read_runtime("eager")[0], original, as_example(original, example))
        outcome = compile_model(original, harness.example, tuner, alter)
        times = None if outcome.why else harness.time_pair(harness.serve(outcome.result), precise=False)
        if times is not None and (gain := ratio_of(*times)[1]) < NOTICEABLE and not method:
            outcome = outcome.undone(f"with the sparse kernels it ran at only {gain:.2f}x")
        describe(outcome, times, harness.runtime.threads)
    return outcome.result


def describe(outcome: "Outcome", times: Times | None, threads: int) -> Compilation:
    """The report on a compiled model, which it also gets as `sparse_report`."""
    low, median, high = (1, 1, 1) if times is None else ratio_of(*times)
    report = vars(outcome.result)["sparse_report"] = Compilation(
        speedup=None if outcome.why else Speedup(median=median, low=low, high=high),
        error=0.0 if outcome.why else _error(outcome),
        machine=machine_of(torch.device("cpu")),
        threads=threads,
        layers=[_row(name, outcome) for name in outcome.zeros],
        notes=[f"The model is as it was, since {outcome.why}."] * bool(outcome.why),
    )
    return report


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
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
    return model


def _error(outcome: "Outcome") -> float:
    got, want = (dict(walk(outputs_on(m, outcome.batches))) for m in (outcome.result, outcome.original))
    pairs = [
        (got[name], t) for name, t in want.items() if t.is_floating_point() and got[name].shape == t.shape
    ]
    errors = (relative_error(*(tensor.float().nan_to_num(0, 0, 0) for tensor in pair)) for pair in pairs)
    return max(map(float, errors), default=0.0) ** 0.5


def _row(name: str, outcome: "Outcome") -> LayerKernel:
    label = name or "model"
    if label in outcome.timings:
        layer, timing = outcome.timings[label]
        choice, dense_ms = layer.step.choice, 1000 * timing.dense_seconds
        ms = dense_ms if choice == timing.dense else 1000 * timing.seconds
        return LayerKernel(
            name=label, sparsity=1 - layer.density, kernel=str(choice), ms=ms, dense_ms=dense_ms
        )
    nearest = max((outer for outer in outcome.reasons if is_within(name, outer)), key=len, default=None)
    why = outcome.why if nearest is None else outcome.reasons[nearest]
    return LayerKernel(name=label, sparsity=outcome.zeros[name], why=why)
