"""The last step for a model that meets a budget: giving it the form in which it will be served."""

from dataclasses import dataclass, field, replace

from torch import nn

from thinner.backends import Artifact
from thinner.backends.harness import LatencyHarness
from thinner.calibration.agreement import Agreement
from thinner.compression.portable import Portable
from thinner.core.errors import PrecisionError
from thinner.core.outputs import Outputs
from thinner.core.timing import Times, ratio_of
from thinner.distillation.recovery import recover_rounded
from thinner.report import NOTICEABLE, Scores
from thinner.training import Trainer, TrainingSummary
from thinner.transforms.config import CompressionConfig


@dataclass(frozen=True)
class Candidate:
    """A model that meets a budget, with what the report will say of it."""

    model: nn.Module
    share: float
    config: CompressionConfig = field(default_factory=CompressionConfig)
    agreement: Agreement | None = None
    notes: list[str] = field(default_factory=list)
    damage_of_weights: float = 0.0
    """The softened damage after the refit, before any positions were taken away."""
    training: TrainingSummary | None = None
    scores: Scores | None = None
    lost: float = 0.0
    """What it loses, if it was judged."""
    artifact: Artifact | None = None
    """What the back end made of the model, if that is what will be shipped."""
    times: Times | None = None
    """The original's times and this candidate's."""
    names: dict[str, str] = field(default_factory=dict)
    """What each module of the original that is still there is now called."""
    predicted: float | None = None
    """The speed-up on another machine, by its table."""

    @property
    def served(self) -> nn.Module:
        """The module that gives the outputs that will be served."""
        return self.artifact.model if self.artifact else self.model


@dataclass(frozen=True)
class Finisher:
    """Makes a model portable or folds its norms, and builds its artifact if that is what will be shipped."""

    harness: LatencyHarness
    outputs: Outputs
    aims_at_time: bool
    portable: Portable | None = None

    def finish(self, candidate: Candidate, trainer: Trainer | None = None) -> Candidate:
        """Return the finished candidate. A `trainer` goes on training it through its rounding."""
        lost = candidate.agreement.damage if candidate.agreement else 0.0
        model, names = candidate.model, {name: name for name, _ in candidate.model.named_modules()}
        if self.portable:
            model, names = self.portable.restated(model, candidate.config)
        elif self.aims_at_time:
            model = self.harness.prepare(model)
        agreement = candidate.agreement if model is candidate.model else None
        candidate = replace(candidate, model=model, names=names, agreement=agreement)
        if not self.harness.ships_artifact:
            return candidate
        training = candidate.training

        def train(simulation: nn.Module) -> None:
            nonlocal training
            assert trainer
            further = recover_rounded(trainer, simulation, self.outputs)
            training = training.then(further) if training else further

        tolerance = max(self.harness.options.tolerance, lost / 2)
        artifact = self.harness.build(
            model, floats=self._floats(names), tolerance=tolerance, train=trainer and train
        )
        if artifact.repaired and self.aims_at_time and not self.harness.remote_table:
            self._check_gain(model, artifact)
        return replace(candidate, artifact=artifact, agreement=None, training=training)

    def _floats(self, names: dict[str, str]) -> list[str]:
        """Follow the layers in float into a model whose blocks may have been numbered anew."""
        modules = dict(self.harness.model.named_modules())
        split = (layer.partition("/") for layer in sorted(self.harness.options.floats))
        return [names.get(m, m) + mark + op for m, mark, op in split if m in names or m not in modules]

    def _check_gain(self, model: nn.Module, artifact: Artifact) -> None:
        """Give up a quantized file that had to leave so much in float that it gains nothing."""
        in_float = self.harness.in_float().build(model, mock=True)
        ours, theirs = (
            ratio_of(*self.harness.time_pair(each, precise=False))[1] for each in (artifact, in_float)
        )
        if ours < NOTICEABLE * theirs:
            raise PrecisionError(
                f"{artifact.precision} keeps this model's answers only with parts left in float, and then "
                f"runs at {ours / theirs:.2f}x the speed of float."
            )
