"""The files of a saved folder that serve its model without thinner: a program, its settings and a card."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel, Field

from thinner.backends import Artifact
from thinner.backends.export.verb import Exported
from thinner.backends.onnxruntime import PROVIDER_SUFFIX
from thinner.backends.saved import file_name_of
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.graph.saving.manifest import CARD, LABELS, PREPROCESSING, PROGRAM
from thinner.graph.saving.paths import without_home
from thinner.report import wording
from thinner.report.summary import Report

log = logging.getLogger(__name__)

_NEEDS = {"arrays": [], "image": ["pillow"], "processor": ["pillow", "transformers"], "text": ["tokenizers"]}
_ARGUMENTS = {"arrays": "INPUT.npz", "image": "IMAGE", "processor": "IMAGE", "text": '"TEXT"'}


class Preprocessing(BaseModel):
    """How a file's inputs are made from what a user has. By default, they are read as arrays."""

    kind: Literal["arrays", "image", "processor", "text"] = "arrays"
    settings: dict[str, Any] = Field(default_factory=dict)
    makes: list[str] | None = None
    """The names of the inputs that it can make, or None for a single one of any name."""
    labels: Sequence[str] = ()

    def for_file(self, inputs: dict[str, list[int | None]]) -> "Preprocessing":
        """Return this if it gives a file all its inputs, for one sample, and otherwise arrays."""
        suffices = len(inputs) == 1 if self.makes is None else inputs.keys() <= set(self.makes)
        takes_one = all(shape[:1] in ([None], [1]) for shape in inputs.values())
        return self if suffices and takes_one else Preprocessing(labels=self.labels)


def library_for(report: Report) -> str | None:
    """Return the library that a result's program runs on. In PyTorch, one with a budget is its module."""
    runtime = report.after.latency.runtime if report.after.latency else ""
    if runtime == "eager":
        return "torch" if report.choice else None
    library = "onnxruntime" if runtime.endswith(PROVIDER_SUFFIX) else runtime
    return library if library in ("openvino", "onnxruntime") else None


def write_serving(
    folder: Path,
    report: Report,
    example: Batch,
    artifact: Artifact | None,
    export: Callable[[Path], Exported],
    preprocessing: Preprocessing,
) -> None:
    """Write the program and the card, and export the model if the runtime needs a file and it has none."""
    if not (library := library_for(report)):
        return
    if artifact:
        file, inputs = (
            file_name_of(artifact),
            artifact.backend.describe_file(artifact.current_content()).inputs,
        )
    else:
        file = "model.pt2" if library == "torch" else "model.onnx"
        try:
            inputs = export(folder / file).inputs
        except ThinnerError as error:
            log.warning(f"The folder holds no file that runs without thinner. {error}")
            return
    made = preprocessing.for_file(inputs)
    types = [str(tensor.dtype).removeprefix("torch.") for tensor in example.tensors]
    _write_json(folder / PREPROCESSING, {"inputs": dict(zip(inputs, types, strict=True)), **made.settings})
    if made.labels:
        _write_json(folder / LABELS, list(made.labels))
    fields = {
        "report": report,
        "wording": wording,
        "file": file,
        "inputs": inputs,
        "library": library,
        "made": made,
        "needs": " ".join(["numpy", library, *_NEEDS[made.kind]]),
        "argument": _ARGUMENTS[made.kind],
        "classifies": report.agreement.top1 is not None or bool(made.labels),
    }
    for name in (PROGRAM, CARD):
        text = _templates().get_template(f"{name}.jinja").render(fields)
        (folder / name).write_bytes(without_home(text.encode()))


def usage_of(folder: Path) -> str:
    """Return what a saved folder's program takes, as its first line says."""
    return (folder / PROGRAM).read_text(encoding="utf-8").partition("\n")[0].rpartition(" ")[2]


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")


@cache
def _templates() -> Environment:
    """Nothing is escaped, so users' text goes only into JSON files, and into the card's indented blocks."""
    loader = PackageLoader("thinner.report")
    return Environment(
        loader=loader,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
