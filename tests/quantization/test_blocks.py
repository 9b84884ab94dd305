"""Block formats: their bytes, and rounding into them."""

import pytest
import torch

from thinner.nn.weight_formats import F16, FORMATS, GGML, BlockFormat, row_bytes
from thinner.quantization.blocks import Moments, expected_damage, round_matrix, row_costs

BLOCKS = [name for name, format in FORMATS.items() if isinstance(format, BlockFormat)]


def correlated(width, seed):
    generator = torch.Generator().manual_seed(seed)
    mix = torch.randn(width, width, generator=generator) * torch.logspace(0, -1.5, width)
    return mix @ mix.T / width + 1e-3 * torch.eye(width)


def weights(rows=48, columns=512):
    return 0.05 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def damage(rounded, weight, inputs, gradients):
    error = rounded - weight
    return float((gradients @ error @ inputs * error).sum()) / 2


@pytest.mark.parametrize("format", [F16, *GGML], ids=lambda format: format.name)
def test_the_gguf_package_decodes_exactly_our_values(format):
    gguf = pytest.importorskip("gguf")
    weight = weights()
    weight[0], weight[1], weight[2], weight[3, 5] = 0, 0.3, weight[2].abs() + 1, 40
    rows = round_matrix(weight, format, Moments.of(correlated(512, 1)))
    theirs = gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[format.name])
    assert rows.shape == (48, row_bytes(format, 512))
    assert torch.equal(format.decode(rows), torch.tensor(theirs)) and not theirs[0].any()


@pytest.mark.parametrize("name", BLOCKS)
def test_any_bytes_unpack_and_pack_to_themselves(name):
    format = FORMATS[name]
    blocks = torch.randint(256, (9, format.block_bytes), generator=torch.Generator().manual_seed(0)).byte()
    assert torch.equal(format.pack(format.unpack(blocks)), blocks)


@pytest.mark.parametrize("name", BLOCKS)
def test_the_error_is_near_the_least_that_so_many_levels_allow(name):
    format, weight = FORMATS[name], weights()
    rounded = format.decode(round_matrix(weight, format, Moments.of(torch.eye(512))))
    assert (rounded - weight).var() / weight.var() < 3.2 / len(format.levels) ** 2


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q8_0"])
def test_searched_steps_beat_the_reference_quantizer(name):
    gguf = pytest.importorskip("gguf")
    format, weight, kind = FORMATS[name], weights(), gguf.GGMLQuantizationType[name]
    ours = format.decode(round_matrix(weight, format, Moments.of(torch.eye(512))))
    theirs = torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (ours - weight).norm() < 0.98 * (theirs - weight).norm()


@pytest.mark.parametrize("name", ["IQ4_NL", "Q4_K", "int4-g128"])
def test_feedback_gains_on_each_side_and_about_as_much_as_expected(name):
    format, weight, inputs, gradients = FORMATS[name], weights(), correlated(512, 1), correlated(48, 2)
    moments = Moments.of(inputs)
    sides = (Moments.of(torch.eye(512)), None), (moments, None), (moments, gradients)
    none, one, both = (
        damage(format.decode(round_matrix(weight, format, *given)), weight, inputs, gradients)
        for given in sides
    )
    assert both < 0.7 * one < 0.3 * none
    (expected,) = expected_damage(weight, [format], row_costs(gradients), moments.costs)
    assert 1 < both / expected < 4
