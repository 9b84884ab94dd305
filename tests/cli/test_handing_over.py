"""A folder that is handed over has all that its model needs, and nothing about the machine that made it."""

import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

from tests.sources.tiny import cnn, save_transformer, write
from thinner import compress
from thinner.cli import main
from thinner.graph.saving.paths import short_command

MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"},
    {"path": "../private", "type": "sentence_transformers.models.Dense"},
]
COMPANIONS = {
    "modules.json": json.dumps(MODULES),
    "sentence_bert_config.json": '{"max_seq_length": 8}',
    "1_Pooling/config.json": '{"pooling_mode_mean_tokens": true}',
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "users" / "alice").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    return home


def naming(word, folder):
    return [
        file.name for file in Path(folder).rglob("*") if file.is_file() and word.encode() in file.read_bytes()
    ]


def test_json_that_is_redirected_into_the_folder_arrives(thinner, files, tmp_path):
    line = "compress net.py:cnn --data train.npz --macs 0.7 --out small --overwrite --json"
    assert thinner(line).status == 0
    with Path("small/result.json").open("w") as file, redirect_stdout(file), pytest.raises(SystemExit):
        main(line.split())
    assert json.loads(Path("small/result.json").read_text())["folder"] == "small"


def test_paths_typed_in_full_are_not_saved_and_the_recipe_still_runs(thinner, files, home, tmp_path):
    for name in ("net.py", "train.npz"):
        shutil.move(name, home)
    run = thinner(f"compress {home}/net.py:cnn --data={home}/train.npz --macs 0.7 --out {tmp_path}/small")
    assert f"--model {home}/net.py:cnn" in run.out and not naming("alice", "small")
    assert "~/net.py:cnn" in thinner("eval small --data test.npz").err
    assert thinner(f"run {tmp_path}/small --out {home}/again").status == 0
    assert not naming("alice", home / "again")


def test_a_search_names_no_home(thinner, files, home, clock):
    line = f"search net.py:cnn --data train.npz --eval-data test.npz --trials 1 --steps 1 --out {home}/found"
    assert thinner(line).status == 0 and not naming("alice", home / "found")


def test_a_call_from_python_names_no_home(home, tmp_path):

    result = compress(cnn(), [torch.randn(16, 3, 8, 8)], macs=0.7, steps=1, checkpoint=f"{home}/run.pt")
    result.report.notes.append(f"Read from {home}/data.")
    result.save(tmp_path / "small")
    assert "checkpoint='~/run.pt'" in result.report.command and not naming("alice", tmp_path / "small")


def test_only_paths_are_shortened(home, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    typed = f"hf:{home}/m '{work}/a b.py:f' -o={tmp_path}/x/y ../users/alice/d"
    assert short_command(typed) == "'hf:~/m' 'a b.py:f' -o=y '~/d'"
    assert short_command(plain := "../near --prefix '/no such/thing: '") == plain


def test_companion_files_travel_with_a_portable_model(thinner, home):
    transformers = pytest.importorskip("transformers")
    save_transformer(source := home / "encoder", "classifier")
    for name, text in (COMPANIONS | {"../private/key": "secret", "README.md": "The original."}).items():
        write(source / name, text)
    write(Path("a.csv"), "text,label\n" + "good film,pos\nvery dull plot,neg\n" * 16)
    assert thinner(f"compress hf:{source} --data a.csv --macs 0.8 --portable --out small").status == 0
    assert thinner("compress small --data a.csv --macs 0.9 --portable --out smaller").status == 0
    model = transformers.AutoModel.from_pretrained(source)
    tokens = transformers.AutoTokenizer.from_pretrained(source)(["a good film"] * 16, return_tensors="pt")
    compress(model, [tokens], macs=0.8, portable=True).save_pretrained("python")
    for folder in ("small", "smaller", "python"):
        assert {name: Path(folder, name).read_text() for name in COMPANIONS} == COMPANIONS
        assert not any(naming(word, folder) for word in ("alice", "secret", "The original."))
    assert not Path("private").exists()
