"""Open the data at a path as a DataLoader of the batches that a model takes."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from thinner.calibration.decoder_targets import generates
from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.sources.arrays import npz_arrays
from thinner.sources.audio import folder_audio, table_audio
from thinner.sources.files import DataFiles, Purpose, find_files, kind_of
from thinner.sources.images import folder_images, table_images
from thinner.sources.labels import are_binary, are_classes, are_one_hot, match_labels, match_values
from thinner.sources.loaded import LoadedModel, ModelTask, Samples
from thinner.sources.parquet import AUDIO, MESSAGES, PAIRS, PLAIN, REGRESSION, ParquetTable, column_key
from thinner.sources.tasks import detect_task
from thinner.sources.text_tables import TextTable
from thinner.sources.texts import is_causal, table_chats, table_pairs, table_texts, text_windows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _BatchReader:
    """A `collate_fn` that reads the samples with given numbers, and their labels, as one batch."""

    files: DataFiles
    samples: Samples
    labels: torch.Tensor | None

    def __call__(self, numbers: list[int]) -> Batch:
        batch = self.samples.read(numbers)
        return batch if self.labels is None else replace(batch, labels=self.labels[numbers])


def open_data(data: Path | DataFiles, loaded: LoadedModel, purpose: Purpose, *, seed: int = 0) -> DataLoader:
    """Open data as batches, which are shuffled for fitting. They may lack labels.

    The loader's data set is the samples' numbers and its `collate_fn` reads them, so nothing is
    decoded until it is drawn. The model is tried on the first samples here, before any long work.
    """
    files = data if isinstance(data, DataFiles) else find_files(data, purpose)
    reader = _open(files, loaded, purpose)
    if reader.files.validation and reader([0]).labels is None:
        other = _open(reader.files.validation, loaded, purpose)
        if other([0]).labels is not None:
            log.warning(f"The test split has no labels, so this is scored instead: {other.files}")
            reader = other
    return DataLoader(
        _numbers(reader.samples, loaded.options.limit if purpose == "evaluation" else None),  # type: ignore[arg-type]
        batch_size=loaded.options.batch_size or reader.samples.batch_size,
        shuffle=purpose == "fitting",
        generator=torch.Generator().manual_seed(seed),
        collate_fn=reader,
    )


def files_of(data: Any) -> DataFiles:
    """Return the files that `open_data` read, which the model's classes and the labels may have decided."""
    return data.collate_fn.files


def warn_of_overlap(fitting: DataLoader, scoring: DataLoader) -> None:
    """Warn if a model would be scored on the files that it was fitted to."""
    if files_of(scoring).overlaps(files_of(fitting)):
        log.warning("--data and --eval-data share files, so the score after compression will flatter.")


def _open(files: DataFiles, loaded: LoadedModel, purpose: Purpose) -> _BatchReader:
    samples = _read(files, loaded, purpose)
    if not samples.count:
        raise DataError(f"{files.root} holds no samples. Pass data with at least one.")
    batch_size = loaded.options.batch_size or samples.batch_size
    first = samples.read(list(range(min(2, samples.count, batch_size))))
    task = detect_task(loaded, first)
    if task.classes and (whole := _class_folders(files, loaded, task.classes)):
        log.info(f"Those subfolders are the model's classes, so all are read: {whole}")
        return _open(whole, loaded, purpose)
    labels = _labels(samples, loaded, task, purpose, files.root) if first.labels is None else None
    return _BatchReader(files, samples, labels)


def _class_folders(files: DataFiles, loaded: LoadedModel, outputs: int) -> DataFiles | None:
    """Return the folder above, if what was taken for a split or for its images is really a class."""
    for part, whole in _choices(files):
        names = sorted(set(whole.in_classes.values()))
        if len(names) > 1 and are_classes(names, loaded, outputs):
            return replace(whole, whole=None)
        if part.ambiguous:
            raise DataError(
                f"{whole.root} is ambiguous: its subfolders {', '.join(names[:10])} may be classes, or only "
                "some of them may be meant. For classes, name them in the order of the model's outputs with "
                f"--classes. Otherwise pass the one to read, such as {part.root}."
            )
    return None


def _choices(files: DataFiles) -> Iterator[tuple[DataFiles, DataFiles]]:
    """Yield each part that was chosen on the way to these files, with the folder that it came from."""
    if files.whole:
        yield from _choices(files.whole)
        yield files, files.whole


def _read(files: DataFiles, loaded: LoadedModel, purpose: Purpose) -> Samples:
    if files.kind == "images":
        return folder_images(files, loaded)
    if files.kind == "audio":
        return folder_audio(files, loaded, purpose)
    if files.kind == "arrays":
        return npz_arrays(files, loaded, purpose)
    if files.kind == "text" and is_causal(loaded.model):
        return text_windows(files, loaded)
    return _read_table(files, loaded, purpose)


def _read_table(files: DataFiles, loaded: LoadedModel, purpose: Purpose) -> Samples:
    if loaded.takes_audio and files.kind != "text":
        layout = AUDIO
    elif generates(loaded.model) and not loaded.transform:
        layout = PAIRS
    else:
        layout = REGRESSION if loaded.is_regressor else PLAIN
    reader = ParquetTable if files.kind == "parquet" else TextTable
    table = reader(files.paths, loaded.options, layout)
    if layout is AUDIO:
        return table_audio(table, loaded, purpose)
    cell = table.rows([0])[0][0] if len(table) else ""
    if isinstance(cell, list) or column_key(table.inputs[0]) == MESSAGES:
        return table_chats(table, loaded)
    if not isinstance(cell, str) or (loaded.tokenizer is None and kind_of(Path(cell)) == "images"):
        return table_images(table, loaded)
    return table_pairs(table, loaded) if layout is PAIRS else table_texts(table, loaded)


def _numbers(samples: Samples, limit: int | None) -> range | list[int]:
    """Pick `limit` samples: the start of running text, or else a fixed draw, since files may be sorted."""
    numbers = range(samples.count)
    if not limit or limit >= samples.count:
        return numbers
    return numbers[:limit] if samples.running_text else sorted(random.Random(0).sample(numbers, limit))


def _labels(
    samples: Samples, loaded: LoadedModel, task: ModelTask, purpose: Purpose, where: Path
) -> torch.Tensor | None:
    """Return each sample's class or quantities, if any. Only evaluation insists that they suit the model."""
    try:
        if task.values is not None:
            values = match_values(samples, task.values, where)
            # Training takes floats for targets, and would pull a logit to 0 and 1.
            return None if purpose == "fitting" and values is not None and are_binary(values) else values
        if task.classes and any(isinstance(label, list) for label in samples.labels or ()):
            rows = match_values(samples, (task.classes,), where)
            return rows.argmax(1) if rows is not None and are_one_hot(rows) else rows
        indices = match_labels(samples, loaded, task.classes, where) if task.classes else None
    except DataError as error:
        if purpose == "evaluation":
            raise
        log.info(f"The labels are not used. {error}")
        return None
    return None if indices is None else torch.tensor(indices)
