import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.sources.tiny import WORDS, cnn, png, save_transformer, write, write_parquet
from thinner import registry
from thinner.sources.models import build
from thinner.sources.options import DataOptions

pytestmark = pytest.mark.usefixtures("files")

COMPRESS = "compress net.py:cnn --data train.npz"


def score_after(report):
    return report["metric"]["after"]["value"]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "thinner", "compress", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "budget" in done.stdout
    assert "thinner.cli" in done.stderr and " torch" not in done.stderr


def test_the_collector_passes_over_imports_but_still_frees_later_cycles():
    code = (
        "import gc, weakref; from thinner.cli import freeze_imported_objects as freeze; freeze();"
        "import decimal; gc.collect(); knot = lambda: None; knot.me = knot; seen = weakref.ref(knot);"
        "gc.collect(); del knot; gc.collect(); print(gc.get_freeze_count() > 0, seen())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "None"]


def test_methods_come_from_the_registry(thinner):
    assert [entry["id"] for entry in thinner("methods --json").json] == [m.id for m in registry.methods()]
    assert "l1-norm" in thinner("methods").out
    assert registry.lookup("l1-norm").paper in thinner("methods l1-norm").out


@pytest.mark.parametrize("source", ["--shape 3 8 8", "--shape 1x3x8x8", "--shape=3,8,8", "--data test.npz"])
def test_inspect_measures_one_sample(thinner, source):
    measurement = thinner(f"inspect net.py:cnn {source} --json").json["measurement"]
    assert measurement["macs"] == 64 * 9 * (3 * 16 + 16 * 16) + 16 * 3


def test_a_factory_result_remembers_its_preprocessing_but_runs_no_file(thinner, tmp_path):
    torch.save(cnn().state_dict(), "weights.pt")
    for split in ("train", "test"):
        write_parquet(tmp_path / "data" / f"{split}.parquet", map(png, range(0, 240, 6)), [0, 1, 2, 2] * 10)
    report = thinner(
        "compress net.py:cnn --weights weights.pt --data data --eval_data data --macs 0.6 --out out "
        "--mean 0.5 0.4 0.3 --std 0.1 --limit 30 --json"
    ).json
    refused = thinner("eval out --data data")
    assert refused.status == 1 and "--model net.py:cnn" in refused.err and "hello" not in refused.err
    run = thinner("eval out --model net.py:cnn --data data --json")
    assert run.json["value"] == score_after(report) and run.json["samples"] == 30
    assert "--mean 0.5,0.4,0.3 --std 0.1 --limit 30" in run.err
    assert thinner("eval out --model net.py:cnn --data data --limit 0 --json").json["samples"] == 40


@pytest.mark.parametrize(("kind", "name"), [("classifier", "data.csv"), ("language model", "data.txt")])
def test_a_transformer_result_needs_nothing_outside_its_folder(thinner, tmp_path, kind, name):
    pytest.importorskip("duckdb")
    spec = save_transformer(tmp_path / "original", kind)
    rows = [" ".join(WORDS[3 + (i * j + i // 9) % 9] for j in range(2 + i % 7)) for i in range(60)]
    write(tmp_path / name, "text,label\n" + "".join(f"{row},{i % 2}\n" for i, row in enumerate(rows)))
    assert thinner(f"inspect {spec} --json").json["measurement"]["macs"] > 0
    line = f"compress {spec} --data {name} --eval-data {name} --macs 0.7 --max-length 8 -o out --json"
    report = thinner(line).json
    shutil.rmtree(tmp_path / "original")
    assert thinner(f"eval out --data {name} --json").json["value"] == score_after(report)
    write(tmp_path / "out" / "tokenizer.json", "{")
    assert "--tokenizer" in thinner(f"eval out --data {name}").err


@pytest.mark.slow
def test_a_hub_result_can_be_compressed_again(thinner, tmp_path):
    pytest.importorskip("timm")
    trained = build("timm:test_resnet", DataOptions(classes=("a", "b")), {}, pretrained=False)
    torch.save(trained.model.state_dict(), "weights.pt")
    for grey in range(24):
        write(tmp_path / "images" / "ab"[grey % 2] / f"{grey}.png", png(grey * 10))
    original = "timm:test_resnet --weights weights.pt --classes a,b --size 32"
    thinner(f"compress {original} --data images --macs 0.8 -o one")
    report = thinner("compress one --data images --eval-data images --macs 0.8 -o two --json").json
    assert thinner("eval two --data images --json").json["value"] == score_after(report)
    one, two = (thinner(f"inspect {name} --json").json["measurement"]["macs"] for name in ("one", "two"))
    assert two <= 0.8 * one


def test_nothing_is_overwritten_unless_asked(thinner, tmp_path):
    assert "thinner eval thinner-out --model net.py:cnn" in thinner(f"{COMPRESS} --macs 0.7").out
    assert thinner(f"{COMPRESS} --macs 0.7 --json").json["folder"] == "thinner-out-2"
    weights = tmp_path / "thinner-out" / "weights.safetensors"
    before = weights.read_bytes()
    refused = thinner(f"{COMPRESS} --macs 0.5 --out thinner-out")
    assert refused.status == 1 and "hello" not in refused.err and weights.read_bytes() == before
    assert thinner(f"{COMPRESS} --macs 0.5 --out thinner-out --overwrite").status == 0
    assert len(weights.read_bytes()) < len(before)


def test_a_result_holds_the_recipe_that_repeats_it(thinner, tmp_path):
    torch.save(cnn().state_dict(), "weights.pt")
    options = (
        "--weights weights.pt --batch-size 8 --params 0.6 --using channels --no-refit --seed 3 --shape 3,8,8"
    )
    first = thinner(f"{COMPRESS} {options} --eval-data test.npz -o deep/one --json").json
    assert 'model = "../../net.py:cnn"' in (tmp_path / "deep" / "one" / "recipe.toml").read_text()
    assert "ready" in thinner("run deep/one --check").out
    (again,) = thinner("run deep/one -o two --json").json
    one, two = (tmp_path / name / "weights.safetensors" for name in ("deep/one", *again["paths"]))
    assert one.read_bytes() == two.read_bytes() and score_after(again["report"]) == score_after(first)
    assert "1-compress, from an earlier run" in thinner("run deep/one -o two").out
    assert "two/1-compress" in thinner("eval two --data test.npz").err


def test_a_recipe_carries_a_transformer_and_its_tokenizer_from_step_to_step(thinner, tmp_path):
    pytest.importorskip("duckdb")
    save_transformer(tmp_path / "job" / "bert", "classifier")
    write(tmp_path / "job" / "a.csv", "text,label\n" + "good film,pos\nvery dull plot,neg\n" * 8)
    steps = (
        '{ verb = "prune", ratio = 0.5 }, { verb = "distill", steps = 2 }, { verb = "eval", data = "a.csv" }'
    )
    write(tmp_path / "job" / "a.toml", f'model = "hf:bert"\ndata = "a.csv"\nstep = [{steps}]')
    scored = thinner("run job/a.toml --json").json[-1]["report"]
    assert scored == thinner("eval job/a-out/2-distill --data job/a.csv --json").json


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (COMPRESS, "64 samples are too few"),
        (f"{COMPRESS} --macs 50", "macs"),
        (f"{COMPRESS} --macs 0.5 --ignore '[red]'", "[red]"),
        (f"{COMPRESS} --macs 0.5 --method l1-nrom", "l1-norm"),
        (f"{COMPRESS} --macs 0.5 --std 0", "--std '0'"),
        (f"{COMPRESS} --macs 0.5 --device gpu", "--device cpu"),
        ("compress resnet18 --data train.npz --macs 0.5", "timm:NAME"),
        ("eval net.py:cnn --data gone.npz", "gone.npz"),
        ("eval train.npz --data test.npz", "--weights"),
        ("inspect net.py:cnn", "--shape"),
        ("inspect net.py:cnn --shape 5,8,8", "rejects its input"),
        (f"{COMPRESS} --max-drop 0", "--max-drop 0 needs data to score on. Pass --eval-data,"),
        (f"{COMPRESS} --macs 0.5 --method netadapt", "--method netadapt trains"),
        (f"{COMPRESS} --macs 0.5 --params 0.5", "--speedup 2, --macs 0.5"),
        (f"{COMPRESS} --macs 0.5 --eval-data eval_data", "folder eval_data."),
        ("run gone.toml", "gone.toml"),
        ("methods l1-nrom", "l1-norm"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(thinner, tmp_path, line, message):
    run = thinner(f"{line} --json")
    assert run.status == 1 and message in run.err
    assert message in json.loads(run.out)["error"]
    assert not (tmp_path / "thinner-out").exists()


def test_several_speeds_from_a_table_of_another_machine(thinner, clock):
    assert thinner("profile net.py:cnn --shape 4,3,8,8 --out board.json --json").json["runtime"] == "eager"
    reports = thinner(
        f"{COMPRESS} --speedup 1.3x,1.8 --shape 4,3,8,8 --runtime board.json --out small --json"
    ).json
    assert [report["folder"] for report in reports] == ["small/speedup-1.3", "small/speedup-1.8"]
    assert all(report["predicted"] >= report["requested"] and len(report["curve"]) == 2 for report in reports)
    assert "--runtime board.json" in Path("small/speedup-1.8/report.html").read_text(encoding="utf-8")


def test_a_portable_result_is_a_folder_for_transformers_in_the_precision_that_came(thinner, tmp_path):
    transformers = pytest.importorskip("transformers")
    save_transformer(tmp_path / "gpt", "language model")
    transformers.AutoModelForCausalLM.from_pretrained("gpt").bfloat16().save_pretrained("gpt")
    write(tmp_path / "text.txt", " ".join(WORDS * 60))
    assert thinner(
        "compress hf:gpt --data text.txt --macs 0.8 --max-length 8 --portable --out small --json"
    ).json["portable"]
    small, whole = map(transformers.AutoModelForCausalLM.from_pretrained, ("small", "gpt"))
    assert small.dtype == torch.bfloat16 and small.num_parameters() < whole.num_parameters()
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, ("small", "gpt"))
    assert ours(" ".join(WORDS)) == theirs(" ".join(WORDS))
    assert thinner("eval small --data text.txt --json").json["name"] == "perplexity"


def test_a_result_for_openvino_is_scored_and_exported_from_its_folder(thinner, clock):
    pytest.importorskip("onnxruntime")
    from tests.quantization.graphs import backend_of

    backend_of("openvino")
    options = "--macs 1 --runtime openvino --precision auto --processor this --eval-data test.npz"
    report = thinner(f"{COMPRESS} {options} --out small --json").json
    assert report["precision"] == "int8" and report["kernels"]
    saved = "small --model net.py:cnn"
    assert thinner(f"eval {saved} --data test.npz --json").json["value"] == score_after(report)
    assert sorted(thinner(f"export {saved} --out small.xml --json").json["files"]) == [
        "small.bin",
        "small.xml",
    ]
    assert "very .onnx or .xml file" in " ".join(thinner(f"export {saved} --out small.pt2").err.split())
