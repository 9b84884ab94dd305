"""A small plan cannot ask for a machine's whole memory."""

import json

import pytest
import torch
from torch import nn

import thinner
from tests.capped import refusal
from thinner.graph.edits import limits, plan_of
from thinner.graph.saving import manifest
from thinner.sources.models import build
from thinner.sources.options import DataOptions
from thinner.sources.saved import open_saved, save_result

HEAD = {"edit": "head", "module": "1", "layer": {"inputs": 2**10, "outputs": 2**20}}
CASCADE = {"edit": "route", "router": "Cascade", "stations": [], "sizes": {"copies": 4}}
COPY = {"edit": "append", "module": "", "block": "1", "size": 0}
SHIM = {"edit": "shim", "module": "", "rewrites": []}
SLICE = {"edit": "slice", "axes": [["0.weight", 0]], "keep": [0]}
DEEP = "0" + ".0" * limits.MOST_DEPTH
PROGRAM = {"spatial": False, "steps": [{"inputs": 2**20, "outputs": 2**20}]}
TOO_MANY = "times the original's weights"


def net():
    return nn.Sequential(nn.Linear(512, 64), nn.ReLU(), nn.Sequential(nn.Sequential(nn.ReLU())))


def factorize(rank, count=2, module="0"):
    factors = [{"inputs": 512, "outputs": rank}, *[{"inputs": rank, "outputs": 64}] * (count - 1)]
    return {"edit": "factorize", "module": module, "factors": factors}


def gates(width, stations=1):
    station = ["1", ["map", 64]]
    return CASCADE | {"router": "BlockGates", "stations": [station] * stations, "sizes": {"width": width}}


def doublings(count):
    """From the inside out, each level of a nest gets a copy of all that it holds."""
    edits, name = [], "2"
    for _ in range(count):
        edits = [COPY | {"module": name, "block": "0", "size": 1}, *edits]
        name += ".0"
    return edits


def probe(*args):
    return {"probe": {"inputs": [list(args), {"dict": []}], "noise": "signed"}}


def tensor(dtype, *shape):
    return {"tensor": {"shape": shape, "dtype": dtype}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def changed(folder, change):
    content = json.loads((file := folder / "plan.json").read_text())
    change(content)
    file.write_text(json.dumps(content, separators=(",", ":")))


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([SLICE] * 200_000, "the limit is 100,000"),
        ([SHIM] * (limits.MOST_EDITS + 1), "the limit is 100,000"),
        ([factorize(2, module=DEEP)], "nested more than"),
        ([COPY | {"module": DEEP}], "nested more than"),
        ([{"edit": "table", "weight": DEEP, "rank": 1}], "nested more than"),
        ([factorize(2, count=17)], "at most 16"),
        ([factorize(2**30)], TOO_MANY),
        ([COPY | {"size": 2**40}], TOO_MANY),
        ([{"edit": "compile", "module": "0", "program": PROGRAM}], TOO_MANY),
        ([{"edit": "table", "weight": "0.weight", "rank": 2**20}], TOO_MANY),
        ([HEAD, HEAD], "the heads hold over"),
        ([HEAD, CASCADE], TOO_MANY),
        ([CASCADE, CASCADE], "a router is followed"),
        ([CASCADE, COPY], "a router is followed"),
        ([factorize(1500), CASCADE], TOO_MANY),
        ([factorize(1500), gates(4000)], TOO_MANY),
        ([gates(2**17)], TOO_MANY),
        ([gates(2**20)], TOO_MANY),
        ([gates(1, stations=4097)], "at most 4096"),
        ([gates(1, stations=4096)], "more than one station"),
        ([gates(1, stations=65) | {"sizes": {"dilations": [1] * 64}}], "at most 4,096 branches"),
        ([COPY | {"size": 1}] * (2**16 + 1), "adds over 65,536 modules"),
        ([SLICE | {"keep": [0] * 2**20}], "too small"),
    ],
)
def test_a_plan_that_asks_for_too_much_is_refused(tmp_path, edits, message):
    thinner.save(net(), tmp_path)
    changed(tmp_path, lambda content: content["plan"].update(edits=edits))
    assert message in refusal(lambda: thinner.load(tmp_path, net()))


def test_copies_of_copies_are_refused_before_any_is_made(tmp_path):
    def deep():
        block = nn.ReLU()
        for _ in range(30):
            block = nn.Sequential(block)
        return nn.Sequential(nn.Linear(512, 64), nn.ReLU(), block)

    thinner.save(deep(), tmp_path)
    changed(tmp_path, lambda content: content["plan"].update(edits=doublings(30)))
    assert "adds over 65,536 modules" in refusal(lambda: thinner.load(tmp_path, deep()))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"source": nested(manifest.MOST_NESTING + 1)}, "nested more than"),
        ({"packed": {"0.weight": {"shape": [2**20] * 2, "codings": [{"coding": "zeros"}]}}}, "there and is"),
        (probe(tensor("float32", 2**22 + 1)), "larger than the limit"),
        (probe(tensor("int64", 2**8, 2**9)), "larger than the limit"),
        (probe(*[tensor("float32", 1)] * 65), "larger than the limit"),
        (probe(tensor("float32", 1), 2**40), "larger than the limit"),
    ],
)
def test_another_field_that_asks_for_too_much_is_refused(tmp_path, fields, message):
    thinner.save(net(), tmp_path)
    changed(tmp_path, lambda content: content.update(fields))
    assert message in refusal(lambda: thinner.load(tmp_path, net()))


@pytest.mark.parametrize(
    ("item", "count", "message"),
    [
        (b"0,", manifest.MOST_VALUES, "past the limit"),
        (b"{},", manifest.MOST_CONTAINERS, "past the limit"),
        (b"[", 100_000, "recursion limit"),
        (b" ", manifest.MOST_BYTES, "larger than the limit"),
        (b"-1,", manifest.MOST_VALUES - 100, "greater than or equal to 0"),
    ],
    ids=["values", "containers", "depth", "bytes", "errors"],
)
def test_a_file_that_is_too_much_to_parse_is_refused(tmp_path, item, count, message):
    thinner.save(net(), tmp_path)
    changed(tmp_path, lambda content: content.update(probe=None) or content["plan"].update(edits=[SLICE]))
    file = tmp_path / "plan.json"
    file.write_bytes(file.read_bytes().replace(b'"keep":[', b'"keep":[' + item * count))
    assert message in refusal(lambda: thinner.load(tmp_path, net()))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertConfig(**sizes, vocab_size=20).save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    return build(f"hf:{folder}", DataOptions(), {}, pretrained=False)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"num_hidden_layers": 10**6}, "the limit is 4,096"),
        ({"num_hidden_layers": 4000}, "the limit for its plan"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**9}, "the limit is 4,096"),
        ({"model_type": "swin", "depths": [2, 10**9]}, "the limit is 4,096"),
        ({"num_labels": 10**9}, "the limit is 1,048,576"),
        ({"intermediate_size": 10**9}, "weights, the limit for its plan"),
        ({"max_position_embeddings": 10**10}, "weights, the limit for its plan"),
    ],
)
def test_a_saved_config_that_asks_for_too_much_is_refused(bert, tmp_path, sizes, message):
    save_result(bert.model, bert, tmp_path)
    assert open_saved(tmp_path, DataOptions()).model.config.hidden_size == 8
    changed(tmp_path, lambda content: content["source"]["config"]["model"].update(sizes))
    assert message in refusal(lambda: open_saved(tmp_path, DataOptions()))


def test_the_name_of_a_class_is_no_count_of_layers(bert, tmp_path):
    save_result(bert.model, bert, tmp_path)
    changed(tmp_path, lambda content: content["source"]["config"]["model"].update(label2id={"layer": 9000}))
    assert open_saved(tmp_path, DataOptions()).model.config.label2id == {"layer": 9000}


def test_a_plan_cannot_vouch_for_a_huge_config(bert, tmp_path):
    def enlarge(content):
        content["source"]["config"]["model"]["vocab_size"] = 10**9
        content["plan"]["original"]["embeddings.word_embeddings.weight"][0] = 10**9

    save_result(bert.model, bert, tmp_path)
    changed(tmp_path, enlarge)
    assert "for so small a result" in refusal(lambda: open_saved(tmp_path, DataOptions()))


def test_a_plan_goes_on_from_an_earlier_result(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)), torch.ones(2, 4)
    first, other = thinner.prune(model, x, 0.5), thinner.prune(model, x, 0.25)
    thinner.save(second := thinner.prune(first, x, 0.5), tmp_path)
    for start in (model, first, second):
        again = thinner.load(tmp_path, start)
        assert torch.equal(again(x), second(x)) and plan_of(again) == plan_of(second)
    with pytest.raises(thinner.ThinnerError, match="another architecture"):
        thinner.load(tmp_path, other)
