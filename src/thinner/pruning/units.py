"""Where a group's units lie, in weights and in activations, and watching the latter on some data."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.progress import track
from thinner.core.torch_private import OpOverload
from thinner.core.weights import at_least_float32
from thinner.graph import Graph, Group, Member, Op, Value
from thinner.graph.intercept import Interceptor, defaults
from thinner.graph.trace import flatten

_RECTIFIERS = {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "elu", "gelu", "silu", "mish", "hardswish"}

_Address: TypeAlias = tuple[str, int, str, int]
"""An op in any run: its module, which call of that, its name, and how many so named came before in it."""


class ActivationSite(NamedTuple):
    """An axis of a tensor that an op reads or makes."""

    op: Op
    value: Value
    dim: int


class GroupSite(NamedTuple):
    """A site that holds a whole group."""

    site: ActivationSite
    positions: Tensor
    """Shape (width, k): row u holds the positions of unit u."""


def filters(graph: Graph, group: Group) -> list[Member]:
    """Return the weights that make the group's units or, if none does, all that hold them."""
    return group.with_role("produces") or _learned(graph, group.members) or group.members


def outlets(graph: Graph, group: Group) -> list[Member]:
    """Return the weights that gate each unit: those that read it or, if none does, all that hold it."""
    return group.with_role("consumes") or _learned(graph, group.members) or group.members


def _learned(graph: Graph, members: list[Member]) -> list[Member]:
    parameters = dict(graph.model.named_parameters())
    return [member for member in members if member.tensor in parameters]


def unit_rows(members: Iterable[Member], tensors: Mapping[str, Tensor]) -> Tensor:
    """Return each unit's slices of the tensors side by side, as (width, n) in at least float32."""
    slices = [tensors[m.tensor].detach().movedim(m.axis, 0)[torch.as_tensor(m.positions)] for m in members]
    return at_least_float32(torch.cat([part.flatten(1) for part in slices], 1))


def along(tensor: Tensor, dim: int) -> Tensor:
    """Sum a tensor over every axis but `dim`."""
    others = [d for d in range(tensor.ndim) if d != dim]
    return tensor.sum(others) if others else tensor


def places_read(graph: Graph) -> dict[Group, list[GroupSite]]:
    """Return each free group's sites that products and reductions read, in the example's run."""
    evaluated = set(graph.traces[0].ops)
    found = {}
    for group in graph.free:
        ops = [op for op in dict.fromkeys(op for op, _ in group.sinks) if op in evaluated]
        readers = [op for op in ops if graph.facts[op].macs] or ops
        reads = {value: op for op in readers for value in op.inputs if value.from_input}
        found[group] = [place for value, op in reads.items() for place in places(graph, group, op, value)]
    return found


def places(graph: Graph, group: Group, op: Op, value: Value) -> Iterator[GroupSite]:
    """Yield the axes of a value on which all of the group's units lie."""
    for dim, axis in enumerate(graph.axes[value]):
        if group in graph.groups_on(axis) and (positions := graph.positions(group, axis)) is not None:
            yield GroupSite(ActivationSite(op, value, dim), torch.as_tensor(positions))


@dataclass
class Readings:
    """The activations that passed one site, summarised. Padded positions are left out."""

    means: list[Tensor] = field(default_factory=list)
    """For each batch, shape (samples, channels): the mean over positions."""
    positive: Any = 0
    """For each channel, how many of its values were above zero."""
    count: int = 0

    def add(self, tensor: Tensor, dim: int, batch: Batch) -> None:
        """Take in one batch. Where the first axis does not count samples, each position counts as one."""
        x = at_least_float32(tensor.movedim(dim, -1))
        rows, mask = x.numel() // x.shape[-1], batch.mask
        if mask is not None and x.ndim > 1 and len(x) in (len(mask), rows) and rows == mask.numel():
            x = x.reshape(*mask.shape, -1) * mask[..., None]
            lengths = mask.sum(1, keepdim=True)
        else:
            x = x.reshape(batch.size if x.ndim > 1 and len(x) == batch.size else rows, -1, x.shape[-1])
            lengths = torch.full((len(x), 1), x.shape[1], device=x.device)
        self.means.append((x.sum(1) / lengths.clamp(min=1)).cpu())
        self.positive = self.positive + (x > 0).sum((0, 1)).cpu()
        self.count += int(lengths.sum())


def places_active(graph: Graph) -> dict[Group, list[GroupSite]]:
    """Return each free group's sites after a ReLU or its kin or, if it has none, where it is read."""
    found: dict[Group, list[GroupSite]] = defaultdict(list)
    for op in graph.traces[0].ops:
        if op.name in _RECTIFIERS:
            output = op.outputs[0]
            for group in {group for axis in graph.axes[output] for group in graph.groups_on(axis)}:
                found[group] += places(graph, group, op, output)
    return {group: found[group] or read for group, read in places_read(graph).items()}


def watch(
    graph: Graph, sites: Iterable[ActivationSite], batches: Sequence[Batch]
) -> dict[ActivationSite, Readings]:
    """Run the model on the batches, in eval mode. A site that they never reach is left out."""
    watcher = _Watcher(graph, sites)
    with ExitStack() as hooks:
        for name, module in graph.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = partial(watcher.enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        for batch in track(batches, "Watching activations"):
            watcher.batch, watcher.seen = batch, Counter()
            try:
                watcher.run(graph.model, batch.map(Tensor.clone), training=False)
            except Exception as error:
                raise batch.rejected(graph.model, error) from error
    return dict(watcher.readings)


class _Watcher(Interceptor):
    """An interceptor that finds ops by address, since other data may run more or fewer than the example."""

    batch: Batch
    seen: Counter[Any]

    def __init__(self, graph: Graph, sites: Iterable[ActivationSite]) -> None:
        super().__init__()
        seen: Counter[Any] = Counter()
        keys = {op: (op.module, op.call.index, op.name) for op in graph.traces[0].ops}
        addresses = {op: (*key, _number(seen, key)) for op, key in keys.items()}
        self.sites: dict[_Address, list[ActivationSite]] = defaultdict(list)
        for site in dict.fromkeys(sites):
            self.sites[addresses[site.op]].append(site)
        self.readings: dict[ActivationSite, Readings] = defaultdict(Readings)
        self.calls: list[tuple[str, int]] = []

    def enter(self, name: str, *_: Any) -> None:
        self.calls.append((name, _number(self.seen, name)))

    def leave(self, *_: Any) -> None:
        self.calls.pop()

    def handle(self, function: OpOverload, name: str, args: dict[str, Any]) -> Any:
        result = function(**args)
        key = (*(self.calls[-1] if self.calls else ("", 0)), name)
        for site in self.sites.get((*key, _number(self.seen, key)), []):
            live = flatten([*(defaults(function) | args).values(), result])
            tensor = dict(zip([*site.op.inputs, *site.op.outputs], live, strict=False)).get(site.value)
            if tensor is None or not tensor.numel() or tensor.ndim != site.value.ndim:
                continue
            if tensor.shape[site.dim] == site.value.shape[site.dim]:
                self.readings[site].add(tensor, site.dim, self.batch)
        return result


def _number(seen: Counter[Any], key: Any) -> int:
    """Count `key`, and return how often it came before."""
    seen[key] += 1
    return seen[key] - 1
