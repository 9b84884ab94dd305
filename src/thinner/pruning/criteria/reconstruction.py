"""Methods that keep the units from which later layers' outputs can best be rebuilt: ThiNet, lasso and NISP.

They only select. The least-squares refit that follows in their papers is the work of `compress`.
Under the first two, a group that is read by anything but dense layers is ordered by `obd`.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinner.calibration.moments import Gram
from thinner.calibration.statistics import rows_wanted
from thinner.calibration.taps import Taps, choose_rows, input_rows, positions
from thinner.core.batches import Batch
from thinner.core.progress import track
from thinner.core.state import observing
from thinner.core.torch_private import tree_map_only
from thinner.core.weights import device_of
from thinner.graph import Cut, Graph, Group, Op, Value
from thinner.graph.edits.replay import Replay
from thinner.graph.intercept import defaults
from thinner.graph.layers import Layer
from thinner.graph.rules import rule_for
from thinner.graph.rules.elements import pointwise
from thinner.graph.trace import TRANSPARENT, flatten
from thinner.pruning.criteria.importance import obd
from thinner.pruning.evidence import Evidence
from thinner.pruning.units import ActivationSite, GroupSite, along, places_read, watch
from thinner.registry import register


@register("thinet", "reconstruction", paper="ThiNet, Luo 2017", needs=("data",))
def thinet(group: Group, evidence: Evidence) -> Tensor:
    """Greedily grows the set of units whose summed contribution to the next layer is smallest.

    All of that layer's outputs count, where the paper samples some. Several layers' errors add up.
    """
    if group not in evidence.consumers:
        return _as_scores(obd(group, evidence).argsort(stable=True))
    gram = contributions(group, evidence)
    added, order = gram.diagonal().clone(), []
    for _ in range(group.width):
        unit = int(added.argmin())
        order.append(unit)
        added += 2 * gram[unit]
        added[unit] = torch.inf
    return _as_scores(torch.tensor(order))


@register(
    "lasso-channel",
    "reconstruction",
    paper="Channel Pruning for Accelerating Very Deep Neural Networks, He 2017",
    needs=("data",),
)
def lasso_channel(group: Group, evidence: Evidence) -> Tensor:
    """Rebuilds the next layer's output from the units by a lasso; those that drop out first go first.

    The paper searches for the penalty that leaves k units. Here one path of penalties orders all units,
    and every group is judged on the same model, not on one whose earlier layers are already cut.
    """
    if group not in evidence.consumers:
        return _as_scores(obd(group, evidence).argsort(stable=True))
    weights = [layer.matrix(evidence.model)[:, columns] for layer, columns in evidence.consumers[group]]
    norms = torch.stack([w.double().square().sum((0, 2)) for w in weights]).sum(0).sqrt().cpu()
    scale = torch.where(norms > 0, 1 / norms, 0)
    gram = contributions(group, evidence) * scale * scale[:, None]
    # The solver's tolerances are absolute, and the order depends on neither scale.
    gram /= float(gram.diagonal().mean()) or 1
    gram.diagonal().mul_(1 + 1e-4)  # equal units would make the path singular
    _, path = lasso_path(gram, norms / (float(norms.mean()) or 1))
    steps_in_use = (path != 0).flip(1).cumprod(1).sum(1)
    return _as_scores(steps_in_use.argsort(stable=True))


def lasso_path(gram: Tensor, full: Tensor) -> tuple[Tensor, Tensor]:
    """Return the falling penalties at which a unit enters or leaves, and a column of the best b for each.

    It minimises (full - b)^T gram (full - b) / 2 + penalty * sum |b|.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lars_path_gram

    # Units that are all but equal make the solver warn, and go on without one of them.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        penalties, _, path = lars_path_gram(
            (gram @ full).numpy(), gram.numpy(), n_samples=1, method="lasso", max_iter=4 * len(gram)
        )
    return torch.as_tensor(penalties), torch.as_tensor(path)


def contributions(group: Group, evidence: Evidence) -> Tensor:
    """Return the mean inner product of what each two units add to their consumers' outputs."""
    gram = torch.zeros(group.width, group.width, dtype=torch.float64)
    for layer, columns in evidence.consumers[group]:
        flat = columns.flatten()
        weight = layer.matrix(evidence.model)[:, flat].double()
        products = (weight.T @ weight) * evidence.once(_second_moments)[layer][flat][:, flat]
        gram += products.view(*columns.shape, *columns.shape).sum((1, 3)).cpu()
    return gram


def _second_moments(evidence: Evidence) -> dict[Layer, Tensor]:
    """Return the mean outer product of each layer's inputs, with all positions weighed alike."""
    model, generator = evidence.model, torch.Generator().manual_seed(evidence.seed)
    samples = sum(batch.size for batch in evidence.batches)
    grams = {layer: Gram(layer.fan_in, layer.matrix(model)) for layer in evidence.layers}

    def tap(batch: Batch, layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        y, share = compute(), batch.size / samples
        rows = choose_rows(positions(layer, y), rows_wanted(layer) * share, batch.mask, generator)
        if len(rows):
            grams[layer].add(input_rows(layer, x, rows), share / len(rows))
        return y

    with observing(model):
        for batch in track(evidence.batches, "Sampling inputs"):
            with Taps(model, grams, partial(tap, batch)):
                batch.attempt(model)
    return {layer: grams.pop(layer).scatter(centred=False)[1] for layer in evidence.layers}


def _as_scores(order: Tensor) -> Tensor:
    """Return the share of the group that is gone once each unit is."""
    return (order.argsort() + 1).double() / len(order)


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
    arguments = _Arguments(graph).given
    final, totals = _final_importance(evidence), _GroupImportance(evidence)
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
        leaves.append(tensor.new_full(tensor.shape, start, dtype=torch.float64, requires_grad=True))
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
