"""The data of a report: what a verb measured and how it was called, without any presentation."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from thinner.backends.measure import Measurement, Speedup
from thinner.backends.sparse import Compilation
from thinner.calibration.agreement import Agreement
from thinner.calibration.metrics import Score
from thinner.core.uncertainty import Interval
from thinner.core.verbs import current_call, stated_arguments
from thinner.graph import Reason
from thinner.graph.saving.paths import short_path
from thinner.training import TrainingSummary

_MOST_ITEMS = 50
"""A collection of this many items or more is not written out."""


def current_command() -> str:
    """Return the call of the running verb, or "" outside one.

    Defaults are left out. Models, data and functions stand under the names of their parameters.
    """
    call = current_call.get()
    if call is None:
        return ""
    leading = {
        name
        for name, parameter in call.bound.signature.parameters.items()
        if parameter.default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY
    }
    words = [name if name in leading else _keyword(name, value) for name, value in stated_arguments().items()]
    return f"thinner.{call.name}({', '.join(words)})"


def _keyword(name: str, value: Any) -> str:
    if isinstance(value, str):
        return f"{name}={short_path(value)!r}"
    return f"{name}={value!r}" if _is_literal(value) else f"{name}={name}"


def _is_literal(value: Any) -> bool:
    if type(value) is dict:
        value = [*value, *value.values()]
    items = value if type(value) in (list, tuple) else [value]
    return len(items) < _MOST_ITEMS and all(type(item) in (bool, int, float, str) for item in items)


class GroupInfo(BaseModel):
    """Channels that can be removed only together."""

    name: str
    width: int
    """The number of units, each of `step` channels."""
    step: int
    members: list[str]
    """Each sliced tensor, as "name[axis]"."""
    macs: float
    """The share of the model's MACs that scales with this width."""
    params: float
    exact: bool
    """False where a norm takes its statistic over the channels."""
    frozen: Reason | None = None


class Part(BaseModel):
    """What is left of one group, layer or block."""

    name: str
    way: str
    """Such as channels, block (from 1 to 0), weights (that are not zero), or a factorization's form."""
    before: int
    after: int
    damage: float | None = None
    """The part's share of all the damage, as predicted before the refit."""


class Figure(BaseModel):
    """A quantity that one verb changes and that a Measurement does not hold, such as non-zero weights."""

    name: str
    before: int
    after: int
    unit: Literal["bytes"] | None = None

    @property
    def share(self) -> float:
        """The share of the quantity that is left."""
        return self.after / max(self.before, 1)


class Scores(BaseModel):
    """The task metric, and what it was taken on."""

    before: Score
    after: Score
    on: Literal["eval_data", "held-out samples"]
    interval: Interval | None = None
    """The 95% interval of the change. Both models saw the same samples, so it is narrower than their own."""

    def model_post_init(self, context: Any) -> None:
        self.interval = self.interval or self.after.change_from(self.before)


class Point(BaseModel):
    """The outcome of one of several budgets, or one of the models that a search measured."""

    budget: str
    """The budget as it was asked for, such as "speedup=2", or what the model is."""
    speedup: Speedup
    macs: float
    """The share of the MACs that is kept."""
    agreement: Agreement
    metric: Score | None = None
    lost: float | None = None
    """Without a budget, the points of loss by which it was judged."""
    plain: bool = False
    """Whether it is what a user would have without thinner."""


class Choice(BaseModel):
    """Which model of the curve is the result, where there was no budget."""

    index: int | None
    """Its place in the curve, from 0. None stands for the original, if nothing faster keeps the quality."""
    limit: float
    """The points that it may lose."""
    point: str
    """What one point is."""
    measured: bool
    """Whether labels had a say in the loss."""
    runtimes: dict[str, float] = Field(default_factory=dict)
    """If several were tried, the milliseconds of the uncut model in each, in its fastest precision."""


class Length(BaseModel):
    """Speed and quality on the held-out samples of about one size."""

    shapes: str
    """The input that was timed."""
    samples: int
    speedup: Speedup
    milliseconds: float
    damage: float
    drop: float
    """The estimated loss, in points."""


class TextScores(BaseModel):
    """A language model's predictions of each next token beside the original's, on one kind of text."""

    kind: str
    texts: int
    tokens: int
    divergence: float
    same_top: float
    """The percentage of predictions whose likeliest token is the original's."""
    interval: Interval
    """The 95% interval of that."""
    perplexity: tuple[float, float]
    """Before and after."""


class Answer(BaseModel):
    """What the original and the new language model write after a prompt, by greedy decoding."""

    prompt: str
    before: str
    after: str


class Findings(BaseModel):
    """The fields of a Report, from which its verdict, tables and page are made."""

    before: Measurement
    after: Measurement
    speedup: Speedup | None
    """None only for packed weights whose runtime cannot be timed here."""
    agreement: Agreement
    """The agreement with the original, on samples held out from fitting."""
    metric: Scores | None = None
    figures: list[Figure] = Field(default_factory=list)
    """The verb's own figures. On the page, the first two replace the shares of the MACs and parameters."""
    outcome: str = ""
    """Where speed was not the aim, what was done. The verdict goes on from it to the measured speed."""
    sparsity: float | None = None
    """The share of zeros among the weights of the layers that were made sparse."""
    parts: list[Part] = Field(default_factory=list)
    compilation: Compilation | None = None
    """For the sparse runtime, each layer's kernel."""
    frozen: list[GroupInfo] = Field(default_factory=list)
    training: TrainingSummary | None = None
    notes: list[str] = Field(default_factory=list)
    requested: float | None = None
    """The speed-up that was asked for."""
    predicted: float | None = None
    """The speed-up on another machine, by the table that was measured there."""
    precision: str | None = None
    """If set, `after`, `speedup`, `agreement` and `metric` are those of the quantized file."""
    float_type: str = "float32"
    """What that file's other ops ran in."""
    unquantized: list[str] = Field(default_factory=list)
    """The layers that the quantized file runs in float."""
    kernels: dict[str, int] = Field(default_factory=dict)
    """How many kernels of each op and type the runtime says that it runs for that file."""
    simulated_damage: float | None = None
    """The damage of that file as its simulation in PyTorch predicted it."""
    instead_of_int8: str | None = None
    """Why the result is in float, if a precision was asked for."""
    weight_types: dict[str, str] = Field(default_factory=dict)
    """For packed weights, the type of each matrix in the file."""
    texts: list[TextScores] = Field(default_factory=list)
    answers: list[Answer] = Field(default_factory=list)
    portable: bool = False
    """Whether the model works without thinner."""
    curve: list[Point] = Field(default_factory=list)
    """Every budget of the call if there were several or, with none, every model that was measured."""
    choice: Choice | None = None
    lengths: list[Length] = Field(default_factory=list)
    """The figures for short, typical and long inputs, if the data has such."""
    elsewhere: dict[str, Speedup] = Field(default_factory=dict)
    """For a budget in MACs that names no runtime, the speed-up in the best one that is installed."""
    versions: dict[str, str] = Field(default_factory=dict)
    command: str = Field(default_factory=current_command)
    """The call or the command line that repeats the job."""
