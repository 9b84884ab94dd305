"""The verbs `morph`, `widen` and `deepen`, which change a model's architecture and keep its weights."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from thinner.calibration.context import comparable
from thinner.calibration.sample import draw
from thinner.core.batches import as_example, as_examples
from thinner.core.errors import DataError, ThinnerError, suggest
from thinner.core.outputs import OutputSpec
from thinner.core.state import clone, in_mode
from thinner.core.verbs import verb
from thinner.core.weights import check_weights
from thinner.distillation.recovery import recover
from thinner.graph import Graph
from thinner.graph.edits.substitutions import fold_parametrizations
from thinner.morphism.base import Morphism, MorphSite, usable
from thinner.registry import make_method
from thinner.training import Trainer, TrainingOptions, check_repeatable

_REASONS_SHOWN = 5


@verb
def morph(
    model: nn.Module,
    example: Any,
    method: str | Morphism,
    *,
    at: str | Iterable[str] | None = None,
    data: Iterable[Any] | None = None,
    steps: int = 0,
    options: Mapping[str, Any] | None = None,
    ignore: str | Iterable[str] = (),
    extra_examples: Sequence[Any] = (),
    outputs: OutputSpec = None,
    samples: int = 256,
    seed: int = 0,
    **training: Any,
) -> nn.Module:
    """Return a verified copy of the model with another architecture, which inherits the weights.

    Args:
        model: Any module. It is left as it was.
        example: One input: a tensor, a tuple of arguments or a mapping of keyword arguments.
        method: An id from `thinner.methods("morphism")`, or a Morphism.
        at: Names or patterns of the modules to change. An exact morphism by default goes wherever it applies.
        data: Batches to which an approximate morphism is fitted, and from which new BatchNorm layers take
            their statistics. Without it, none is added.
        steps: Optimizer steps of distillation from the model on `data`, after an approximate morphism.
        training: Further fields of TrainingOptions, such as `learning_rate` and `checkpoint`.

    >>> model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1))
    >>> morph(model, torch.randn(1, 3, 8, 8), "widen-kernel")[0].kernel_size
    (5, 5)
    """
    keywords = {
        name: training.pop(name) for name in list(training) if name not in TrainingOptions.model_fields
    }
    morphism = make_method(method, Morphism, "morphism", options=options)
    morphism = make_method(morphism, Morphism, options=keywords)
    patterns = _read_patterns(at)
    settings = TrainingOptions(steps=max(steps, 1), seed=seed, **training)
    if steps and morphism.exact:
        raise ThinnerError("An exact morphism leaves nothing to repair. Leave out steps.")
    if steps and data is None:
        raise DataError("Repair by distillation needs data. Pass data=, a list or DataLoader of batches.")
    check_repeatable(() if data is None else data, steps)

    parent = clone(model)
    check_weights(parent)
    example, extra = as_example(parent, example), as_examples(parent, extra_examples)
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    if not morphism.exact:
        parent = fold_parametrizations(parent, [example, *extra], ignore)
    graph = Graph(parent, example, ignore=ignore, extra=extra)
    sites = morphism.sites(graph)
    chosen = _chosen(sites, patterns)
    if not (patterns or morphism.exact):
        raise ThinnerError(f"This morphism changes the function. Say where, as in at={chosen[0].name!r}.")
    sample = None if data is None else draw(clone(parent, share_weights=True), data, samples, seed)
    if data is None or sample is None or morphism.exact:
        child = morphism.apply(graph, chosen, sample.fitting if sample else ())
        _chosen(sites, patterns)  # some may have failed to verify
        return child
    with in_mode(parent, training=False):
        sample, counted = comparable(graph, sample, outputs)
    with torch.no_grad():
        child = morphism.fit(graph, chosen, sample, counted)
    _chosen(sites, patterns)
    if steps:
        recover(Trainer(data, settings, parent.eval(), sample, graph.protected), child, counted)
    return child


def widen(model: nn.Module, example: Any, factor: float = 1.5, **keywords: Any) -> nn.Module:
    """Return a copy of the model with more channels and the same function (Net2WiderNet).

    Args:
        model: Any module. It is left as it was.
        example: One input.
        factor: How many times the channels to have, wherever they can be copied exactly.
        keywords: Those of `morph`, such as `at`, and the options of "net2wider".

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> widen(model, torch.randn(1, 4), factor=2)[0].out_features
    16
    """
    return morph(model, example, "net2wider", factor=factor, **keywords)


def deepen(model: nn.Module, example: Any, **keywords: Any) -> nn.Module:
    """Return a copy of the model with an identity layer before each layer that reads a ReLU (Net2DeeperNet).

    Args:
        model: Any module. It is left as it was.
        example: One input.
        keywords: Those of `morph`, such as `at`, and the options of "net2deeper".

    >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(1, 4)
    >>> torch.allclose(deepen(model, x)(x), model(x))
    True
    """
    return morph(model, example, "net2deeper", **keywords)


def _read_patterns(at: Any) -> list[str]:
    patterns = list(at) if isinstance(at, Iterable) and not isinstance(at, str) else [at]
    if at is not None and not (patterns and all(isinstance(pattern, str) for pattern in patterns)):
        raise ThinnerError(f"at takes module names or patterns such as 'layer1.*'; got {at!r:.80}.")
    return [] if at is None else patterns


def _chosen(sites: list[MorphSite], patterns: list[str]) -> list[MorphSite]:
    """Return the usable sites that match, and refuse a pattern that has none."""
    if not sites:
        raise ThinnerError("The morphism applies nowhere: the model has no layer or channels of its kind.")
    for pattern in patterns or ["*"]:
        if not (found := [site for site in sites if site.matches(pattern)]):
            names = (site.name for site in usable(sites))
            raise ThinnerError(f"The morphism has no place at={pattern!r}.{suggest(pattern, names)}")
        if not usable(found):
            where = f"at={pattern!r}" if patterns else "anywhere in this model"
            raise ThinnerError(f"The morphism does not apply {where}:\n{_reasons(found)}")
    return [site for site in usable(sites) if any(map(site.matches, patterns or ["*"]))]


def _reasons(sites: list[MorphSite]) -> str:
    names = defaultdict(list)
    for site in sites:
        names[site.refusal].append(site.name)
    return "\n".join(
        f"  {row[0]}{f' and {len(row) - 1} more' if len(row) > 1 else ''}: {reason}"
        for reason, row in list(names.items())[:_REASONS_SHOWN]
    )
