"""Find the data files that a path means, tell their splits by name, and read lines of text from them."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias

from thinner.core.errors import DataError
from thinner.core.image_io import IMAGE_SUFFIXES

log = logging.getLogger(__name__)

LONGEST_LINE = 2**24
"""The most characters in a line of a table, and in one of its cells."""

_SUFFIXES = {
    "parquet": ".parquet .pq",
    "table": ".csv .tsv .jsonl .ndjson",
    "arrays": ".npz",
    "images": IMAGE_SUFFIXES,
    "audio": ".aif .aiff .flac .mp3 .oga .ogg .opus .wav .m4a",
    "text": ".txt .raw .tokens",
}
_MEDIA = ("images", "audio")
_INPUT_FOLDERS = ("images", "img", "imgs", "jpegimages")
"""Where data sets keep their images, apart from the masks that are images too."""
_MASK_FOLDERS = re.compile("annot|label|mask|seg|trimap", re.IGNORECASE)
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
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


@dataclass(frozen=True)
class DataFiles:
    """Data files of one kind, and the file or folder that stands for them."""

    kind: str
    paths: list[Path]
    root: Path
    beside: list[Path] = field(default_factory=list)
    """The files that may hold the transcripts of recordings."""
    validation: "DataFiles | None" = None
    """For a test split, the files to score on if it has no labels."""
    whole: "DataFiles | None" = None
    """The folder from which these subfolders were chosen. It is read instead if they prove to be classes."""
    ambiguous: bool = False
    """Whether the subfolders' names could stand for classes as well as for splits."""

    def __str__(self) -> str:
        few = len(self.paths) < 4
        names = ", ".join(file.name for file in self.paths) if few else f"{len(self.paths)} files"
        return f"{names} in {self.root}"

    @property
    def candidates(self) -> set[Path]:
        """Every file that may be read, whatever the model and the labels turn out to be."""
        others = [files.candidates for files in (self.validation, self.whole) if files]
        return {*self.paths, *self.beside}.union(*others)

    @cached_property
    def classes(self) -> list[str]:
        """The top subfolder that each file is in, or else the empty text."""
        places = [path.relative_to(self.root).parts for path in self.paths]
        return [parts[0] if len(parts) > 1 else "" for parts in places]

    @property
    def in_classes(self) -> dict[Path, str]:
        """The files that are in a subfolder, with its name."""
        return {path: name for path, name in zip(self.paths, self.classes, strict=True) if name}

    def only(self, paths: list[Path], root: Path) -> "DataFiles":
        """Keep some of the files, with the transcripts that lie in their folders or above."""
        folders = {parent for file in paths for parent in file.parents}
        return DataFiles(self.kind, paths, root, [file for file in self.beside if file.parent in folders])

    def overlaps(self, other: "DataFiles") -> bool:
        """Tell whether both hold some of the same samples. An `.npz` file may hold several splits."""
        shared = {path.resolve() for path in self.paths} & {path.resolve() for path in other.paths}
        return bool(shared) and self.kind != "arrays"


def find_files(path: Path, purpose: Purpose) -> DataFiles:
    """Take a file as it is; of a folder, the commonest kind of data file in the split for `purpose`."""
    if not path.exists():
        raise DataError(f"There is no file or folder {path}. Check the path.")
    if not path.is_dir():
        if not kind_of(path):
            raise DataError(f"{path} is of no known kind. Pass a folder or one of: {' '.join(_KINDS)}.")
        transcript = path.with_suffix(".txt")
        return DataFiles(kind_of(path), [path], path, [transcript] if transcript.is_file() else [])
    found = [file for file in _walk(path) if kind_of(file)]
    if not found:
        raise DataError(f"{path} holds no data files. These are read: {' '.join(_KINDS)}.")
    stems = {file.stem for file in found if kind_of(file) in _MEDIA}
    beside = {file for file in found if stems and _describes(file, stems)}
    counts = Counter(kind_of(file) for file in found if file not in beside)
    kind = max(_SUFFIXES, key=lambda kind: counts[kind])
    found = [file for file in found if kind_of(file) == kind and file not in beside]
    files = DataFiles(kind, found, path, sorted(beside) if kind == "audio" else [])
    files = _media_split(files, purpose) if kind in _MEDIA else _file_split(files, purpose)
    log.info(f"For {purpose}: {files}")
    return files


def kind_of(file: Path) -> str:
    """Return the kind of data that a file's extension stands for, or the empty text."""
    return _KINDS.get(file.suffix.lower(), "")


def path_beside(table: Path, name: str) -> Path:
    """Resolve a path in a table's cell against the table's folder."""
    return table.parent / name.replace("\\", "/")


def read_lines(file: Path, encoding: str | None, *, divide: bool = False) -> Iterator[str]:
    """Yield the lines of a text file, with any line ending read as a newline and no byte-order mark.

    A line past the limit is refused or, with `divide`, given in pieces.
    """
    try:
        with file.open(encoding=encoding or "utf-8") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(LONGEST_LINE + 1), ""), 1):
                if "\0" in line:
                    raise UnicodeError(f"line {number} holds zero bytes")
                if len(line.removesuffix("\n")) > LONGEST_LINE and not divide:
                    raise DataError(
                        f"Line {number} of {file} has over {LONGEST_LINE:,} characters, which is the limit. "
                        "Put each sample on a line of its own."
                    )
                yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{file} cannot be read as {encoding or 'UTF-8'} ({error}). State its encoding, as in "
            "--encoding cp1252 or --encoding utf-16, or save it as UTF-8."
        ) from error


def _walk(folder: Path) -> Iterator[Path]:
    """Yield a folder's files, following links except those that lead back to a folder above them."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        inside = Path(parent).relative_to(folder)
        above = {(folder / part).resolve() for part in (inside, *inside.parents)}
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__MACOSX", "__pycache__"))
            and Path(parent, name).resolve() not in above
        )
        yield from (Path(parent, name) for name in sorted(names) if not _is_stray(Path(name)))


def _is_stray(file: Path) -> bool:
    """Tell whether a file is no data. README.txt is stray, and license_plate.jpg is not."""
    name = file.name.lower()
    return name.startswith((".", "~$")) or (
        kind_of(file) == "text" and name.startswith(("readme", "license"))
    )


def _describes(file: Path, stems: set[str]) -> bool:
    """Tell whether a file describes the images or recordings that have these stems."""
    name = file.name.lower()
    if kind_of(file) == "table":
        return name.startswith(("metadata", "transcript"))
    return kind_of(file) == "text" and (file.stem in stems or name.endswith(".trans.txt"))


def _file_split(files: DataFiles, purpose: Purpose) -> DataFiles:
    splits = splits_of([str(file.relative_to(files.root)) for file in files.paths])
    best, *others = (
        files.only([files.root / name for name in splits if splits[name] == chosen], files.root)
        for chosen in choose_splits(set(splits.values()), purpose, files.root)
    )
    return replace(best, validation=next(iter(others), None))


def _media_split(files: DataFiles, purpose: Purpose) -> DataFiles:
    """Choose a split, if the subfolders are splits. Classes too may be called `train` and `test_tube`."""
    splits = splits_of(sorted(set(files.in_classes.values())))
    if not _may_be_splits(splits):
        return _without_masks(files, purpose)
    named = {top: split for top, split in splits.items() if split}
    nested = all(file.parent != files.root / top for file, top in files.in_classes.items() if top in named)
    alike = len(set(map(other_words, named))) == 1
    plain = (alike and named == splits) or (nested and len(set(named.values())) > 1)

    def part(split: str | None) -> DataFiles:
        tops = [top for top in splits if splits[top] == split][: 1 if split else None]
        paths = [file for file, top in files.in_classes.items() if top in tops]
        chosen = files.only(paths, files.root / tops[0] if len(tops) == 1 else files.root)
        return _without_masks(replace(chosen, whole=files, ambiguous=not plain), purpose)

    best, *others = map(part, choose_splits(set(splits.values()), purpose, files.root))
    return replace(best, validation=next(iter(others), None))


def _may_be_splits(splits: dict[str, str | None]) -> bool:
    """Tell whether the folders all name splits, not all the same, or one is just `test` or `val`."""
    if any(split in ("validation", "test") and not other_words(top) for top, split in splits.items()):
        return True
    return None not in splits.values() and (len(splits) == 1 or len(set(splits.values())) > 1)


def _without_masks(files: DataFiles, purpose: Purpose) -> DataFiles:
    """Of a folder that holds one called `images`, take only that."""
    tops = set(files.in_classes.values())
    inputs = sorted(top for top in tops if top.lower() in _INPUT_FOLDERS)
    if not inputs:
        return files
    paths = [file for file, top in files.in_classes.items() if top == inputs[0]]
    ambiguous = not all(_MASK_FOLDERS.search(top) for top in tops - {inputs[0]})
    chosen = files.only(paths, files.root / inputs[0])
    return _media_split(replace(chosen, whole=files, ambiguous=ambiguous), purpose)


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
