"""NISP: importance is judged before the last layer and carried back through absolute weights."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor

from thinner.core.torch_private import tree_map_only
from thinner.core.weights import device_of
from thinner.graph import Cut, Graph, Group, Op, Value
from thinner.graph.edits.replay import Replay
from thinner.graph.intercept import defaults
from thinner.graph.rules import rule_for
from thinner.graph.rules.elements import pointwise
from thinner.graph.trace import TRANSPARENT, flatten
from thinner.pruning.activations import watch
from thinner.pruning.evidence import Evidence
from thinner.pruning.units import ActivationSite, GroupSite, along, places_read
from thinner.registry import register


@register(
    "nisp", "reconstruction", paper="NISP: Neuron Importance Score Propagation, Yu 2018", needs=("data",)
)
def nisp(group: Group, evidence: Evidence) -> Tensor:
    """Ranks the last layer's inputs by Inf-FS, then carries that importance back through |W|^T.

    A group's scores have mean 1, and several places that read it count alike. Units that will go pass
    nothing back in `prune`; in `compress` the widths are not yet known, so all do.
    """
    return evidence.once(_propagate)[group]


def infinite_selection(features: Tensor) -> Tensor:
    """Score columns by Inf-FS: the weight of all paths from each, on edges of spread and independence."""
    from scipy.stats import rankdata

    spread = features.double().std(0, correction=0)
    ranks = torch.as_tensor(rankdata(features.numpy(), axis=0)).double()
    # A constant has no correlation. It tells nothing new, so it counts as fully correlated.
    correlation = torch.atleast_2d(ranks.T.corrcoef()).nan_to_num(1.0)
    edges = (spread.maximum(spread[:, None]) + 1 - correlation.abs()) / 2
    radius = float(torch.linalg.eigvalsh(edges).abs().max()) or 1.0
    return torch.linalg.solve(torch.eye(len(edges)) - 0.9 / radius * edges, torch.ones_like(spread)) - 1


def _propagate(evidence: Evidence) -> dict[Group, Tensor]:
    graph, trace = evidence.graph, evidence.graph.traces[0]
    arguments, final, totals = (
        _Arguments(graph).given,
        _final_importance(evidence),
        _GroupImportance(evidence),
    )
    where: dict[str, Any] = {"dtype": torch.float64, "device": device_of(graph.model)}
    importance = {value: torch.ones(value.shape, **where) for value in trace.outputs if _carries(value)}
    for op in reversed(trace.ops):
        arrived = {v: totals.note(v, importance.pop(v)) for v in op.outputs if v in importance}
        for value, share in _pass_back(graph, op, arguments, arrived) if arrived else []:
            share = final[op, value].to(**where).expand(value.shape) if (op, value) in final else share
            importance[value] = importance.get(value, 0) + share
            if share.numel() and share.max() > 1e100:  # only ratios matter, and deep networks would overflow
                importance = {v: tensor / 1e100 for v, tensor in importance.items()}
    return totals.scores


class _GroupImportance:
    """The importance of each group, added up wherever the group is read."""

    def __init__(self, evidence: Evidence) -> None:
        self.ratio, self.read = evidence.ratio, places_read(evidence.graph)
        self.scores = {group: torch.zeros(group.width, dtype=torch.float64) for group in self.read}
        self.met: Counter[Group] = Counter()
        self.places: dict[Value, list[tuple[Group, GroupSite]]] = defaultdict(list)
        for group, row in self.read.items():
            for place in row:
                self.places[place.site.value].append((group, place))

    def note(self, value: Value, importance: Tensor) -> Tensor:
        """Credit the groups on a value. Returns its importance without the units now known to go."""
        for group, (site, at) in self.places[value]:
            units, count = along(importance, site.dim).cpu()[at].sum(1), len(self.read[group])
            self.scores[group] += units / (float(units.mean()) or 1.0) / count
            self.met[group] += 1
            if self.met[group] == count:
                lost = min(round(self.ratio * group.width), group.width - 1)
                gone = at[self.scores[group].argsort(stable=True)[:lost]]
                importance = importance.index_fill(site.dim, gone.flatten().to(importance.device), 0)
        return importance


def _final_importance(evidence: Evidence) -> dict[tuple[Op, Value], Tensor]:
    """Return Inf-FS of the inputs of the products that feed no further product, shaped to broadcast."""
    graph = evidence.graph
    sites, feeding = [], set[Value]()
    for op in reversed(graph.traces[0].ops):
        facts, feeds = graph.facts[op], not feeding.isdisjoint(op.outputs)
        if facts.macs and not feeds:
            sinks = [sink for sink in facts.sinks if _carries(sink.value)]
            sites += [ActivationSite(op, sink.value, sink.dim) for sink in sinks]
        if facts.macs or feeds:
            feeding.update(op.inputs)
    return {
        (op, value): infinite_selection(torch.cat(seen.means)).view(-1, *[1] * (value.ndim - dim - 1))
        for (op, value, dim), seen in watch(graph, sites, evidence.batches).items()
    }


def _pass_back(
    graph: Graph, op: Op, arguments: dict[Op, dict[str, Any]], arrived: dict[Value, Tensor]
) -> list[tuple[Value, Tensor]]:
    """Return the importance of an op's inputs: its transpose, with absolute weights, applied to `arrived`."""
    inputs = list(filter(_carries, op.inputs[:1] if op.name in TRANSPARENT else op.inputs))
    if not inputs or _is_one_to_one(graph, op):
        return [(value, arrived[op.outputs[0]].sum_to_size(value.shape)) for value in inputs]
    # Around zero a recurrent layer is not saturated, but a product of two activations would pass nothing.
    start = 0.0 if any(value.source == "parameter" for value in op.inputs) else 1.0
    values, leaves = iter(op.inputs), list[Tensor]()

    def stand_in(tensor: Tensor) -> Tensor:
        if not _carries(next(values)):
            return tensor.detach().abs().double() if tensor.is_floating_point() else tensor.clone()
        leaves.append(
            torch.full(tensor.shape, start, dtype=torch.float64, device=tensor.device, requires_grad=True)
        )
        return leaves[-1].clone()

    with torch.inference_mode(False), torch.enable_grad():
        results = flatten(op.function(**tree_map_only(Tensor, stand_in, arguments[op])))
        pairs = zip(op.outputs, results, strict=True)
        weighted = [
            (result * arrived[v]).sum() for v, result in pairs if v in arrived and result.requires_grad
        ]
        shares = torch.autograd.grad(weighted, leaves, materialize_grads=True) if weighted else ()
    return [(value, share.abs()) for value, share in zip(inputs, shares, strict=False)]


def _is_one_to_one(graph: Graph, op: Op) -> bool:
    """Return whether the op is an activation, sum, softmax or norm, which hand importance on as it is."""
    if op.name in TRANSPARENT or rule_for(op.function) is pointwise:
        return True
    normalises = op.name.endswith("softmax") or any(sink.statistic for sink in graph.facts[op].sinks)
    return normalises and op.inputs[0].shape == op.outputs[0].shape


def _carries(value: Value) -> bool:
    return value.from_input and value.from_data and value.dtype.is_floating_point


class _Arguments(Replay):
    """A replay that keeps what each op of the example's run was given, in the order of its inputs."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.traces[0], Cut(graph, {}))
        self.given: dict[Op, dict[str, Any]] = {}
        self.play(graph.model)

    def step(self, op: Op, args: dict[str, Any]) -> Any:
        self.given[op] = {name: args[name] for name in defaults(op.function) if name in args}
        return op.function(**args)
