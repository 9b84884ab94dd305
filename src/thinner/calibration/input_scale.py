"""Telling from a BatchNorm's statistics that data is on another scale than the model was trained on."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.core.state import observing

_SAMPLES, _FEWEST_VALUES, _MOST_VALUES = 64, 16, 16_384
"""The samples to run, the fewest values that a channel needs, and the most to keep of one batch."""
_OTHER_SCALE = 8
"""Dark or flat photographs vary a quarter as much as usual, and pixels up to 255 over 50 times as much."""
_SAME_PATTERN = 0.9
"""The correlation of the channels' log variances from which the data differs in its scale alone."""
_BEYOND_UNIT = 0.8
"""Values from 0 to 1 have a standard deviation of at most 0.5, and normalised ones of about 1."""


def check_scale(model: nn.Module, batches: Sequence[Batch]) -> None:
    """Refuse data if what reaches the first BatchNorm varies far more or less than it did in training."""
    largest = max(batches, key=lambda batch: batch.size)
    inputs = [tensor for tensor in largest.tensors if tensor.is_floating_point() and tensor.ndim]
    if not inputs or not (first := _first_norm_input(model, batches)):
        return
    name, norm, values = first
    x, known = inputs[0].float(), norm.get_buffer("running_var").double().cpu()
    if bool((known == 1).all()) or len(values) != len(known) or values.shape[1] < _FEWEST_VALUES:
        return
    ratio = float((values.var(1).sum() / known.sum()).sqrt())
    if _is_too_large(values, known) or (x.ndim > 2 and _is_too_small(norm, x, values.var(1), known, ratio)):
        raise DataError(
            f"The data is not on the scale that the model was trained on: what reaches its first BatchNorm, "
            f"{name!r}, varies {ratio:.2g} times as much as it did in training. The inputs run from "
            f"{float(x.min()):.3g} to {float(x.max()):.3g}. Scale and normalise them as in training (for "
            "image files, with --mean and --std)."
        )


def _is_too_large(values: Tensor, known: Tensor) -> bool:
    """Return whether a tenth of the values lie far out in most channels, which outliers cannot cause."""
    reach = (values - values.median(1, keepdim=True).values).abs().quantile(0.9, 1) / 1.645
    return bool((reach / known.sqrt())[known > 1e-4 * known.max()].median() > _OTHER_SCALE)


def _is_too_small(norm: nn.Module, x: Tensor, seen: Tensor, known: Tensor, ratio: float) -> bool:
    """Return whether a signal was scaled down, or lies from 0 to 1 although the model's cannot have."""
    updates, momentum = int(getattr(norm, "num_batches_tracked", 0) or 0), getattr(norm, "momentum", None)
    if updates and momentum and (1 - momentum) ** updates > 0.01 * known.mean():
        return False  # the statistics still hold their initial variance of 1
    alike = torch.stack([seen, known])[:, (seen > 0) & (known > 1e-4 * known.max())].log().corrcoef()
    if alike.ndim < 2 or not alike[0, 1] > _SAME_PATTERN:
        return False
    return ratio < 1 / _OTHER_SCALE or bool(x.min() >= 0 and x.max() <= 1 and x.std() > _BEYOND_UNIT * ratio)


def _first_norm_input(model: nn.Module, batches: Sequence[Batch]) -> tuple[str, nn.Module, Tensor] | None:
    """Find the first layer with running statistics, and a row of values for each channel that it reads."""
    names = {m: n for n, m in model.named_modules() if "running_var" in dict(m.named_buffers(recurse=False))}
    seen: dict[nn.Module, list[Tensor]] = {}
    generator = torch.Generator().manual_seed(0)

    def watch(norm: nn.Module, args: Sequence[Tensor]) -> None:
        if (not seen or norm in seen) and args and args[0].ndim > 1:
            channels = args[0].detach().transpose(0, 1).flatten(1)
            some = torch.randperm(channels.shape[1], generator=generator)[:_MOST_VALUES]
            seen.setdefault(norm, []).append(channels[:, some].double().cpu())

    with observing(model), ExitStack() as hooks:
        for norm in names:
            hooks.enter_context(norm.register_forward_pre_hook(watch))
        count = 0
        for batch in batches if names else ():
            batch.run(model)
            if (count := count + batch.size) >= _SAMPLES:
                break
    return next(((names[norm], norm, torch.cat(parts, 1)) for norm, parts in seen.items()), None)
