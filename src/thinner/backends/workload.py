"""Workloads: what a budget in time is about, where that is not one forward pass."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, brief, check_count
from thinner.core.nests import tensors_in
from thinner.core.state import evaluating, sandbox, seeded

Workload: TypeAlias = Callable[[nn.Module, Batch], Any]
WorkloadSpec: TypeAlias = str | Workload | None
CallCounts: TypeAlias = dict[str, Counter[tuple[int, ...]]]
"""For each module, how often it is called on a first input of each shape."""


@dataclass(frozen=True)
class Generate:
    """The workload of greedy text generation, with the cache on and the example as the prompt.

    Args:
        tokens: The exact number of tokens to generate.

    >>> Generate(tokens=8)
    Generate(tokens=8)
    """

    tokens: int = 32

    def __post_init__(self) -> None:
        check_count("tokens", self.tokens, 1)

    def __call__(self, model: Any, example: Batch) -> Any:
        return example.generate(model, self.tokens)


def count_calls(model: nn.Module, example: Batch, workload: Workload) -> CallCounts:
    """Run a workload once, and count its calls of each module."""
    calls: CallCounts = defaultdict(Counter)

    def note(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        tensors = tensors_in((args, kwargs))
        calls[name][tuple(tensors[0].shape) if tensors else ()] += 1

    with sandbox(model), evaluating(model), seeded(0), ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(note, name), with_kwargs=True))
        try:
            workload(model, example.map(Tensor.clone))
        except Exception as error:
            raise ThinnerError(
                f"The workload fails on the original, with an example of {example.shapes} ({brief(error)}). "
                "Mend it, or pass a shorter example."
            ) from error
    if not calls:
        raise ThinnerError("The workload did not call the model that it was given. Use its first argument.")
    return calls
