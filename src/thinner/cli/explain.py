"""`thinner explain`."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import thinner
from thinner.cli.running import Answer
from thinner.core.files import check_free
from thinner.sources.opener import Opener

log = logging.getLogger(__name__)


def explain(
    opener: Opener,
    data: Annotated[Path, Option("--data", "--eval-data", help="Images. Of a folder, the test split.")],
    out: Annotated[Path, Option("--out", "--output", "-o", help="The page to write.")] = Path(
        "explanation.html"
    ),
    compressed: Annotated[
        str | None, Option(help="A saved result that was made from MODEL, to show what changed.")
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(help="fgvis, minimal-image, empirical-rf or netdissect (all). May be repeated."),
    ] = None,
    images: Annotated[int, Option(help="How many examples, and flipped answers, to explain.")] = 4,
    target: Annotated[str | None, Option(help="The class to explain, by name or number.")] = None,
    layer: Annotated[str | None, Option(help="The module whose units are shown (the last map).")] = None,
    unit: Annotated[
        list[int] | None, Option(help="A unit whose field to measure (the 3 strongest). May be repeated.")
    ] = None,
    concepts: Annotated[
        Path | None, Option(help="A folder of images/NAME.png and masks/CONCEPT/NAME.png.")
    ] = None,
    steps: Annotated[int, Option(help="For each of fgvis's masks.")] = 100,
    seed: Annotated[int, Option(help="Chooses the examples.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the page.")] = False,
) -> Answer:
    """Write a page that shows what an image classifier looks at, and what compression changed."""
    from thinner.graph.saving.manifest import is_saved
    from thinner.sources.data import files_of, open_data
    from thinner.sources.files import find_files
    from thinner.sources.images import image_batcher
    from thinner.sources.saved import read_quantized

    check_free(out, overwrite)
    files = find_files(data, "evaluation")
    loaded, other = opener.open(), None
    if compressed:
        original = opener.architecture if is_saved(opener.model) else opener.model
        architecture = original if is_saved(compressed) else None
        source = replace(
            opener, model=compressed, weights=None, architecture=architecture, options=loaded.options
        )
        other = source.open().model
    if any(map(read_quantized, filter(None, (opener.model, compressed)))):
        log.warning("But an int8 file has no gradients, so this page is about the float model.")
    batch = image_batcher(loaded) if concepts else None
    loader = open_data(files, loaded, "evaluation")
    numbers: Any = loader.dataset
    files = files_of(loader)
    paths = [*(files.in_classes or files.paths)] if files.kind == "images" else []
    explanation = thinner.explain(
        loaded.model,
        loader,
        compressed=other,
        methods=method or None,
        images=images,
        classes=loaded.options.classes or [name.partition(",")[0] for name in loaded.classes],
        titles=[os.path.relpath(paths[n], files.root.parent) if paths else f"Image {n}" for n in numbers],
        target=target,
        layer=layer,
        units=unit or 3,
        concepts=concepts,
        transform=(lambda image: batch([image]).tensors[0][0]) if batch else None,
        steps=steps,
        seed=seed,
    )
    explanation.save(out, overwrite=overwrite)
    return Answer(explanation.to_dict() | {"file": str(out)}, [explanation, f"Wrote {out}."])
