from dataclasses import replace

import pytest

from tests.sources.tiny import batches, labels_of, loaded_cnn, save_transformer, write
from thinner.core.errors import DataError
from thinner.sources import texts
from thinner.sources.huggingface import describe_tokenizer
from thinner.sources.models import open_model
from thinner.sources.options import DataOptions

pytest.importorskip("duckdb")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return open_model(save_transformer(tmp_path_factory.mktemp("bert"), "classifier"), DataOptions())


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    return open_model(save_transformer(tmp_path_factory.mktemp("gpt"), "language model"), DataOptions())


def test_rows_are_padded_and_labels_named(tmp_path, classifier):
    (batch,) = batches(write(tmp_path / "a.csv", "text,label\nvery good film,pos\nbad,0.0\n"), classifier)
    assert batch.kwargs["input_ids"].tolist() == [[6, 3, 5], [4, 0, 0]]
    assert batch.kwargs["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert batch.labels.tolist() == [1, 0]


def test_a_classifier_reads_plain_text_by_lines_cut_to_its_length(tmp_path, classifier):
    file = write(tmp_path / "a.txt", "good\n\n" + "bad " * 99)
    assert batches(file, classifier)[0].kwargs["input_ids"].shape == (2, 32)
    assert labels_of(file, classifier, "fitting") is None


def test_windows_run_across_lines_and_blocks(tmp_path, language_model, monkeypatch):
    monkeypatch.setattr(texts, "_BLOCK", 5)
    file = write(tmp_path / "a.txt", "\ufeffgood bad\r\nfilm very a\r\nnot plot")
    (batch,) = batches(file, replace(language_model, options=DataOptions(max_length=3)))
    assert batch.kwargs["input_ids"].tolist() == batch.labels.tolist() == [[3, 4, 5], [6, 7, 8]]
    assert labels_of(file, replace(language_model, options=DataOptions(max_length=2, limit=1))) == [[3, 4]]


def test_a_language_model_is_not_scored_on_padding(tmp_path, language_model):
    file = write(tmp_path / "a.csv", "text,label\nvery good film,1\nbad plot,0\n")
    assert labels_of(file, language_model) == [[6, 3, 5], [4, 9, -100]]


def test_an_example_has_every_input_that_the_tokenizer_makes(tmp_path):
    names = ["input_ids", "token_type_ids", "attention_mask"]
    loaded = open_model(save_transformer(tmp_path, "classifier", model_input_names=names), DataOptions())
    assert set(texts.example_text(loaded).kwargs) == set(names)


def test_mistakes(tmp_path, language_model):
    file = write(tmp_path / "a.txt", "good film")
    with pytest.raises(DataError, match="at most 32 tokens"):
        batches(file, replace(language_model, options=DataOptions(max_length=64)))
    with pytest.raises(DataError, match="--tokenizer"):
        batches(file, loaded_cnn())
    with pytest.raises(DataError, match="no text"):
        batches(write(file, "\n"), language_model)


def test_reading_leaves_the_tokenizer_as_it_came(tmp_path, language_model):
    before = describe_tokenizer(language_model.tokenizer)
    file = write(tmp_path / "a.csv", "text\nvery good film\nbad\n")
    assert labels_of(file, replace(language_model, options=DataOptions(max_length=2))) == [[6, 3], [4, -100]]
    assert describe_tokenizer(language_model.tokenizer) == before


def test_one_long_line_is_tokenized_in_whole_words(tmp_path, language_model, monkeypatch):
    monkeypatch.setattr(texts, "_BLOCK", 12)
    assert labels_of(write(tmp_path / "a.txt", "very good film " * 5), language_model) == [[6, 3, 5] * 5]


def test_the_model_limits_the_length_and_not_its_tokenizer(tmp_path):
    transformers = pytest.importorskip("transformers")
    loaded = open_model(
        save_transformer(tmp_path, "translator", model_max_length=16), DataOptions(max_length=40)
    )
    del loaded.model.config.max_position_embeddings  # as in the published T5, whose positions are relative
    file = write(tmp_path / "a.txt", "good " * 50)
    assert batches(file, loaded)[0].tensors[0].shape == (1, 40)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 12}
    loaded.model = transformers.RobertaModel(transformers.RobertaConfig(max_position_embeddings=42, **sizes))
    assert batches(file, loaded)[0].tensors[0].shape == (1, 40)
    with pytest.raises(DataError, match="at most 40 tokens"):
        batches(file, replace(loaded, options=DataOptions(max_length=41)))
