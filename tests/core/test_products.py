"""The faster library for products changes no result and no setting."""

import pytest
import torch

from thinner.core.products import fast_products


def settings():
    return torch.get_float32_matmul_precision(), torch.backends.mkldnn.matmul.fp32_precision


def test_products_stay_exact_and_the_settings_come_back_after_an_error():
    x, before = torch.randn(300, 300, generator=torch.Generator().manual_seed(0)), settings()
    with pytest.raises(KeyError), fast_products(x.device):
        product = x @ x
        raise KeyError
    assert settings() == before
    assert torch.allclose(product.double(), x.double() @ x.double(), atol=1e-3)


def test_a_precision_that_the_caller_set_stays():
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with fast_products(torch.device("cpu")):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "ieee"
    finally:
        matmul.fp32_precision = before
