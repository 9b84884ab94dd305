"""Models whose outputs or code are easy to misread."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import thinner
from tests.compression.models import digits, mlp, noise, trained, unlabelled
from thinner.core.batches import Batch
from thinner.core.linalg import definite
from thinner.core.outputs import Outputs


class Wrapped(nn.Module):
    """`code(x, *parts)` as a model."""

    def __init__(self, code, *parts):
        super().__init__()
        self.code, self.parts = code, nn.ModuleList(parts)

    def forward(self, x):
        return self.code(x, *self.parts)


@pytest.mark.parametrize(
    "pack", [lambda y: {"aux_logits": y.flip(1), "logits": y}, lambda y: (y.repeat(1, 2).sin(), y)]
)
def test_the_metric_finds_the_class_scores(pack):
    train, test = digits()
    model = Wrapped(lambda x, net: pack(net(x)), trained())
    report = thinner.compress(model, train[:4], macs=0.7, eval_data=test).report
    assert report.metric.before.value == thinner.evaluate(trained(), test).value


def test_an_embedding_has_no_top1():
    model, (train, test) = trained(), digits()
    model.head = nn.Identity()
    assert thinner.compress(model, train[:4], macs=0.7).report.metric is None
    with pytest.raises(thinner.ThinnerError, match="seems not to be class scores"):
        thinner.compress(model, train[:4], max_drop=1, eval_data=test)


def test_dense_scores_have_their_classes_first():
    (scores,) = noise(4, 8, 8, 8, batches=1)
    assert thinner.evaluate(nn.Identity(), [(scores, scores.argmax(1))]).value == 100


def test_a_decoders_output_follows_its_own_padding():
    source, labels = torch.tensor([[1, 0, 0]]), torch.tensor([[4, 2, -100]])
    batch, output = Batch((), {"attention_mask": source, "labels": labels}), {"logits": torch.ones(1, 3, 5)}
    assert len(Outputs.infer(output, batch).select(output, batch)["logits"]) == 2


def under_no_grad(x, body, head):
    with torch.no_grad():
        x = body(x)
    return head(x)


@pytest.mark.parametrize("code", [lambda x, body, head: head(body(x).detach()), under_no_grad])
def test_a_frozen_backbone_still_matters(code):
    def damage(code):
        model = Wrapped(code, mlp(16, 48, 48), mlp(48, 5))
        return thinner.compress(model, noise(64, 16), macs=0.5).report.agreement.damage

    assert damage(code) == pytest.approx(damage(lambda x, body, head: head(body(x))))


def test_in_place_code_gives_the_same_model():
    def in_place(x, stem, block):
        x = stem(x).sigmoid_().mul_(2)
        x += block(x)
        return x

    def plain(x, stem, block):
        x = stem(x).sigmoid() * 2
        return x + block(x)

    data = noise(64, 8)
    a, b = (
        thinner.compress(Wrapped(c, mlp(8, 24), mlp(24, 48, 24)), data, macs=0.5) for c in (in_place, plain)
    )
    assert torch.allclose(a.model(data[0]), b.model(data[0]), atol=1e-4)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_is_explained():
    model = Wrapped(lambda x, a, b: checkpoint(b, a(x), use_reentrant=True), mlp(8, 32), mlp(32, 32, 4))
    with pytest.raises(thinner.ThinnerError, match="gradient checkpointing"):
        thinner.compress(model, noise(16, 8), macs=0.6)


def test_rows_that_a_threshold_picks_are_compared_with_the_originals():
    model = Wrapped(lambda x, a, b: (y := b(a(x)))[y[:, 0] > y[:, 0].median()], mlp(8, 32), mlp(32, 32, 4))
    assert thinner.compress(model, noise(16, 8), macs=0.6).report.agreement.cosine > 0.99


def test_logits_that_are_masked_out():
    model = Wrapped(lambda x, net: net(x).masked_fill(torch.arange(10) == 3, -torch.inf), trained())
    assert thinner.compress(model, unlabelled(), macs=0.6).report.agreement.top1 > 90


def test_a_fixed_batch_size_and_a_numpy_seed():
    model = Wrapped(lambda x, net: net(x.view(8, 16)), mlp(16, 48, 5))
    loader = DataLoader(noise(43, 16)[0], 8, drop_last=True)
    assert thinner.compress(model, loader, macs=0.5, seed=np.int64(1)).report.parts


def test_a_forward_that_takes_the_mapping():
    model = Wrapped(lambda batch, net: net(batch["features"]), mlp(16, 48, 5))
    assert thinner.compress(model, [{"features": x} for x in noise(32, 16)], macs=0.5).report.parts


@pytest.mark.parametrize("share", [0.3, 0.5, 0.7])
def test_coarse_options_still_land_close(share):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 1)
    )
    report = thinner.compress(model, noise(16, 3, 8, 8), macs=share).report
    assert share - 0.02 <= report.after.macs / report.before.macs <= share


def test_each_modules_mode_is_saved(tmp_path):
    model = trained().train()
    model.blocks[0].bn1.eval()
    thinner.save(model, tmp_path / "out")
    loaded = thinner.load(tmp_path / "out", trained())
    assert [m.training for m in loaded.modules()] == [m.training for m in model.modules()]


def test_covariances_past_the_free_memory_are_foreseen(monkeypatch):
    monkeypatch.setattr("thinner.calibration.statistics.free_memory", lambda device: 100_000)
    with pytest.raises(thinner.ThinnerError, match=r"needs about .* 100.0 kB is free.*ignore="):
        thinner.compress(mlp(16, 200, 4), noise(8, 16), macs=0.5)


def test_a_covariance_that_rounding_made_indefinite_is_mended():
    matrix = torch.eye(4) - 0.26
    assert torch.linalg.cholesky_ex(matrix).info and not torch.linalg.cholesky_ex(definite(matrix)).info
    assert torch.equal(definite(torch.eye(4)), torch.eye(4))
