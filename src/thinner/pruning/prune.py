"""The verb `prune`: structured pruning by a ratio and a criterion, with no refit and no training."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from functools import partial
from math import gcd
from numbers import Real
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from thinner.calibration.data_check import check_data
from thinner.calibration.sample import draw
from thinner.core.batches import Batch, as_example, as_examples
from thinner.core.errors import BudgetError, ThinnerError, check_count
from thinner.core.outputs import Outputs, OutputSpec
from thinner.core.state import clone, observing
from thinner.core.torch_private import (
    SpectralNormParametrization,
    WeightNormParametrization,
    forward_pre_hooks,
    spectral_estimate,
    weight_norm_op,
)
from thinner.core.verbs import verb
from thinner.core.weights import check_weights
from thinner.graph import Cut, Graph, Group
from thinner.graph.edits import cut_safely
from thinner.pruning.evidence import CRITERION_KINDS, Criterion, Evidence, check_criterion, score_groups
from thinner.pruning.units import places_read
from thinner.registry import lookup
from thinner.report.wording import first_few
from thinner.training.labels import Loss

_REASONS_SHOWN = 8
Ranking: TypeAlias = Literal["group", "global"]


@verb
def prune(
    model: nn.Module,
    example: Any,
    ratio: float,
    *,
    criterion: str | Criterion = "l1-norm",
    data: Iterable[Any] | None = None,
    loss: Loss | None = None,
    ranking: Ranking = "group",
    rounds: int = 1,
    round_to: int = 1,
    ignore: str | Iterable[str] = (),
    extra_examples: Iterable[Any] = (),
    shims: bool = True,
    outputs: OutputSpec = None,
    samples: int = 1024,
    seed: int = 0,
) -> nn.Module:
    """Return a verified copy of the model without its least important channels. The rest keep their values.

    Args:
        model: Any module. It is left as it was.
        example: One input: a tensor, a tuple of arguments or a mapping of keyword arguments.
        ratio: The share of each group's units (channels, heads) to remove. Each group keeps one.
        criterion: An id from `thinner.methods`, or a function `(group, evidence) -> scores`.
        data: Batches, for the criteria that need them.
        loss: `loss(output, labels)`, for the criteria that need one. By default the labels give it.
        ranking: "group" cuts each group by `ratio`; "global" cuts the lowest `ratio` of all units.
        rounds: Reach `ratio` in this many equal steps, scoring anew before each.
        round_to: Leave each group that is cut a multiple of this many channels.
        ignore: Names or patterns of modules to keep whole.
        extra_examples: Inputs that take other paths through the model.
        shims: Whether sizes that are written into a module's code may be corrected as it runs.
        outputs: The outputs that count, where a criterion looks at them.
        samples: The most samples to draw from `data`.
        seed: For drawing samples, and for criteria that use chance.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    >>> prune(model, torch.randn(1, 8), 0.25)[0].out_features
    24
    """
    _check_options(ratio, ranking, loss, rounds)
    check_criterion(criterion, has_data=data is not None)
    model = clone(model)
    check_weights(model)
    example, extra = as_example(model, example), as_examples(model, extra_examples)
    batches: list[Batch] = []
    counted = None
    if data is not None and (callable(criterion) or "data" in lookup(criterion, *CRITERION_KINDS).needs):
        batches, counted = _sample(model, data, outputs, samples, seed)

    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    analyze = partial(Graph, example=example, ignore=ignore, extra=extra)
    first = graph = analyze(model)
    absorb_gains(model, first.protected)
    quota = Quota(first, ranking, round_to)
    for done in range(rounds):
        graph = graph if graph.model is model else analyze(model)
        before, after = ratio * (done / rounds), ratio * ((done + 1) / rounds)
        evidence = Evidence(graph, batches, counted, loss, seed, ratio=1 - (1 - after) / (1 - before))
        scores = score_groups(criterion, evidence, graph.free)
        small, cut = cut_safely(graph, partial(quota.choose, graph, scores, after), shims=shims)
        keep_scales(model, small, graph.protected)
        quota.spend(cut)
        model = small if cut.removed else model
    if model is first.model:
        raise _nothing_cut(first, ratio, round_to)
    return model


def _check_options(ratio: Any, ranking: Any, loss: Any, rounds: Any) -> None:
    if not isinstance(ratio, Real) or not 0 < float(ratio) < 1:
        raise BudgetError(f"ratio is the share to remove, above 0 and below 1, such as 0.3; got {ratio!r}.")
    if ranking not in get_args(Ranking):
        raise ThinnerError(f"ranking is 'group' or 'global'; got {ranking!r}.")
    if loss is not None and not callable(loss):
        raise ThinnerError(f"loss is a function (output, labels) -> number; got {loss!r}.")
    check_count("rounds", rounds, 1)


def _sample(
    model: nn.Module, data: Iterable[Any], outputs: OutputSpec, samples: int, seed: int
) -> tuple[list[Batch], Outputs]:
    """Return the batches to score on, with none held out, and the outputs that count."""
    with observing(model):
        sample = draw(model, data, samples, seed)
        batches = sample.fitting + sample.unseen
        counted = Outputs.of(model, batches, outputs)
        check_data(model, sample, counted, learns=False)
    return batches, counted


def _nothing_cut(graph: Graph, ratio: float, round_to: int) -> ThinnerError:
    if graph.free:
        widest = max(graph.free, key=lambda group: group.width)
        return BudgetError(
            f"ratio={ratio} removes nothing: the widest group that can be cut, {widest.name!r}, has "
            f"{widest.width} units. Raise ratio{' or lower round_to' if round_to > 1 else ''}."
        )
    if not graph.groups:
        return ThinnerError("Nothing can be cut: no layer of the model makes two or more channels.")
    names = defaultdict(list)
    for group in graph.groups:
        names[str(group.frozen)].append(group.name)
    lines = [f"  {first_few(row)}: {reason}" for reason, row in list(names.items())[:_REASONS_SHOWN]]
    return ThinnerError(
        "\n".join(["Nothing can be cut, as every group of channels is frozen:", *lines])
        + "\nOnly channels between two layers can go. Give an op that has no rule one with thinner.op_rule, "
        "reach an unused parameter with extra_examples=, or narrow ignore=. thinner.analyze lists all groups."
    )


class Quota:
    """The count of removals against the widths in the first graph, so that rounds add up to one ratio."""

    def __init__(self, first: Graph, ranking: Ranking, round_to: int) -> None:
        self.ranking = ranking
        self.widths = {_identity(group): group.width for group in first.free}
        self.lost: Counter[Hashable] = Counter()
        self.multiples = _multiples(first, round_to) if round_to > 1 else {}

    def choose(self, graph: Graph, scores: Mapping[Group, Tensor], ratio: float) -> Cut:
        """Return the cut of the lowest units that leaves `ratio` of the first widths gone."""
        scores = {group: scores[group] for group in graph.free if _identity(group) in self.widths}
        counts = self._globally(scores, ratio) if self.ranking == "global" else self._by_group(scores, ratio)
        orders = {group: values.argsort(stable=True).numpy() for group, values in scores.items()}
        return Cut(graph, {group: orders[group][: self._rounded(group, n)] for group, n in counts.items()})

    def spend(self, cut: Cut) -> None:
        self.lost.update({_identity(group): len(units) for group, units in cut.removed.items()})

    def _by_group(self, scores: Mapping[Group, Tensor], ratio: float) -> dict[Group, int]:
        return {g: round(ratio * self.widths[_identity(g)]) - self.lost[_identity(g)] for g in scores}

    def _globally(self, scores: Mapping[Group, Tensor], ratio: float) -> dict[Group, int]:
        if not scores:
            return {}
        total = sum(self.widths[key] for key in {*map(_identity, scores), *self.lost})
        count = max(round(ratio * total) - self.lost.total(), 0)
        candidates = [values.sort().values[:-1] for values in scores.values()]  # the best of each stays
        owners = torch.cat([torch.full((len(row),), index) for index, row in enumerate(candidates)])
        # Equal scores are taken from all groups in proportion.
        quantiles = torch.cat([torch.arange(1, len(row) + 1) / (len(row) + 1) for row in candidates])
        evenly = quantiles.argsort(stable=True)
        lowest = evenly[torch.cat(candidates)[evenly].argsort(stable=True)[:count]]
        return dict(zip(scores, owners[lowest].bincount(minlength=len(scores)).tolist(), strict=True))

    def _rounded(self, group: Group, count: int) -> int:
        """Round a count of removals so that a multiple is left. A group too narrow for one stays whole."""
        multiple = self.multiples.get(_identity(group), 1)
        most = group.width // multiple
        if count <= 0 or not most:
            return 0
        nearest = (2 * (group.width - count) + multiple) // (2 * multiple)
        return group.width - multiple * min(max(nearest, 1), most)


def _identity(group: Group) -> Hashable:
    """Return a key for a group that stays the same when it is cut, as its name may not."""
    return tuple((member.tensor, member.axis, member.positions.shape[1]) for member in group.members)


def _multiples(graph: Graph, channels: int) -> dict[Hashable, int]:
    """Return the fewest units that make a multiple of `channels`, both where they are made and where read."""
    return {
        _identity(group): channels // gcd(channels, group.step, *(at.shape[1] for _, at in places))
        for group, places in places_read(graph).items()
    }


@torch.no_grad()
def absorb_gains(model: nn.Module, protected: Collection[str]) -> None:
    """Make each direction of `weight_norm` the weight itself, in place, so that criteria see true sizes."""
    for gain, direction, dim in _weight_norms(model, protected):
        weight = weight_norm_op(direction, gain, dim)
        direction.copy_(weight.where(gain != 0, direction))
        gain.abs_()


@torch.no_grad()
def keep_scales(model: nn.Module, small: nn.Module, protected: Collection[str]) -> None:
    """Undo, in place, what a cut of `model` did to the norms in `small`. Call `absorb_gains` first."""
    for gain, direction, dim in _weight_norms(small, protected):
        gain.copy_(torch.norm_except_dim(direction, 2, dim).where(gain != 0, 0))
    for (_, before), (left, after) in zip(_spectral_norms(model), _spectral_norms(small), strict=True):
        left.mul_(before / after)


def _weight_norms(model: nn.Module, protected: Collection[str]) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Yield the gain, the direction and the axis of each `weight_norm` that is not protected."""
    for name, module in model.named_modules():
        if any(key in protected for key, _ in module.named_parameters(name, recurse=False)):
            continue
        for hook in forward_pre_hooks(module).values():
            if isinstance(hook, WeightNorm):
                yield getattr(module, f"{hook.name}_g"), getattr(module, f"{hook.name}_v"), hook.dim
        norm = _sole_parametrization(module)
        if isinstance(norm, WeightNormParametrization):
            yield module.get_parameter("original0"), module.get_parameter("original1"), norm.dim


def _spectral_norms(model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the left singular vector of each `spectral_norm`, and its estimate of the norm."""
    for module in model.modules():
        for hook in forward_pre_hooks(module).values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield u, u @ hook.reshape_weight_to_matrix(weight) @ v
        norm = _sole_parametrization(module)
        if isinstance(norm, SpectralNormParametrization) and module.get_parameter("original").ndim > 1:
            yield spectral_estimate(norm, module.get_parameter("original"))


def _sole_parametrization(module: nn.Module) -> Any:
    is_sole = isinstance(module, nn.utils.parametrize.ParametrizationList) and len(module) == 1
    return next(module.children()) if is_sole else None
