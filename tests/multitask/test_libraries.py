"""Tasks on backbones from other libraries."""

import pytest
import torch
from torch.testing import assert_close

import thinner
from thinner.core.state import seeded
from thinner.multitask.backbone import Backbone


def transformer(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, **sizes)
    for name in {"intermediate_size", "hidden_dim"} & vars(config).keys():
        setattr(config, name, 32)
    tokens = torch.randint(1, 20, (6, 5))
    inputs = {"input_ids": tokens, "attention_mask": (torch.arange(5) < 3 + tokens[:, :1] % 3).long()}
    return transformers.AutoModelForSequenceClassification.from_config(config), inputs


def swin():
    model = pytest.importorskip("timm.models").SwinTransformer(
        img_size=16, embed_dim=8, depths=(1, 1), num_heads=(1, 2), window_size=2, num_classes=0
    )
    return model, {"x": torch.randn(6, 3, 16, 16)}


def mobilenet():
    model = pytest.importorskip("torchvision.models").mobilenet_v2(
        width_mult=0.1, inverted_residual_setting=[[1, 80, 1, 1], [2, 160, 2, 2]]
    )
    return model, {"x": torch.randn(6, 3, 16, 16)}


BACKBONES = [
    pytest.param(lambda: transformer("distilbert"), id="distilbert", marks=pytest.mark.slow),
    pytest.param(lambda: transformer("gpt2"), id="gpt2"),
    pytest.param(swin, id="swin", marks=pytest.mark.slow),
    pytest.param(mobilenet, id="mobilenet", marks=pytest.mark.slow),
]
LABELS = torch.arange(6) % 3


def scores(output):
    return getattr(output, "logits", output)


@pytest.mark.parametrize("build", BACKBONES)
def test_tasks_train_reload_and_fuse(build, tmp_path):
    with seeded(0):
        model, inputs = build()
    tasks = thinner.Tasks(model, inputs)
    for method in (entry.id for entry in thinner.methods("adaptation")):
        tasks.add(method, [(inputs, LABELS)], outputs=3, steps=3, method=method)
        tasks.save(method, tmp_path / method)
        output = scores(tasks[method](**inputs))
        assert output.shape == (6, 3)
        assert torch.equal(scores(tasks[tasks.load(tmp_path / method, f"{method} again")](**inputs)), output)
        if method != "nettailor":
            assert_close(scores(tasks.fuse(method)(**inputs)), output, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("build", BACKBONES)
@pytest.mark.parametrize("method", ["cross-stitch", "mtan", "cross-domain-share"])
def test_tasks_train_together(build, method):
    with seeded(0):
        model, inputs = build()
    data = [(inputs, {"a": LABELS, "b": LABELS % 2})]
    joint = thinner.train_jointly(model, {"a": 3, "b": 2}, data, steps=2, method=method)
    assert scores(joint(**inputs)["b"]).shape == (6, 2)
    assert torch.equal(scores(joint(**inputs)["b"]), scores(joint["b"](**inputs)))


@pytest.mark.parametrize("shape", [(6,), (6, 2)])
def test_a_new_head_forgets_the_old_classes_and_their_loss(shape):
    with seeded(0):
        (model, inputs), values = transformer("bert"), 5 + torch.zeros(shape)
    model.config.problem_type, model.config.id2label = "single_label_classification", {0: "no", 1: "yes"}
    tasks = thinner.Tasks(model, inputs)
    options = {"method": "head", "optimizer": lambda weights: torch.optim.SGD(weights, 0.5)}
    tasks.add("value", [(inputs, values)], outputs=values[0].numel(), steps=20, **options)
    plain = tasks.fuse("value")
    assert_close(plain(**inputs).logits.reshape(shape), values, atol=0.3, rtol=0)
    assert plain.config.problem_type is None and "no" not in plain.config.id2label.values()


def test_the_blocks_of_a_vision_transformer_are_its_chain():
    model = pytest.importorskip("torchvision.models").VisionTransformer(8, 4, 2, 1, 8, 8)
    links = Backbone(model, torch.zeros(2, 3, 8, 8)).links
    assert [link.name for link in links] == [f"encoder.layers.encoder_layer_{n}" for n in range(2)]
