"""An artifact's file in the folder of a saved result, with a note of the back end that reads it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import nn

from thinner.backends.backend import BACKENDS, Artifact, Backend
from thinner.backends.resolve import RuntimeSpec, read_backend
from thinner.core.batches import as_example
from thinner.core.errors import ThinnerError, brief
from thinner.graph.saving.manifest import damaged, file_inside, is_saved, read_manifest

NOTE = "artifact.json"


class ArtifactNote(BaseModel):
    """The content of artifact.json. The defaults describe the int8 file of 0.1.0, which came without one."""

    file: str = "model.int8.onnx"
    runtime: str = "onnxruntime"
    precision: str | None = "int8"
    float_type: str = "float32"
    unquantized: list[str] = []


class SavedArtifact(NamedTuple):
    """A file that was read from a saved folder and checked."""

    backend: Backend
    content: bytes
    note: ArtifactNote


def file_name_of(artifact: Artifact) -> str:
    """Return what an artifact is called in a result's folder."""
    return f"model.{artifact.precision.name if artifact.precision else 'float'}{artifact.backend.suffix}"


def artifact_files(artifact: Artifact) -> dict[str, bytes]:
    """Return the files by which an artifact is saved in a result's folder, by name."""
    backend, precision = artifact.backend, artifact.precision.name if artifact.precision else None
    name = file_name_of(artifact)
    note = ArtifactNote(
        file=name,
        runtime=type(backend).name,
        precision=precision,
        float_type=artifact.precision.float_type if artifact.precision else "float32",
        unquantized=list(artifact.unquantized),
    )
    return {name: artifact.current_content(), NOTE: note.model_dump_json().encode()}


def artifact_note(folder: str | os.PathLike[str]) -> ArtifactNote | None:
    """Return what a folder says of its artifact, or None if it is not a saved result that has one."""
    digests = read_manifest(folder).digests if is_saved(folder) else {}
    if NOTE not in digests:
        return ArtifactNote() if ArtifactNote().file in digests else None
    path = file_inside(folder, NOTE, digests[NOTE])
    try:
        note = ArtifactNote.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise damaged(path, brief(error)) from error
    if note.file not in digests:
        raise damaged(path, f"{note.file!r} was not saved with it")
    return note


def read_artifact(folder: str | os.PathLike[str], runtime: RuntimeSpec = None) -> SavedArtifact:
    """Read the artifact of a saved result. A folder can name only a registered back end."""
    note = artifact_note(folder)
    if note is None:
        raise ThinnerError(f"{folder} holds no back end's file. Open the model itself with thinner.load.")
    if runtime is None and note.runtime not in BACKENDS:
        raise ThinnerError(
            f"{Path(folder, note.file)} is for the back end {note.runtime!r}, which is not registered. "
            "Open it in Python, with thinner.backends.load_artifact(folder, model, example, runtime=...)."
        )
    backend = read_backend(runtime or note.runtime, torch.get_num_threads())
    path = file_inside(folder, note.file, read_manifest(folder).digests[note.file])
    content = path.read_bytes()
    backend.check_file(content, path)
    return SavedArtifact(backend, content, note)


def load_artifact(
    folder: str | os.PathLike[str], model: nn.Module, example: Any, *, runtime: RuntimeSpec = None
) -> Artifact:
    """Load the file that a saved result was timed and scored by.

    Args:
        folder: What `result.save` wrote.
        model: The result's model, as `thinner.load` returns it.
        example: An input of the model.
        runtime: The back end, if it is not registered.
    """
    saved = read_artifact(folder, runtime)
    precision = next((p for p in saved.backend.precisions if p.name == saved.note.precision), None)
    if precision and precision.float_type != saved.note.float_type:
        precision = replace(precision, float_type=saved.note.float_type)
    example = as_example(model, example)
    return Artifact(saved.backend, model, example, saved.content, precision, saved.note.unquantized)
