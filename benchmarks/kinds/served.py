"""DETR and Whisper's encoder in OpenVINO, with all of thinner's ways, beside OpenVINO as it comes and NNCF.

Every file is scored and timed by `serving.py`. Speed is over the float32 original in OpenVINO.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

import thinner
from benchmarks import serving
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.cost import timed
from benchmarks.kinds.language import Speech
from benchmarks.kinds.vision import Detection
from benchmarks.results import Results, Row, cell, markdown_table

NNCF_SAMPLES = 48
COLUMNS = {
    "Score": ("score", "{:.1f}"),
    "Speed-up": ("speedup", "{:.2f}"),
    "MACs kept": ("macs", "{:.2f}"),
    "Seconds": ("seconds", "{:.0f}"),
}


class Part(NamedTuple):
    """A module that takes one tensor, its data, the speed-ups to ask for, and the score of a file of it."""

    model: nn.Module
    data: list[Tensor]
    speedups: tuple[float, ...]
    score: Callable[[serving.Served], float]


class Outputs(nn.Module):
    """Returns the named outputs of a model, and no others."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.eval()

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        output = self.model(x)
        return {name: output[name] for name in self.names}


def detector(folder: Path) -> Part:
    kind = Detection(folder)

    def score(served: serving.Served) -> float:
        def detect(pixel_values: Tensor) -> SimpleNamespace:
            logits, boxes = map(torch.cat, zip(*map(served.outputs, pixel_values.split(1)), strict=True))
            return SimpleNamespace(logits=logits, pred_boxes=boxes)

        return kind.score(detect)

    data = [batch["pixel_values"] for batch in kind.training[: kind.fitted]]
    return Part(Outputs(kind.model, "logits", "pred_boxes"), data, (2,), score)


def speech_encoder(folder: Path) -> Part:
    """The decoder stays as it is, in PyTorch."""
    kind = Speech(folder)

    def score(served: serving.Served) -> float:
        def generate(input_features: Tensor, **options: Any) -> Tensor:
            heard = BaseModelOutput(served.outputs(input_features)[0])
            return kind.model.generate(encoder_outputs=heard, **options)

        return kind.score(SimpleNamespace(generate=generate))

    encoder = Outputs(kind.model.get_encoder(), "last_hidden_state")
    return Part(encoder, [heard["input_features"] for heard in kind.recordings[: kind.fitted]], (3,), score)


PARTS = {"detection": detector, "speech": speech_encoder}


def rows_of(part: Part, folder: Path) -> dict[str, Row]:
    """Make, score and time every tool's file."""
    example, original = part.data[0][:1], folder / "original.onnx"
    torch.onnx.export(part.model, (example,), verbose=False).save(original)
    nncf = serving.nncf_int8(original, part.data, folder / "nncf.xml", True, NNCF_SAMPLES)
    files = {"original": (original, "f32"), "openvino": (original, "default"), "nncf": (nncf, "default")}
    rows: dict[str, Row] = {tool: {} for tool in files}
    options = {"runtime": "openvino", "precision": "auto", "example": example, "threads": 1}
    for speedup in part.speedups:
        result, seconds = timed(
            lambda s=speedup: thinner.compress(part.model, part.data, speedup=s, **options)
        )
        print(report := result.report, file=sys.stderr)
        result.export(file := folder / f"{speedup}.onnx")
        tool = f"thinner, speedup={speedup}"
        files[tool] = file, serving.PRECISIONS[report.float_type]
        rows[tool] = {"seconds": seconds, "macs": report.after.macs / report.before.macs}
    served = {tool: serving.OpenVinoSession(*file, example) for tool, file in files.items()}
    works = [each.work(example) for each in served.values()]
    for tool, speedup in zip(served, [1.0, *serving.speedups(works[0], works[1:], 5)], strict=True):
        rows[tool] |= {"speedup": speedup, "score": part.score(served[tool])}
    return rows


@torch.no_grad()
def main() -> None:
    parser = benchmark_parser(__doc__)
    add_names(parser, "--kinds", PARTS)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    results = Results(options.results, keys=("kind", "tool"))
    for name in options.kinds:
        with TemporaryDirectory() as folder:
            for tool, row in rows_of(PARTS[name](options.data), Path(folder)).items():
                results.add(kind=name, tool=tool, **row)
    lines = [[row["kind"], row["tool"], *(cell(row, *c) for c in COLUMNS.values())] for row in results.rows]
    print(markdown_table(["Model", "Tool", *COLUMNS], lines))


if __name__ == "__main__":
    main()
