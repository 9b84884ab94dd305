"""Knowing models, data and code by their content, so that work resumes only from the same inputs."""

import dis
import inspect
import io
import logging
import random
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, lru_cache, partial
from hashlib import sha256
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinner.core.files import sha256_of
from thinner.core.forward import overrides_of
from thinner.core.weights import named_tensors

_LENGTH = 16
_MOST_VALUES = 2**24
"""A larger array, which may be a whole data set on disk, counts by evenly spaced rows."""
_DEEPEST = 24
_PLAIN = (type(None), Number, str, bytes, Enum, PurePath, range, slice, torch.dtype)
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_OPAQUE = (*_RANDOM, ModuleType, Iterator, io.IOBase, logging.Logger)
"""The kinds of object that count by their type alone."""
_IN_USE = ("__call__", "__getitem__", "__getitems__", "__iter__", "__len__", "forward", "set_epoch")
"""The methods that run as an object is used. What they change is its state, not its content."""
_MUTATORS = ("append", "clear", "extend", "pop", "setdefault", "update")


def digest_of(value: Any, *, ordered: bool = True) -> str:
    """Return a digest of what a value holds, which is the same in every process.

    A function counts by its code and the variables that it reads, and an object by its class and attributes.
    What they change as they run, such as a count of calls or a random generator, is left out. Code from an
    installed library counts by its name. Without `ordered`, shuffling a list changes nothing.
    """
    return _Digester(ordered=ordered).digest(value)


def digest_code(value: Any) -> str:
    """Return a digest of the code alone of a function or a class, and of the functions that it calls."""
    return _Digester(variables=False).digest(value)


def digest_model(model: nn.Module) -> str:
    """Return a digest of a model's weights and architecture."""
    return digest_of([digest_weights(model), digest_architecture(model)])


def digest_weights(model: nn.Module) -> str:
    """Return a digest of the values of a model's parameters and buffers."""
    return digest_tensors(named_tensors(model).values())


def digest_tensors(tensors: Iterable[Tensor]) -> str:
    """Return the SHA-256 of the tensors' bytes."""
    found = sha256()
    for tensor in tensors:
        found.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()


def digest_bytes(content: bytes | str, length: int = _LENGTH) -> str:
    """Return the first hexadecimal digits of the SHA-256 of some bytes, or of some text in UTF-8."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    return sha256(content).hexdigest()[:length]


def digest_architecture(model: nn.Module) -> str:
    """Return a digest of what a model's state dict does not restore: code, settings and shapes."""
    saved, code = model.state_dict(keep_vars=True), _Digester(variables=False)
    shapes = {name: getattr(tensor, "shape", None) for name, tensor in saved.items()}
    unsaved = {name: buffer for name, buffer in model.named_buffers() if name not in saved}
    modules = [(name, code.digest(type(module)), _settings(module)) for name, module in model.named_modules()]
    return digest_of([shapes, unsaved, modules])


def digest_file(file: Path) -> str:
    """Return a digest of a file's bytes, or the empty text if the file is missing."""
    if not file.is_file():
        return ""
    found = file.stat()
    return _digest_file(file.resolve(), found.st_size, found.st_mtime_ns, found.st_ctime_ns)


@cache
def is_library(file: str) -> bool:
    """Return whether a source file belongs to Python, an installed package or thinner, and not the user."""
    path = Path(file).resolve()
    roots = Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1]
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return installed or file.startswith("<frozen") or any(map(path.is_relative_to, roots))


def _settings(module: nn.Module) -> list[Any]:
    """Return what a layer prints of itself or, for the user's own classes, its plain attributes."""
    overridden = [getattr(each, name) for each in overrides_of(module) for name in each.settings]
    if not _users_methods(type(module)):
        return [overridden, module.extra_repr()]
    kinds = (*_PLAIN, tuple, Tensor, FunctionType, type(len), partial)
    public = {k: v for k, v in _attributes(module).items() if k != "training" and not k.startswith("_")}
    return [overridden, {key: value for key, value in public.items() if isinstance(value, kinds)}]


class _Digester:
    def __init__(self, *, ordered: bool = True, variables: bool = True) -> None:
        self.ordered, self.variables = ordered, variables
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, value: Any, depth: int = 0) -> str:
        if isinstance(value, _PLAIN):
            return digest_bytes(repr(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, ""  # which ends a cycle, and keeps the id from being reused
            if isinstance(value, Tensor | np.ndarray) and value.dtype != object:
                found = [self._array(value)]
            else:
                found = [self.digest(part, depth + 1) for part in self._parts(value) if depth < _DEEPEST]
            unordered = isinstance(value, set | frozenset) or (isinstance(value, list) and not self.ordered)
            self._seen[id(value)] = value, digest_bytes(" ".join(sorted(found) if unordered else found))
        return self._seen[id(value)][1]

    def _array(self, array: Any) -> str:
        shape = tuple(array.shape)
        if len(shape) == 1 and not self.ordered and sorted(array.tolist()) == list(range(len(array))):
            return "indices"
        if (size := int(np.prod(shape))) > _MOST_VALUES:
            array = array[:: size // _MOST_VALUES + 1]
        if isinstance(array, Tensor):
            return f"{shape} {array.dtype} {digest_tensors([array.to_dense()])}"
        return f"{shape} {array.dtype} {sha256(array.tobytes()).hexdigest()}"

    def _parts(self, value: Any) -> Any:
        if isinstance(value, list):
            return list.__iter__(value)  # iterating over a subclass, which may be a loader, would use it
        if isinstance(value, tuple | set | frozenset):
            return value
        if isinstance(value, dict):
            return [frozenset(self.digest(item) for item in dict.items(value))]
        if isinstance(value, np.ndarray):
            return value.ravel()
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
            return value.__code__, self._read_by(value)
        if isinstance(value, type):
            return value.__name__, _users_methods(value)
        if inspect.isroutine(value) or isinstance(value, np.ufunc):
            return getattr(value, "__name__", ""), getattr(value, "__wrapped__", None)
        if isinstance(value, nn.Module):
            return [digest_model(value)]
        if isinstance(value, _OPAQUE):
            return [type(value).__name__]
        return type(value), _attributes(value) if self.variables else {}

    def _read_by(self, function: FunctionType) -> dict[str, Any]:
        """Return a function's defaults, and the outer variables that it reads but does not change."""
        code, namespace = function.__code__, function.__globals__
        names = {ins.argval for ins in _instructions(code) if ins.opname == "LOAD_GLOBAL"}
        found = {name: namespace[name] for name in names if name in namespace}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that is yet to be assigned
                found[name] = cell.cell_contents
        attributes = {ins.argval for ins in _instructions(code) if ins.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        for name, module in list(found.items()):
            file = getattr(module, "__file__", None) if isinstance(module, ModuleType) else None
            if file and not is_library(file):
                found |= {f"{name}.{key}": vars(module)[key] for key in attributes & vars(module).keys()}
        if not self.variables:
            return {name: value for name, value in found.items() if isinstance(value, FunctionType | type)}
        read = {name: value for name, value in found.items() if name not in _changed_by(code)}
        return read | {"": (function.__defaults__, function.__kwdefaults__)}


@lru_cache(maxsize=2**16)
def _digest_file(file: Path, *stamp: int) -> str:
    """Digest a file. The cache has it read again only if its `stamp` has changed."""
    return sha256_of(file)[:_LENGTH]


def _users_methods(kind: type) -> dict[str, FunctionType]:
    files = {base: getattr(sys.modules.get(base.__module__), "__file__", None) for base in kind.__mro__}
    bases = [base for base, file in reversed(files.items()) if not (file and is_library(file))]
    members = {name: member for base in bases for name, member in vars(base).items()}
    methods = {
        name: inspect.unwrap(m) for name, m in members.items() if isinstance(m, FunctionType | staticmethod)
    }
    return {
        name: method
        for name, method in methods.items()
        if isinstance(method, FunctionType) and not is_library(method.__code__.co_filename)
    }


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes, without those that change as it is used."""
    methods = (inspect.unwrap(getattr(type(value), name, len)) for name in _IN_USE)
    state = {name for m in methods if isinstance(m, FunctionType) for name in _changed_by(m.__code__)}
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in state}


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """List the instructions of some code, with those of its nested functions and comprehensions."""
    nested = (_instructions(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return sum(nested, list(dis.get_instructions(code)))


@cache
def _changed_by(code: CodeType) -> set[str]:
    """Return the names that the code assigns, or changes in place as `calls.append(x)` does."""
    steps = _instructions(code)
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    return assigned | {
        step.argval
        for step, second, third in zip(steps, steps[1:], steps[2:], strict=False)
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
        and (second.argval in _MUTATORS or third.opname in ("STORE_SUBSCR", "COPY"))
    }
