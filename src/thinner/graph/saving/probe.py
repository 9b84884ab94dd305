"""Knowing a model by what it makes of noise, so that a load onto other code is refused."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self, get_args

import numpy as np
import torch
from pydantic import Field, FiniteFloat, model_validator
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, brief
from thinner.core.nests import decode
from thinner.core.outputs import walk
from thinner.core.state import clone, device_of, seeded
from thinner.core.torch_private import parameter_table
from thinner.graph.edits.base import Strict
from thinner.graph.saving.attributes import blank_attributes, plain_tensors
from thinner.graph.saving.float64 import in_float64
from thinner.graph.saving.noise import Noise, check_inputs, guessed_inputs, noise_batch, smaller_first

log = logging.getLogger(__name__)

_OUTPUTS, _VALUES = 16, 64
"""A probe holds so many values of each of so many outputs."""
_OF_SIZE, _OF_SPREAD = 1e-5, 1e-4
"""A value may be off by these shares of itself and of its output's standard deviation."""


class Answer(Strict):
    """Evenly spaced values of one output. None stands for one that is not finite."""

    shape: list[int]
    values: list[FiniteFloat | None] = Field(max_length=_VALUES)

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """Take the values from a tensor."""
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().flatten().double()
        count = min(len(flat), _VALUES)
        taken = flat[[index * (len(flat) - 1) // max(count - 1, 1) for index in range(count)]]
        values = [float(value) if value.isfinite() else None for value in taken]
        return cls(shape=list(tensor.shape), values=values)

    def is_repeated_by(self, other: "Answer") -> bool:
        """Whether another answer is the same, up to rounding."""
        if other.shape != self.shape or len(other.values) != len(self.values):
            return False
        known = [value for value in self.values if value is not None]
        slack = _OF_SPREAD * float(np.std(known or [0])) + 1e-12
        return all(
            want is None or (got is not None and abs(got - want) <= _OF_SIZE * abs(want) + slack)
            for want, got in zip(self.values, other.values, strict=True)
        )


class Probe(Strict):
    """A call on noise, and what the model answers in eval mode and in float64."""

    inputs: Any
    noise: Noise
    module: str = ""
    """The module whose output is taken, where the model's own says too little, as a class number does."""
    answers: dict[str, Answer] = Field(default={}, max_length=_OUTPUTS)

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        check_inputs(self.inputs)
        return self

    @property
    def batch(self) -> Batch:
        """The call."""
        return noise_batch(self.inputs, self.noise)

    def ask(self, twin: nn.Module, *, jitter: bool = False) -> dict[str, Answer]:
        """Run a private copy of the model. With `jitter`, it has another seed and rounds differently."""
        batch, outputs = self.batch, list[Any]()

        def note(output: Any) -> None:
            outputs.append(
                {name: t.clone() for name, t in walk(output) if t.is_floating_point() or t.is_complex()}
            )

        with ExitStack() as stack, seeded(int(jitter)), torch.no_grad(), in_float64(jitter=jitter):
            if self.module:
                layer = twin.get_submodule(self.module)
                stack.enter_context(layer.register_forward_hook(lambda *call: note(call[-1])))
            note(batch.feed(twin))
        return {name: Answer.of(tensor) for name, tensor in outputs[0].items()}

    def difference(self, answers: dict[str, Answer]) -> str | None:
        """Say how these answers differ from the saved ones, if they do."""
        pairs = [(name, want, answers[name]) for name, want in self.answers.items() if name in answers]
        if not pairs and answers:  # one model returns a mapping, and the other a tuple
            pairs = [(*next(iter(self.answers.items())), next(iter(answers.values())))]
        for name, want, got in pairs:
            if not want.is_repeated_by(got):
                return f"its output {name!r} on a probe of noise is not the saved one"
        return None if pairs else "it returns no floating-point tensor"


def make_probe(model: nn.Module, inputs: Any) -> Probe | None:
    """Return a probe in the described form or else a guessed one, or None if the model runs on neither."""
    for call in _calls(model, inputs):
        for noise in get_args(Noise):
            with suppress(Exception):  # the model may reject a size or a kind of noise in any way
                probe = _answered(Probe(inputs=call, noise=noise), model)
                if not _is_telling(probe):
                    probe = _answered(probe.model_copy(update={"module": _last_layer(probe, model)}), model)
                if _is_telling(probe):
                    return probe
    return None


def check_probe(probe: Probe, model: nn.Module) -> None:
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


def traces_of_data(probe: Probe, model: nn.Module, inputs: Any) -> Collection[str]:
    """Return the plain attributes that hold what earlier calls left, and that no answer depends on.

    They are those that a call replaces, and those with the shape of an input.
    """
    twin = _twin(model)
    if not (before := plain_tensors(twin)):
        return ()
    probe.ask(twin)
    after = plain_tensors(twin)
    shapes = {t.shape[1:] for call in filter(None, (inputs, probe.inputs)) for t in _tensors(call)}
    suspects = [
        name
        for name, tensors in before.items()
        if list(map(id, tensors.values())) != list(map(id, after.get(name, {}).values()))
        or any(tensor.ndim > 1 and tensor.shape[1:] in shapes for tensor in tensors.values())
    ]

    def are_idle(names: list[str]) -> bool:
        blank_attributes(twin := _twin(model), names)
        with suppress(Exception):
            return not probe.difference(probe.ask(twin))
        return False

    return suspects if not suspects or are_idle(suspects) else [name for name in suspects if are_idle([name])]


def _tensors(inputs: Any) -> list[Tensor]:
    return Batch(*decode(inputs, lambda form: torch.empty(form["shape"], device="meta"))).tensors


def _calls(model: nn.Module, inputs: Any) -> Iterator[Any]:
    tried = []
    for call in (*(smaller_first(inputs) if inputs else ()), *guessed_inputs(model)):
        if call not in tried:
            tried.append(call)
            yield call


def _answered(probe: Probe, model: nn.Module) -> Probe:
    """Return the probe with those of the model's answers that neither chance nor rounding decides."""
    first, second = probe.ask(_twin(model)), probe.ask(_twin(model), jitter=True)
    answers = {name: it for name, it in first.items() if name in second and it.is_repeated_by(second[name])}
    return probe.model_copy(update={"answers": dict(list(answers.items())[:_OUTPUTS])})


def _is_telling(probe: Probe) -> bool:
    """Whether any value would move with the model, as whole numbers seldom do."""
    return any(
        value is not None and value % 1 for answer in probe.answers.values() for value in answer.values
    )


def _last_layer(probe: Probe, model: nn.Module) -> str:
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
