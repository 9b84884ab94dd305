"""Real architectures, made tiny, and the ways in which users hold their models."""

import pytest
import timm
import torch
import torchvision
import transformers
from timm.layers import ScaledStdConv2d
from timm.layers.grn import GlobalResponseNorm
from torch import nn

import thinner
from benchmarks.architectures import call, read_list
from benchmarks.trial import ENOUGH, cut, faults, removed
from tests.graph.nets import CheckedCut, Net, conv, cut_unevenly, graph_of
from thinner.graph.edits import freeze_unsafe, plan_of
from thinner.graph.saving.store import load, save

LISTED = read_list("zoo") | read_list("sweep")
X = torch.randn(2, 6)


@pytest.mark.parametrize(
    "name",
    ["GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration", "WhisperForConditionalGeneration"],
)
def test_generators_cut_unevenly_decode_pad_and_train(name, tmp_path):
    architecture = LISTED[name]
    model = architecture.build()
    model.config.use_cache = True
    graph = graph_of(model, architecture.inputs())
    heads = [group for group in graph.free if group.width <= 8]
    small = cut_unevenly(graph)
    assert len(heads) >= 2
    assert not any(group.frozen for group in heads)
    checks, found = faults(architecture, model, small)
    assert {"padded batch", "generate", "training"} <= set(checks)
    assert not found
    save(small, tmp_path / "small")
    inputs = architecture.inputs(2)
    assert torch.equal(call(load(tmp_path / "small", model), inputs).logits, call(small, inputs).logits)


@pytest.mark.parametrize(
    "name",
    [
        "BertForSequenceClassification",  # positions sliced to the length
        "BeitForImageClassification",  # indices from a cache
        "SegformerForSemanticSegmentation",  # hooks installed on the first call
        "MixtralForCausalLM",
        "MambaForCausalLM",
        "BloomForCausalLM",
        "WavLMForSequenceClassification",
        "lcnet_050",
        "starnet_s050",
    ],
)
def test_a_sample_of_the_sweep(name):
    model, small, row = cut(LISTED[name])
    checks, found = faults(LISTED[name], model, small)
    assert row["removed"] >= ENOUGH
    assert len(checks) >= 3
    assert not found


def test_keys_shared_by_all_heads_survive_padding():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=1,
        intermediate_size=40,
    )
    ids = torch.randint(50, (2, 9))
    padded = {"input_ids": ids, "attention_mask": (torch.arange(9) < torch.tensor([[9], [4]])).long()}
    checked = CheckedCut(transformers.LlamaForCausalLM(config).eval(), {"input_ids": ids[:1]}, padded)
    attention = checked.small.model.layers[0].self_attn
    assert attention.num_key_value_groups == attention.q_proj.out_features // 8 < 4


def test_auxiliary_heads_train():
    model = torchvision.models.googlenet(num_classes=5, init_weights=False).eval()
    small = thinner.prune(model, torch.randn(1, 3, 32, 32), 0.3)
    assert small.aux1.conv.conv.in_channels < model.aux1.conv.conv.in_channels
    sum(logits.sum() for logits in small.train()(torch.randn(2, 3, 48, 48))).backward()
    assert all(p.grad is not None for p in small.parameters())


def test_swins_scale_follows_its_width():
    model = torchvision.models.SwinTransformer([2, 2], 16, [2], [4], [2, 2], num_classes=3).eval()
    checked = CheckedCut(model, torch.randn(1, 3, 8, 8), torch.randn(2, 3, 12, 12))
    assert "follows a width" in checked.reasons
    assert "features.1.0.mlp.0" in checked.shrunk


def test_a_cache_filled_by_an_earlier_call_hides_no_parameter():
    model = timm.create_model("levit_128s", img_size=64, depth=(1, 1, 1), num_classes=3).eval()
    example = torch.randn(1, 3, 64, 64)
    model(example)
    small = thinner.prune(model, example, 0.3)
    before, after = (m.stages[0].blocks[0].attn.attention_biases for m in (model, small))
    assert len(after) < len(before)
    assert small(example).shape == small.train()(torch.randn(2, 3, 64, 64))[:1].shape


@pytest.mark.parametrize(
    "build",
    [
        lambda n: nn.Sequential(conv(3, n), ScaledStdConv2d(n, 4, 3, gamma=n**0.5)),
        lambda n: nn.Sequential(conv(3, n), GlobalResponseNorm(n, channels_last=False), conv(n, 4)),
    ],
    ids=["NFNet's standardised weights", "ConvNeXt V2's response norm"],
)
def test_a_norm_written_by_hand_equals_one_built_at_the_smaller_width(build):
    model, native, x = build(10), build(7), torch.randn(2, 3, 6, 6)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    small = thinner.prune(model, x, 0.3)
    native.load_state_dict(small.state_dict())
    torch.testing.assert_close(small(x), native(x))
    assert [group.exact for group in graph_of(model, x).free] == [False]


def tied():
    model = nn.Sequential(nn.Embedding(20, 12), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 20, bias=False))
    model[3].weight = model[0].weight
    return model


def test_tied_weights_stay_tied(tmp_path):
    small = CheckedCut(tied(), torch.randint(20, (2, 5))).small
    save(small, tmp_path / "tied")
    for model in (small, load(tmp_path / "tied", tied())):
        assert model[3].weight is model[0].weight
        assert model[3].in_features == model[0].embedding_dim < 12


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.ReLU(), nn.Linear(10, 10), nn.Linear(10, 2))


def test_frozen_parameters_are_cut_and_stay_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    small = thinner.prune(model, X, 0.3)
    assert small[0].weight.shape == (7, 6)
    assert [p.requires_grad for p in small.parameters()] == [p.requires_grad for p in model.parameters()]


def test_the_callers_autocast_does_no_harm():
    with torch.autocast("cpu"):
        assert thinner.prune(mlp(), X, 0.3)[3].weight.shape == (7, 7)
    assert torch.is_autocast_cache_enabled()


def test_recording_in_train_mode_moves_no_statistic():
    model = mlp().train()
    small = thinner.prune(model, X, 0.3)
    for norm in (model[1], small[1]):
        assert norm.training
        assert not norm.running_mean.any()
        assert norm.num_batches_tracked == 0


def test_a_buffer_that_is_no_state_is_cut_again_on_loading(tmp_path):
    def build():
        model = Net(lambda m, x: m.b(m.a(x) * m.scale), a=nn.Linear(6, 10), b=nn.Linear(10, 2))
        model.register_buffer("scale", torch.arange(10.0), persistent=False)
        return model

    small = thinner.prune(build(), X, 0.3)
    save(small, tmp_path / "small")
    assert len(small.scale) == 7
    assert torch.equal(load(tmp_path / "small", build())(X), small(X))


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        (nn.DataParallel, "module."),
        (nn.parallel.DistributedDataParallel, "module."),
        (torch.compile, "_orig_mod."),
    ],
)
def test_wrappers_give_the_same_plan(wrap, prefix):
    small = thinner.prune(wrap(mlp()), X, 0.3, ignore=f"{prefix}4")
    assert type(small) is nn.Sequential
    assert small[3].weight.shape == (10, 7)
    assert plan_of(small) == plan_of(thinner.prune(mlp(), X, 0.3, ignore="4"))


def test_a_decoder_on_the_meta_device_is_analysed():
    architecture = LISTED["LlamaForCausalLM"]
    with torch.device("meta"):
        model = architecture.build()
    graphs = [graph_of(m, architecture.inputs()) for m in (model, architecture.build())]
    freeze_unsafe(graphs[0])
    meta, real = ([(group.name, group.width) for group in graph.free] for graph in graphs)
    assert meta == real
    assert removed(cut_unevenly(graphs[0]), model) > ENOUGH
