"""A saved folder's plan.json, and reading the folder's files as untrusted data."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator
from pydantic_core import from_json
from torch import nn

from thinner.core.errors import ThinnerError, first_problem
from thinner.core.files import sha256_of
from thinner.core.state import modes_of
from thinner.core.weights import Ties
from thinner.graph.edits.base import Strict
from thinner.graph.edits.limits import check_edit_count, check_limits
from thinner.graph.edits.plan import Plan, plan_of
from thinner.graph.saving.attributes import Settings, weightless_layers
from thinner.graph.saving.folder import lies_inside, restore
from thinner.graph.saving.packing import Packing
from thinner.graph.saving.probe import NoiseProbe
from thinner.nn.switch import Subnet

MANIFEST, WEIGHTS = "plan.json", "weights.safetensors"
REPORT, PAGE, RECIPE, TOKENIZER = "report.json", "report.html", "recipe.toml", "tokenizer.json"
PROGRAM, CARD, PREPROCESSING, LABELS = "run.py", "MODEL_CARD.md", "preprocessing.json", "labels.json"
FORMAT: Literal[4] = 4
MOST_BYTES = 128 * 2**20
MOST_VALUES, MOST_CONTAINERS = 2**23, 2**20
"""Limits on the items in plan.json, and on its lists and objects."""
MOST_NESTING = 32


class Manifest(Strict):
    """The content of plan.json."""

    format: Literal[1, 2, 3, 4]
    """Each format only adds to the one before, which is read as it stands."""
    plan: Plan
    ties: dict[str, str]
    """Each further name of a shared tensor, with the name under which it is stored."""
    training: list[str]
    """The modules that are in train mode. The model itself is the empty name."""
    source: dict[str, Any] | None = None
    """Where the original came from, for the CLI."""
    digests: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each other file of the result. Before format 4, the reports and the recipe have none."""
    packed: dict[str, Packing] = Field(default_factory=dict)
    """The tensors that are stored in a compact coding."""
    extra_states: dict[str, Any] = Field(default_factory=dict)
    """What `get_extra_state` returned, for each module that has it."""
    subnets: dict[str, Subnet] = Field(default_factory=dict)
    """The subnet as which each elastic module runs, unless it is whole."""
    layers: dict[str, Settings] = Field(default_factory=dict)
    """The kinds and settings of torch's layers without weights."""
    probe: NoiseProbe | None = None

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        check_limits(self.plan)
        if _is_deeper(self.source, MOST_NESTING):
            raise ValueError(f"source is nested more than {MOST_NESTING} deep")
        return self


def is_saved(folder: str | os.PathLike[str]) -> bool:
    """Return whether this is the folder of a saved result."""
    restore(Path(folder))
    return os.path.isfile(Path(folder, MANIFEST))


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    """Read and validate a saved folder's plan.json."""
    if not is_saved(folder):
        raise ThinnerError(
            f"{folder} is not a saved result: it has no {MANIFEST}. Name a folder that thinner wrote."
        )
    path = file_inside(folder, MANIFEST)
    try:
        data = _parse(path)
        found = data.get("format") if isinstance(data, dict) else None
        if not (isinstance(found, int) and found > FORMAT):
            return Manifest.model_validate(data)
    except ValidationError as error:
        raise damaged(path, first_problem(error)) from error
    except ValueError as error:
        raise damaged(path, str(error)) from error
    raise ThinnerError(f"{path} has format {found}; this release reads up to {FORMAT}. Upgrade thinner.")


def manifest_of(model: nn.Module, **fields: Any) -> bytes:
    """Return the content of plan.json, refusing one that could not be read back."""
    fields["ties"] = Ties(model).aliases(buffers=True)
    fields["training"] = [name for name, flag in modes_of(model).items() if flag]
    try:
        manifest = Manifest(format=FORMAT, plan=plan_of(model), layers=weightless_layers(model), **fields)
        content = manifest.model_dump_json().encode()
        _check_size(content)
    except ValueError as error:
        why = first_problem(error) if isinstance(error, ValidationError) else error
        raise ThinnerError(
            f"The model is past the limits of a saved result ({why}). Export it instead."
        ) from error
    return content


def _check_size(content: bytes) -> None:
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    check_edit_count(content.count(b'"edit":'))
    if content.count(b",") > MOST_VALUES or content.count(b"[") + content.count(b"{") > MOST_CONTAINERS:
        raise ValueError(f"it is past the limit of {MOST_VALUES:,} values in {MOST_CONTAINERS:,} containers")


def own_files(folder: Path) -> dict[str, str | None] | None:
    """Return the files that were saved in a folder, each with its digest if that is known.

    It is None unless the folder's plan.json is a manifest of ours, of any format.
    """
    try:
        data = _parse(file_inside(folder, MANIFEST))
        has_fields = data.keys() >= {"format", "ties", "training"}
        if not (has_fields and data["plan"].keys() >= {"original", "edits"}):
            return None
        files = dict(data.get("digests", {})) | dict.fromkeys([MANIFEST, WEIGHTS])
        if data["format"] < 4:
            files = dict.fromkeys(_unlisted_files(folder, data)) | files
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return {name: digest for name, digest in files.items() if lies_inside(folder, name)}


def _unlisted_files(folder: Path, data: dict[str, Any]) -> list[str]:
    """Return the files that a manifest before format 4 does not name, as far as their content shows them."""
    source, names = data.get("source") or {}, []
    with suppress(OSError, ValueError, AttributeError):
        if _parse(folder / REPORT).keys() >= {"before", "after"}:
            names += [REPORT, PAGE]
    with suppress(OSError):
        if "model" in source and b"[[step]]" in (folder / RECIPE).read_bytes():
            names.append(RECIPE)
    return [*names, TOKENIZER] if source.get("tokenizer") else names


def _parse(file: Path) -> Any:
    with file.open("rb") as stream:
        content = stream.read(min(file.stat().st_size, MOST_BYTES) + 1)
    _check_size(content)
    return from_json(content)


def file_inside(folder: str | os.PathLike[str], name: str, digest: str | None = None) -> Path:
    """Return the path of a saved file, refusing a link out of the folder and a digest that differs."""
    path = Path(folder, name)
    if not path.is_file():
        raise damaged(path, "it is missing")
    if not path.resolve().is_relative_to(Path(folder).resolve()):
        raise ThinnerError(
            f"{path} is a link to a file outside its folder, and is not followed. "
            "If you trust it, copy the folder with the files themselves: cp -rL."
        )
    if digest and sha256_of(path) != digest:
        raise damaged(path, f"it is cut short, changed, or from another result than its {MANIFEST}")
    return path


def damaged(file: Path, why: str) -> ThinnerError:
    """Return the error for a file that is not as it was saved."""
    return ThinnerError(f"{file} is damaged ({why}). Save or copy it again.")


def _is_deeper(value: Any, most: int) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list) and (most == 0 or any(_is_deeper(item, most - 1) for item in items))
