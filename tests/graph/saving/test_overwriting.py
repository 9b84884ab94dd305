"""Overwriting touches only the files that were saved, and leaves a whole result whatever happens."""

import errno
import multiprocessing
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import mlp, same_state
from tests.formats.nets import Net, Residual, Stack
from thinner.core.errors import OutputExistsError
from thinner.graph.saving.store import check_destination

FORMATS = Path(__file__).parents[2] / "formats"
OLD, NEW = mlp(4, 8, 3, seed=0), mlp(4, 8, 3, seed=1)


class Nested:
    """Something that saves a subfolder."""

    def save_pretrained(self, folder):
        (folder / "pooling").mkdir()
        (folder / "pooling" / "config.json").write_text("{}")


def content(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def holds(folder, model):
    return same_state(thinner.load(folder, mlp(4, 8, 3, seed=2)), model)


def overwrite(folder):
    thinner.save(NEW, folder, overwrite=True, files={"report.json": "new"}, beside=[Nested()])


@pytest.fixture
def folder(tmp_path):
    thinner.save(OLD, folder := tmp_path / "out", files={"report.json": "old", "recipe.toml": "old"})
    (folder / "notes.txt").write_text("mine")
    return folder


def test_a_file_that_is_open_in_the_folder_keeps_every_line(folder):
    with (folder / "log.txt").open("w") as log:
        print("before", file=log, flush=True)
        overwrite(folder)
        print("after", file=log)
    assert (folder / "log.txt").read_text() == "before\nafter\n" and holds(folder, NEW)
    assert not (folder / "recipe.toml").exists() and (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("empty", [False, True])
def test_the_working_folder_stays(folder, tmp_path, monkeypatch, empty):
    (here := tmp_path / "empty" if empty else folder).mkdir(exist_ok=True)
    monkeypatch.chdir(here)
    thinner.save(NEW, ".", overwrite=not empty)
    assert Path.cwd() == here and holds(".", NEW)


def test_a_mount_point_is_written_without_a_move_across_it(tmp_path, monkeypatch):
    def within_volume(rename):
        def move(source, target):
            if not all(volume in Path(path).parents for path in (source, target)):
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            return rename(source, target)

        return move

    ((volume := tmp_path / "volume") / "lost+found").mkdir(parents=True)
    monkeypatch.setattr(Path, "rename", within_volume(Path.rename))
    monkeypatch.setattr(Path, "replace", within_volume(Path.replace))
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != tmp_path)
    thinner.save(OLD, volume)
    overwrite(volume)
    assert holds(volume, NEW) and list(tmp_path.iterdir()) == [volume]


@pytest.mark.parametrize(
    "text", ['{"format": 1, "plan": {"steps": []}}', '{"format": 3}', "[]", "my plan", ""]
)
def test_a_folder_with_another_plan_json_is_refused(tmp_path, text):
    for name in ("plan.json", "report.json", "report.html", "recipe.toml"):
        (tmp_path / name).write_text(text)
    before = content(tmp_path)
    with pytest.raises(OutputExistsError, match="not a saved result"):
        overwrite(tmp_path)
    assert content(tmp_path) == before


@pytest.mark.parametrize("name", ["report.json", "report.html", "recipe.toml", "model.int8.onnx"])
def test_a_file_with_one_of_our_names_that_we_did_not_write_stays(tmp_path, name):
    thinner.save(OLD, tmp_path)
    (tmp_path / name).write_text("mine")
    with pytest.raises(OutputExistsError, match=f"{name} is no part"):
        thinner.save(NEW, tmp_path, overwrite=True, files={name: "ours"})
    assert holds(tmp_path, OLD)
    thinner.save(NEW, tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "mine"


def test_a_report_of_the_users_is_refused_before_any_work(tmp_path):
    thinner.save(OLD, tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(OutputExistsError, match="no part"):
        check_destination(tmp_path, overwrite=True)


def test_a_saved_file_that_the_user_changed_is_not_deleted(folder):
    (folder / "recipe.toml").write_text("edited")
    overwrite(folder)
    assert (folder / "recipe.toml").read_text() == "edited"


def test_a_saved_subfolder_goes_with_its_result(folder):
    overwrite(folder)
    thinner.save(OLD, folder, overwrite=True)
    assert set(content(folder)) == {"notes.txt", "plan.json", "weights.safetensors"}


def test_a_manifest_cannot_name_a_file_outside_its_folder(folder, tmp_path):
    (outside := tmp_path / "recipe.toml").write_text("old")
    (folder / "link").symlink_to(tmp_path)
    for name in ("../recipe.toml", "link/recipe.toml", str(outside)):
        thinner.save(OLD, folder, overwrite=True, files={"recipe.toml": "old"})
        (folder / "recipe.toml").unlink()
        file = folder / "plan.json"
        file.write_text(file.read_text().replace('"recipe.toml"', f'"{name}"'))
        overwrite(folder)
        assert outside.read_text() == "old"


@pytest.mark.parametrize(("name", "original"), [("1", Net), ("2", Residual), ("3/packed", Stack)])
def test_a_folder_of_an_earlier_format_is_overwritten_with_its_reports(tmp_path, name, original):
    folder = shutil.copytree(FORMATS / name, tmp_path / "out")
    (folder / "report.json").write_text('{"before": {}, "after": {}}')
    (folder / "report.html").write_text("<html>")
    (folder / "recipe.toml").write_text("mine")
    thinner.save(model := original(), folder, overwrite=True)
    assert set(content(folder)) == {"plan.json", "weights.safetensors", "recipe.toml"}
    assert same_state(thinner.load(folder, original()), model)


def failing_at(number, fail, monkeypatch):
    """Have `fail` called before one of the steps that change the disk."""
    steps = count()

    def counted(real):
        def step(*args, **kwargs):
            if next(steps) == number:
                fail()
            return real(*args, **kwargs)

        return step

    for holder, name in ((Path, "replace"), (Path, "unlink"), (Path, "write_bytes"), (os, "fsync")):
        monkeypatch.setattr(holder, name, counted(getattr(holder, name)))


def test_a_full_disk_at_any_step_leaves_the_folder_as_it_was(folder, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    before = content(folder)
    for number in count():
        with monkeypatch.context() as patch:
            failing_at(number, full, patch)
            try:
                overwrite(folder)
                break
            except thinner.ThinnerError as error:
                assert "No space" in str(error)
        assert content(folder) == before
    assert number > 10 and holds(folder, NEW)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_kill_at_any_step_leaves_the_earlier_result_whole(folder, monkeypatch):
    def killed(number):
        torch.set_num_threads(1)
        failing_at(number, lambda: os.kill(os.getpid(), signal.SIGKILL), monkeypatch)
        overwrite(folder)

    before = content(folder)
    for number in count():
        process = multiprocessing.get_context("fork").Process(target=killed, args=(number,))
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        assert holds(folder, OLD)
        assert {name: data for name, data in content(folder).items() if name[0] != "."} == before
    assert process.exitcode == 0 and number > 10 and holds(folder, NEW)
    assert not list(folder.glob(".*"))


@pytest.mark.skipif(sys.platform == "win32", reason="it has no lock for a folder")
def test_saves_at_the_same_time_leave_one_of_their_results(folder):
    models = [nn.Linear(4, 4) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: thinner.save(model, folder, overwrite=True), models))
    loaded = thinner.load(folder, nn.Linear(4, 4))
    assert any(same_state(loaded, model) for model in models)
