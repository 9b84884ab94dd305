import pytest
import torch

from thinner.quantization import Precision
from thinner.quantization.int8 import INT8
from thinner.quantization.rounding import round_with_feedback


def test_rounding_stays_on_the_grid_and_beats_the_nearest_step():
    torch.manual_seed(0)
    weight, x = torch.randn(20, 150), torch.randn(2000, 150) + 3 * torch.randn(2000, 8) @ torch.randn(8, 150)
    step = weight.abs().amax(1, keepdim=True) / 64
    fitted, nearest = round_with_feedback(weight, x.T @ x, INT8), (weight / step).round() * step
    assert torch.allclose(fitted / step, (fitted / step).round(), atol=1e-4)
    assert torch.allclose(fitted.abs().amax(1), weight.abs().amax(1))
    assert (x @ (fitted - weight).T).norm() < 0.4 * (x @ (nearest - weight).T).norm()


@pytest.mark.parametrize(
    "precision", [Precision("int4", 4, group_size=32), Precision("uneven", 3, grid=(-8, -3, -1, 0, 1, 3, 8))]
)
def test_feedback_keeps_to_any_precision_and_to_the_zeros(precision):
    torch.manual_seed(0)
    weight, x = torch.randn(20, 150), torch.randn(2000, 150) + 3 * torch.randn(2000, 8) @ torch.randn(8, 150)
    weight[:, ::7] = 0
    fitted = round_with_feedback(weight, x.T @ x, precision, keep_zeros=True)
    assert torch.allclose(precision.round_weights(fitted), fitted, atol=1e-5) and not fitted[:, ::7].any()
    assert (x @ (fitted - weight).T).norm() < 0.6 * (x @ (precision.round_weights(weight) - weight).T).norm()
