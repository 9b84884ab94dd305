"""Whatever plan.json holds, `load` gives a model or a ThinnerError, and leaves its argument alone."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import thinner
from tests.formats.nets import Net, Residual
from thinner.graph.edits import limits
from thinner.graph.saving import manifest

HERE = Path(__file__).parent
ORIGINALS = {"1": Net, "2": Residual}
NAMES = ["", "conv", "stem.0", "norm", "block.1", "head.weight", "training", "forward", "__class__", "../x"]
KINDS = ["slice", "set", "shim", "factorize", "drop", "fold"]

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 40)
    | st.sampled_from([2**30, 2**63, 10**30, 0.5, *NAMES, *KINDS])
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=2),
    max_leaves=4,
)


def released(format):
    return json.loads((HERE / format / "plan.json").read_text())


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def load(content, folder, format="1"):
    shutil.copyfile(HERE / format / "weights.safetensors", folder / "weights.safetensors")
    (folder / "plan.json").write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    original = ORIGINALS[format]()
    try:
        return thinner.load(folder, original)
    finally:
        assert str(original) == str(ORIGINALS[format]())


@settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(list(ORIGINALS)), st.data())
def test_any_change_to_a_plan(tmp_path, format, data):
    content = released(format)
    for _ in range(data.draw(st.integers(1, 2))):
        found = list(places(content))
        node, key = found[data.draw(st.integers(0, len(found) - 1))]
        match data.draw(st.sampled_from(["like", "like", "any", "remove", "repeat"])):
            case "like" if isinstance(node[key], int | str):
                node[key] = data.draw(
                    st.sampled_from(NAMES) if isinstance(node[key], str) else st.integers(0)
                )
            case "remove":
                del node[key]
            case "repeat" if isinstance(node, list):
                node.insert(data.draw(st.integers(0, len(node))), node[key])
            case _:
                node[key] = data.draw(values)
    try:
        model = load(content, tmp_path, format)
    except thinner.ThinnerError as error:
        assert str(tmp_path) in str(error)
    else:
        assert sum(p.numel() for p in model.parameters()) <= sum(
            p.numel() for p in ORIGINALS[format]().parameters()
        )


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 500), st.binary(max_size=4))
def test_a_plan_that_is_cut_short(tmp_path, length, tail):
    with pytest.raises(thinner.ThinnerError, match="damaged"):
        load((HERE / "1" / "plan.json").read_bytes()[:length] + tail, tmp_path)


def factorize(module="head", rank=2):
    factors = [{"inputs": 12, "outputs": rank}, {"inputs": rank, "outputs": 3}]
    return {"edit": "factorize", "module": module, "factors": factors}


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ([factorize(rank=2**30)], "times the original's weights"),
        ([factorize(rank=2**40)], "less than"),
        ([factorize("head" + ".0" * depth) for depth in range(limits.MOST_DEPTH + 1)], "nested more than"),
        ([{"edit": "shim", "module": "", "rewrites": []}] * (limits.MOST_EDITS + 1), "the limit is"),
        ([{"edit": "slice", "axes": [["conv.weight", 0]], "keep": [0] * 9}], "too small"),
        ([{"edit": "import", "module": "os"}], "damaged"),
    ],
)
def test_a_plan_past_a_limit(tmp_path, edits, message):
    content = released("1")
    content["plan"]["edits"] = edits
    with pytest.raises(thinner.ThinnerError, match=message):
        load(content, tmp_path)


@pytest.mark.parametrize("depth", [manifest.MOST_NESTING + 1, 100_000])
def test_deep_nesting(tmp_path, depth):
    text = json.dumps(released("1")).replace(
        '"source": null', '"source": ' + '{"a":' * depth + "1" + "}" * depth
    )
    with pytest.raises(thinner.ThinnerError, match=r"nested more than|recursion limit"):
        load(text.encode(), tmp_path)


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "plan.json").open("wb") as stream:
        stream.truncate(manifest.MOST_BYTES + 1)
    with pytest.raises(thinner.ThinnerError, match="larger than the limit"):
        thinner.load(tmp_path, Net())
