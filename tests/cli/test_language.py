"""A language model from its folder to a file for llama.cpp."""

from pathlib import Path

import pytest
import torch

from tests.compression.language.models import TEXT, tiny, tokenizer_of

pytest.importorskip("gguf")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr("thinner.backends.language.llama_cpp.find_spec", lambda name: None)
    for part in (tiny(tie_word_embeddings=True).to(torch.bfloat16), tokenizer_of(chat=True)):
        part.save_pretrained(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(TEXT * 30, encoding="utf-8")


@pytest.mark.usefixtures("model")
def test_the_folder_holds_the_file_scores_and_repeats(thinner):
    run = thinner("compress hf:tiny --data text.txt --runtime llama.cpp --max-bytes 90kB --out small")
    assert run.status == 0 and "llama-cli -m small/model.gguf" in run.out, run.err
    assert 80_000 < Path("small/model.gguf").stat().st_size <= 90_000
    before, after = (thinner(f"eval {m} --data text.txt --json").json["value"] for m in ("hf:tiny", "small"))
    assert after == pytest.approx(before, rel=0.05)
    assert "already holds its served file" in thinner("export small --out other.gguf").err
    assert thinner("run small --out again").status == 0
    assert next(Path("again").rglob("model.gguf")).read_bytes() == Path("small/model.gguf").read_bytes()


@pytest.mark.usefixtures("model")
def test_several_sizes_without_data(thinner):
    reports = thinner("compress hf:tiny --runtime llama.cpp --max-bytes 80kB,100kB --out small --json").json
    assert [report["folder"] for report in reports] == ["small/max_bytes-80kB", "small/max_bytes-100kB"]


@pytest.mark.usefixtures("model")
def test_other_runtimes_still_need_data(thinner):
    run = thinner("compress hf:tiny --max-bytes 90kB")
    assert run.status == 1 and "There is no data" in run.err and "--data" in run.err
