"""The speed of the sparse kernels over the fastest dense path of PyTorch, on as many threads as torch has.

`layers` takes each distinct layer of ResNet-50 and BERT-base alone, `resnet50` and `vit` whole models, and
`peak` each kernel's share of the core's rate of multiply-adds. Everything in a row is timed in turn.
"""

import ctypes
import statistics
import tempfile
import time
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn

import thinner
from benchmarks import dense_rivals, serving
from benchmarks.arguments import add_names
from benchmarks.results import markdown_table
from thinner.core.timing import seconds_of, time_in_turn
from thinner.kernels.codegen import target
from thinner.kernels.codegen.code import Code, LocalVariable
from thinner.kernels.convolutions import altered
from thinner.kernels.layer import SparseLayer, fill
from thinner.kernels.native.tuning import CPU, alone
from thinner.nn.sparse import Choice, Compiled, Program, Step

TOKENS = 128
MODELS = {"resnet50": ("resnet50.a1_in1k", True), "vit": ("vit_base_patch16_224", False)}
"""Each model's name in timm, and whether it has its trained weights."""


def time_pair(works: dict) -> dict:
    """The median seconds of each."""
    times = time_in_turn([partial(seconds_of, work, CPU) for work in works.values()])
    return dict(zip(works, np.median(times, axis=1), strict=True))


def distinct_layers(batch: int) -> list[tuple[nn.Module, torch.Tensor]]:
    """Each with an input. ResNet-50's first and last layer are left out."""
    shapes = {}

    def note(layer, args):
        shapes[
            layer.in_channels,
            layer.out_channels,
            layer.kernel_size,
            layer.stride,
            layer.padding,
            args[0].shape[1:],
        ] = None

    model = timm.create_model("resnet50").eval()
    for layer in [m for m in model.modules() if isinstance(m, nn.Conv2d)][1:]:
        layer.register_forward_pre_hook(note)
    model(torch.zeros(1, 3, 224, 224))
    found = [(nn.Conv2d(*geometry), torch.randn(batch, *shape)) for *geometry, shape in shapes]
    return found + [
        (nn.Linear(n, m), torch.randn(batch * TOKENS, n)) for n, m in [(768, 768), (768, 3072), (3072, 768)]
    ]


def as_layer(module: nn.Module, weight: torch.Tensor) -> SparseLayer:
    window = {}
    if isinstance(module, nn.Conv2d):
        window = {"kernel": module.kernel_size, "stride": module.stride, "padding": [module.padding] * 2}
    return SparseLayer.of(
        Step(layer="layer", inputs=weight.shape[1], outputs=len(weight), **window), weight, module.bias
    )


def layer_row(module: nn.Module, x: torch.Tensor, sparsities: list[float]) -> dict:
    """Each way's speed over the fastest dense one of PyTorch."""
    dense = dense_rivals.torch_paths(nn.Sequential(module).eval(), x)
    works = dense | {"ONNX Runtime, dense": dense_rivals.onnx_layer(module, x)}
    shape = tuple(x.shape) if x.ndim == 4 else (1, x.shape[1], 1, len(x))
    for sparsity in sparsities:
        layer = as_layer(module, weight := dense_rivals.masked(module.weight, sparsity))
        ours = {
            c: alone(layer, c, shape) for c in (Choice(kernel="sparse-conv"), Choice(kernel="sparse-panel"))
        }
        best = min(ours, key=lambda choice: min(seconds_of(ours[choice], CPU) for _ in range(6)))
        compiled = Compiled(Program(spatial=x.ndim == 4, steps=(layer.changed(choice=best).step,))).eval()
        fill(compiled, [layer])
        works[f"{sparsity:.0%}"] = ours[best]
        works[f"{sparsity:.0%}, plain tensors"] = partial(compiled, x)
        works[f"{sparsity:.0%}, torch's CSR"] = dense_rivals.csr_layer(module, weight, x)
    times = time_pair(works)
    return {name: min(times[path] for path in dense) / times[name] for name in works if name not in dense}


def layers(options) -> str:
    found = distinct_layers(options.batch)
    rows = [layer_row(module, x, options.sparsities) for module, x in found]
    own = [f"{sparsity:.0%}" for sparsity in options.sparsities]
    lines = [
        [
            "x".join(map(str, module.weight.shape)),
            getattr(module, "stride", [""])[0],
            "x".join(map(str, x.shape)),
        ]
        + [f"{row[name]:.2f}" for name in own]
        for (module, x), row in zip(found, rows, strict=True)
    ]
    means = [[name, f"{statistics.geometric_mean(row[name] for row in rows):.2f}"] for name in rows[0]]
    tables = (
        markdown_table(["Weight", "Stride", "Input", *own], lines),
        markdown_table(["", "Geometric mean"], means),
    )
    return "\n\n".join(tables)


def whole(name: str, options) -> str:
    model = timm.create_model(*MODELS[name]).eval()
    x = torch.randn(options.batch, 3, 224, 224)
    dense = dense_rivals.torch_paths(model, x)
    if not (file := Path(options.files, f"{name}.onnx")).exists():
        serving.export(model, x[:1], file)
    works, more = dense | {"ONNX Runtime": dense_rivals.onnx_work(str(file), x)}, {}
    for sparsity in options.sparsities:
        sparse, start = dense_rivals.thinned(model, sparsity), time.perf_counter()
        fast = thinner.compile_sparse(sparse, x)
        more[f"{sparsity:.0%}"] = [f"{time.perf_counter() - start:.1f}", f"{fast.sparse_report.error:.0e}"]
        works[f"{sparsity:.0%}"] = partial(fast, x)
    times = time_pair(works)
    best = min(times[path] for path in dense)
    lines = [
        [way, f"{1000 * t:.1f}", f"{best / t:.2f}", *more.get(way, ["", ""])] for way, t in times.items()
    ]
    return markdown_table([name, "ms", "Speed", "Seconds to compile", "Error"], lines)


def peak_rate() -> float:
    """The multiply-adds a second of a loop that does nothing else."""
    host, turns, sums = target.current(), 100_000, 12
    code = Code(2, host.lanes)
    count, address = code.arguments
    factor = code.load(address)
    totals = [LocalVariable(factor + float(n)) for n in range(sums)]
    with code.loop(count):
        for total in totals:
            total.set(code.math("fmuladd", factor, factor, total.get()))
    code.store(address, sum((total.get() for total in totals), factor))
    loop = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(target.load(code.finish(), host))
    scratch = torch.zeros(host.lanes)
    return turns * sums * host.lanes / time_pair({"": lambda: loop(turns, scratch.zero_().data_ptr())})[""]


def peak(options) -> str:
    """On a 3x3 convolution of 128 channels at 28x28. Only the non-zeros' multiply-adds count."""
    module, shape = nn.Conv2d(128, 128, 3, padding=1), (1, 128, 28, 28)
    at = {s: as_layer(module, dense_rivals.masked(module.weight, s)) for s in (0, 0.8, 0.9, 0.95)}
    runs = (torch.rand(32, 128, 3, 3) < 0.1).repeat_interleave(4, 0)
    mixed = as_layer(module, torch.where(torch.rand(128, 128, 1, 1) < 0.2, module.weight, at[0.95].weight()))
    cases = {
        (f"{s:.0%}", Choice(kernel=k)): at[s]
        for k in ("sparse-conv", "sparse-panel")
        for s in (0.8, 0.9, 0.95)
    }
    cases["90%, 8 bits", Choice(kernel="sparse-panel")] = altered(at[0.9], 1, 8)
    cases["90%, in runs", Choice(kernel="sparse-panel", run=4)] = as_layer(module, module.weight * runs)
    cases |= {
        ("a fifth of the kernels full, the rest 95%", Choice(kernel=k)): mixed
        for k in ("sparse-panel", "dsc")
    }
    cases |= {("none", Choice(kernel=k, run=4)): at[0] for k in ("sparse-panel", "winograd")}
    cases["none", rival := Choice(kernel="dense-onednn")] = at[0]
    times, rate = time_pair({key: alone(layer, key[1], shape) for key, layer in cases.items()}), peak_rate()
    lines = [
        [
            choice,
            zeros,
            f"{times['none', rival] / t:.2f}",
            f"{cases[zeros, choice].step.nonzeros * 28**2 / t / rate:.0%}",
        ]
        for (zeros, choice), t in times.items()
    ]
    return markdown_table(
        ["Kernel", "Zeros", "Speed", f"Of {rate / 1e9:.0f} G multiply-adds a second"], lines
    )


PARTS = {"layers": layers, **{name: partial(whole, name) for name in MODELS}, "peak": peak}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_names(parser, "--parts", PARTS)
    parser.add_argument("--sparsities", type=float, nargs="*", default=[0.8, 0.9, 0.95])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--files", type=Path, help="a folder in which to keep the ONNX files")
    options = parser.parse_args()
    dense_rivals.keep_freed_memory()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        options.files = options.files or scratch
        for name in options.parts:
            print(PARTS[name](options), end="\n\n")


if __name__ == "__main__":
    main()
