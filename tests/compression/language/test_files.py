"""The served files, as the libraries that read them see them. llama.cpp's own tests skip without it."""

import copy
import inspect

import pytest
import torch

import thinner
from tests.compression.language.models import FAMILIES, HARD, TEXT, TOKENS, tiny, tokenizer_of, windows
from tests.compression.language.test_job import packed, untimed, with_idle_parts  # noqa: F401
from thinner.core.errors import DataError

gguf, tokenizers = pytest.importorskip("gguf"), pytest.importorskip("tokenizers")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}


def in_llama_cpp(file, **options):
    return pytest.importorskip("llama_cpp").Llama(str(file), n_ctx=128, n_threads=1, verbose=False, **options)


def test_the_file_holds_exactly_the_values_that_were_scored(tmp_path):
    model = tiny("qwen2", intermediate_size=256)
    result = packed(model, max_bytes=135_000, tokenizer=tokenizer_of("qwen2", chat=True))
    result.export(tmp_path / "model.gguf")
    reader, names = (
        gguf.GGUFReader(tmp_path / "model.gguf"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2),
    )
    tensors = {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors
    }
    for name, values in result.model.named_parameters():
        layer, _, kind = name.rpartition(".")
        ours = result.model.get_submodule(layer).format.decode(values) if kind == "blocks" else values
        assert torch.equal(tensors.pop(f"{names[layer]}.{kind.replace('blocks', 'weight')}"), ours)
    assert not tensors and len(set(result.report.weight_types.values())) > 2
    assert reader.fields["tokenizer.chat_template"].contents() == result.tokenizer.chat_template


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_transformers_reads_the_file_as_the_same_model(family, tmp_path):
    import transformers

    result, ids = packed(tiny(family, tie_word_embeddings=True), precision="Q5_0"), windows()[0]
    result.export(tmp_path / "model.gguf")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf")
    assert torch.allclose(loaded(ids).logits, result.model(ids).logits, atol=1e-3)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        *((lambda family=family: tiny(family, width=128), {"precision": "Q8_0"}) for family in FAMILIES),
        (lambda: tiny(width=128, rope_parameters=LLAMA3, attention_bias=True), {"precision": "Q8_0"}),
        (lambda: tiny("qwen3", width=256, head_dim=32), {"precision": "Q2_K"}),
        (with_idle_parts, {"max_bytes": 260_000}),
    ],
)
def test_llama_cpp_computes_the_results_logits(build, options, tmp_path):
    pytest.importorskip("llama_cpp")
    result, ids = packed(build(), **options), windows()[0][:1]
    result.export(tmp_path / "model.gguf")
    served = in_llama_cpp(tmp_path / "model.gguf", logits_all=True)
    served.eval(ids[0].tolist())
    want = result.model(ids).logits[0]
    assert (torch.tensor(served.scores[: ids.shape[1]]) - want).norm() < 0.08 * want.norm()


@pytest.mark.parametrize("style", ["gpt-2", "qwen2", "pieces"])
def test_llama_cpp_gives_the_tokenizers_ids_on_hard_text(style, tmp_path):
    pytest.importorskip("llama_cpp")
    tokenizer = tokenizer_of(style)
    packed(tiny(), precision="Q8_0", tokenizer=tokenizer).export(tmp_path / "model.gguf")
    served = in_llama_cpp(tmp_path / "model.gguf")
    for text in (TEXT, *HARD):
        assert served.tokenize(text.encode()) == tokenizer(text)["input_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_llama_cpp_gives_a_published_tokenizers_ids(name, tmp_path):
    pytest.importorskip("llama_cpp")
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    model = tiny(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id)
    packed(model, precision="Q8_0", tokenizer=tokenizer).export(tmp_path / "model.gguf")
    served = in_llama_cpp(tmp_path / "model.gguf")
    for text in (TEXT, *HARD, " cafe\u0301", f"one{tokenizer.eos_token}two", inspect.getsource(inspect)):
        assert served.tokenize(text.encode(), special=True) == tokenizer(text, verbose=False)["input_ids"]


def test_the_two_differences_from_a_tokenizer_that_the_manual_names(tmp_path):
    pytest.importorskip("llama_cpp")
    for style, text, read_as in (("qwen2", "cafe\u0301", "café"), ("pieces", " the", "the")):
        tokenizer = copy.deepcopy(tokenizer_of(style))
        if style == "qwen2":
            tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
        packed(tiny(), precision="Q8_0", tokenizer=tokenizer).export(file := tmp_path / f"{style}.gguf")
        tokenize = in_llama_cpp(file).tokenize
        assert tokenize(text.encode()) != tokenizer(text)["input_ids"] == tokenize(read_as.encode())


@pytest.mark.parametrize("style", ["gpt-2", "pieces"])
def test_a_cut_vocabulary_spells_the_users_text_as_before_and_any_other_somehow(style, tmp_path, monkeypatch):
    monkeypatch.setattr("thinner.compression.language.texts._FEWEST_TOKENS", 64)
    tokenizer, line = tokenizer_of(style), TEXT.splitlines()[0]
    result = packed(tiny(), [line] * 60, precision="Q8_0", using="vocabulary", tokenizer=tokenizer)
    kept, ids = result.model.lm_head.tokens.tolist(), tokenizer(line)["input_ids"]
    assert len(kept) < TOKENS - 60 and result.model(torch.tensor([ids])).logits.shape[-1] == TOKENS
    with pytest.raises(DataError, match="cut from the vocabulary"):
        result.model(torch.tensor([tokenizer(TEXT)["input_ids"]]))
    result.export(tmp_path / "model.gguf")
    served = in_llama_cpp(tmp_path / "model.gguf")
    assert [kept[id] for id in served.tokenize(line.encode())] == ids
    for text in (TEXT, *HARD):
        assert served.detokenize(served.tokenize(text.encode())).decode().removeprefix(" ") == text


def test_a_tokenizer_that_llama_cpp_lacks_is_refused():
    tokenizer = copy.deepcopy(tokenizer_of())
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    with pytest.raises(thinner.ThinnerError, match="splits text by a rule of its own"):
        packed(tiny(), max_bytes="1MB", tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("family", "options", "types"),
    [("llama", {"precision": "int4"}, {"int4"}), ("qwen2", {"max_bytes": 500_000}, {"int4", "int8"})],
)
def test_transformers_loads_a_compressed_tensors_checkpoint(family, options, types, tmp_path):
    pytest.importorskip("compressed_tensors")
    import transformers

    model, ids = tiny(family, width=128, tie_word_embeddings=family == "llama"), windows()[0]
    result = thinner.compress(
        model, windows(), runtime="compressed-tensors", tokenizer=tokenizer_of(), **options
    )
    size, found = result.export(tmp_path / "served").bytes, result.report.weight_types
    assert {kind.partition("-")[0] for kind in found.values()} == {"BF16", *types}
    assert size <= result.report.after.bytes <= options.get("max_bytes", 10**6)
    assert len({found[f"model.layers.0.self_attn.{each}_proj"] for each in "qkv"}) == 1
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "served", dtype=torch.float32)
    want = result.model(ids).logits
    assert (loaded(ids).logits - want).norm() < 0.02 * want.norm()
