import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import thinner
from tests.sources.tiny import cnn, write
from thinner import registry
from thinner.recipes import runner

PRUNE, DISTILL = "prune; ratio = 0.25", "distill; steps = 2; learning_rate = 0.01"
LAYERS = """
import torch

class Scaled(torch.nn.Module):
    def forward(self, x):
        from my_parts import slope
        return slope.SLOPE * x
"""
FACTORY = """
import my_layers
from tests.sources import tiny

def cnn():
    return tiny.cnn().append(my_layers.Scaled())
"""


def weights(folder):
    return Path(folder, "weights.safetensors").read_bytes()


def resumed(outcomes):
    return [outcome.resumed for outcome in outcomes]


def test_a_chain_does_what_the_verbs_do_and_its_result_repeats_it(recipe, project, tmp_path):
    steps = PRUNE, "compress; macs = 0.7; ignore = ['7']", "eval", DISTILL, "export; out = 'net.pt2'"
    pruned, compressed, scored, distilled, _ = thinner.run(recipe(*steps, top="eval_data = 'test.npz'"))
    original, x = cnn(), torch.randn(2, 3, 8, 8)
    original.load_state_dict(torch.load(project / "weights.pt"))
    assert torch.equal(thinner.load(pruned.paths[0], cnn())(x), thinner.prune(original, x, 0.25)(x))
    assert compressed.report["before"]["macs"] == pruned.report["macs"]
    assert compressed.report["after"]["macs"] <= 0.7 * pruned.report["macs"]
    assert scored.report["value"] == compressed.report["metric"]["after"]["value"]
    assert distilled.report["before"]["parameters"] == sum(p.numel() for p in original.parameters())
    final = thinner.load(project / "out" / "4-distill", cnn())
    torch.testing.assert_close(torch.export.load(project / "net.pt2").module()(x), final(x))

    moved = project.rename(tmp_path / "moved")
    again = thinner.run(moved / "out" / "4-distill", out="again")
    assert [outcome.step for outcome in again] == ["1-prune", "2-compress", "3-distill"]
    assert weights("again/3-distill") == weights(moved / "out" / "4-distill")


def test_an_interrupted_run_resumes_and_ends_like_a_whole_one(recipe, project, monkeypatch):
    file, run_step = recipe(PRUNE, "prune; ratio = 0.5; criterion = 'random'"), runner.run_step

    def interrupted(step, *arguments):
        if step.name == "2-prune":
            raise KeyboardInterrupt
        return run_step(step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "run_step", interrupted)
        thinner.run(file)
    assert resumed(thinner.run(file)) == [True, False]
    assert resumed(thinner.run(file.resolve())) == [True, True]
    thinner.run(file, out="whole")
    assert weights("whole/2-prune") == weights(project / "out" / "2-prune")


def test_a_step_that_was_stopped_after_saving_is_done_again(recipe, monkeypatch):
    file, run_step = recipe(PRUNE), runner.run_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(runner, "run_step", lambda *arguments: run_step(*arguments) and 1 / 0)
        thinner.run(file)
    assert resumed(thinner.run(file)) == [False]


def test_only_what_a_change_touches_is_replaced_and_only_if_asked(recipe, project):
    thinner.run(recipe(PRUNE, PRUNE))
    scoring = "eval; data = 'test.npz'"
    assert resumed(thinner.run(recipe(PRUNE, PRUNE, scoring))) == [True, True, False]
    before, changed = weights(project / "out" / "2-prune"), recipe(PRUNE, "prune; ratio = 0.5", scoring)
    with pytest.raises(FileExistsError, match="step 2-prune"):
        thinner.run(changed)
    assert weights(project / "out" / "2-prune") == before
    assert resumed(thinner.run(changed, overwrite=True)) == [True, False, False]
    torch.save(cnn().state_dict(), project / "weights.pt")
    assert resumed(thinner.run(changed, overwrite=True)) == [False, False, False]
    shutil.rmtree(project / "out" / "2-prune")
    assert resumed(thinner.run(changed)) == [True, False, False]


def test_a_student_and_a_function_come_from_files(recipe):
    steps = f"{DISTILL}; student = 'net.py:narrow'", "eval; data = 'test.npz'; metric = 'net.py:constant'"
    state = torch.get_rng_state()
    distilled, scored = thinner.run(recipe(*steps))
    assert distilled.report["after"]["macs"] < distilled.report["before"]["macs"] / 2
    assert scored.report["value"] == 42 and torch.equal(state, torch.get_rng_state())


def test_several_budgets_get_a_folder_each(recipe, project):
    (outcome,) = thinner.run(recipe("compress; params = [0.8, 0.6]"))
    assert outcome.paths == [project / "out" / "1-compress" / name for name in ("params-0.8", "params-0.6")]
    assert len(weights(outcome.paths[0])) > len(weights(outcome.paths[1]))


def test_a_new_method_needs_no_edit(recipe, project, monkeypatch):
    registry.methods()
    monkeypatch.setattr(registry, "_methods", dict(registry._methods))
    registry.register("first", "criterion", paper="")(
        lambda group, evidence: -torch.arange(group.width * 1.0)
    )
    (outcome,) = thinner.run(recipe("prune; ratio = 0.5; criterion = 'first'"))
    kept = torch.load(project / "weights.pt")["0.weight"][:8]
    assert torch.equal(thinner.load(outcome.paths[0], cnn())[0].weight, kept)


def test_an_int8_result_is_scored_and_exported_as_its_file(recipe, project):
    pytest.importorskip("onnxruntime")
    steps = "compress; macs = 0.9; precision = 'int8'", "eval", "export"
    compressed, scored, exported = thinner.run(recipe(*steps, top="eval_data = 'test.npz'"))
    file = compressed.paths[0] / "model.int8.onnx"
    assert exported.paths[0].read_bytes() == file.read_bytes()
    assert scored.report["value"] == compressed.report["metric"]["after"]["value"]
    write(file, file.read_bytes()[:-9])
    with pytest.raises(thinner.ThinnerError, match=r"int8\.onnx is damaged"):
        thinner.run(recipe(*steps, "eval", top="eval_data = 'test.npz'"))


@pytest.fixture
def imported(project, monkeypatch):
    """A factory whose activation comes from a package that a neighbour imports."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(project / "my_parts" / "slope.py", "SLOPE = 0.1")
    write(project / "my_layers.py", LAYERS)
    write(project / "net.py", FACTORY)
    yield project
    for name in ("my_layers", "my_parts", "my_parts.slope"):
        sys.modules.pop(name, None)


def test_a_change_in_an_imported_module_is_seen_and_takes_effect(recipe, imported):
    file, x = recipe("export; out = 'net.pt2'"), -torch.ones(1, 3, 8, 8)
    thinner.run(file)
    before = torch.export.load(imported / "net.pt2").module()(x)
    assert resumed(thinner.run(file)) == [True]
    write(imported / "my_parts" / "slope.py", "SLOPE = 0.9")
    with pytest.raises(FileExistsError, match="step 1-export"):
        thinner.run(file)
    assert resumed(thinner.run(file, overwrite=True)) == [False]
    torch.testing.assert_close(torch.export.load(imported / "net.pt2").module()(x), 9 * before)


def test_a_change_in_a_file_that_the_factory_reads_is_seen(recipe, project):
    source = "import torch, pathlib\nfrom tests.sources.tiny import cnn as plain\ndef cnn():\n"
    slope = "float(pathlib.Path(__file__).with_name('slope').read_text())"
    write(project / "net.py", f"{source}    return plain().append(torch.nn.LeakyReLU({slope}))")
    write(project / "slope", "0.1")
    thinner.run(file := recipe(PRUNE))
    write(project / "slope", "0.2")
    with pytest.raises(FileExistsError, match="step 1-prune"):
        thinner.run(file)


def test_files_count_by_their_content_and_not_by_their_time(recipe, project):
    thinner.run(file := recipe(PRUNE))
    data, stamp = project / "train.npz", (project / "train.npz").stat()
    data.touch()
    assert resumed(thinner.run(file)) == [True]
    np.savez(data, **{name: array[::-1] for name, array in np.load(data).items()})
    os.utime(data, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert data.stat().st_size == stamp.st_size
    with pytest.raises(FileExistsError, match="step 1-prune"):
        thinner.run(file)
