"""The processor time of every verb: called from Python with all loaded, and as a command in a new process."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.parquet
import tomlkit
import torch
import transformers

import thinner
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.results import Results, cell, markdown_table
from thinner.core.state import clone
from thinner.sources.data import open_data
from thinner.sources.example import example_from
from thinner.sources.model_source import ModelSource
from thinner.sources.options import flag
from thinner.sources.saved import save_result

SAMPLES, STEPS = 32, 4
_CALLED = "import sys, thinner.cli; thinner.cli.main(sys.argv[1:])"
VERBS = ["--help", "methods", "inspect", "evaluate", "prune", "compress"]
VERBS += ["save", "load", "export", "distill", "profile"]


def small(data: Path) -> tuple[dict[str, Any], str]:
    """A model's source and its data file, which is written to the working folder."""
    table = pyarrow.parquet.read_table(data / "imagenet-sample" / "calib.parquet")
    pyarrow.parquet.write_table(table.slice(0, SAMPLES), "data.parquet")
    return {"model": "timm:mobilenetv3_small_050.lamb_in1k", "size": 96}, "data.parquet"


def larger(data: Path) -> tuple[dict[str, Any], str]:
    """The same for a text encoder, with a fresh head for two classes."""
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(name, num_labels=2, ignore_mismatched_sizes=True).save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained("model")
    with (data / "sst2" / "train.tsv").open(encoding="utf-8") as lines:
        Path("data.tsv").write_text("".join(islice(lines, SAMPLES + 1)), encoding="utf-8")
    return {"model": "hf:model"}, "data.tsv"


MODELS = {"small": small, "larger": larger}


def calls(source: dict[str, Any], file: str) -> Iterator[tuple[str, Callable[[], Any] | None, list[str]]]:
    """Each verb as a function and as a command's words. One without a command is a recipe of one step."""
    loaded = ModelSource.parse(source).open()
    loader = open_data(Path(file), loaded, "evaluation")
    model, data, x = loaded.model, list(loader), example_from(loader, loaded)
    pruned, fresh = thinner.prune(model, x, 0.25, criterion="l1-norm"), clone(model)
    save_result(pruned, loaded, Path("pruned"))
    options = [str(word) for key in source.keys() - {"model"} for word in (flag(key), source[key])]
    named = [source["model"], *options, "--data", file]

    def recipe(verb: str, **keys: Any) -> list[str]:
        document = source | {"data": file, "step": [{"verb": verb} | keys]}
        Path(f"{verb}.toml").write_text(tomlkit.dumps(document), encoding="utf-8")
        return ["run", f"{verb}.toml"]

    yield "--help", None, ["--help"]
    yield "methods", thinner.methods, ["methods"]
    yield "inspect", lambda: (thinner.measure(model, x), thinner.analyze(model, x)), ["inspect", *named]
    yield "evaluate", lambda: thinner.evaluate(model, data), ["eval", *named]
    yield "prune", lambda: thinner.prune(model, x, 0.25, data=data), recipe("prune", ratio=0.25)
    yield "compress", lambda: thinner.compress(model, data, macs=0.7), ["compress", *named, "--macs", "0.7"]
    yield "save", lambda: thinner.save(pruned, "saved"), []
    yield (
        "load",
        lambda: thinner.evaluate(thinner.load("pruned", fresh), data),
        ["eval", "pruned", *named[-2:]],
    )
    yield "export", lambda: thinner.export(model, x, "a.onnx"), ["export", *named, "--out", "b.onnx"]
    teaching = recipe("distill", student="pruned", steps=STEPS)
    yield "distill", lambda: thinner.distill(model, pruned, data, steps=STEPS), teaching
    yield "profile", lambda: thinner.profile(model, x, "a.json"), ["profile", *named, "--out", "b.json"]


def in_python(call: Callable[[], Any]) -> float:
    """The processor seconds of a call."""
    start = time.process_time()
    call()
    return time.process_time() - start


def as_command(words: list[str], program: list[str]) -> float:
    """The processor seconds of a new process. It has a cache of its own, so it times each layer again."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"THINNER_CACHE": str(Path("command-cache").resolve())}
    done = subprocess.run([sys.executable, *program, *words], capture_output=True, env=environment)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = benchmark_parser(__doc__)
    add_names(parser, "--models", MODELS)
    add_names(parser, "--verbs", VERBS)
    parser.add_argument("--collect", action="store_true", help="leave the garbage collector as Python has it")
    arguments = parser.parse_args()
    program = ["-c", _CALLED] if arguments.collect else ["-m", "thinner"]
    data, file = arguments.data.resolve(), arguments.results and arguments.results.resolve()
    results = Results(file, ("model", "verb"))
    for name in arguments.models:
        with TemporaryDirectory() as scratch, chdir(scratch):
            os.environ["THINNER_CACHE"] = str(Path(scratch, "cache"))
            for verb, call, words in calls(*MODELS[name](data)):
                if verb in arguments.verbs:
                    seconds = {"python": in_python(call)} if call else {}
                    seconds |= {"command": as_command(words, program)} if words else {}
                    results.add(model=name, verb=verb, **seconds)
    columns = [(name, way) for name in MODELS for way in ("python", "command")]
    found = {(row["model"], row["verb"]): row for row in results.rows}
    rows = [
        [verb, *(cell(found.get((name, verb), {}), way, "{:.2f}") for name, way in columns)] for verb in VERBS
    ]
    print(markdown_table(["Verb", *(f"{name.title()}, {way}" for name, way in columns)], rows))


if __name__ == "__main__":
    main()
