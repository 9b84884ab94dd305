import inspect
from pathlib import Path

import numpy as np
import pytest
from pydantic import ConfigDict, TypeAdapter

import thinner
from tests.sources.tiny import write
from thinner.recipes.document import read_document, write_document
from thinner.recipes.recipe import Recipe
from thinner.recipes.schema import SUPPLIED, VERBS
from thinner.strategies import AMC

FIRST = "prune; ratio = 0.25"


@pytest.mark.parametrize("name", VERBS)
def test_every_option_of_a_verb_is_a_key_with_a_usable_type(name):
    verb = VERBS[name]
    assert set(inspect.signature(verb.function).parameters) - {"training", "keywords", *SUPPLIED} <= set(
        verb.keys
    )
    for kind in verb.keys.values():
        TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("compres", "Closest: 'compress'"),
        ("compress; mac = 0.5", "Closest: 'macs'"),
        ("compress; macs = 50", "share to keep"),
        ("compress; macs = true", "not true or false"),
        ("compress; macs = 'half'", "macs = 'half' is not valid"),
        ("compress; macs = [0.5, 0.5]", "twice"),
        ("compress; macs = 0.5; method = 'l1-nrom'", "Closest: 'l1-norm'"),
        ("compress; macs = 0.5; method = { id = 'amc', episode = 3 }", "Closest: 'episodes'"),
        ("compress; macs = 0.5; using = 'chanels'", "Closest: 'channels'"),
        ("compress; macs = 0.5; ignore = [1]", "ignore = [1] is not valid"),
        ("compress; macs = 0.5; mean = 0.5", "above the first [[step]]"),
        ("compress; macs = 0.5; data = 'gone.npz'", "gone.npz"),
        ("compress; speedup = 2; runtime = 'onxruntime'", "Closest: 'onnxruntime'"),
        ("compress; max_drop = 0", "eval_data"),
        ("compress; energy = 0.5; meter = 'watts'", "file.py:function"),
        ("compress; energy = 0.5; meter = 'net.py:constnt'", "Closest: 'constant'"),
        ("prune", "needs ratio"),
        ("prune; ratio = 0.5; criterion = 'kd'", "distillation method"),
        ("distill; steps = 0", "steps"),
        ("distill; steps = 1; learning_rat = 1", "Closest: 'learning_rate'"),
        ("distill; steps = 1; options = { temperatur = 2 }", "Closest: 'temperature'"),
        ("distill; steps = 1; teacher = 'net.py:gone'", "defines no 'gone'"),
        ("export; out = 'a.tflite'", "names no format"),
        ("export; out = 'weights.pt/a.pt2'", "not a writable folder"),
        ("eval", "needs eval_data"),
        ("eval; data = 'test.npz'; metric = 'top1'", "Closest: 'top-1'"),
        ("eval; data = 'bad.npz'", "--classes is the key classes"),
    ],
)
def test_a_mistake_in_the_last_step_stops_the_first(recipe, project, step, message):
    np.savez(project / "bad.npz", x=np.zeros((2, 3, 8, 8)), y=[0, 7])
    with pytest.raises(thinner.ThinnerError, match=r"recipe\.toml.*[Ss]tep 2") as caught:
        thinner.run(recipe(FIRST, step))
    assert message in str(caught.value) and not (project / "out").exists()


@pytest.mark.parametrize(
    ("top", "steps", "message"),
    [
        ("", [], "no steps"),
        ("wieghts = 'a'", [FIRST], "Closest: 'weights'"),
        ("seed = 1", [FIRST], "below that step's"),
        ("Data = 'a'", [FIRST], "'data' twice"),
        ("std = 0", [FIRST], "std = 0 is not valid"),
        ("size = ", [FIRST], "line 5"),
        ("", ["distill; steps = 1"], "its own teacher"),
        ("", ["compress; macs = [0.5, 0.6]", "export; out = 'a.pt2'"], "several models"),
        ("", ["export; out = 'a.pt2'"] * 2, "An earlier step writes"),
    ],
)
def test_a_mistake_in_the_whole(recipe, top, steps, message):
    with pytest.raises(thinner.ThinnerError) as caught:
        thinner.run(recipe(*steps, top=top))
    assert message in str(caught.value)


def test_checking_writes_nothing(recipe, project):
    assert thinner.run(recipe(FIRST, "export; out = 'deep/a.pt2'"), check=True) == []
    assert not (project / "out").exists() and not (project / "deep").exists()


def test_a_file_from_windows_with_the_command_lines_spelling(recipe):
    file = recipe("compress; max_drop = 1; eval_data = './test.npz'", top="size = [8]")
    clean = Recipe.read(file).steps[0]
    text = file.read_text().replace("max_drop = 1", "Max-Drop = '1'").replace("./", ".\\").replace("[8]", "8")
    odd = Recipe.read(write(file, "\ufeff" + text.replace("\n", "\r\n"))).steps[0]
    assert (odd.options, odd.eval_data, odd.source) == (clean.options, clean.eval_data, clean.source)


def test_a_method_takes_its_options_in_a_table(recipe):
    file = recipe("compress; macs = 0.5; method = { id = 'amc', episodes = 7 }")
    assert Recipe.read(file).steps[0].options["method"] == AMC(episodes=7)


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("model", "hf:local", "hf:project/local"),
        ("model", "hf:org/name", "hf:org/name"),
        ("model", "timm:local", "timm:local"),
        ("model", "result", "project/result"),
        ("tokenizer", "local", "project/local"),
        ("classes", "net.py", "project/net.py"),
        ("classes", "cat,dog", "cat,dog"),
        ("runtime", "phone.json", "project/phone.json"),
        ("runtime", "eager", "eager"),
        ("checkpoint", "state", "project/state"),
        ("loss", "net.py:f", "project/net.py:f"),
        ("ignore", "local", "local"),
    ],
)
def test_paths_follow_the_recipe(project, key, written, meant):
    (project / "local").mkdir()
    document = read_document(write(project / "a.toml", f"{key} = '{written}'\n[[step]]\nverb = 'eval'"))
    assert document[key] == meant
    moved = write_document(document, Path("else", "where"))
    assert f'{key} = "{meant.replace("project/", "../../project/")}"' in moved


def test_a_quantized_result_may_be_exported_in_its_back_ends_other_formats(recipe):
    pytest.importorskip("onnxruntime")
    from tests.quantization.graphs import backend_of

    backend_of("openvino")
    compress, export = "compress; macs = 1; precision = 'int8'", "export; out = 'small.xml'"
    assert (
        thinner.run(recipe(f"{compress}; runtime = 'openvino'; processor = 'this'", export), check=True) == []
    )
    with pytest.raises(thinner.ThinnerError, match=r"makes a \.onnx file of its own"):
        thinner.run(recipe(compress, export), check=True)
