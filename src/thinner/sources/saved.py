"""What a saved result remembers of its source, so that its folder alone names a model.

The folder is data. It can name a hub's architecture, which is built from the config beside the
name without a download, and may ask for no more than the folder accounts for. A Python file is run
only if the caller names it.
"""

import logging
import math
import re
import shlex
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from thinner.backends.export.verb import ROWS, Exported, export
from thinner.backends.saved import artifact_note, load_artifact, read_artifact
from thinner.calibration.decoder_targets import with_targets
from thinner.core.digests import digest_bytes
from thinner.core.errors import MissingExtraError, ThinnerError, brief, first_problem
from thinner.core.state import clone
from thinner.core.weights import device_of
from thinner.graph.edits.primitives import MOST_OUTPUTS
from thinner.graph.saving import store
from thinner.graph.saving.companions import Companions, has_config
from thinner.graph.saving.manifest import (
    MANIFEST,
    RECIPE,
    TOKENIZER,
    WEIGHTS,
    damaged,
    file_inside,
    read_manifest,
)
from thinner.graph.saving.paths import short_command, short_path
from thinner.nn.packed import Packed
from thinner.report.result import Result
from thinner.report.serving import library_for
from thinner.sources.example import example_from, without_labels
from thinner.sources.huggingface import describe_tokenizer, rebuild_tokenizer
from thinner.sources.loaded import LoadedModel
from thinner.sources.models import HUBS, build
from thinner.sources.options import DataOptions
from thinner.sources.preprocessing import preprocessing_of

log = logging.getLogger(__name__)

MAX_LAYERS = 4096
"""The limit on each count of layers in a config. A library may make a list so long before any module."""
WEIGHTS_PER_BYTE, ALWAYS_ALLOWED = 64, 2**28
"""An original may have WEIGHTS_PER_BYTE weights for each saved byte, plus ALWAYS_ALLOWED."""

_COUNTS = {
    re.compile(r"(^|_)(layers?|depths?|blocks|stages|repeats|experts)$"): MAX_LAYERS,
    re.compile(r"^num_(labels|classes)$"): MOST_OUTPUTS,
}
_NO_COUNTS = ("label2id", "generation")
"""Keys that hold no count of layers: a class may be called "layer", and a cache has blocks."""


class SavedSource(BaseModel):
    """The `source` of a saved result's manifest."""

    model_config = ConfigDict(extra="forbid")

    model: str = ""
    config: dict[str, Any] = {}
    options: DataOptions = DataOptions()
    tokenizer: dict[str, Any] | None = None
    """The settings that go with the folder's `tokenizer.json`, and that file's SHA-256."""


def needs_architecture(spec: str) -> bool:
    """Tell whether a result made from this source can be opened only with `--model`."""
    return spec.partition(":")[0] not in HUBS


def save_result(
    result: Any, loaded: LoadedModel, folder: Path, *, overwrite: bool = False, recipe: str = ""
) -> None:
    """Save what was made of `loaded`, with all that `open_saved` needs and the recipe that repeats it."""
    source = SavedSource(model=short_path(loaded.spec), config=loaded.config, options=loaded.options)
    text, settings = describe_tokenizer(loaded.tokenizer) or ("", {})
    if text:
        source.tokenizer = settings | {"sha256": digest_bytes(text, 64)}
    files = {name: content for name, content in {TOKENIZER: text, RECIPE: recipe}.items() if content}
    report, beside = getattr(result, "report", None), list[Any]()
    if report:
        report.command = short_command(report.command)
    if report and report.portable and has_config(result.model):
        origin = getattr(loaded.model, "name_or_path", "")
        parts = _as_stored(result.model, loaded), loaded.tokenizer, loaded.processor, Companions(origin)
        beside = [part for part in parts if part is not None]
    if isinstance(result, Result) and library_for(result.report):
        result = replace(result, preprocessing=preprocessing_of(loaded))
        beside = beside or [part for part in [loaded.processor] if part is not None]
    store.save(
        result, folder, overwrite=overwrite, source=source.model_dump(mode="json"), files=files, beside=beside
    )


def _as_stored(model: nn.Module, loaded: LoadedModel) -> nn.Module:
    """Convert a model back to the half precision that its weights came in, if they did."""
    return model if loaded.stored in (None, loaded.dtype) else clone(model).to(loaded.stored)


def open_saved(folder: Path, options: DataOptions, architecture: str | None = None) -> LoadedModel:
    """Open a saved model with the options that it was made with, except those that `options` states."""
    source = _read_source(folder)
    kept = {name: value for name, value in source.options.stated.items() if name not in options.stated}
    if kept:
        log.info(f"Remembered in {folder}: {DataOptions(**kept)}")
    options = DataOptions(**kept, **options.stated)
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
        loaded = _rebuild(folder, source.config, builder)
        if has_config(loaded.model):  # where a later hand-over finds the companion files
            is_portable = (folder / "config.json").is_file()
            vars(loaded.model)["name_or_path"] = (
                str(folder) if is_portable else source.model.removeprefix("hf:")
            )
    if source.tokenizer:
        loaded.tokenizer = _read_tokenizer(folder, source.tokenizer)
    return replace(loaded, model=store.load(folder, loaded.model).eval())


def has_artifact(spec: str) -> bool:
    """Tell whether `spec` names a saved result for which a back end's file stands, and log it if so."""
    note = artifact_note(spec)
    if note:
        log.info(f"{spec} is a result in {note.precision or 'float'}, for which {note.file} stands.")
    return note is not None


def as_served(spec: str, loaded: LoadedModel, data: Any) -> nn.Module:
    """Return what to score: the model or, if the result has one, its file behind the model's interface."""
    if not has_artifact(spec):
        return loaded.model
    return load_artifact(spec, loaded.model, example_from(data, loaded).to(device_of(loaded.model))).model


def _read_source(folder: Path) -> SavedSource:
    try:
        return SavedSource.model_validate(read_manifest(folder).source or {})
    except ValidationError as error:
        raise ThinnerError(
            f"The `source` in {folder}/plan.json is damaged or from a newer thinner "
            f"({first_problem(error)}). Open the folder with thinner.load."
        ) from error


def _read_tokenizer(folder: Path, settings: dict[str, Any]) -> Any:
    """Rebuild the saved tokenizer. Return None if its file has changed; `--tokenizer` then stands in."""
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


def export_source(
    spec: str,
    open_model: Callable[[], tuple[Any, Any, Any]],
    path: Path,
    in_float: bool = False,
    **options: Any,
) -> Exported:
    """Write a saved result's own file, or else export the model, example and data from `open_model`."""
    if not in_float and has_artifact(spec):
        backend, content, _ = read_artifact(spec)
        return backend.export_file(content, path, **options)
    model, example, data = open_model()
    if any(isinstance(module, Packed) for module in model.modules()):
        raise ThinnerError(
            f"{spec} has packed weights, and already holds its served file. Copy that from there."
        )
    if data is not None:  # prepared as the example is
        data = (with_targets(model, without_labels(batch).rows(slice(ROWS))) for batch in data)
    return export(model, example, path, data=data, **options)


class _TooLargeError(ThinnerError):
    """The config asks for more than the plan accounts for."""


def _rebuild(folder: Path, config: dict[str, Any], build: Callable[[], LoadedModel]) -> LoadedModel:
    """Call `build`, once a trial on the meta device shows that it makes about the plan's original."""
    shapes = read_manifest(folder).plan.original
    weights = sum(map(math.prod, shapes.values()))
    most = {
        "modules": 16 * len(shapes) + 256,
        "tensors": 16 * len(shapes) + 256,
        "weights": 4 * weights + 2**20,
        "values in buffers": 4 * weights + ALWAYS_ALLOWED,
    }
    try:
        if weights > WEIGHTS_PER_BYTE * file_inside(folder, WEIGHTS).stat().st_size + ALWAYS_ALLOWED:
            raise _TooLargeError(
                f"an original of {weights:,} weights is past the limit for so small a result"
            )
        _check_counts("", config)
        try:
            with _limited(most), torch.device("meta"):
                build()
        except Exception as error:  # some architectures cannot be built without values
            if isinstance(error, _TooLargeError):
                raise
        with _limited(most):
            return build()
    except _TooLargeError as error:
        raise damaged(folder / MANIFEST, str(error)) from error


def _check_counts(key: str, value: Any) -> None:
    if isinstance(value, dict | list) and key not in _NO_COUNTS:
        for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            _check_counts(name, item)
    elif isinstance(value, int | float):
        for pattern, most in _COUNTS.items():
            if value > most and pattern.search(key):
                raise _TooLargeError(f"its config has {key} = {value:,}, and the limit is {most:,}")


@contextmanager
def _limited(most: dict[str, int]) -> Iterator[None]:
    """Raise as soon as this thread has registered more modules, tensors or values than `most` allows."""
    thread, made = threading.get_ident(), Counter[str]()

    def count(holder: nn.Module, name: str, item: Any) -> None:
        if threading.get_ident() != thread or item is None:
            return
        made["tensors" if isinstance(item, Tensor) else "modules"] += 1
        if isinstance(item, Tensor):
            made["weights" if isinstance(item, nn.Parameter) else "values in buffers"] += item.numel()
        for what, amount in made.items():
            if amount > most[what]:
                raise _TooLargeError(f"its config builds over {most[what]:,} {what}, the limit for its plan")

    with (
        hooks.register_module_module_registration_hook(count),
        hooks.register_module_parameter_registration_hook(count),
        hooks.register_module_buffer_registration_hook(count),
    ):
        yield
