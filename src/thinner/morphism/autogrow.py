"""AutoGrow, which finds a residual network's depth by growing it while it trains: the hook and the verb."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field
from torch import nn

from thinner.calibration.context import ModelContext, read_evaluator
from thinner.calibration.metrics import MetricSpec
from thinner.core import distributed
from thinner.core.batches import as_example
from thinner.core.errors import DataError, ThinnerError
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone, drop_caches, evaluating, seeded
from thinner.core.torch_private import AnyBatchNorm, child_table
from thinner.core.verbs import verb
from thinner.graph import Call, Graph
from thinner.graph.edits import apply_edits
from thinner.graph.edits.blocks import is_sum
from thinner.graph.edits.growing import Append, Row
from thinner.morphism.base import centred
from thinner.registry import register
from thinner.report.result import Result, finish
from thinner.report.wording import plural
from thinner.training import Hook, Run, Trainer, TrainingOptions, check_repeatable
from thinner.training.labels import Loss, label_loss
from thinner.training.options import Options, warm_up_and_decay
from thinner.training.replicas import average_gradients
from thinner.training.stream import derive_seed

GROWING_SHARE = 0.75
"""No block is added after this share of the steps, so that the rest can fine-tune."""
_GROWTHS, _PATIENCE = 15, 4
_INITS: dict[str, Callable[[Any], Any]] = {
    "gaussian": nn.init.normal_,
    "uniform": nn.init.uniform_,
    "zero": nn.init.zeros_,
    "adam": nn.init.ones_,
}
_SAMPLES = 256


@dataclass(frozen=True)
class ResidualStage:
    """A list of modules that ends in a residual block."""

    name: str
    block: str | Row
    """The key of the block to copy, or the layers of a new one."""
    gate: str
    """Within that block, the name of the last BatchNorm of its branch."""

    def grow(self, model: nn.Module) -> tuple[nn.Module, Any]:
        """Add a block with random weights in place, and return the block and its gate."""
        apply_edits(model, [Append.of(model, self.name, self.block)])
        *_, block = model.get_submodule(self.name).children()
        for module in block.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
        block.requires_grad_().zero_grad()  # a copy of a frozen block would stay random
        return block, block.get_submodule(self.gate)


def find_stages(graph: Graph) -> list[ResidualStage]:
    """Find the stages in which a new block runs, and changes nothing while its gate is zero."""
    calls = {call.module: call for call in graph.traces[0].calls}
    want, stages = outputs_on(graph.model, graph.batches), list[ResidualStage]()
    for name, holder in reversed(list(graph.model.named_modules())):  # children come first
        if not isinstance(holder, nn.Sequential | nn.ModuleList) or not len(holder):
            continue
        prefix, key = f"{name}." if name else "", list(child_table(holder))[-1]
        taken = (*graph.protected, *(stage.name for stage in stages))
        if (last := calls.get(prefix + key)) and not any(part.startswith(prefix) for part in taken):
            offers = (ResidualStage(name, *offer) for offer in _blocks_after(graph, last, key))
            if sound := next((stage for stage in offers if _is_sound(graph, stage, want)), None):
                stages.append(sound)
    return stages[::-1]


def _blocks_after(graph: Graph, last: Call, key: str) -> Iterator[tuple[str | Row, str]]:
    """Yield the blocks that could follow the last, with their gates: its copy, then a basic block."""
    ops = graph.traces[0].ops[last.start : last.stop]
    norms = [op for op in ops if isinstance(graph.model.get_submodule(op.module), AnyBatchNorm)]
    if not (norms and sum(map(is_sum, ops)) == 1 and last.inputs and len(last.outputs) == 1):
        return
    shape = last.outputs[0].shape
    if last.inputs[0].shape == shape:
        yield key, norms[-1].module.removeprefix(f"{last.module}.")
    if 2 <= len(shape) <= 5 and norms[-1].inputs[0].shape == shape:
        layer = centred(shape[1], shape[1], [3] * (len(shape) - 2))
        yield Row(layers=[layer, "norm", "relu", layer, "norm"], skip=True), "4"


def _is_sound(graph: Graph, stage: ResidualStage, want: Any) -> bool:
    with suppress(Exception):  # the code around the stage counts on its length, or passes more than a tensor
        model = clone(graph.model, share_weights=True)
        _, gate = stage.grow(model)
        nn.init.zeros_(gate.weight)
        ran: list[bool] = []
        gate.register_forward_hook(lambda *_: ran.append(True))
        return same_outputs(outputs_on(model, graph.batches), want) and bool(ran)
    return False


class GrowthPolicy(Options):
    """The options of AutoGrow: when to add a block, and how a new block starts."""

    every: int | None = Field(default=None, ge=1)
    """The steps between two blocks. By default, a twentieth of the run."""
    patience: int | None = Field(default=None, ge=1)
    """The steps over which the best score must gain `tolerance`. By default, four times `every`."""
    tolerance: float = Field(default=0.05, ge=0)
    init: Literal["gaussian", "uniform", "zero", "adam"] = "gaussian"
    seed: int = 0


@register(
    "autogrow",
    "growth",
    paper="AutoGrow: Automatic Layer Growing in Deep Convolutional Networks, Wen 2020",
    needs=("data", "labels", "steps"),
)
class AutoGrow(Hook):
    """Add a block to each stage of a residual network in turn, for as long as the score improves.

    When the best `score(model)`, higher being better, has gained less than `tolerance` in `patience` steps,
    the stage that grew last stops for good. A new block is a copy of the stage's last one with fresh weights
    or, where that one changes its input's shape, a basic block. The scale of its last BatchNorm starts from
    N(0, 1), from U(0, 1), at zero, or for "adam" is trained alone.

    Unlike the paper it counts steps, not epochs, and "adam" lasts half of the time to the next block
    instead of waiting for the training accuracy. `options` are the fields of `GrowthPolicy`.
    """

    def __init__(self, example: Any, score: Callable[[nn.Module], float], **options: Any) -> None:
        self.example, self.score, self.policy = example, score, GrowthPolicy(**options)

    def setup(self, run: Run) -> None:
        with seeded(0):
            model = clone(run.model)
            self.stages = {s.name: s for s in find_stages(Graph(model, as_example(model, self.example)))}
        if not self.stages:
            raise ThinnerError(
                "The model has no stage to grow: a Sequential or ModuleList that ends in a residual block "
                "with BatchNorm. thinner.deepen adds layers to other models."
            )
        self._run = run
        self.every = self.policy.every or max(1, int(GROWING_SHARE * run.steps / _GROWTHS))
        self.growing = list(self.stages)
        """The stages that have not stopped, the next to grow first."""
        self.grown: list[str] = []
        """The stage of each block so far."""
        self.scores: list[float] = []
        """One for every `every` steps."""
        self._added: list[nn.Parameter] = []
        self._adam: torch.optim.Adam | None = None

    def after_backward(self) -> None:
        average_gradients(self._added)  # DistributedDataParallel knows only the parameters that it began with
        if self._adam:
            self._adam.step()
            self._run.model.zero_grad()  # the model's optimizer passes over parameters without a gradient

    def after_step(self) -> None:
        turn = self._run.step % self.every
        if turn == 0 or turn >= self.every // 2:
            self._adam = None
        if turn or not self.growing or self._run.progress > GROWING_SHARE:
            return
        model = self._run.model
        drop_caches(model)
        with evaluating(model):
            self.scores.append(distributed.broadcast(float(self.score(model))))
        if self._has_stalled():
            self.growing.pop()
        if self.growing:
            self.growing.append(self.growing.pop(0))
            self._grow(self.stages[self.growing[-1]])

    def state_dict(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("growing", "grown", "scores")}
        return lists | {"adam": self._adam.state_dict() if self._adam else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state["grown"][len(self.grown) :]:
            self._grow(self.stages[name])
        self.growing, self.scores = list(state["growing"]), list(state["scores"])
        if self._adam and state["adam"]:
            self._adam.load_state_dict(state["adam"])
        else:
            self._adam = None

    def __repr__(self) -> str:
        return f"AutoGrow({self.policy})"

    def _has_stalled(self) -> bool:
        recent = math.ceil((self.policy.patience or _PATIENCE * self.every) / self.every)
        earlier = self.scores[:-recent]
        return bool(earlier) and max(self.scores) - max(earlier) < self.policy.tolerance

    def _grow(self, stage: ResidualStage) -> None:
        model = self._run.model
        old = set(model.get_submodule(stage.name).parameters())
        with seeded(derive_seed(self.policy.seed, len(self.grown))):
            block, gate = stage.grow(model)
            _INITS[self.policy.init](gate.weight)
        self.grown.append(stage.name)
        self._added += block.parameters()
        for parameter in block.parameters():
            self._group_for(parameter, old).append(parameter)
        self._adam = torch.optim.Adam(gate.parameters(), 0.01) if self.policy.init == "adam" else None

    def _group_for(self, parameter: nn.Parameter, beside: set[nn.Parameter]) -> list[Any]:
        """Find the optimizer's group for a new parameter. A new group would be unknown to the scheduler."""
        groups = [group["params"] for group in self._run.optimizer.param_groups]
        alike = (group for group in groups if any(p in beside and p.ndim == parameter.ndim for p in group))
        return next(alike, groups[0])


@verb
def autogrow(
    model: nn.Module,
    data: Iterable[Any],
    *,
    steps: int,
    eval_data: Any,
    options: Mapping[str, Any] | None = None,
    metric: MetricSpec = None,
    higher_is_better: bool | None = None,
    loss: Loss = label_loss,
    checkpoint: str | Path | None = None,
    seed: int = 0,
    **training: Any,
) -> Result:
    """Train a copy of a residual network, and add blocks to its stages for as long as that pays.

    Args:
        model: A network whose stages are lists of residual blocks with BatchNorm, trained or not.
        data: Batches of (inputs, labels), read for as many passes as needed.
        steps: Optimizer steps in all. The last quarter only fine-tunes.
        eval_data: Data on which the metric decides when to stop.
        options: `every`, `patience`, `tolerance` and `init`, as for AutoGrow. They may also be keywords.
        metric: As for `evaluate`.
        higher_is_better: The direction of a metric that is a function.
        loss: From the model's output and the labels to a loss.
        checkpoint: A file from which an interrupted run resumes.
        seed: The same seed gives the same model.
        training: Further fields of TrainingOptions, such as `learning_rate`.

    >>> import torch
    >>> class Block(nn.Sequential):
    ...     def forward(self, x):
    ...         return x + super().forward(x)
    >>> model = nn.Sequential(nn.Sequential(Block(nn.Linear(4, 4), nn.BatchNorm1d(4))), nn.Linear(4, 2))
    >>> data = [(torch.randn(16, 4), torch.arange(16) % 2)]
    >>> len(autogrow(model, data, steps=4, eval_data=data, options={"every": 2}).model[0])
    2
    """
    keywords = {name: training.pop(name) for name in GrowthPolicy.model_fields if name in training}
    policy = GrowthPolicy(**{"seed": seed, **keywords, **(options or {})})
    training = {"schedule": _plateau, "checkpoint": checkpoint} | training
    settings = TrainingOptions(steps=steps, seed=seed, **training)
    evaluator = read_evaluator(eval_data, metric, higher_is_better, needed_by="autogrow")
    check_repeatable(data, steps)

    context = ModelContext.of(model, data, _SAMPLES, seed, evaluator=evaluator)
    if context.sample.largest_batch.labels is None:
        raise DataError("autogrow trains on labels. Pass batches of (inputs, labels).")
    assert context.evaluator
    score, grown = context.evaluator.score, clone(model)
    before = score(context.original)
    hook = AutoGrow(context.example, lambda model: -score(model).drop_from(before), **dict(policy))
    trainer = Trainer(data, settings, context.original)
    summary = trainer.train(grown, [hook], loss=loss, train_mode=True, derived=False)
    outcome = f"The model grew by {plural(len(hook.grown), 'block')}"
    counts = ", ".join(f"{hook.grown.count(name)} to {name or 'the model'}" for name in hook.stages)
    ended = "The steps ran out before every stage had stopped." if hook.growing else "Every stage stopped."
    notes = [f"Blocks added: {counts}. {ended}", "eval_data decided when to stop, so its score may flatter."]
    return finish(context, grown, outcome=outcome, training=summary, notes=notes)


def _plateau(step: int, steps: int) -> float:
    """Keep the learning rate high while the network grows, as in the paper, and then let it fall."""
    if step <= steps // 20:
        return warm_up_and_decay(step, steps)
    return min(1.0, (1 - step / steps) / (1 - GROWING_SHARE))
