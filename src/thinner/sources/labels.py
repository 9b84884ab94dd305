"""Match a file's labels to the model's outputs. What cannot be matched is an error, never a guess."""

import math
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinner.core.errors import DataError, require, suggest
from thinner.sources.files import read_lines
from thinner.sources.loaded import LoadedModel, Samples
from thinner.sources.options import DataOptions

NO_LABEL = ("", "-1", "nan", "None")
"""How files mark a sample without a label."""
_SAME_LIST = 0.9
"""Two lists of classes are one, spelled in two ways, if this share of their names agree."""


def with_class_list(options: DataOptions) -> DataOptions:
    """Turn `--classes 10` or `--classes names.txt` into the names themselves."""
    if not options.classes or len(options.classes) > 1:
        return options
    (word,) = options.classes
    if word.isdecimal():
        names = [str(index) for index in range(int(word))]
    elif Path(word).is_file():
        names = [line.strip() for line in read_lines(Path(word), options.encoding) if line.strip()]
    else:
        raise DataError(f"--classes {word!r} is no list such as cat,dog, no number and no file of names.")
    return options.model_copy(update={"classes": tuple(names)})


def match_labels(samples: Samples, loaded: LoadedModel, outputs: int, where: Path) -> list[int] | None:
    """Return each sample's index among the model's `outputs`, or None if no sample has a label."""
    spellings = {label: _spelling(label) for label in set(map(str, samples.labels or ()))}
    labels = [spellings[str(label)] for label in samples.labels or ()]
    if all(label in NO_LABEL for label in labels):
        return None
    names, distinct = _class_names(loaded, outputs), sorted(set(labels))
    meanings = samples.label_names if names or len(samples.label_names) != outputs else ()
    indices = _known_labels(names, outputs, [*distinct, *meanings])
    found = {label: _find(label, indices) for label in distinct}
    found |= {str(own): index for own, index in enumerate(_match_lists(meanings, names, indices))}
    matched = {label: index for label, index in found.items() if index is not None}
    if stray := [label for label in distinct if label not in matched]:
        spelled = {str(own): name for own, name in enumerate(meanings)}
        shown = [spelled.get(label, label) for label in distinct]
        place = f"Sample {labels.index(stray[0]) + 1} of {where}"
        raise DataError(f"{place} {_explain(spelled.get(stray[0], stray[0]), shown, names, outputs)}")
    return [matched[label] for label in labels]


def are_classes(labels: Collection[str], loaded: LoadedModel, outputs: int) -> bool:
    """Tell whether each of these labels is one of the model's classes."""
    indices = _known_labels(_class_names(loaded, outputs), outputs, labels)
    return all(_find(label, indices) is not None for label in labels)


def _class_names(loaded: LoadedModel, outputs: int) -> Sequence[str]:
    stated = loaded.options.classes
    if stated and len(stated) != outputs:
        raise DataError(f"--classes names {len(stated)} classes, but the model has {outputs} outputs.")
    return stated if stated and stated != tuple(map(str, range(outputs))) else loaded.classes


def _known_labels(names: Sequence[str], outputs: int, labels: Collection[str]) -> dict[str, int]:
    """Map each known label to the output that it stands for."""
    indices = _indices(names)
    if any(re.fullmatch(r"n\d{8}", label) for label in labels):
        indices |= _wordnet_indices(indices)
    if not any(_key(name).isdecimal() for name in names):  # a number is an index, unless it is a name
        indices |= {str(index): index for index in range(outputs)}
    return indices


def _find(label: str, indices: dict[str, int]) -> int | None:
    """Find the output with this name, or else the only one that its synonyms name."""
    synonyms = label.split(",") if re.search(r",\s*[^\W\d]", label) else []  # 0,5 is no list
    owners = {indices[key] for key in map(_key, synonyms) if key in indices}
    return indices.get(_key(label), owners.pop() if len(owners) == 1 else None)


def _match_lists(own: Sequence[str], names: Sequence[str], indices: dict[str, int]) -> list[int | None]:
    """Find the output for each class that a file names.

    Where the file's list is the model's, each class keeps its index, so that a name may repeat or be
    spelled otherwise. Only classes that have plainly changed places are moved.
    """
    counts = Counter(map(_key, own))
    found = [_find(name, indices) if counts[_key(name)] == 1 else None for name in own]
    moves = {place: index for place, index in enumerate(found) if index not in (None, place)}
    while loose := moves.keys() - set(moves.values()):
        moves = {place: index for place, index in moves.items() if place not in loose}
    agreeing = [
        place in moves or found[place] == place or _are_alike(name, other)
        for place, (name, other) in enumerate(zip(own, names, strict=False))
    ]
    if len(own) != len(names) or sum(agreeing) < _SAME_LIST * len(own):
        return [
            place if place < len(names) and _key(name) == _key(names[place]) else found[place]
            for place, name in enumerate(own)
        ]
    for place, index in enumerate(found):
        if index is not None and not agreeing[place] and not agreeing[index]:
            moves[place] = index
    taken = set(moves.values())
    return [moves.get(place, None if place in taken else place) for place in range(len(own))]


def _are_alike(one: str, other: str) -> bool:
    """Tell whether a synonym of one name equals or begins one of the other: `crane` and `crane bird`."""
    ours, theirs = ([_key(synonym).split() for synonym in name.split(",")] for name in (one, other))
    return any(a[: len(b)] == b[: len(a)] for a in ours for b in theirs if a and b)


def _explain(label: str, distinct: list[str], names: Sequence[str], outputs: int) -> str:
    if label in NO_LABEL:
        return "has no label, though others have. Fill in or remove it."
    fix = "Name the classes, as the data spells them, in the order of the outputs, with --classes"
    if len(distinct) == outputs <= 20:
        fix += f"; if that is the sorted order: --classes {shlex.quote(','.join(distinct))}"
    if re.fullmatch(r"-?[\d.]+", label):
        return f"has the label {label}, but the model's classes are 0 to {outputs - 1}. {fix}."
    if _key(label) in map(_key, names):
        return f"has the label {label!r}, which names several classes. {fix}, each by a name of its own."
    if names:
        return f"has the label {label!r}, which is none of the model's classes.{suggest(label, names)} {fix}."
    return f"has the label {label!r}, but the model does not name its {outputs} classes. {fix}."


def _spelling(text: str) -> str:
    """Normalize a label's accents, and whole numbers such as `01` or `1.0`."""
    text = unicodedata.normalize("NFKC", text).strip()  # macOS decomposes the accents in folders' names
    if re.fullmatch(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?", text) and float(text).is_integer():
        return str(int(float(text)))
    return text


def _key(name: str) -> str:
    return re.sub(r"[\s_]+", " ", _spelling(name).casefold())


def _indices(names: Sequence[str]) -> dict[str, int]:
    """Map the names and synonyms that only one class has to its index. A name beats another's synonym."""
    by_name, by_synonym = defaultdict(set), defaultdict(set)
    for index, name in enumerate(names):
        by_name[_key(name)].add(index)
        for synonym in name.split(","):
            by_synonym[_key(synonym)].add(index)
    return {key: owners.pop() for key, owners in (by_synonym | by_name).items() if len(owners) == 1}


def _wordnet_indices(indices: dict[str, int]) -> dict[str, int]:
    """Map the WordNet ids that name ImageNet's folders to indices, if the model's classes are ImageNet's."""
    imagenet = require("timm.data", "vision").ImageNetInfo()
    known = _indices(imagenet.label_descriptions())
    agreeing = {index for key, index in known.items() if indices.get(key) == index}
    if len(agreeing) < _SAME_LIST * imagenet.num_classes():
        return {}
    return {name: index for index, name in enumerate(imagenet.label_names())}


def match_values(samples: Samples, shape: tuple[int, ...], where: Path) -> Tensor | None:
    """Return each sample's targets as floats in the `shape` of its output, or None if no sample has any."""
    rows = [label if isinstance(label, list) else [label] for label in samples.labels or ()]
    if all(str(cell) in NO_LABEL or as_number(cell) == -1 for row in rows for cell in row):
        return None
    outputs = math.prod(shape)
    values = [list(map(as_number, row)) for row in rows]
    for number, (row, numbers) in enumerate(zip(rows, values, strict=True), 1):
        for cell, value in zip(row, numbers, strict=True):
            if not math.isfinite(value):
                raise DataError(
                    f"Sample {number} of {where} has the label {cell!r:.80}, but the model returns numbers. "
                    "Write it as in -1234.5, with a decimal point and no unit, or remove that sample."
                )
        if len(row) != outputs:
            raise DataError(
                f"The model returns {outputs} numbers, but sample {number} of {where} has labels for "
                f"{len(row)}. Name one column for each, in the order of the outputs: --label-column a,b."
            )
    return torch.tensor(values).reshape(-1, *shape)


def are_binary(labels: Tensor) -> bool:
    """Tell whether every label is 0 or 1."""
    return bool(((labels == 0) | (labels == 1)).all())


def are_one_hot(labels: Tensor) -> bool:
    """Tell whether each row marks one class with a 1, and the others with 0."""
    return are_binary(labels) and bool((labels.sum(1) == 1).all())


def as_number(cell: Any) -> float:
    """Return the number in a cell, or NaN if it holds none."""
    if isinstance(cell, str):
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return math.nan
