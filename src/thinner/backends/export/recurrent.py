"""Tracing recurrent layers as single ops, so that the length of a sequence stays free.

The tracer unrolls torch's own ops to find their shapes, and cannot follow packed sequences at all. Here one
op with known shapes stands for every kind of layer, and a packed sequence stays padded, beside its lengths.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from thinner.core.torch_private import assume, pack_padded_op, pad_packed_op

_KINDS: dict[Any, str] = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


@torch.library.custom_op("thinner::recurrent", mutates_args=())
def recurrent(
    x: Tensor, states: list[Tensor], weights: list[Tensor], kind: str, biased: bool, layers: int, both: bool
) -> list[Tensor]:
    """Run a stack of layers in one direction or `both`, time first. Return the outputs and last states."""
    return list(getattr(torch, kind)(*_aten_arguments(x, states, weights, kind, biased, layers, both)))


@recurrent.register_fake
def _shapes(
    x: Tensor, states: list[Tensor], weights: list[Tensor], kind: str, biased: bool, layers: int, both: bool
) -> list[Tensor]:
    width = states[0].shape[2] * (2 if both else 1)
    return [x.new_empty(*x.shape[:2], width), *(state.new_empty(state.shape) for state in states)]


def _aten_arguments(
    x: Any, states: Any, weights: Any, kind: str, biased: bool, layers: int, both: bool
) -> tuple[Any, ...]:
    return x, states if kind == "lstm" else states[0], weights, biased, layers, 0.0, False, both, False


def restore_aten(program: ExportedProgram) -> None:
    """Put torch's own ops back, so that the program runs without thinner."""
    for module in program.graph_module.modules():
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.thinner.recurrent.default):
            node.target = getattr(torch.ops.aten, node.args[3]).input
            node.args, node.meta["val"] = _aten_arguments(*node.args), tuple(node.meta["val"])
        module.recompile()


@contextmanager
def whole_sequences(model: nn.Module) -> Iterator[None]:
    """While tracing, turn the model's recurrent layers into `recurrent`."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    try:
        for layer in layers:
            # The check turns the size of a packed batch into a plain number, which would fix it.
            vars(layer)["check_forward_args"] = lambda *_: None
        with _Recurrence():
            yield
    finally:
        for layer in layers:
            del vars(layer)["check_forward_args"]


class _Recurrence(TorchFunctionMode):
    """Traces packed sequences as padded ones: `data` has every step of each, and `batch_sizes` is a key."""

    def __init__(self) -> None:
        super().__init__()
        self.packed: dict[Tensor, tuple[Tensor, Sequence[int]]] = {}
        """For each `batch_sizes`, the lengths, and the numbers of steps and of sequences."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is pack_padded_op:
            return self._pack(*args)
        if func is pad_packed_op:
            return self._pad(*args)
        if func is Tensor.__getitem__ and args[0] in self.packed:
            return self.packed[args[0]][1][1]
        if func in _KINDS and not kwargs:
            run = self._run_packed if isinstance(args[3], list) else _run
            return run(_KINDS[func], *args)
        return func(*args, **(kwargs or {}))

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x, key = x.transpose(0, 1) if batch_first else x, torch.zeros(0, dtype=torch.long)
        self.packed[key] = lengths, x.shape[:2]
        return x.flatten(0, 1), key

    def _pad(
        self, data: Tensor, key: Tensor, batch_first: bool, padding: float, total: int
    ) -> tuple[Tensor, Tensor]:
        lengths, shape = self.packed[key]
        if isinstance(total, int) and not total:
            total = lengths.max().item()  # type: ignore[assignment]
            assume(total > 0)
        steps = torch.arange(total, device=data.device)
        x = data.unflatten(0, shape).index_select(0, steps.clamp(max=shape[0] - 1))
        past = steps[:, None] >= lengths.to(data.device)
        x = x.masked_fill(past[(..., *[None] * (x.ndim - 2))], padding)
        return x.transpose(0, 1) if batch_first else x, lengths

    def _run_packed(
        self, kind: str, data: Tensor, key: Tensor, hidden: Any, weights: list[Tensor], *options: Any
    ) -> tuple[Tensor, ...]:
        """Run each layer and direction alone. Backwards, each sequence is reversed within its length."""
        biased, layers, _dropout, _training, both = options
        lengths, shape = self.packed[key]
        x, lengths = data.unflatten(0, shape), lengths.to(data.device)
        assume(x.shape[2] == weights[0].shape[1])
        steps = torch.arange(shape[0], device=x.device)[:, None]
        real = steps < lengths
        backwards = torch.where(real, lengths - 1 - steps, steps)
        directions = 2 if both else 1
        count, lasts = len(weights) // (layers * directions), []
        for layer in range(layers):
            outputs = []
            for direction in range(directions):
                index = layer * directions + direction
                first = [state[index : index + 1] for state in _states(hidden)]
                own = weights[index * count : (index + 1) * count]
                read = _at(x, backwards) if direction else x
                y = recurrent(read, first, own, kind, biased, 1, False)[0]
                lasts.append([_at(y, lengths[None] - 1)])
                if kind == "lstm":
                    lasts[-1].append(_last_cell(read, y, first, own, biased, real))
                outputs.append(_at(y, backwards) if direction else y)
            x = torch.cat(outputs, 2)
        return x.flatten(0, 1), *(torch.cat(states) for states in zip(*lasts, strict=True))


def _run(kind: str, x: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    biased, layers, _dropout, _training, both, batch_first = options
    x = x.transpose(0, 1) if batch_first else x
    assume(x.shape[2] == weights[0].shape[1])
    for state in _states(hidden):
        assume(state.shape[1] == x.shape[1])
    y, *states = recurrent(x, _states(hidden), weights, kind, biased, layers, both)
    return y.transpose(0, 1) if batch_first else y, *states


def _states(hidden: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [hidden] if isinstance(hidden, Tensor) else list(hidden)


def _at(x: Tensor, steps: Tensor) -> Tensor:
    """Return the values of each sequence at its own steps."""
    return x.gather(0, steps[..., None].expand(-1, -1, x.shape[2]))


def _last_cell(
    x: Tensor, y: Tensor, first: list[Tensor], weights: list[Tensor], biased: bool, real: Tensor
) -> Tensor:
    """Return an LSTM's cell at each sequence's end: what each step adds, times the later forget gates."""
    before = torch.cat([first[0], y]).index_select(0, torch.arange(x.shape[0], device=x.device))
    gates = F.linear(x, weights[0]) + F.linear(before, weights[1])
    enter, forget, new, _ = (gates + weights[2] + weights[3] if biased else gates).chunk(4, 2)
    decay = torch.where(real[..., None], -F.softplus(-forget), 0)
    added = torch.where(real[..., None], enter.sigmoid() * new.tanh(), 0)
    later = decay.flip(0).cumsum(0).flip(0) - decay
    return first[1] * decay.sum(0).exp() + (added * later.exp()).sum(0)
