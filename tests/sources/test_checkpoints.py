import json
from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.sources.tiny import cnn, write
from thinner.core.errors import ThinnerError
from thinner.sources.checkpoints import load_weights


def prefixed(prefix):
    return lambda state: {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        prefixed("module."),
        prefixed("_orig_mod.module."),
        lambda state: {"state_dict": prefixed("model.")(state), "epoch": 3, "args": Namespace(lr=1)},
        lambda state: {"anything": state, "optimizer": {"state": {}}},
        lambda state: {key: value.half() for key, value in state.items() if "num_batches" not in key},
    ],
)
def test_state_dicts_as_scripts_save_them(tmp_path, wrap):
    trained, fresh = cnn(), cnn()
    torch.save(wrap(trained.state_dict()), tmp_path / "a.pth")
    load_weights(fresh, tmp_path / "a.pth")
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["", "model.safetensors.index.json"])
def test_shards(tmp_path, name):
    trained, fresh = cnn().state_dict(), cnn()
    homes = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(trained)}
    for shard in set(homes.values()):
        save_file({key: trained[key] for key in trained if homes[key] == shard}, tmp_path / shard)
    write(tmp_path / "model.safetensors.index.json", json.dumps({"weight_map": homes}))
    load_weights(fresh, tmp_path / name)
    torch.testing.assert_close(fresh.state_dict(), trained)


def test_one_name_of_a_tied_weight_is_enough(tmp_path):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    save_file({"0.weight": torch.ones(3, 2)}, tmp_path / "a.safetensors")
    load_weights(model, tmp_path / "a.safetensors")
    assert model[1].weight.eq(1).all()


def test_every_mismatch_is_named(tmp_path):
    state = cnn(classes=5).state_dict()
    state["extra"] = state.pop("0.bias")
    torch.save(state, tmp_path / "a.pt")
    with pytest.raises(
        ThinnerError, match=r"missing \(0.bias\).*unexpected \(extra\).*\[5, 16\], not \[3, 16\]"
    ):
        load_weights(cnn(), tmp_path / "a.pt")


def test_files_that_are_no_state_dict(tmp_path):
    torch.save(cnn(), tmp_path / "whole.pt")
    torch.save({"a": cnn().state_dict(), "b": cnn().state_dict()}, tmp_path / "two.pt")
    write(tmp_path / "cut.safetensors", "12")
    cases = {
        "whole.pt": "could run code",
        "two.pt": "several",
        "cut.safetensors": "complete",
        "x": "no checkpoint",
    }
    for name, message in cases.items():
        with pytest.raises(ThinnerError, match=message):
            load_weights(cnn(), tmp_path / name)
