"""Early exit: small heads part of the way through a classifier, from which it can answer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.progress import track
from thinner.distillation.losses import kd
from thinner.dynamic.builder import NoPlaceError, RouterBuilder, read
from thinner.dynamic.method import AdaptiveMethod, GateHook, RouterTraining
from thinner.graph import Call, Value
from thinner.graph.features import in_flight, is_activation
from thinner.nn.routers import RoutedModule
from thinner.nn.routers.base import PendingCall
from thinner.nn.routers.exits import Exits, scores_in
from thinner.registry import register
from thinner.training import Terms, Trainer, TrainingSummary

_FIRST, _LAST = 0.25, 0.85
"""Exits are spread between these shares of the MACs."""
_EDGE = 0.05
_ROWS, _VALIDATIONS, _HEAD_RATE = 128, 16, 0.03
_HEAD_WEIGHT = 0.2
"""The factor on the heads' losses, beside the relative error of the last features."""


@register(
    "multi-exit",
    "dynamic",
    paper="Improved Techniques for Training Adaptive Deep Networks, Li 2019",
    needs=("data", "steps"),
)
class MultiExit(AdaptiveMethod):
    """Small heads along a classifier, of which the first that is confident gives the answer.

    Each head adds a linear map of the one before, and distils from the last classifier. At branch i of k the
    head's gradient is scaled by 1 / (k - i + 1) and the deeper one by (k - i) / (k - i + 1), so that a block
    gets the mean over the heads after it. With `frozen`, only the heads train, on features that are read
    once. Those of tokens come also from spliced samples, as a model finds its own training text too easy.
    """

    exits: int = Field(default=5, ge=1)
    """The most heads to add."""
    width: int = Field(default=128, ge=1)
    """The hidden units of a head."""
    temperature: float = Field(default=4.0, gt=0)
    frozen: bool | None = None
    """Whether the model's own weights stay as they are. By default they do if it reads tokens."""

    def attach(self, builder: RouterBuilder) -> None:
        routed_modules = exit_modules(builder, self.exits)
        router = builder.route(Exits, routed_modules, width=self.width, classes=builder.classes())
        builder.standardize(_heads_by_module(router), on_output=True)

    def train(self, training: RouterTraining) -> TrainingSummary:
        if reads_tokens(training.sample.example) if self.frozen is None else self.frozen:
            return self._train_heads(training)
        return training.distill(ExitHook(self, training), fresh=training.router.parameters())

    def loss(self, heads: Tensor, last: Tensor) -> Tensor:
        """Sum the distillation losses of the heads, which lie along axis 1."""
        return heads.shape[1] * kd(heads.float(), last[:, None].expand_as(heads).float(), self.temperature)

    def _train_heads(self, training: RouterTraining) -> TrainingSummary:
        heads = _Heads(training.router)
        fitting = _features(training, training.sample.fitting)
        held_out = _features(training, training.sample.held_out)
        trainer = Trainer(_Shuffled(fitting), training.trainer.options, heads)
        if "validations" not in trainer.options.model_fields_set:
            trainer = trainer.with_options(validations=_VALIDATIONS)
        return trainer.train(
            heads,
            loss=self.loss,
            rate=_HEAD_RATE,
            train_mode=True,
            derived=False,
            score=lambda _: float(self.loss(held_out.feed(heads), held_out.labels)),
        )


def reads_tokens(batch: Batch) -> bool:
    """Tell whether a model's input is made of indices."""
    return not any(tensor.is_floating_point() for tensor in batch.tensors)


def spliced(batch: Batch) -> Batch:
    """Make new sequences, each of which starts as one of the batch and ends as another."""
    tokens = batch.tensors[0]
    lengths = (torch.ones_like(tokens) if batch.mask is None else batch.mask).sum(1).cpu()
    others = torch.randperm(len(tokens))
    cuts = (lengths.minimum(lengths[others]) * (0.25 + 0.5 * torch.rand(len(tokens)))).long().clamp(min=1)
    late = (torch.arange(tokens.shape[1]) >= cuts[:, None]).to(tokens.device)
    return batch.map(lambda t: t[others].where(late, t) if t.shape == late.shape else t)


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """Return the same values, with their gradient multiplied by a factor."""
    return x.detach() + factor * (x - x.detach())


class ExitHook(GateHook):
    """Runs every head on every row."""

    def relaxed(self, index: int, call: PendingCall) -> Any:
        output, places = call(), self.router.places
        y = call.routed.unpack(output)
        if index not in places:
            self.last = y
            return output
        number = places.index(index)
        heads_left = len(places) + 1 - number
        pooled = self.router.heads[number].pool(scale_gradient(y, 1 / heads_left), self.router.mask)
        self.seen[number] = self.router.answer(number, pooled, self.seen.get(number - 1))
        return call.routed.pack(scale_gradient(y, 1 - 1 / heads_left))

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        heads = torch.stack(list(self.seen.values()), 1)
        return terms | {"heads": _HEAD_WEIGHT * self.method.loss(heads, self.last)}


class _Heads(nn.Module):
    """The heads as a model of their own, from pooled features to logits."""

    def __init__(self, router: Exits) -> None:
        super().__init__()
        self.router = router

    def forward(self, *pooled: Tensor) -> Tensor:
        answers: list[Tensor] = []
        for number, features in enumerate(pooled):
            answers.append(self.router.answer(number, features, answers[-1] if answers else None))
        return torch.stack(answers, 1)


class _Shuffled:
    """The rows of one large batch, in another order on every pass."""

    def __init__(self, whole: Batch) -> None:
        self.whole = whole

    def __iter__(self) -> Any:
        size = self.whole.size
        return map(self.whole.rows, torch.randperm(size).tensor_split(max(1, size // _ROWS)))


def _heads_by_module(router: Exits) -> dict[str, Any]:
    return {
        router.routed_modules[at].module: head for at, head in zip(router.places, router.heads, strict=True)
    }


def _features(training: RouterTraining, batches: list[Batch]) -> Batch:
    """Collect what each head reads, labelled with the model's own logits."""
    if reads_tokens(batches[0]) and batches[0].tensors[0].ndim == 2:
        batches = [*batches, *map(spliced, batches)]
    heads, rows = _heads_by_module(training.router), []
    for batch in track(batches, "Reading features"):
        pooled, output = read(training.trainer.original, heads, batch, on_output=True)
        rows.append((*pooled.values(), scores_in(output)))
    *features, logits = map(torch.cat, zip(*rows, strict=True))
    return Batch(tuple(features), {}, logits)


def exit_modules(builder: RouterBuilder, count: int) -> list[RoutedModule]:
    """List the modules from the first exit to the class scores. Up to `count` of them get a head."""
    classes, points = builder.classes(), _points(builder)
    aims = np.linspace(_FIRST, _LAST, count) if count > 1 else [0.5]
    nearest = {min(points, key=lambda share: abs(share - aim)) for aim in aims} if points else set()
    exits = {points[share] for share in nearest}
    calls = list(_cover(builder, builder.trace.calls[0], exits))
    first = next((index for index, call in enumerate(calls) if call.outputs[0] in exits), len(calls))
    if first + 1 >= len(calls) or not _gives_scores(builder, calls[-1], classes):
        raise NoPlaceError(
            "The model has no place for an exit. That takes a module, part of the way through, whose output "
            "is all that the rest needs, and a last module that alone gives the class scores."
        )
    routed_modules = []
    for call in calls[first:]:
        routed = builder.routed_modules[call.module]
        if call.outputs[0] in exits:
            routed = routed._replace(reads=builder.features(call.module, image=True))
        routed_modules.append(routed if any(routed.zeros or ()) else routed._replace(zeros=None))
    return routed_modules


def _points(builder: RouterBuilder) -> dict[float, Value]:
    """Find the outputs that alone carry the rest of the run, keyed by the share of the MACs before them."""
    waiting, points = in_flight(builder.trace), {}
    for name in sorted(builder.routed_modules, key=lambda name: builder.calls[name].stop):
        call = builder.calls[name]
        share = builder.spent[call.stop] / max(builder.spent[-1], 1)
        inside = any(block.ops.start < call.stop < block.ops.stop for block in builder.residual)
        if _EDGE < share < 1 - _EDGE and waiting[call.stop] == 1 and not inside:
            points[share] = call.outputs[0]
    return points


def _cover(builder: RouterBuilder, parent: Call, exits: set[Value]) -> Iterator[Call]:
    """Yield the largest modules that have MACs or end in an exit, and have no exit within."""
    for call in builder.trace.calls:
        if call.parent is not parent or call.start == call.stop:
            continue
        made = {value for op in builder.trace.ops[call.start : call.stop] for value in op.outputs} & exits
        if call.module not in builder.routed_modules or made - {call.outputs[0]}:
            yield from _cover(builder, call, exits)
        elif made or builder.macs(call.module):
            yield call


def _gives_scores(builder: RouterBuilder, last: Call, classes: int) -> bool:
    """Tell whether the model's output is made from this module's alone."""
    derived = {last.outputs[0]}
    for op in builder.trace.ops[last.stop :]:
        if sources := {value for value in op.inputs if is_activation(value)}:
            derived.update(op.outputs if sources <= derived else ())
    return last.outputs[0].shape[1:] == (classes,) and derived.issuperset(builder.trace.outputs)
