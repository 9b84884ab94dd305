import pytest
import torch

from thinner import ThinnerError
from thinner.quantization import PRECISIONS, Precision


def test_each_group_of_weights_has_its_own_scale_and_the_last_may_be_short():
    weight = torch.tensor([[3.0, 1.4, -30.0, 14.0, 0.2]])
    rounded = Precision("int3", 3, group_size=2).round_weights(weight)
    assert rounded[0].tolist() == pytest.approx([3, 1, -30, 10, 0.2])


def test_weights_take_the_nearest_value_of_an_uneven_grid():
    rounded = Precision("powers", 3, grid=[-4, -1, 0, 1, 4]).round_weights(
        torch.tensor([[8.0, 4.9, -5.1, 0.9]])
    )
    assert rounded.tolist() == [[8, 2, -8, 0]]


@pytest.mark.parametrize(
    ("options", "small"),
    [
        ({}, [0.4, 0.3]),
        ({"activation_bits": 2}, [0.4, 0.8 / 3]),
        ({"activation_bits": 2, "static": True}, [0, 0]),
    ],
)
def test_a_dynamic_range_is_each_samples_own(options, small):
    rounded = Precision("few", 8, **options).round_activations(torch.tensor([[3.0, 1.0], [0.4, 0.3]]))
    assert rounded.flatten().tolist() == pytest.approx([3, 1, *small])


def test_int8_is_found_by_its_name():
    assert (PRECISIONS["int8"].weight_bits, PRECISIONS["int8"].activation_steps) == (8, 255)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "../up"}, "one word"),
        ({"weight_bits": 0}, "weight_bits"),
        ({"group_size": 0}, "group_size"),
        ({"grid": range(-8, 9)}, "2 to 16"),
        ({"grid": (1, 0, 2)}, "rising"),
    ],
)
def test_a_precision_that_cannot_be_is_refused(options, words):
    with pytest.raises(ThinnerError, match=words):
        Precision(**{"name": "int4", "weight_bits": 4} | options)
