"""Recording what a model answers to noise, so that loading its weights onto other code is refused.

The noise is the same on every machine, and owes nothing to any data. The model runs in float64 on the CPU,
whatever its own dtype and device, so that all machines agree.
"""

import logging
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from hashlib import shake_128
from itertools import islice, product
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np
import torch
from pydantic import Field, FiniteFloat, NonNegativeInt, model_validator
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, brief
from thinner.core.nests import decode, walk
from thinner.core.state import clone, seeded, without_logged_warnings
from thinner.core.torch_private import parameter_table, tree_leaves, tree_map, tree_map_only
from thinner.core.weights import device_of
from thinner.graph.edits.base import Strict
from thinner.graph.runs import describe_inputs
from thinner.graph.saving.attributes import blank_attributes, plain_tensors

log = logging.getLogger(__name__)

Noise: TypeAlias = Literal["signed", "positive", "unmasked"]
"""Floats lie on both sides of zero, or above it. Masks and counts are ones or, for "unmasked", zeros."""

MOST_TENSORS, MOST_FLOATS, MOST_INTEGERS = 64, 2**22, 2**16
"""Limits on a probe's inputs. The last also bounds each plain number among them."""
_TOKENS = 16
_SIDES = {1: (64, 16000), 2: (32, 28, 8, 64, 224), 3: (16,)}
"""The sizes to try on a convolution over so many axes."""
_OUTPUTS, _VALUES = 16, 64
"""A probe holds so many values of each of so many outputs."""
_OF_SIZE, _OF_SPREAD = 1e-5, 1e-4
"""A value may be off by these shares of itself and of its output's standard deviation."""
_JITTER = 1e-11
"""Far more than float64 rounds by, and far less than a probe tolerates."""
_READS_NO_VALUES = ("__get__", "__set__", "size", "dim")


class _Form(Strict):
    shape: list[NonNegativeInt] = Field(max_length=16)
    dtype: str

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


def _smaller_first(inputs: Any) -> Iterator[Any]:
    """Yield the described call with fewer rows and shorter axes, which may not run, and then whole."""
    call = _forms(inputs)
    longest = 64 if any(isinstance(leaf, _Form) and leaf.is_float for leaf in tree_leaves(call)) else 16
    for shorter, fewer in product((True, False), repeat=2):

        def cut(form: _Form, shorter: bool = shorter, fewer: bool = fewer) -> Tensor:
            rest = [min(size, longest) if shorter else size for size in form.shape[1:]]
            rows = 2 if math.prod(rest) <= 2**16 else 1
            first = [min(size, rows) if fewer else size for size in form.shape[:1]]
            return torch.empty(first + rest, dtype=getattr(torch, form.dtype), device="meta")

        yield describe_inputs(Batch(*tree_map_only(_Form, cut, call)))


def _guessed_inputs(model: nn.Module) -> Iterator[Any]:
    """Yield calls that suit the first layers of a model whose inputs nobody has described."""
    kinds = nn.Embedding, nn.Linear, nn.RNNBase, nn.Conv1d, nn.Conv2d, nn.Conv3d
    layers: list[Any] = list(islice((module for module in model.modules() if isinstance(module, kinds)), 3))
    shapes: list[tuple[int, ...]]
    for layer in layers:
        if isinstance(layer, nn.Embedding):
            shapes = [(2, 8)]
        elif isinstance(layer, nn.Linear | nn.RNNBase):
            width = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
            shapes = [(2, width), (2, 4, width)]
        else:
            axes = len(layer.kernel_size)
            shapes = [(2 if side <= 64 else 1, layer.in_channels, *[side] * axes) for side in _SIDES[axes]]
        dtype = torch.int64 if isinstance(layer, nn.Embedding) else torch.float32
        for shape in shapes:
            yield describe_inputs(Batch((torch.empty(shape, dtype=dtype, device="meta"),)))


def _noise_batch(inputs: Any, noise: Noise) -> Batch:
    """Fill a described call. The first integers that are no mask stand for tokens."""
    args, kwargs = _forms(inputs)
    masks = [form for key, value in kwargs.items() if "mask" in key for form in tree_leaves(value)]
    forms = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Form)]
    data = [form for form in forms if not any(form is mask for mask in masks)]
    tokens = next((form for form in data if "int" in form.dtype and len(form.shape) > 1), None)
    seeds = {id(form): number for number, form in enumerate(data)}

    def fill(form: _Form) -> Tensor:
        if form.is_float and id(form) in seeds:
            values = _uniform(form.shape, seeds[id(form)])
            if noise != "positive":
                values = 4 * values - 2
                if values.ndim > 1:
                    values[1:] *= 16  # so that activations which level off are told from those that do not
            return values.to(torch.complex128) if "complex" in form.dtype else values
        if form is tokens and noise != "positive":
            return (3 + (_TOKENS - 3) * _uniform(form.shape, 0)).to(getattr(torch, form.dtype))
        return torch.full(form.shape, noise != "unmasked", dtype=getattr(torch, form.dtype), device="cpu")

    return Batch(*tree_map_only(_Form, fill, (args, kwargs)))


def _forms(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = decode(inputs, _Form.model_validate)
    return tuple(args), dict(kwargs)


def _uniform(shape: list[int], seed: int) -> Tensor:
    """Return values in (0, 1) from a hash, since no library promises to keep its generator's stream."""
    stream = shake_128(str(seed).encode()).digest(2 * math.prod(shape))
    return torch.from_numpy((np.frombuffer(stream, "<u2") + 0.5) / 2**16).view(shape)


class ProbeAnswer(Strict):
    """Evenly spaced values of one output. None stands for one that is not finite."""

    shape: list[int]
    values: list[FiniteFloat | None] = Field(max_length=_VALUES)

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().flatten().double()
        count = min(len(flat), _VALUES)
        taken = flat[[index * (len(flat) - 1) // max(count - 1, 1) for index in range(count)]]
        values = [float(value) if value.isfinite() else None for value in taken]
        return cls(shape=list(tensor.shape), values=values)

    def is_repeated_by(self, other: "ProbeAnswer") -> bool:
        """Return whether another answer is the same, up to rounding."""
        if other.shape != self.shape or len(other.values) != len(self.values):
            return False
        known = [value for value in self.values if value is not None]
        slack = _OF_SPREAD * float(np.std(known or [0])) + 1e-12
        return all(
            want is None or (got is not None and abs(got - want) <= _OF_SIZE * abs(want) + slack)
            for want, got in zip(self.values, other.values, strict=True)
        )


class NoiseProbe(Strict):
    """A call on noise, and what the model answers in eval mode and in float64."""

    inputs: Any
    noise: Noise
    module: str = ""
    """The module whose output is taken, where the model's own says too little, as a class number does."""
    answers: dict[str, ProbeAnswer] = Field(default={}, max_length=_OUTPUTS)

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        try:
            leaves = tree_leaves(_forms(self.inputs))
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError("the probe's inputs describe no call") from error
        forms = [leaf for leaf in leaves if isinstance(leaf, _Form)]
        floats = sum(math.prod(form.shape) for form in forms if form.is_float)
        integers = sum(math.prod(form.shape) for form in forms if not form.is_float)
        largest = max((abs(leaf) for leaf in leaves if isinstance(leaf, int | float)), default=0)
        if len(leaves) > MOST_TENSORS or floats > MOST_FLOATS or max(integers, largest) > MOST_INTEGERS:
            raise ValueError("the probe's inputs are larger than the limit")
        return self

    def ask(self, twin: nn.Module, *, jitter: bool = False) -> dict[str, ProbeAnswer]:
        """Run a private copy of the model. With `jitter`, it has another seed and rounds differently."""
        batch, outputs = _noise_batch(self.inputs, self.noise), list[Any]()

        def note(output: Any) -> None:
            found = {name: t.clone() for name, t in walk(output) if t.is_floating_point() or t.is_complex()}
            outputs.append(found)

        with ExitStack() as stack, seeded(1 if jitter else 0), torch.no_grad(), _in_float64(jitter=jitter):
            if self.module:
                layer = twin.get_submodule(self.module)
                stack.enter_context(layer.register_forward_hook(lambda *call: note(call[-1])))
            note(batch.feed(twin))
        return {name: ProbeAnswer.of(tensor) for name, tensor in outputs[0].items()}

    def difference(self, answers: dict[str, ProbeAnswer]) -> str | None:
        """Say how these answers differ from the saved ones, if they do."""
        pairs = [(name, want, answers[name]) for name, want in self.answers.items() if name in answers]
        if not pairs and answers:  # one model returns a mapping, and the other a tuple
            pairs = [(*next(iter(self.answers.items())), next(iter(answers.values())))]
        for name, want, got in pairs:
            if not want.is_repeated_by(got):
                return f"its output {name!r} on a probe of noise is not the saved one"
        return None if pairs else "it returns no floating-point tensor"


def make_probe(model: nn.Module, inputs: Any) -> NoiseProbe | None:
    """Return a probe in the described form or else a guessed one, or None if the model runs on neither."""
    calls = [*(_smaller_first(inputs) if inputs else ()), *_guessed_inputs(model)]
    distinct = [call for index, call in enumerate(calls) if call not in calls[:index]]
    for call in distinct:
        for noise in get_args(Noise):
            with suppress(Exception):  # the model may reject a size or a kind of noise in any way
                probe = _answered(NoiseProbe(inputs=call, noise=noise), model)
                if not _is_telling(probe):
                    probe = _answered(probe.model_copy(update={"module": _last_layer(probe, model)}), model)
                if _is_telling(probe):
                    return probe
    return None


def check_probe(probe: NoiseProbe, model: nn.Module) -> None:
    """Refuse a model that does not give the probe's answers."""
    try:
        answers = probe.ask(_twin(model))
    except Exception as error:
        if device_of(model).type == "cpu":
            raise ThinnerError(f"it fails on a probe that the saved model ran ({brief(error)})") from error
        log.warning(f"The model's outputs are not checked, as its code needs its device ({brief(error)}).")
        return
    if problem := probe.difference(answers):
        raise ThinnerError(problem)


def traces_of_data(probe: NoiseProbe, model: nn.Module, inputs: Any) -> Collection[str]:
    """Return the plain attributes that hold what earlier calls left, and that no answer depends on.

    They are those that a call replaces, and those with the shape of an input.
    """
    twin = _twin(model)
    if not (before := plain_tensors(twin)):
        return ()
    probe.ask(twin)
    after = plain_tensors(twin)
    leaves = tree_leaves([_forms(call) for call in (inputs, probe.inputs) if call])
    shapes = {tuple(leaf.shape[1:]) for leaf in leaves if isinstance(leaf, _Form)}
    suspects = [
        name
        for name, tensors in before.items()
        if list(map(id, tensors.values())) != list(map(id, after.get(name, {}).values()))
        or any(tensor.ndim > 1 and tensor.shape[1:] in shapes for tensor in tensors.values())
    ]

    def are_idle(names: list[str]) -> bool:
        twin = _twin(model)
        blank_attributes(twin, names)
        with suppress(Exception):
            return not probe.difference(probe.ask(twin))
        return False

    return suspects if not suspects or are_idle(suspects) else [name for name in suspects if are_idle([name])]


def _answered(probe: NoiseProbe, model: nn.Module) -> NoiseProbe:
    """Return the probe with those of the model's answers that neither chance nor rounding decides."""
    first, second = probe.ask(_twin(model)), probe.ask(_twin(model), jitter=True)
    answers = {name: it for name, it in first.items() if name in second and it.is_repeated_by(second[name])}
    return probe.model_copy(update={"answers": dict(list(answers.items())[:_OUTPUTS])})


def _is_telling(probe: NoiseProbe) -> bool:
    """Return whether any value would move with the model, as whole numbers seldom do."""
    values = (value for answer in probe.answers.values() for value in answer.values)
    return any(value is not None and not value.is_integer() for value in values)


def _last_layer(probe: NoiseProbe, model: nn.Module) -> str:
    """Return the name of the module with weights whose first call ends last."""
    twin, ran = _twin(model), dict[str, None]()
    for name, module in twin.named_modules():
        if name and parameter_table(module):
            module.register_forward_hook(partial(lambda name, *_: ran.setdefault(name), name))
    probe.ask(twin)
    return next(reversed(ran))


def _twin(model: nn.Module) -> nn.Module:
    twin = clone(model, share_weights=True)
    twin.eval()
    return twin


@contextmanager
def _in_float64(*, jitter: bool = False) -> Iterator[None]:
    """Convert each op's arguments to float64 as it runs, which spares converting the model whole.

    With `jitter`, the results of ops on parameters are a little off, as on another machine.
    """
    with without_logged_warnings(), warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        if torch.get_default_dtype().itemsize < 4:  # constants that the model computes would be rounded to it
            torch.set_default_dtype(torch.float32)
        with torch.device("cpu"), _Converting(jitter):
            yield


class _Converting(TorchFunctionMode):
    def __init__(self, jitter: bool) -> None:
        super().__init__()
        self.jitter = jitter

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def call(dtype: torch.dtype) -> Any:
            converted, keywords = _converted((args, kwargs or {}), dtype)
            return _converted(function(*converted, **keywords), torch.float64)

        if getattr(function, "__name__", "") in _READS_NO_VALUES:
            return _converted(function(*args, **kwargs or {}), torch.float64)
        try:
            result = call(torch.float64)
        except RuntimeError:  # a few ops, such as the grouped products of experts, have no float64
            result = call(torch.float32)
        if self.jitter and any(isinstance(leaf, nn.Parameter) for leaf in tree_leaves((args, kwargs))):
            return tree_map_only(Tensor, _jittered, result)
        return result


def _jittered(tensor: Tensor) -> Tensor:
    return tensor * (1 + _JITTER * torch.rand_like(tensor)) if tensor.is_floating_point() else tensor


def _converted(nest: Any, dtype: torch.dtype) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to("cpu", convert(value.dtype))
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return dtype.to_complex() if value.is_complex else dtype
        return torch.device("cpu") if isinstance(value, torch.device) else value

    return tree_map(convert, nest)
