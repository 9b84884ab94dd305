import json
from dataclasses import replace

import pytest

from tests.sources.tiny import batches, save_transformer, write
from thinner.core.errors import DataError
from thinner.sources.models import open_model
from thinner.sources.options import DataOptions

pytest.importorskip("duckdb")

TEMPLATE = (
    "{% for m in messages %}{{ 'a' if m.role == 'user' else 'not' }} {{ m.content }} [EOS] {% endfor %}"
)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    return open_model(save_transformer(tmp_path_factory.mktemp("t5"), "translator"), DataOptions())


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    spec = save_transformer(tmp_path_factory.mktemp("chat"), "language model", chat_template=TEMPLATE)
    return open_model(spec, DataOptions())


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def lines(*conversations):
    return "\n".join(json.dumps({"messages": messages}) for messages in conversations)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "Source,Target\ngood film,fine\nbad,dull plot\n", {}),
        ("a.tsv", "id\tsummary\tdocument\n1\tfine\tgood film\n2\tdull plot\tbad\n", {}),
        ("a.csv", "en,de\ngood film,fine\nbad,dull plot\n", {"input_column": "en", "label_column": "de"}),
        ("a.csv", "en,de\ngood film,fine\nbad,dull plot\n", {"input_column": "en,de"}),
        ("a.jsonl", '{"input":"good film","output":"fine"}\n{"input":"bad","output":"dull plot"}', {}),
    ],
)
def test_sources_and_targets(tmp_path, translator, name, content, options):
    loaded = replace(translator, options=DataOptions.parse(prefix="very ", **options))
    (batch,) = batches(write(tmp_path / name, content), loaded)
    assert batch.kwargs["input_ids"].tolist() == [[6, 3, 5], [6, 4, 0]]
    assert batch.kwargs["labels"].tolist() == batch.labels.tolist() == [[10, -100], [11, 9]]


def test_sources_alone_leave_the_decoder_to_the_model(tmp_path, translator):
    (batch,) = batches(write(tmp_path / "a.txt", "good film\nbad\n"), translator)
    assert set(batch.kwargs) == {"input_ids", "attention_mask"} and batch.labels is None
    with pytest.raises(DataError, match="missing in line 4 of"):
        batches(write(tmp_path / "a.csv", "source,target\ngood,fine\nbad,dull\nfilm,\n"), translator)


def test_conversations_go_through_the_template(tmp_path, talker):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    conversations = [chat("good", "fine"), chat("bad")]
    parquet.write_table(arrow.table({"messages": conversations}), tmp_path / "a.parquet")
    for file in (write(tmp_path / "a.jsonl", lines(*conversations)), tmp_path / "a.parquet"):
        (batch,) = batches(file, talker)
        assert batch.labels.tolist() == [[7, 3, 2, 8, 10, 2], [7, 4, 2, -100, -100, -100]]


def test_a_chat_needs_a_template_and_messages_that_it_can_read(tmp_path, talker, translator):
    file = write(tmp_path / "a.jsonl", lines(chat("good"), chat("bad"), [{"from": "human", "value": "good"}]))
    with pytest.raises(DataError, match="no chat template"):
        batches(file, translator)
    with pytest.raises(DataError, match=r"line 3 of .*lacks its role"):
        batches(file, talker)


def test_what_the_model_cannot_hold_is_cut_only_when_asked(tmp_path, talker, translator):
    long = "very " * 40
    for loaded, file in (
        (talker, write(tmp_path / "a.jsonl", lines(chat("good"), chat("bad"), chat(long)))),
        (translator, write(tmp_path / "a.csv", f"source,target\ngood,fine\nbad,{long}")),
    ):
        with pytest.raises(DataError, match=r"4\d tokens in line 3 of .* at most 32.*--max-length 32"):
            batches(file, loaded)
        assert batches(file, replace(loaded, options=DataOptions(max_length=32)))[0].labels.shape[1] == 32
