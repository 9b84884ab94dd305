"""Having torch multiply float32 matrices with its faster library, where that gives the same results."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch.backends import cuda, mkldnn

_SIDE, _EXACT = 256, 1e-5


@contextmanager
def fast_products(device: torch.device) -> Iterator[None]:
    """Send the CPU's products to oneDNN, which on AMD's processors is twice as fast as MKL.

    The only switch for that also allows bfloat16 inside a product. So it is left alone on a processor that
    would use that, and if the caller has set a precision. Nothing may be timed in PyTorch meanwhile.
    """
    is_default = mkldnn.matmul.fp32_precision == cuda.matmul.fp32_precision == "none"  # type: ignore[attr-defined]
    if device.type == "cpu" and is_default and _stays_exact():
        with _medium_precision():
            yield
    else:
        yield


@contextmanager
def _medium_precision() -> Iterator[None]:
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        mkldnn.matmul.fp32_precision = cuda.matmul.fp32_precision = "none"  # type: ignore[attr-defined]


@cache
def _stays_exact() -> bool:
    x = torch.randn(
        _SIDE, _SIDE, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    with _medium_precision():
        product = x @ x
    return bool(torch.dist(product, x @ x) < _EXACT * product.norm())
