"""Packing a language model: what is chosen, what is reported, and what is refused."""

import copy

import pytest
import torch

import thinner
from tests.compression.language.models import FAMILIES, TEXT, divergence, tiny, tokenizer_of, windows
from thinner.backends.language import LlamaCpp
from thinner.backends.language.families import matrix_of
from thinner.compression.language import lockstep
from thinner.compression.language.decoder import Decoder, WorkingBranch
from thinner.compression.language.stages import Stages
from thinner.core.digests import digest_weights
from thinner.core.errors import BudgetError, DataError
from thinner.nn.weight_formats import FORMATS

gguf = pytest.importorskip("gguf")


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr("thinner.backends.language.llama_cpp.find_spec", lambda name: None)


def packed(model, data=None, **options):
    options.setdefault("tokenizer", tokenizer_of())
    return thinner.compress(model, data or windows(), runtime="llama.cpp", **options)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_branches_alone_compute_the_model_also_when_rescaled(family):
    model, ids = tiny(family), windows()[0][0]
    decoder = Decoder(model)
    stream = decoder.embedded(decoder.matrix(decoder.family.table)[ids])
    for place in decoder.places:
        branch = WorkingBranch(decoder, place)
        feeder = branch.layers.get(place.branch.feeder, branch.writer)
        branch.rescale(torch.rand(64) + 0.5, torch.rand(len(feeder.weight)) + 0.5)
        stream = branch(stream)
    logits = decoder.logits(decoder.in_float(decoder.family.last_norm)(stream))
    assert torch.allclose(logits, model(ids[None]).logits[0], atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_beats_nearest_rounding_and_reports_what_the_model_does(family):
    model = tiny(family)
    nearest, digest, kind = copy.deepcopy(model), digest_weights(model), gguf.GGMLQuantizationType.Q4_0
    result = packed(model, precision="q4_0")
    for name in result.report.weight_types:
        weight = matrix_of(nearest.get_submodule(name)).detach()
        weight[:] = torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = divergence(model, result.model)
    assert ours < 0.75 * divergence(model, nearest) and set(result.report.weight_types.values()) == {"Q4_0"}
    assert result.report.agreement.damage == pytest.approx(ours, rel=0.25)
    assert digest_weights(model) == digest


def test_files_fill_their_budgets_and_more_bytes_do_less_damage(tmp_path):
    model, limits = tiny(layers=4, tie_word_embeddings=True), [120_000, 150_000, 190_000]
    results = packed(model, max_bytes=[120_000, "150kB", "0.19 MB"])
    for number, (result, limit) in enumerate(zip(results, limits, strict=True)):
        size = result.export(tmp_path / f"{number}.gguf").bytes
        assert 0.93 * limit < size <= limit and size == result.report.after.bytes and not result.report.parts
    damages = [divergence(model, result.model) for result in results]
    assert damages[0] > 1.3 * damages[1] > 1.7 * damages[2]


def test_the_matrix_that_matters_gets_the_bits():
    model = tiny(layers=3)
    for layer in model.model.layers[::2]:
        layer.mlp.down_proj.weight.data *= 0.02
    types = packed(model, max_bytes=130_000, using=[]).report.weight_types
    first, middle, last = (FORMATS[types[f"model.layers.{n}.mlp.down_proj"]].block_bytes for n in range(3))
    assert middle > first == last


def test_a_width_never_gets_a_type_that_it_rules_out():
    types = packed(tiny(intermediate_size=256), precision="Q3_K").report.weight_types
    assert {name for name, kind in types.items() if kind == "Q3_K"} == {n for n in types if "down_proj" in n}
    assert set(packed(tiny(width=48), precision="Q4_0").report.weight_types.values()) == {"F16", "Q4_0"}


def test_huge_channels_before_the_head_show_in_the_scores_and_steer_it_from_long_blocks():
    model = tiny("gpt2", width=256, layers=1)
    model.transformer.ln_f.bias.data[3], model.transformer.wte.weight.data[:, 3] = 300, 0
    long, chosen = packed(model, precision="Q6_K"), packed(model, max_bytes="900kB")
    assert long.report.agreement.damage > 10 * divergence(model, long.model)
    assert FORMATS[chosen.report.weight_types["transformer.wte"]].input_block != 256


def test_ignored_layers_keep_sixteen_bits():
    types = packed(tiny(), max_bytes=150_000, ignore="lm_head").report.weight_types
    assert types["lm_head"] == "F16" and types["model.embed_tokens"] != "F16"


def with_idle_parts():
    """Half of the hidden units, one group of heads and one block do nothing."""
    model = tiny(width=128, layers=4, tie_word_embeddings=True)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data[:, ::2] = layer.self_attn.o_proj.weight.data[:, :64] = 0
    for writer in (model.model.layers[2].mlp.down_proj, model.model.layers[2].self_attn.o_proj):
        writer.weight.data.zero_()
    return model


def test_idle_units_heads_and_blocks_are_cut_instead_of_bits_and_the_result_reloads(tmp_path):
    model = with_idle_parts()
    result = packed(model, max_bytes=260_000)
    assert {(part.way, part.after) for part in result.report.parts} == {
        ("channels", 128),
        ("channels", 1),
        ("block", 0),
    }
    assert divergence(model, result.model) < 0.2 * divergence(model, packed(model, precision="Q4_0").model)
    result.save(tmp_path / "small")
    loaded, ids = thinner.load(tmp_path / "small", model), windows()[0]
    assert torch.equal(loaded(ids).logits, result.model(ids).logits)
    assert (tmp_path / "small" / "model.gguf").stat().st_size == result.report.after.bytes


def test_the_least_size_that_a_refusal_names_can_be_met():
    with pytest.raises(BudgetError, match="the smallest file within reach takes") as refusal:
        packed(tiny(layers=4), max_bytes="1kB")
    least = int(str(refusal.value).split("takes ")[1].split(" ")[0].replace(",", ""))
    assert packed(tiny(layers=4), max_bytes=least).report.after.bytes <= least


def test_a_chat_model_needs_no_data_and_is_scored_on_prose_and_chat():
    result = thinner.compress(
        tiny(), runtime="llama.cpp", precision="Q8_0", tokenizer=tokenizer_of(chat=True)
    )
    report = result.report
    assert [each.kind for each in report.texts] == ["prose", "chat"] and len(report.answers) == 3
    assert all(each.divergence < 1e-3 and each.same_top > 90 for each in report.texts)
    assert "the speed was not measured" in report.verdict.lower() and "capital of France" in report.to_html()


def test_strings_and_padded_batches_are_read_alike():
    tokenizer, lines = tokenizer_of(), TEXT.splitlines() * 12
    rows = [torch.tensor(tokenizer(line)["input_ids"]) for line in lines]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
    first, second = (packed(tiny(), data, precision="Q4_0").model for data in (lines, [batch]))
    assert digest_weights(first) == digest_weights(second)


def test_an_interrupted_run_resumes_at_its_branch_and_ends_alike(monkeypatch, tmp_path):
    model, rounded, real = tiny(layers=3), [], lockstep.Lockstep._round_writer
    whole = packed(model, max_bytes=130_000)

    def counted(self, exact, ours):
        rounded.append(str(ours.place))
        if len(rounded) == 4:
            raise KeyboardInterrupt
        return real(self, exact, ours)

    monkeypatch.setattr(lockstep.Lockstep, "_round_writer", counted)
    with pytest.raises(KeyboardInterrupt):
        packed(model, max_bytes=130_000, checkpoint=tmp_path)
    monkeypatch.setattr("thinner.compression.language.study._study", None)
    resumed = packed(model, max_bytes=130_000, checkpoint=tmp_path)
    assert rounded[3:] == ["1.feed-forward", "1.feed-forward", "2.attention", "2.feed-forward"]
    assert digest_weights(resumed.model) == digest_weights(whole.model) and not any(tmp_path.iterdir())


def test_a_second_run_of_a_running_job_is_refused(tmp_path):
    first, second = Stages(tmp_path, "job"), Stages(tmp_path, "job")
    with first.working(), pytest.raises(thinner.ThinnerError, match="already running"), second.working():
        pass


def test_without_a_tokenizer_room_is_kept_for_the_one_that_export_gets(tmp_path):
    result = thinner.compress(tiny(), windows(), runtime="llama.cpp", max_bytes=110_000)
    with pytest.raises(thinner.ThinnerError, match="tokenizer="):
        result.export(tmp_path / "model.gguf")
    assert result.export(tmp_path / "model.gguf", tokenizer=tokenizer_of()).bytes <= 110_000
    with pytest.raises(FileExistsError):
        result.export(tmp_path / "model.gguf", tokenizer=tokenizer_of())


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (lambda: torch.nn.Linear(4, 4), {}, "causal language model"),
        (lambda: tiny(hidden_act="relu"), {}, "hidden_act='relu'"),
        (lambda: tiny(rope_parameters={"rope_type": "yarn", "factor": 2.0}), {}, "rope_type='yarn'"),
        (lambda: tiny(vocab_size=300), {}, "model's own tokenizer"),
        (tiny, {"steps": 10}, "takes no steps="),
        (tiny, {"macs": 0.5}, "takes no macs="),
        (tiny, {"using": "rank"}, "Leave 'rank' out"),
        (tiny, {"precision": "Q4_K_M"}, "Closest: 'Q4_K'"),
        (tiny, {"max_bytes": "1,5GB"}, "a size such as"),
        (tiny, {"max_bytes": None}, "There is no budget"),
        (tiny, {"max_bytes": None, "speedup": 2}, "llama-cpp-python"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_work(model, options, words, monkeypatch):
    monkeypatch.setattr("thinner.compression.language.texts.continued", None)
    with pytest.raises(thinner.ThinnerError, match=words):
        packed(model(), **{"max_bytes": "1MB"} | options)


def test_tokens_of_another_tokenizer_are_refused():
    with pytest.raises(DataError, match="own tokenizer"):
        packed(tiny(), [windows()[0] + 1000], max_bytes="1MB")


@pytest.mark.parametrize("lacking", ["disk", "memory"])
def test_too_little_room_is_refused(lacking, monkeypatch):
    if lacking == "disk":
        monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    else:
        monkeypatch.setattr("thinner.compression.language.limits.free_memory", lambda device: 1000)
    with pytest.raises(thinner.ThinnerError, match=f"of {lacking}"):
        packed(tiny(), max_bytes="1MB")


@pytest.mark.parametrize("is_large", [False, True])
def test_a_speed_is_met_with_the_least_damage_by_a_clock_that_counts_bytes(is_large, monkeypatch):
    opened, at_once = [], set()

    class Clock:
        def __init__(self, backend, model, mock):
            self.seconds = 1e-9 * (
                20_000 + sum(p.nbytes for p in model.parameters() if p.dtype == torch.uint8)
            )

        def __enter__(self):
            opened.append(self)
            at_once.add(len(opened))
            return lambda: self.seconds

        def __exit__(self, *error):
            opened.remove(self)

    if is_large:
        monkeypatch.setattr("thinner.compression.language.decoder._LARGE", 0)
    monkeypatch.setattr(LlamaCpp, "why_untimed", lambda self: "")
    monkeypatch.setattr(LlamaCpp, "version", "clock 1")
    monkeypatch.setattr(LlamaCpp, "decoding", lambda self, model, mock: Clock(self, model, mock))
    report = packed(tiny(layers=4), speedup=2.4).report
    assert 2.4 <= report.speedup.median < 2.6 and "Q8_0" in report.weight_types.values()
    assert max(at_once) == (1 if is_large else 2)
    assert any("timed apart" in note for note in report.notes) == is_large
    with pytest.raises(BudgetError, match="smallest model within reach decodes at"):
        packed(tiny(layers=4), speedup=20)
