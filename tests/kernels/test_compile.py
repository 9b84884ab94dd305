import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.nn.utils import prune

import thinner
from thinner import ThinnerError, compile_sparse
from thinner.backends import Backend
from thinner.core.digests import digest_weights
from thinner.core.outputs import same_outputs
from thinner.core.weights import named_tensors
from thinner.kernels.native import installer, ops, tuning
from thinner.nn.sparse import Compiled

pytestmark = pytest.mark.usefixtures("no_clock")


def programs(model):
    return {name: module.program for name, module in model.named_modules() if isinstance(module, Compiled)}


def kernels(model):
    return {row.name: row.kernel or row.why for row in model.sparse_report.layers}


@torch.no_grad()
def assert_same(fast, model, *args, **kwargs):
    assert same_outputs(fast(*args, **kwargs), model(*args, **kwargs))


def resnet():
    return timm.models.ResNet(
        timm.models.resnet.Bottleneck, (2, 1, 1, 1), channels=(4, 8, 8, 16), num_classes=7
    )


def mlp():
    return nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Dropout(), nn.Linear(40, 9))


def test_a_resnets_stages_become_programs_that_take_any_size(thin):
    model = thin(resnet())
    before = digest_weights(model)
    fast = compile_sparse(model, torch.randn(1, 3, 32, 32))
    found = programs(fast)
    assert set(found) == {"conv1", "maxpool", "layer1", "layer2", "layer3", "layer4", "fc"}
    assert [program.layout for program in found.values()] == ["kept"] * 5 + ["plain"] * 2
    steps = found["layer1"].steps
    assert [
        (step.residual is not None, step.activation) for step in steps if step.layer.endswith("conv3")
    ] == [(True, "relu")] * 2
    assert len(steps) == 7 and fast.sparse_report.error < 1e-5 and digest_weights(model) == before
    for x in (
        torch.randn(3, 3, 45, 71),
        torch.randn(2, 40, 40, 3).permute(0, 3, 1, 2),
        torch.randn(0, 3, 32, 32),
    ):
        assert_same(fast, model, x)


def _image(side=32):
    return (torch.randn(2, 3, side, side),), {}


def _tokens(length):
    ids = torch.randint(1, 50, (2, length))
    return (), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


TEXT = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
ZOO = {
    "mobilenet": lambda: torchvision.models.mobilenet_v3_small(width_mult=0.25, num_classes=5).features[:5],
    "densenet": lambda: torchvision.models.DenseNet(4, (1, 2), 8, num_classes=5),
    "convnext": lambda: timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), ls_init_value=1.0),
    "vit": lambda: timm.models.VisionTransformer(
        32, 8, embed_dim=32, depth=1, num_heads=2, dynamic_img_size=True
    ),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**TEXT)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT)),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)),
    "t5": lambda: transformers.T5EncoderModel(transformers.T5Config(**TEXT, d_ff=48, d_kv=8)),
}


@pytest.mark.parametrize("name", ZOO)
def test_other_peoples_models_compile_whole(thin, name):
    model = thin(ZOO[name]())
    small, large = (_tokens(5), _tokens(37)) if hasattr(model, "config") else (_image(), _image(64))
    fast = compile_sparse(model, thinner.Batch(*small))
    assert all(row.kernel for row in fast.sparse_report.layers), fast.sparse_report
    assert_same(fast, model, *large[0], **large[1])
    if name == "llama":
        generated = [each.generate(**small[1], max_new_tokens=3, do_sample=False) for each in (fast, model)]
        assert torch.equal(*generated)


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.run = nn.Conv2d(6, 6, 3, padding=1), nn.Conv2d(6, 6, 1), run

    def forward(self, x):
        return self.run(self, x)


class Around(nn.Module):
    def __init__(self, block, run=lambda self, x: self.block(x)):
        super().__init__()
        self.block, self.run = block, run

    def forward(self, x):
        return self.run(self, x)


def _keeps(self, x):
    self.kept = self.a(x)
    return self.b(self.kept)


@pytest.mark.parametrize(
    ("model", "compiled"),
    [
        (Around(Block(lambda m, x: F.relu(m.b(y := m.a(x).relu()) + y) + y)), ["block"]),
        (Around(Block(lambda m, x: m.b(F.silu(x)) + (y := m.a(x)) + y.relu())), ["block"]),
        (Around(Block(lambda m, x: m.a(m.a(x)) + m.b(x + x))), ["block"]),
        (Around(Block(lambda m, x: F.conv2d(x, m.a.weight * (m.a.weight > 0), padding="same"))), ["block"]),
        (
            Around(Block(lambda m, x: m.b(m.a(x).relu() if x.shape[-1] < 20 else m.a(x)))),
            ["block.a", "block.b"],
        ),
        (
            Around(Block(lambda m, x: m.b(m.a(x.relu_()))), lambda m, x: m.block(x := x + 0) + x),
            ["block.a", "block.b"],
        ),
        (Around(Block(_keeps), lambda m, x: m.block(x) * m.block.kept), ["block.a", "block.b"]),
        (
            Around(Block(lambda m, x: m.b(m.a(x))), lambda m, x: m.block(x) * m.block.a.weight.sum()),
            ["block.b"],
        ),
        (Around(Block(lambda m, x: m.b(m.a(x))), lambda m, x: m.block(x).view(len(x), -1)), ["block"]),
    ],
)
def test_only_code_that_a_program_does_in_full_is_replaced(thin, model, compiled):
    fast = compile_sparse(thin(model), torch.randn(1, 6, 5, 5))
    assert list(programs(fast)) == compiled
    assert_same(fast, model, torch.randn(2, 6, 7, 23))


def test_bare_layers_and_torchs_masks_compile(thin):
    for layer in nn.Linear(9, 9), nn.Conv2d(9, 4, 3, padding=2, padding_mode="reflect"):
        prune.l1_unstructured(layer, "weight", 0.8)
        fast = compile_sparse(layer, torch.randn(1, 9, 9, 9))
        assert kernels(fast) == {"model": "sparse-conv"} and hasattr(layer, "weight_mask")
        assert_same(fast, layer, torch.randn(9, 5, 9))
        with pytest.raises(RuntimeError):
            fast(torch.randn(1, 8, 8, 8))


def test_what_the_kernels_do_not_cover_stays_and_is_named(thin):
    model = thin(
        nn.Sequential(
            nn.Conv1d(5, 5, 1), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 8)
        )
    )
    fast = compile_sparse(model, x := torch.randn(2, 5, 16))
    assert "no 2-d convolution" in kernels(fast)["0"] and kernels(fast)["2"] == "sparse-conv"
    assert "other code needs" in kernels(fast)["1.linear1"]
    assert_same(fast, model, x)


@pytest.mark.parametrize(
    ("sparse", "dtype", "why"), [(False, torch.float32, "no zeros"), (True, torch.float64, "float64")]
)
def test_a_model_that_cannot_gain_comes_back_with_the_reason(thin, sparse, dtype, why):
    model = (thin(mlp()) if sparse else mlp()).to(dtype)
    fast = compile_sparse(model, torch.randn(3, 24, dtype=dtype))
    assert (
        fast is not model
        and digest_weights(fast) == digest_weights(model)
        and why in fast.sparse_report.notes[0]
    )


@pytest.mark.parametrize("slow", ["module", "model"])
def test_what_would_be_slower_is_left_as_it_was(thin, monkeypatch, slow):
    if slow == "module":
        monkeypatch.setattr(installer, "quickest", lambda *_: [1.0, 2.0])
    else:
        monkeypatch.setattr(Backend, "_time", lambda self, model, *_: 1 if programs(model) else 0.9)
    fast = compile_sparse(model := thin(mlp()), torch.randn(3, 24))
    assert digest_weights(fast) == digest_weights(model) and not any(
        row.kernel for row in fast.sparse_report.layers
    )
    assert slow == "module" or "0.90x" in fast.sparse_report.notes[0]


@pytest.mark.parametrize(("change", "middle"), [(0.1, "dense"), (1.0, "sparse-conv")])
def test_a_dense_kernel_must_pay_for_the_changes_of_layout(thin, monkeypatch, change, middle):
    def time(self, layer, shape):
        return tuning.StepTiming(
            tuning.Choice(), 2, tuning.Choice(kernel="dense"), 1 if layer.step.layer == "1" else 9
        )

    monkeypatch.setattr(tuning.Tuner, "time", time)
    monkeypatch.setattr(tuning.Tuner, "_change", lambda *_: change)
    model = thin(nn.Sequential(*(nn.Conv2d(5, 5, 3) for _ in range(3))))
    fast = compile_sparse(model, x := torch.randn(2, 5, 9, 9))
    assert list(kernels(fast).values()) == ["sparse-conv", middle, "sparse-conv"]
    assert_same(fast, model, x)


@pytest.mark.parametrize("options", [{"method": "winograd"}, {"method": "dsc", "run": 4, "bits": 8}, {}])
def test_it_reloads_where_vectors_are_narrower(thin, tmp_path, monkeypatch, options):
    model, x = thin(resnet(), 0.6), torch.randn(2, 3, 32, 32)
    fast = compile_sparse(model, x, **options)
    assert kernels(fast)["layer1.0.conv2"].startswith(options.get("method", "sparse-conv"))
    with torch.no_grad():
        want = fast(x)
        error = float((want - model(x)).norm() / model(x).norm())
    assert (error > 1e-3) == (fast.sparse_report.error > 1e-3) == ("bits" in options)
    assert fast.sparse_report.error >= 0.99 * error
    thinner.save(fast, tmp_path / "out")
    monkeypatch.setenv("THINNER_VECTOR_BITS", "128")
    for again in thinner.load(tmp_path / "out", resnet()), pickle.loads(pickle.dumps(fast)):
        assert same_outputs(again(x).detach(), want)


def test_a_saved_program_that_does_not_fit_its_weights_is_refused(thin, tmp_path):
    fast = compile_sparse(thin(mlp()), x := torch.randn(3, 24))
    thinner.save(fast, tmp_path / "out")
    manifest = json.loads((file := tmp_path / "out" / "plan.json").read_text())
    manifest["plan"]["edits"][0]["program"]["steps"][0]["source"] = 2
    file.write_text(json.dumps(manifest))
    with pytest.raises(ThinnerError, match="comes after it"):
        thinner.load(tmp_path / "out", mlp())
    fast.mask.fill_(255)
    with pytest.raises(ThinnerError, match="damaged"):
        fast(x)


def test_from_four_fifths_of_zeros_on_the_weights_take_less_memory(thin):
    model = thin(nn.Sequential(nn.Conv2d(64, 128, 3), nn.Conv2d(128, 256, 1)))
    fast = compile_sparse(model, torch.randn(1, 64, 9, 9))
    packs = [pack for kernel in ops._engines[fast.mask][1].kernels for pack in kernel.matrix.packs.values()]
    held = sum(
        array.nbytes for array in [*named_tensors(fast).values(), *(a for pack in packs for a in pack)]
    )
    assert held < 0.65 * sum(parameter.nbytes for parameter in model.parameters())


def test_gradients_and_training_are_clear_errors(thin):
    fast = compile_sparse(thin(Around(mlp())), x := torch.randn(3, 24))
    with pytest.raises(ThinnerError, match="no gradients"):
        fast(x).relu_().sum().backward()
    with pytest.raises(ThinnerError, match="only does inference"):
        fast.train()(x)


def test_it_follows_new_weights_dtypes_threads_and_tracers(thin):
    model, x = thin(mlp()), torch.randn(5, 24)
    fast = compile_sparse(model, x)
    with torch.inference_mode():
        assert_same(fast, model, x.clone())
    assert_same(copy.deepcopy(fast).double(), copy.deepcopy(model).double(), x.double())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda rows: assert_same(fast, model, torch.randn(rows, 24)), range(1, 40)))
    exported = torch.export.export(fast, (x,))
    assert "thinner.run_program" in str(exported.graph)
    assert_same(exported.module(), model, x)
    fast.load_state_dict(fast.state_dict() | {"values": 0 * fast.values})
    assert torch.equal(fast(x)[0], model[3].bias)


@pytest.mark.parametrize("options", [{"method": "winogard"}, {"run": 3}, {"bits": 4}, {"threshold": 2}])
def test_bad_options_are_refused(options):
    with pytest.raises(ThinnerError, match=next(iter(options))):
        compile_sparse(mlp(), torch.randn(1, 24), **options)
