"""Find the transcripts that go with a folder of recordings."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from thinner.core.errors import DataError
from thinner.sources.columns import AUDIO
from thinner.sources.files import DataFiles, kind_of, path_beside, read_lines
from thinner.sources.options import DataOptions
from thinner.sources.text_tables import TextTable


def transcripts_of(files: DataFiles, options: DataOptions) -> list[str] | None:
    """Return each recording's transcript, empty if it has none; None if the folder holds none at all."""
    found: dict[str, str] = {}
    for file in files.beside:
        for clip, words in _entries(file, options):
            if found.setdefault(_key(clip), words) != words:
                raise DataError(f"{file} gives {clip.name} a second, different transcript. Remove one.")
    transcripts = [found.get(_key(path), "") for path in files.paths]
    tables = [file for file in files.beside if kind_of(file) == "table"]
    if tables and not any(transcripts):
        raise DataError(
            f"{tables[0]} has no transcript for any recording, such as {files.paths[0]}. It needs each one's "
            "path from its own folder, and a column called text or one that --label-column names."
        )
    return transcripts if any(transcripts) else None


def _entries(file: Path, options: DataOptions) -> Iterator[tuple[Path, str]]:
    if kind_of(file) == "table":
        table = TextTable([file], options, AUDIO)
        for (name, *_), words in zip(table.all_rows(), table.labels, strict=True):
            yield path_beside(file, name), str(words)
        return
    lines = [words for line in read_lines(file, options.encoding) if (words := line.split())]
    if file.name.lower().endswith(".trans.txt"):  # each line begins with a recording's name
        yield from ((file.parent / name, " ".join(words)) for name, *words in lines)
    else:
        yield file.with_suffix(""), " ".join(word for words in lines for word in words)


def _key(clip: Path) -> str:
    """Normalize a recording's path, which may come with or without its extension."""
    bare = clip.with_suffix("") if kind_of(clip) == "audio" else clip
    return unicodedata.normalize("NFC", str(bare.parent.resolve() / bare.name))
