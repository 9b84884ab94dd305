"""Token merging: which encoders take it, what it respects, and what is left alone."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import thinner
from tests.backends.clocks import clock  # noqa: F401
from tests.backends.export.files import answers, opened
from thinner.core.nests import tensors_in
from thinner.core.outputs import relative_error, same_outputs
from thinner.graph.edits import plan_of
from thinner.nn.merging import Quota, Tokens

WIDTH, LENGTH = 32, 24


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.norm = style, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))
        self.mix = nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH) if style == "mixing" else None

    def forward(self, x, mask, turns):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.style == "rotary":
            q, k = (t * turns.cos() + t.roll(8, -1) * turns.sin() for t in (q, k))
        if self.style in ("eager", "counting"):
            scores = (q @ k.mT / 4).masked_fill(~mask, -1e9)
            steps = torch.arange(x.shape[1])
            y = (scores - (steps - steps[:, None]).abs() * (self.style == "counting")).softmax(-1) @ v
        elif self.style == "causal":
            y = F.scaled_dot_product_attention(
                q, k, v, mask & torch.ones(x.shape[1], x.shape[1]).tril().bool()
            )
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mix(x.mT).mT if self.mix else x)


class Encoder(nn.Module):
    """It knows few words and no positions, so that many of its tokens are the same."""

    def __init__(self, style="fused"):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(6, WIDTH), nn.Linear(WIDTH, 5)
        if style == "torch":
            layer = nn.TransformerEncoderLayer(WIDTH, 2, 256, batch_first=True)
            self.blocks = nn.TransformerEncoder(layer, 3)
        else:
            self.blocks = nn.ModuleList(Block(style) for _ in range(3))
        self.eval()

    def forward(self, input_ids, attention_mask):
        x, real = self.embed(input_ids), attention_mask.bool()
        if isinstance(self.blocks, nn.TransformerEncoder):
            x = self.blocks(x, src_key_padding_mask=~real)
        else:
            turns = torch.arange(x.shape[1])[:, None] * torch.linspace(0, 0.02, 16)
            for block in self.blocks:
                x = block(x, real[:, None, None], turns)
        return self.head(x) * real[..., None]


def texts(rows=16, length=LENGTH, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(length * 3 // 4, length + 1, (rows, 1), generator=generator).index_fill(
        0, torch.tensor(0), length
    )
    ids = torch.randint(1, 6, (rows, length), generator=generator)
    return {"input_ids": ids, "attention_mask": (torch.arange(length) < lengths).long()}


def merged(model, macs=0.6, data=None, **options):
    return thinner.compress(model, data or [texts()], macs=macs, **{"using": "tokens"} | options)


@given(st.integers(0, 99), st.integers(8, 30), st.integers(4, 8), st.booleans())
def test_a_merge_keeps_the_ends_and_the_sum_and_ignores_padding(seed, length, keep, guided):
    torch.manual_seed(seed)
    x, attention, quota = (
        torch.randn(1, length + 5, 4),
        torch.rand(1, length + 5),
        Quota(keep, 8, 2, 0, guided),
    )
    real = torch.arange(length + 5)[None] < length
    alone = Tokens.of(x[:, :length]).merged(quota, attention[:, :length])
    padded = Tokens.of(x, real).merged(quota, attention * real)
    assert alone.x.shape[1] == quota.of(length) and torch.equal(alone.x[:, :2], x[:, :2])
    assert torch.allclose(alone.restored().sum(1), x[:, :length].sum(1), atol=1e-4)
    assert torch.allclose(padded.restored()[:, :length], alone.restored(), atol=1e-5)


@pytest.mark.parametrize("style", ["fused", "eager", "rotary", "torch"])
def test_tokens_that_are_alike_merge_without_loss_at_any_length(style):
    result = merged(model := Encoder(style))
    assert 0.5 < result.report.after.macs / result.report.before.macs <= 0.6
    with torch.no_grad():
        for batch in (texts(seed=1), texts(3, 40), texts(1, 2)):
            assert relative_error(result.model(**batch), model(**batch)) < (
                2e-3 if style == "rotary" else 1e-6
            )


def test_a_sample_gets_the_same_answer_alone_and_padded():
    model = Encoder()
    model.embed = nn.Embedding(1000, WIDTH)
    batch = texts() | {"input_ids": torch.randint(1000, (16, LENGTH))}
    small = merged(model, 0.5, [batch]).model
    together = small(**batch)
    assert relative_error(together, model(**batch)) > 1e-3
    for row, length in enumerate(batch["attention_mask"].sum(1).tolist()):
        alone = small(**{name: x[row : row + 1, :length] for name, x in batch.items()})
        assert torch.allclose(alone[0], together[row, :length], atol=1e-4)


def test_it_is_a_default_and_mixes_with_other_ways(monkeypatch):
    monkeypatch.setattr("thinner.compression.cross_check._LARGE", torch.inf)  # a single way would win here
    report = merged(Encoder(), 0.15, using=None).report
    assert len({part.way for part in report.parts}) > 1 and any("tokens" in part.way for part in report.parts)
    assert report.after.macs <= 0.15 * report.before.macs and "the layers of blocks keep" in str(report.notes)


@pytest.mark.parametrize(
    ("style", "words"),
    [("causal", "is causal"), ("mixing", "mixes tokens"), ("counting", "counts their positions")],
)
def test_the_analysis_says_why_a_model_is_left_alone(style, words):
    assert any(words in note for note in thinner.analyze(Encoder(style), texts(1)).notes)
    with pytest.raises(thinner.ThinnerError, match=words):
        merged(Encoder(style))


def test_it_saves_loads_and_trains(tmp_path):
    result = merged(Encoder(), 0.2, using=None, steps=3)
    result.save(tmp_path / "small")
    batch = texts(3, 30)
    assert same_outputs(thinner.load(tmp_path / "small", Encoder())(**batch), result.model(**batch))


@pytest.mark.parametrize("suffix", [".onnx", pytest.param(".pt2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("style", ["fused", pytest.param("eager", marks=pytest.mark.slow)])
def test_it_exports_for_other_sizes(style, suffix, tmp_path):
    result = merged(Encoder(style))
    result.export(path := tmp_path / f"small{suffix}")
    for batch in (texts(3, 40), texts(1, 17), texts(2, 3)):
        assert answers(opened(path), result.model, *batch.values())


@pytest.mark.parametrize("runtime", [pytest.param("onnxruntime", marks=pytest.mark.slow), "openvino"])
def test_it_is_quantized(runtime, tmp_path, clock):  # noqa: F811
    pytest.importorskip(runtime)
    result = merged(Encoder(), precision="int8", runtime=runtime, data=[texts(64)])
    result.export(file := tmp_path / "model.onnx")
    assert b"TopK" in file.read_bytes()
    report = result.report
    assert report.precision == "int8" and report.agreement.r2 > 0.99 and not report.parts[0].after > 16


def configured(kind, **sizes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModel.from_config(config).eval()


SMALL = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 256}


@pytest.mark.parametrize("kind", ["bert", "mpnet", "modernbert"])
def test_encoders_of_transformers_return_every_hidden_state(kind):
    model = configured(kind, vocab_size=8, pad_token_id=0, **SMALL)
    small = merged(model, 0.7, outputs="last_hidden_state").model
    states = small(**texts(2), output_hidden_states=True).hidden_states
    assert [state.shape for state in states] == [(2, LENGTH, 32)] * 4


def test_class_and_register_tokens_are_never_merged():
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 24, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2, "reg_tokens": 2}
    small = merged(timm.models.VisionTransformer(**sizes).eval(), 0.7, [torch.randn(8, 3, 24, 24)]).model
    assert {quota.first for edit in plan_of(small).edits for quota in edit.quotas} == {3}


def test_a_merging_model_shrinks_further_only_in_other_ways():
    report = merged(merged(Encoder()).model, 0.7, using=None).report
    assert report.after.macs <= 0.7 * report.before.macs and "merges them already" in str(report.notes)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_tracing_is_refused():
    with pytest.raises(thinner.ThinnerError, match="merges tokens"):
        torch.jit.trace(merged(Encoder()).model, tuple(texts().values()))


def gradients(model, batch):
    torch.manual_seed(0)
    model.zero_grad()
    tensors_in(model.train()(**batch))[0][..., 0].sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_checkpoints_of_transformers_leave_the_gradients_as_they_are(reentrant):
    model = configured("bert", vocab_size=8, pad_token_id=0, **SMALL)
    small = merged(model, outputs="last_hidden_state").model
    want = gradients(small, texts())
    small.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert relative_error(gradients(small, texts()), want) < 1e-8


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_around_blocks_leave_the_gradients_as_they_are(reentrant):
    model = Encoder()
    for block in model.blocks:
        block.mlp.append(nn.Dropout(0.3).eval())
    small = merged(model).model
    want = gradients(small, texts())
    for block in small.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)
    assert relative_error(gradients(small, texts()), want) < 1e-8


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_hook_that_writes_to_a_blocks_output_is_heard(mode):
    small = merged(model := Encoder()).model
    for each in (small, model):
        each.blocks[1].register_forward_hook(lambda module, args, y: y.mul_(2))
    with mode():
        assert relative_error(small(**texts()), model(**texts())) < 1e-6


def test_gradients_pass_through_each_blocks_output():
    small, seen = merged(Encoder()).model, []
    small.blocks[1].register_forward_hook(lambda module, args, y: seen.append(y))
    assert torch.autograd.grad(small(**texts()).sum(), seen)[0].any()


@pytest.mark.slow
def test_it_is_compiled():
    small = merged(Encoder()).model
    compiled = torch.compile(small, backend="eager")
    for batch in (texts(), texts(3, 40)):
        assert same_outputs(compiled(**batch), small(**batch))
