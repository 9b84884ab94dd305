"""Tell the train, validation and test splits from the names of files, folders and arrays."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal, TypeAlias

from thinner.core.errors import DataError

Purpose: TypeAlias = Literal["fitting", "evaluation", "inspection"]

_SPLITS = {
    "train": ("train", "training", "calib", "calibration"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words}
_PREFERRED: dict[Purpose, tuple[str | None, ...]] = {
    "fitting": ("train", "validation", None),
    "evaluation": ("test", "validation", None),
    "inspection": ("train", "validation", "test", None),
}
"""The splits that each purpose may take, best first. None stands for data that names no split."""
_NEGATION = re.compile(rf"(?<![a-z])(in|un|non|not)[-_ ]?({'|'.join(_SPLIT_OF)})(?![a-z])")


def split_of(name: str) -> str | None:
    """Return the split that a name such as `train-00001` or `x_test` mentions last."""
    return next((_SPLIT_OF[word] for word in reversed(_words(name)) if word in _SPLIT_OF), None)


def splits_of(names: Collection[str]) -> dict[str, str | None]:
    """Return each name's split. Beside an `invalid`, `valid` is a class and names no split."""
    negated = {match[2] for name in names if (match := _NEGATION.search(name.lower()))}
    return {name: split_of("_".join(word for word in _words(name) if word not in negated)) for name in names}


def other_words(name: str) -> tuple[str, ...]:
    """Return the words of a name that name no split, such as `images` in `train_images_2017`."""
    return tuple(word for word in _words(name) if word not in _SPLIT_OF)


def choose_splits(splits: set[str | None], purpose: Purpose, where: Path) -> list[str | None]:
    """Return the best split for a purpose and, after a test split, the one to score on if it is unlabelled.

    Test data is never chosen for fitting, nor the reverse.
    """
    for split in _PREFERRED[purpose]:
        if split in splits:
            return [split, "validation"] if split == "test" and "validation" in splits else [split]
    raise DataError(
        f"{where} holds only {splits.pop()} data, which is not meant for {purpose}. "
        "Pass other data or, to use this all the same, the path of the split itself."
    )


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())
