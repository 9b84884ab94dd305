"""The command `thinner explain`, which writes a page of saliency maps and other pictures."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import thinner
from thinner.cli.command import CommandOutput
from thinner.cli.options import OUT_FLAGS
from thinner.core.files import check_free
from thinner.sources.model_source import ModelSource

log = logging.getLogger(__name__)

_METHODS = "fgvis, minimal-image, empirical-rf or netdissect (all). May be repeated."
_UNITS = "A unit whose field to measure (the 3 strongest). May be repeated."


def explain(
    source: ModelSource,
    data: Annotated[Path, Option("--data", "--eval-data", help="Images. Of a folder, the test split.")],
    out: Annotated[Path, Option(*OUT_FLAGS, help="The page to write.")] = Path("explanation.html"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the page.")] = False,
    compressed: Annotated[str | None, Option(help="A result made from MODEL, to show what changed.")] = None,
    method: Annotated[list[str] | None, Option(help=_METHODS)] = None,
    unit: Annotated[list[int] | None, Option(help=_UNITS)] = None,
    **options: Any,
) -> CommandOutput:
    """Write a page that shows what an image classifier looks at, and what compression changed."""
    from thinner.graph.saving.manifest import is_saved
    from thinner.sources.data import files_of, open_data
    from thinner.sources.files import find_files
    from thinner.sources.images import image_batcher
    from thinner.sources.saved import has_artifact

    check_free(out, overwrite)
    files = find_files(data, "evaluation")
    loaded = source.open()
    if compressed:
        original = source.architecture if is_saved(source.model) else source.model
        architecture = original if is_saved(compressed) else None
        other = replace(
            source, model=compressed, weights=None, architecture=architecture, options=loaded.options
        )
        options["compressed"] = other.open().model
    if has_artifact(source.model) or (compressed and has_artifact(compressed)):
        log.warning("But that file has no gradients, so this page is about the float model.")
    if "concepts" in options:
        to_batch = image_batcher(loaded)
        options["transform"] = lambda image: to_batch([image]).tensors[0][0]
    if unit:
        options["units"] = unit
    loader = open_data(files, loaded, "evaluation")
    numbers: Any = loader.dataset
    files = files_of(loader)
    paths = [*(files.in_classes or files.paths)] if files.kind == "images" else []
    explanation = thinner.explain(
        loaded.model,
        loader,
        methods=method or None,
        classes=loaded.options.classes or [name.partition(",")[0] for name in loaded.classes],
        titles=[os.path.relpath(paths[n], files.root.parent) if paths else f"Image {n}" for n in numbers],
        **options,
    )
    explanation.save(out, overwrite=overwrite)
    return CommandOutput(explanation.to_dict() | {"file": str(out)}, [explanation, f"Wrote {out}."])
