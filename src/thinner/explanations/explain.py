"""The verb `explain`, which shows what a classifier looks at and what compression changed."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch import Tensor, nn

from thinner.core.batches import IGNORED, read_batches
from thinner.core.errors import ThinnerError, check_count, require, suggest
from thinner.core.verbs import verb
from thinner.explanations.classifier import as_images, choose_classes, inspecting, log_probabilities
from thinner.explanations.concepts import Concepts
from thinner.explanations.galleries import Galleries, Predictions, classify, images_of
from thinner.explanations.masks import check_gradients, has_gradients
from thinner.explanations.report import Change, ClassChange, Explanation, Strip
from thinner.explanations.units import check_unit, choose_layer, map_layers, unit_maps
from thinner.graph.saving.store import Reported
from thinner.registry import lookup


@verb
def explain(
    model: nn.Module,
    data: Iterable[Any],
    *,
    compressed: nn.Module | Reported | None = None,
    methods: Collection[str] | None = None,
    images: int = 4,
    classes: Sequence[str] | None = None,
    titles: Sequence[str] | None = None,
    target: int | str | None = None,
    layer: str | None = None,
    units: int | Sequence[int] = 3,
    concepts: str | os.PathLike[str] | None = None,
    transform: Callable[[Any], Tensor] | None = None,
    steps: int = 100,
    seed: int = 0,
) -> Explanation:
    """Explain an image classifier in pictures. `explain(...).save("page.html")` writes them.

    Args:
        model: A classifier of images. It is left as it was.
        data: Batches of images, with or without labels. It is read once, to its end.
        compressed: A model or a result made from `model`. The page then leads with what changed.
        methods: Ids from `thinner.methods("explanation")`. By default all that can run.
        images: How many examples, and how many flipped answers, are explained.
        classes: The name of each output.
        titles: What to call each image of the data. By default its place, from 0.
        target: The class to explain, in the images likeliest to show it. By default the model's answers.
        layer: The module whose units are shown. By default the last that has positions.
        units: Which units' receptive fields are measured, or how many of the strongest.
        concepts: A folder of images/NAME.png and masks/CONCEPT/NAME.png.
        transform: From a Pillow image of that folder to the model's input.
        steps: The steps of optimization for each of fgvis's masks.
        seed: The same seed gives the same pictures.

    >>> import torch
    >>> model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    >>> explain(model, [torch.rand(5, 3, 8, 8)], methods=["fgvis"], steps=2).headline
    'What the model looks at, in 5 images.'
    """
    chosen = _asked(methods, concepts is not None)
    check_count("images", images, 1)
    check_count("steps", steps, 1)
    if isinstance(units, int):
        check_count("units", units, 1)
    if "netdissect" in chosen and (concepts is None or transform is None):
        raise ThinnerError(
            "netdissect needs concepts=, a folder of masks, and the transform= for its images."
        )
    require("PIL.Image", "vision")
    other: Any = compressed if isinstance(compressed, nn.Module) else getattr(compressed, "model", compressed)
    given = [model] if compressed is None else [model, other]
    with ExitStack() as stack:
        models = [stack.enter_context(inspecting(each)) for each in given]
        model, batches = models[0], read_batches(models[0], data)
        first = next(batches)
        image = images_of(model, first)[:1]
        scores = log_probabilities(model, image)
        names = _names(classes, scores.shape[1])
        index = None if target is None else int(choose_classes(scores, _index(target, names)))
        if methods is None:
            chosen |= _possible(model, image[0], shows_units=bool(layer) or not isinstance(units, int))
        elif "fgvis" in chosen:
            check_gradients(model, image[0])
        shows_units = {"empirical-rf", "netdissect"} & chosen
        layer = choose_layer(model, image[0], layer) if shows_units else None
        for unit in units if layer and not isinstance(units, int) else ():
            check_unit(unit, unit_maps(model, str(layer), image).shape[1], str(layer))
        folder = None
        if "netdissect" in chosen and concepts and transform:
            folder = Concepts(concepts, transform, "L" if image.shape[1] == 1 else "RGB")
            log_probabilities(model, as_images(model, folder.image(0)[None]))

        found = classify(models, chain([first], batches), images, index, seed)
        titles = [f"Image {n}" for n in range(len(found.labels))] if titles is None else [*map(str, titles)]
        if len(titles) != len(found.labels):
            raise ThinnerError(f"titles= names {len(titles)} images, but the data has {len(found.labels)}.")
        galleries = Galleries(found, names, titles, chosen, steps, seed)
        right = (found.answers[0] == found.labels)[found.labels != IGNORED]
        return Explanation(
            images=len(found.labels),
            accuracy=float(right.double().mean()) if len(right) else None,
            change=_change(found, names, galleries.flips(*models)) if len(models) > 1 else None,
            examples=galleries.examples(model, index),
            layer=layer,
            fields=galleries.fields(model, layer, units) if layer and "empirical-rf" in chosen else [],
            matches=galleries.matches(model, layer, folder) if layer and folder else None,
        )


def _asked(methods: Collection[str] | None, has_concepts: bool) -> set[str]:
    if methods is None:
        return {"netdissect"} if has_concepts else set()
    return {lookup(id, "explanation").id for id in ([methods] if isinstance(methods, str) else methods)}


def _possible(model: nn.Module, image: Tensor, *, shows_units: bool) -> set[str]:
    """Return the methods that run by default. A caller who names units is told if the model has none."""
    runs = {
        "fgvis": has_gradients(model, image),
        "minimal-image": True,
        "empirical-rf": shows_units or bool(map_layers(model, image)),
    }
    return {id for id, can in runs.items() if can}


def _names(classes: Sequence[str] | None, count: int) -> list[str]:
    if classes is None or not len(classes):
        return [f"class {index}" for index in range(count)]
    if len(classes) != count:
        raise ThinnerError(f"classes= names {len(classes)} classes, but the model has {count} outputs.")
    return [str(name) for name in classes]


def _index(target: int | str, names: list[str]) -> int:
    if not isinstance(target, str):
        return target
    if target not in names and not target.removeprefix("-").isdecimal():
        raise ThinnerError(f"There is no class {target!r}.{suggest(target, names)}")
    return names.index(target) if target in names else int(target)


def _change(found: Predictions, names: list[str], examples: list[Strip]) -> Change:
    labelled = bool((found.labels != IGNORED).any())
    truth = found.labels if labelled else found.answers[0]
    truth, (old, new) = truth[truth != IGNORED], found.answers[:, truth != IGNORED]
    before, after = old == truth, new == truth
    sizes, rights, lefts = (
        part.bincount(minlength=len(names)) for part in (truth, truth[before], truth[after])
    )
    classes = [
        ClassChange(
            name=names[index],
            images=int(sizes[index]),
            before=int(rights[index]),
            after=int(lefts[index]),
            taken_for=names[int(new[(truth == index) & before & ~after].mode().values)],
        )
        for index in (rights > lefts).nonzero()[:, 0].tolist()
    ]
    return Change(
        labelled=labelled,
        flipped=int((found.answers[0] != found.answers[1]).sum()),
        lost=int((before & ~after).sum()),
        gained=int((after & ~before).sum()),
        before=float(before.double().mean()),
        after=float(after.double().mean()),
        classes=sorted(classes, key=lambda c: (c.after - c.before, c.images)),
        examples=examples,
    )
