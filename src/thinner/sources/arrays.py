"""Read samples from NumPy's `.npz` files. Arrays of Python objects are refused, as they need unpickling."""

import inspect
import logging
import re
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.errors import DataError, brief, require, suggest
from thinner.sources.files import DataFiles, Purpose, choose_splits, split_of
from thinner.sources.images import image_batcher
from thinner.sources.labels import are_one_hot
from thinner.sources.loaded import LoadedModel, Samples
from thinner.sources.options import DataOptions
from thinner.sources.tasks import detect_task

log = logging.getLogger(__name__)

_INPUTS = ("x", "inputs", "input", "images", "image", "data", "features", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")


def npz_arrays(files: DataFiles, loaded: LoadedModel, purpose: Purpose) -> Samples:
    """Read arrays named `x` and `y`, or named after the arguments of `forward`, with one sample a row."""
    if len(files.paths) > 1:
        raise DataError(f"{files.root} holds several .npz files. Name one of them.")
    file, options = files.paths[0], loaded.options
    parameters = inspect.signature(loaded.model.forward).parameters
    usual = [name for name in _LABELS if name not in list(parameters)[:2]]
    arrays, *others = _read(file, purpose)
    if others and not _is_labelled(arrays, options, usual) and _is_labelled(others[0], options, usual):
        log.warning(f"The test arrays of {file} have no labels, so its validation arrays are scored.")
        arrays = others[0]
    label = _pick(arrays, options.label_column, usual, file)
    labels = arrays.pop(label) if label else None
    named = {} if options.input_column else {key: arrays[key] for key in arrays if key in parameters}
    inputs = named or _only_input(arrays, loaded, file)
    lengths = {len(array) if array.ndim else -1 for array in [*inputs.values(), labels] if array is not None}
    if len(lengths) > 1 or -1 in lengths:
        raise DataError(f"The arrays of {file} differ in length. Give each one row for each sample.")
    if any(array.dtype.kind not in "biuf" for array in inputs.values()):
        raise DataError(f"The inputs in {file} are not numbers. For text, pass a CSV or JSON Lines file.")
    count, first = lengths.pop(), next(iter(inputs.values()))
    is_class = labels is not None and (labels.size == count or not count)
    pictures = image_batcher(loaded) if len(inputs) == 1 and _holds_pixels(first) else None
    if not pictures and (options.mean or options.std or options.size):
        log.warning(f"{file} goes in as it is: --mean, --std and --size apply only to uint8 images.")

    def read(numbers: list[int]) -> Batch:
        targets = None if labels is None or is_class else _tensor(labels[numbers], loaded)
        if pictures:
            return Batch(pictures([_picture(first[number]) for number in numbers]).args, {}, targets)
        tensors = {key: _tensor(array[numbers], loaded) for key, array in inputs.items()}
        if len(tensors) == 1 and (not named or list(tensors) == list(parameters)[:1]):
            return Batch(tuple(tensors.values()), {}, targets)
        return Batch((), tensors, targets)

    if labels is None or is_class:
        return Samples(count, read, None if labels is None else labels.ravel().tolist())
    task = detect_task(loaded, read([0]))
    if task.classes and labels.shape[1:] == (task.classes,) and are_one_hot(_tensor(labels, loaded)):
        return Samples(count, lambda numbers: replace(read(numbers), labels=None), labels.argmax(1).tolist())
    if labels.shape[1:] in ((task.classes,), task.values):
        labels = labels.astype(np.float32)
    return Samples(count, read)


def _read(file: Path, purpose: Purpose) -> list[dict[str, np.ndarray]]:
    """Read the arrays of the splits that suit `purpose`, with `x_train` or `train_x` renamed to `x`.

    NumPy maps only .npy files into memory, so they are unpacked. A map outlives its file's name.
    """
    try:
        with ZipFile(file) as archive, TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            keys = {name: name.removesuffix(".npy") for name in archive.namelist()}
            splits = choose_splits(set(map(split_of, keys.values())) or {None}, purpose, file)
            size = sum(archive.getinfo(name).file_size for name in keys if split_of(keys[name]) in splits)
            if size > shutil.disk_usage(scratch).free:
                raise DataError(
                    f"{file} unpacks to {size / 1e9:,.1f} GB, which the temporary folder has no room for. "
                    "Name another with the variable TMPDIR, or pass fewer samples."
                )
            return [
                {
                    _without_split(key): np.load(archive.extract(name, scratch), "r", allow_pickle=False)
                    for name, key in keys.items()
                    if split_of(key) == split
                }
                for split in splits
            ]
    except DataError:
        raise
    except Exception as error:
        raise DataError(
            f"{file} cannot be read ({brief(error)}). Write numeric arrays with numpy.savez(path, x=x, y=y)."
        ) from error


def _is_labelled(arrays: dict[str, np.ndarray], options: DataOptions, usual: list[str]) -> bool:
    keys = [key for key in arrays if key == options.label_column or key.lower() in usual]
    return any((arrays[key] != -1).any() for key in keys)


def _without_split(key: str) -> str:
    return "_".join(word for word in re.split("[_-]", key) if not split_of(word))


def _pick(arrays: dict[str, np.ndarray], stated: str | None, usual: list[str], file: Path) -> str | None:
    if stated and stated not in arrays:
        raise DataError(f"{file} has no array {stated!r}.{suggest(stated, arrays)}")
    return stated or next((key for name in usual for key in arrays if key.lower() == name), None)


def _only_input(arrays: dict[str, np.ndarray], loaded: LoadedModel, file: Path) -> dict[str, np.ndarray]:
    stated = loaded.options.input_column
    key = _pick(arrays, stated[0] if stated else None, list(_INPUTS), file)
    if not key and len(arrays) != 1:
        raise DataError(
            f"{file} holds the arrays {list(arrays)}. Call the input x and the labels y, name the inputs "
            "after the arguments of forward, or pass --input-column and --label-column."
        )
    return {key: arrays[key]} if key else arrays


def _holds_pixels(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and (array.ndim == 3 or (array.ndim == 4 and min(array.shape[1::2]) <= 4))


def _picture(pixels: np.ndarray) -> object:
    """Make a Pillow image from pixels whose colour axis is first, last or absent."""
    if pixels.ndim == 3:
        pixels = pixels if pixels.shape[2] <= 4 else pixels.transpose(1, 2, 0)
        pixels = pixels[:, :, 0] if pixels.shape[2] == 1 else pixels
    return require("PIL.Image", "vision").fromarray(pixels)


def _tensor(array: np.ndarray, loaded: LoadedModel) -> Tensor:
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    return tensor.to({"f": loaded.dtype, "b": torch.bool}.get(array.dtype.kind, torch.long))
