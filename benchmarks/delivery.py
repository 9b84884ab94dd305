"""Is the speed-up that was asked for delivered? Each result is timed afresh by `serving.py`.

Time does not depend on what the weights have learnt, so the models are untrained and the data is noise.
With `--busy`, other processes keep every core busy while a model is compressed, and stop before it is timed
afresh. With `--files`, the results stay, and `--again` only times them.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path

import timm
import torch
import transformers
from torch import nn

import thinner
from benchmarks import cifar_resnet, serving
from benchmarks.arguments import add_names
from benchmarks.cost import timed
from benchmarks.results import Results, Row, cell, markdown_table
from benchmarks.tasks import Inputs

SAMPLES = 32


def images(side: int) -> Callable[[int], Inputs]:
    return lambda count: torch.randn(count, 3, side, side)


def tokens(count: int) -> Inputs:
    return {"input_ids": torch.randint(1000, (count, 64)), "attention_mask": torch.ones(count, 64).long()}


def bert() -> nn.Module:
    sizes = {"hidden_size": 384, "num_hidden_layers": 4, "intermediate_size": 1536, "vocab_size": 1000}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))


def vit() -> nn.Module:
    return timm.create_model("vit_tiny_patch16_224", depth=6)


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Inputs], float]] = {
    "resnet20": (cifar_resnet.resnet20, images(32), 1.5),
    "resnet10t": (lambda: timm.create_model("resnet10t"), images(160), 2),
    "resnet50": (lambda: timm.create_model("resnet50"), images(224), 1.5),
    "mobilenetv2_100": (lambda: timm.create_model("mobilenetv2_100"), images(224), 1.5),
    "efficientnet_lite0": (lambda: timm.create_model("efficientnet_lite0"), images(160), 1.3),
    "vit": (vit, images(224), 1.7),
    "bert": (bert, tokens, 2.5),
}
"""Each model, its inputs, and the speed-up to ask for."""
RUNTIMES = ("eager", "onnxruntime")
_PRODUCTS = """
import os
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy
matrix, parent = numpy.ones((512, 512)), os.getppid()
while os.getppid() == parent:
    matrix @ matrix
"""


@contextmanager
def other_work(processes: int) -> Iterator[None]:
    """Keep so many cores busy."""
    with ExitStack() as stack:
        for _ in range(processes):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", _PRODUCTS]))
            stack.callback(process.kill)
        yield


def make(name: str, runtime: str, device: str, folder: Path) -> Row:
    """Compress one model with an empty cache, and leave it in the folder with its original."""
    torch.manual_seed(0)
    build, draw, request = MODELS[name]
    model, os.environ["THINNER_CACHE"] = build().to(device), tempfile.mkdtemp(dir=folder)
    example, *data = (serving.apply(lambda t: t.to(device), draw(n)) for n in (1, *[8] * (SAMPLES // 8)))
    if not isinstance(example, dict):
        torch.optim.swa_utils.update_bn(data, model)
    where = "CUDAExecutionProvider" if (runtime, device) == ("onnxruntime", "cuda") else runtime
    result, seconds = timed(
        lambda: thinner.compress(
            model.eval(), data, speedup=request, runtime=where, example=example, threads=1
        )
    )
    torch.save((model, result.model, example), folder / "models.pt")
    if runtime != "eager":
        result.export(folder / "small.onnx", overwrite=True)
        serving.export(model, example, folder / "original.onnx")
    return {"request": request, "reported": result.report.speedup.median, "seconds": seconds}


def time_afresh(runtime: str, device: str, folder: Path) -> float:
    """The speed-up of what `make` left."""
    *models, example = torch.load(folder / "models.pt", weights_only=False)
    if runtime == "eager":
        return serving.speedup(*(serving.eager_work(model, example) for model in models))
    files = folder / "original.onnx", folder / "small.onnx"
    return serving.speedup(*(serving.Session(file, device).work(example) for file in files))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="a JSON file to merge rows into; all of it is printed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--files", type=Path, help="a folder in which to keep the models")
    parser.add_argument("--again", action="store_true", help="only time what an earlier run kept")
    parser.add_argument("--busy", action="store_true", help="keep every core busy while compressing")
    add_names(parser, "--models", MODELS)
    add_names(parser, "--runtimes", RUNTIMES)
    options = parser.parse_args()
    results = Results(options.results, keys=("model", "runtime"))
    torch.set_num_threads(1)
    for name, runtime in product(options.models, options.runtimes):
        print(f"{name}: {runtime}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            folder, keys = (
                Path(options.files or scratch, f"{name}-{runtime}"),
                {"model": name, "runtime": runtime},
            )
            folder.mkdir(parents=True, exist_ok=True)
            if options.again:
                row = results.find(**keys)[0]
            else:
                with other_work((os.cpu_count() or 1) if options.busy else 0):
                    row = make(name, runtime, options.device, folder)
            afresh = statistics.median(time_afresh(runtime, options.device, folder) for _ in range(3))
            results.add(
                **row
                | keys
                | {"afresh": afresh, "off": row["reported"] / afresh - 1, "met": afresh / row["request"]}
            )
    formats = {
        "request": "{:g}",
        "reported": "{:.2f}",
        "afresh": "{:.2f}",
        "off": "{:+.1%}",
        "met": "{:.0%}",
        "seconds": "{:.0f}",
    }
    lines = [
        [name, runtime, *(cell(row, *column) for column in formats.items())]
        for name, runtime in product(MODELS, RUNTIMES)
        for row in results.find(model=name, runtime=runtime)
    ]
    header = [
        "Model",
        "Runtime",
        "Asked for",
        "Reported",
        "Timed afresh",
        "Report off by",
        "Of the request",
        "Seconds",
    ]
    print(markdown_table(header, lines))


if __name__ == "__main__":
    main()
