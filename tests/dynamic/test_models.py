"""Transformers, other people's models, and bad input."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import thinner
from tests.dynamic.nets import LOGITS, Encoder, images, resnet, routed, sentences, stirred
from thinner.core.batches import Batch
from thinner.core.state import seeded
from thinner.dynamic.tradeoff import score_inputs, with_setting
from thinner.nn.routers import router_of


def clock(model, example):
    return 1e-3


def halved(model, inputs):
    return with_setting(model, 0.47, score_inputs(model, [inputs], 2)[0])


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 3}
    with seeded(0):
        config = transformers.BertConfig(vocab_size=20, initializer_range=0.3, **sizes)
        return transformers.BertForSequenceClassification(config).eval()


@pytest.mark.parametrize("method", ["multi-exit", "aig", "blockdrop", "cascade"])
def test_padding_and_neighbours_change_no_answer(method):
    with seeded(0):
        model, inputs = Encoder().eval(), sentences(rows=6, length=6)  # a square mask is not one of rows
    model = halved(stirred(routed(model, sentences(), method)), Batch((), inputs))
    lengths = inputs["attention_mask"].sum(1)
    with torch.no_grad():
        alone = [model(*(t[[row], :length] for t in inputs.values())) for row, length in enumerate(lengths)]
        torch.testing.assert_close(model(**inputs), torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_an_encoder_gets_exits_on_frozen_weights_and_keeps_its_output_and_loss():
    model, inputs = bert(), sentences(64, name="input_ids")
    result = thinner.make_adaptive(model, [inputs], macs=0.8, steps=30, runtime=clock)
    report, labels = result.report, torch.arange(64) % 2
    assert report.method == "multi-exit" and report.training.held_out_after < report.training.held_out_before
    assert all(torch.equal(result.model.get_parameter(name), p) for name, p in model.named_parameters())
    output = result.model(**inputs, labels=labels)
    assert type(output) is type(model(**inputs)) and not torch.allclose(output.logits, model(**inputs).logits)
    torch.testing.assert_close(output.loss, nn.functional.cross_entropy(output.logits, labels))


def test_a_cascade_refuses_to_return_a_wrong_loss():
    inputs = sentences(name="input_ids")
    with pytest.raises(thinner.ThinnerError, match="without labels"):
        routed(bert(), inputs, "cascade", outputs=None)(**inputs, labels=torch.zeros(16).long())


def test_threads_do_not_share_the_state_of_a_call():
    x = images(24)
    model = halved(stirred(routed(resnet(), x, "multi-exit")), Batch((x,)))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(torch.cat(list(pool.map(model, x.split(2)))), model(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "methods"),
    [
        ("resnet26", "aig blockdrop cascade dcn fbs multi-exit multipool pag se"),
        ("mobilenetv2_035", "aig blockdrop cascade dcn fbs multi-exit se"),
        ("convnext_atto", "aig blockdrop cascade multi-exit"),
        ("test_vit", "aig blockdrop cascade multi-exit"),
    ],
)
def test_models_of_timm(name, methods):
    sizes = {"img_size": 64} if "vit" in name else {}
    with seeded(0):
        model = pytest.importorskip("timm").create_model(name, num_classes=5, **sizes).eval()
    x = images(4, size=64)
    for method in methods.split():
        assert halved(stirred(routed(model, x, method)), Batch((x,)))(x).shape == (4, 5)


def test_the_default_suits_the_model():
    assert type(router_of(routed(resnet(), images(), None))).__name__ == "Cascade"
    assert type(router_of(routed(resnet()[:2], images(), None, outputs=None))).__name__ == "BlockGates"


def test_a_model_without_blocks_has_exits():
    layers = [part for _ in range(4) for part in (nn.Linear(64, 64), nn.ReLU())]
    model = routed(nn.Sequential(*layers, nn.Linear(64, 3)), torch.randn(8, 64), "multi-exit")
    assert [routed.module for routed in router_of(model).routed_modules] == [
        "1",
        "2",
        "3",
        "4",
        "5",
        "6",
        "8",
    ]


class Unread:
    """Data that may be sampled, but not trained on."""

    def __init__(self, batch):
        self.batch, self.passes = batch, 0

    def __iter__(self):
        self.passes += 1
        assert self.passes < 3, "training has begun"
        return iter([self.batch])


FLAT = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (FLAT, {"method": "aig"}, "no block to skip"),
        (FLAT, {"method": "blockdrop"}, "no block to skip"),
        (FLAT, {"method": "cascade", "macs": 0.1}, "no compressed copy"),
        (FLAT, {"method": "multi-exit"}, "no place for an exit"),
        (FLAT, {}, "no block to skip.*no place for an exit"),
        (FLAT, {"method": "fbs"}, "no channels to gate"),
        (FLAT, {"method": "pag"}, "no pixels to gate"),
        (FLAT, {"method": "dcn"}, "no layers to run on patches"),
        (FLAT, {"method": "se", "macs": None}, "no plain 2-D convolution"),
        (resnet()[:2], {"method": "multi-exit", "outputs": None}, "class scores"),
        (resnet(), {"method": "se"}, "skips nothing"),
        (resnet(), {"method": "aigg"}, "Closest: 'aig'"),
        (resnet(), {"method": "aig", "options": {"widht": 3}}, "Closest: 'width'"),
        (resnet(), {"options": {"width": 3}}, "Name it"),
        (resnet(), {"method": "cascade", "options": {"only": [3]}}, "out of range"),
        (resnet(), {"macs": None}, "exactly one budget"),
        (resnet(), {"macs": [0.5, 0.7]}, "one number"),
        (resnet(), {"macs": 0.001}, "cannot be met"),
        (resnet(), {"macs": None, "speedup": 900}, "cannot be met"),
        (resnet(), {"macs": None, "max_drop": 1}, "eval_data"),
        (resnet(), {"eval_data": [(images(), torch.full((16,), 7))]}, "Label 7"),
        (resnet(), {"steps": -1}, "steps"),
        (resnet(), {"steps": 0, "method": "aig"}, "has to be trained"),
        (resnet(), {"runtime": "compile"}, "eager"),
        (resnet(), {"train_on": "toaster"}, "no device"),
    ],
)
def test_bad_input_is_refused_before_training(model, options, message):
    options = {"macs": 0.8, "outputs": LOGITS, "runtime": clock} | options
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.make_adaptive(model, Unread(images(8)), **options)


def test_an_output_for_each_position_is_not_gated():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    with pytest.raises(thinner.ThinnerError, match="for each position"):
        thinner.make_adaptive(model, [torch.randn(8, 5, 8)], macs=0.8, method="aig")


def test_an_adaptive_model_is_not_changed_further():
    model = routed(resnet(), images(), "aig")
    for verb in (thinner.compress, thinner.make_adaptive):
        with pytest.raises(thinner.ThinnerError, match="is adaptive"):
            verb(model, [images()], macs=0.5)
    with pytest.raises(thinner.ThinnerError, match="is adaptive"):
        thinner.prune(model, images(), 0.5)


@pytest.mark.parametrize("change", [{"router": "eval"}, {"sizes": {"width": 2**20}}, {"sizes": {"depth": 1}}])
def test_a_changed_plan_is_refused(change, tmp_path):
    thinner.save(routed(resnet(), images(), "aig"), tmp_path / "out")
    manifest = json.loads((file := tmp_path / "out" / "plan.json").read_text())
    manifest["plan"]["edits"][-1] |= change
    file.write_text(json.dumps(manifest))
    with pytest.raises(thinner.ThinnerError, match=r"no router|times the original|depth"):
        thinner.load(tmp_path / "out", resnet())
