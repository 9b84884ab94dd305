import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import thinner
from thinner.core.digests import digest_weights
from thinner.graph.saving.packing import pack
from thinner.graph.saving.store import saved_bytes


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def sparse(*shape):
    return draw(*shape).where(draw(*shape).flip(1).abs() > 1.645, 0)


def tied():
    return draw(64, 5, 3, 3)[:, torch.arange(40) % 5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("tensor", "codings", "share"),
    [
        (draw(64, 64), [], 1),
        (torch.zeros(4, 4), [], 1),
        (sparse(101, 67), ["zeros"], 0.17),
        (draw(301, 67) * (sparse(301, 67) != 0), ["zeros", "zeros"], 0.2),
        (sparse(101, 67).index_fill(0, torch.tensor(3), torch.nan), ["zeros"], 0.2),
        (tied(), ["repeats"], 0.13),
        (tied().flatten(1).T, ["repeats"], 0.16),
        (sparse(400, 5, 3, 3)[:, torch.arange(40) % 5], ["repeats", "zeros"], 0.03),
    ],
)
def test_packing_is_lossless_and_used_only_where_it_pays(tensor, codings, share, dtype):
    tensor = tensor.to(dtype).contiguous()
    packing, parts = pack("w", tensor)
    assert [coding.coding for coding in (packing.codings if packing else [])] == codings
    assert sum(part.nbytes for part in parts.values()) <= share * tensor.nbytes
    whole = packing.unpack("w", parts) if packing else parts["w"]
    assert whole.dtype == dtype and torch.equal(whole.view(torch.uint8), tensor.view(torch.uint8))


def test_slices_with_equal_sums_are_told_apart():
    rolled = torch.stack([draw(64).roll(shift) for shift in range(64)])
    assert pack("w", rolled)[0] is None


def network():
    model = nn.Sequential(nn.Conv2d(40, 64, 3), nn.Linear(200, 100), nn.Linear(200, 100))
    model[2].weight = model[1].weight
    return model


@pytest.fixture
def model():
    model = network()
    model[0].weight.data, model[1].weight.data = tied(), sparse(100, 200)
    return model


def test_a_packed_model_reloads(model, tmp_path):
    thinner.save(model, tmp_path / "out")
    loaded = thinner.load(tmp_path / "out", network())
    assert digest_weights(loaded) == digest_weights(model) and loaded[1].weight is loaded[2].weight
    size, dense = (tmp_path / "out" / "weights.safetensors").stat().st_size, saved_bytes(network())
    assert size - 1000 < saved_bytes(model) < size < dense / 6


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("1.weight.0", lambda key: key[:-1], "bitmap does not fit"),
        ("1.weight.0", lambda key: key.float(), "bitmap does not fit"),
        ("1.weight.0", lambda key: ~key, "values do not fit"),
        ("1.weight.0", lambda key: None, "is missing"),
        ("1.weight", lambda values: values.int(), "values do not fit"),
        ("0.weight.0", lambda key: key.repeat(1000), "index does not fit"),
        ("0.weight.0", lambda key: key - 1, "out of range"),
        ("0.weight.0", lambda key: key + 1, "values do not fit"),
        ("shape", lambda shape: [2**40, 2**20], "another architecture"),
    ],
)
def test_parts_that_disagree_are_refused(model, tmp_path, name, change, message):
    thinner.save(model, tmp_path)
    plan, weights = tmp_path / "plan.json", tmp_path / "weights.safetensors"
    manifest = json.loads(plan.read_text()) | {"digests": {}}
    tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    holder = tensors if name in tensors else manifest["packed"]["0.weight"]
    holder[name] = change(holder[name])
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, weights)
    plan.write_text(json.dumps(manifest))
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.load(tmp_path, network())
