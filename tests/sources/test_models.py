import json
import sys

import pytest
import torch

from tests.sources.tiny import batches, labels_of, png, save_transformer, write
from thinner.core.errors import MissingExtraError, ThinnerError
from thinner.sources.example import make_example
from thinner.sources.models import build, open_model
from thinner.sources.options import DataOptions


def rebuilt(loaded):
    return build(loaded.spec, loaded.options, json.loads(json.dumps(loaded.config)), pretrained=False)


def test_a_factory_may_import_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write(tmp_path / "neighbour_widths.py", "WIDTH = 7")
    code = "from torch import nn\nfrom neighbour_widths import WIDTH\ndef make(): return nn.Linear(WIDTH, 2)"
    loaded = open_model(f"{write(tmp_path / 'net.py', code)}:make", DataOptions())
    assert loaded.model.in_features == 7 and not loaded.model.training


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("net.py:mak", "Closest: 'make'"),
        ("net.py:make", "gives a int"),
        ("net.py:fail", "line 2 .ZeroDivisionError"),
        ("net.py", "net.py:FUNCTION"),
        ("gone.py:make", "no file gone.py"),
        ("resnet18", "timm:NAME"),
    ],
)
def test_bad_sources(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "net.py", "def make(): return 1\ndef fail(): return 1 / 0")
    with pytest.raises(ThinnerError, match=message):
        open_model(spec, DataOptions())


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(MissingExtraError, match=r"\[vision\]"):
        open_model("timm:resnet18", DataOptions())


@pytest.mark.parametrize(("hub", "name"), [("timm", "test_resnet"), ("torchvision", "squeezenet1_1")])
def test_image_hubs_with_the_users_own_head(tmp_path, hub, name):
    pytest.importorskip(hub)
    options = DataOptions.parse(classes="a,b", size="64")
    trained = build(f"{hub}:{name}", options, {}, pretrained=False)
    torch.save(trained.model.state_dict(), tmp_path / "a.pt")
    loaded = open_model(f"{hub}:{name}", options, tmp_path / "a.pt")
    example = make_example(loaded)
    assert example.args[0].shape == (1, 3, 64, 64)
    assert example.feed(rebuilt(loaded).model).shape == (1, 2)
    with pytest.raises(ThinnerError, match=f"Closest: '{name}'"):
        open_model(f"{hub}:{name}x", options)


def test_imagenet_folders_by_name_or_wordnet_id(tmp_path):
    pytest.importorskip("timm")
    for name in ("goldfish", "n01440764"):
        write(tmp_path / name / "a.png", png(0))
    for spec in ("timm:test_resnet", "torchvision:squeezenet1_1"):
        assert labels_of(tmp_path, build(spec, DataOptions.parse(size="64"), {}, pretrained=False)) == [1, 0]


def test_a_transformer_is_rebuilt_from_its_config_alone(tmp_path):
    loaded = open_model(save_transformer(tmp_path / "bert", "classifier"), DataOptions())
    (tmp_path / "bert").rename(tmp_path / "moved")
    loaded.config["model"] |= {"attn_implementation": "somebody/kernel", "auto_map": {"AutoModel": "a.B"}}
    twin, example = rebuilt(loaded), make_example(loaded)
    twin.model.load_state_dict(loaded.model.state_dict())
    assert torch.equal(example.feed(twin.model).logits, example.feed(loaded.model).logits)
    assert twin.classes == ["NEG", "POS"] and not hasattr(twin.model.config, "auto_map")


@pytest.mark.parametrize(
    ("architecture", "message"), [("BertForMaskedLM", "lacks"), ("MyOwnModel", "no remote code")]
)
def test_a_transformer_is_never_left_half_loaded(tmp_path, architecture, message):
    spec, file = save_transformer(tmp_path, "classifier"), tmp_path / "config.json"
    write(file, json.dumps(json.loads(file.read_text()) | {"architectures": [architecture]}))
    with pytest.raises(ThinnerError, match=message):
        open_model(spec, DataOptions())


def test_a_transformer_for_images_brings_its_processor(tmp_path):
    transformers = pytest.importorskip("transformers")
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, **size)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size=16, image_mean=0.2, image_std=0.5).save_pretrained(tmp_path / "vit")
    loaded, file = open_model(f"hf:{tmp_path / 'vit'}", DataOptions()), write(tmp_path / "a.png", png(255))
    for source in (loaded, rebuilt(loaded)):
        torch.testing.assert_close(batches(file, source)[0].args[0], torch.full((1, 3, 16, 16), 1.6))
