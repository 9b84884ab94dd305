"""What a saved result remembers of its source, so that its folder alone names a model.

The folder is data. It can name a hub's architecture, which is built from the config beside the
name without a download. A Python file is run only if the caller names it.
"""

import logging
import shlex
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import nn

from thinner.backends.onnxruntime.backend import OnnxRuntime
from thinner.core.errors import MissingExtraError, ThinnerError, brief, require
from thinner.core.state import clone, device_of
from thinner.graph.saving import store
from thinner.graph.saving.companions import Companions, has_config
from thinner.graph.saving.manifest import (
    TOKENIZER,
    damaged,
    file_inside,
    first_problem,
    is_saved,
    read_manifest,
)
from thinner.graph.saving.paths import short_command, short_path
from thinner.sources.example import example_from
from thinner.sources.huggingface import describe_tokenizer, rebuild_tokenizer
from thinner.sources.loaded import Loaded
from thinner.sources.models import HUBS, build
from thinner.sources.options import Options
from thinner.sources.rebuilding import rebuild

log = logging.getLogger(__name__)


class Source(BaseModel):
    """The `source` of a saved result's manifest."""

    model_config = ConfigDict(extra="forbid")

    model: str = ""
    config: dict[str, Any] = {}
    options: Options = Options()
    tokenizer: dict[str, Any] | None = None
    """The settings that go with the folder's `tokenizer.json`, and that file's SHA-256."""


def needs_architecture(spec: str) -> bool:
    """Whether a result made from this source can be opened only with `--model`."""
    return spec.partition(":")[0] not in HUBS


def save_result(
    result: Any, loaded: Loaded, folder: Path, *, overwrite: bool = False, recipe: str = ""
) -> None:
    """Save what was made of `loaded`, with all that `open_saved` needs and the recipe that repeats it."""
    source = Source(model=short_path(loaded.spec), config=loaded.config, options=loaded.options)
    text, settings = describe_tokenizer(loaded.tokenizer) or ("", {})
    if text:
        source.tokenizer = settings | {"sha256": sha256(text.encode()).hexdigest()}
    files = {name: content for name, content in {TOKENIZER: text, store.RECIPE: recipe}.items() if content}
    report, beside = getattr(result, "report", None), list[Any]()
    if report:
        report.command = short_command(report.command)
    if report and report.portable and has_config(result.model):
        origin = getattr(loaded.model, "name_or_path", "")
        parts = _as_stored(result.model, loaded), loaded.tokenizer, loaded.processor, Companions(origin)
        beside = [part for part in parts if part is not None]
    store.save(
        result, folder, overwrite=overwrite, source=source.model_dump(mode="json"), files=files, beside=beside
    )


def _as_stored(model: nn.Module, loaded: Loaded) -> nn.Module:
    """Half-precision weights are handed over as they came."""
    return model if loaded.stored in (None, loaded.dtype) else clone(model).to(loaded.stored)


def open_saved(folder: Path, options: Options, architecture: str | None = None) -> Loaded:
    """The saved model with the options that it was made with, except those that `options` states."""
    source = _read_source(folder)
    kept = {name: value for name, value in source.options.stated.items() if name not in options.stated}
    if kept:
        log.info(f"Remembered in {folder}: {Options(**kept)}")
    options = Options(**kept, **options.stated)
    if architecture and (
        source.model not in (architecture, short_path(architecture)) or needs_architecture(architecture)
    ):
        loaded = build(architecture, options, {}, pretrained=False)
    elif needs_architecture(source.model) or (source.model.startswith("hf:") and not source.config):
        origin = f"from {source.model!r}" if source.model else "in Python"
        raise ThinnerError(
            f"{folder} was made {origin}, and opening a folder never runs code. "
            f"Name the original architecture: add --model {shlex.quote(source.model or 'file.py:factory')}"
        )
    else:
        builder = partial(build, source.model, options, source.config, pretrained=False)
        loaded = rebuild(folder, source.config, builder)
        if has_config(loaded.model):  # where a later hand-over finds the companion files
            is_portable = (folder / "config.json").is_file()
            vars(loaded.model)["name_or_path"] = (
                str(folder) if is_portable else source.model.removeprefix("hf:")
            )
    if source.tokenizer:
        loaded.tokenizer = _read_tokenizer(folder, source.tokenizer)
    return replace(loaded, model=store.load(folder, loaded.model).eval())


def read_quantized(spec: str) -> bytes | None:
    """The int8 file of a saved result that has one."""
    if not is_saved(spec):
        return None
    digest = read_manifest(spec).digests.get(store.QUANTIZED)
    if not digest:
        return None
    file = file_inside(spec, store.QUANTIZED, digest)
    content = file.read_bytes()
    _check_self_contained(content, file)
    log.info(f"{spec} is an int8 result, so {store.QUANTIZED} stands for it.")
    return content


def as_served(spec: str, loaded: Loaded, data: Any) -> nn.Module:
    """What to score: the model or, for an int8 result, its file behind the model's interface."""
    if not (content := read_quantized(spec)):
        return loaded.model
    runtime = OnnxRuntime("onnxruntime", torch.get_num_threads())
    return runtime.open(content, loaded.model, example_from(data, loaded).to(device_of(loaded.model)))


def _check_self_contained(content: bytes, file: Path) -> None:
    """An ONNX file can name other files to take its weights from."""
    onnx, protobuf = require("onnx", "export"), require("google.protobuf.message", "export")
    try:
        parts = [onnx.ModelProto.FromString(content)]
    except protobuf.DecodeError as error:
        raise damaged(file, brief(error)) from error
    for part in parts:
        if isinstance(part, onnx.TensorProto):
            if part.external_data:
                raise damaged(file, "it refers to another file")
            continue
        for field, value in part.ListFields():
            if field.message_type:
                parts += [value] if isinstance(value, protobuf.Message) else value


def _read_source(folder: Path) -> Source:
    try:
        return Source.model_validate(read_manifest(folder).source or {})
    except ValidationError as error:
        raise ThinnerError(
            f"The `source` in {folder}/plan.json is damaged or from a newer thinner "
            f"({first_problem(error)}). Open the folder with thinner.load."
        ) from error


def _read_tokenizer(folder: Path, settings: dict[str, Any]) -> Any:
    """None unless the folder itself holds the very file that was saved; `--tokenizer` then stands in."""
    try:
        file = file_inside(folder, TOKENIZER, str(settings.get("sha256")))
    except ThinnerError:
        log.warning(f"{folder / TOKENIZER} is missing or has changed, and is not used.")
        return None
    try:
        return rebuild_tokenizer(file.read_bytes().decode(), settings)
    except MissingExtraError:
        raise
    except Exception as error:  # the library raises no narrower kind
        raise damaged(file, brief(error)) from error
