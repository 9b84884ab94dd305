"""What a caller can set about a training run, and what the run reports back."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import nn
from torch.optim import Optimizer

from thinner.core.errors import ThinnerError, suggest

MixedPrecision: TypeAlias = Literal["auto", "no", "bf16", "fp16"]


class Options(BaseModel):
    """A set of frozen keyword options. A wrong one raises a ThinnerError that names it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                raise ThinnerError(
                    f"{type(self).__name__} has no option {name!r}.{suggest(name, type(self).model_fields)}"
                ) from None
            raise ThinnerError(f"{name}={options.get(name)!r} is not valid. {problem['msg']}.") from None


def warm_up_and_decay(step: int, steps: int) -> float:
    """Rise linearly over the first twentieth of the run, then fall linearly to zero."""
    warm_up = steps // 20 + 1
    return min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))


class TrainingOptions(Options):
    """The settings of `fit`. Verbs that train take these fields as keyword arguments.

    >>> TrainingOptions(steps=400, accumulate=2).precision
    'auto'
    """

    steps: int = Field(ge=1)
    """The number of optimizer steps."""
    seed: int = 0
    learning_rate: float | None = Field(default=None, gt=0)
    """The default optimizer's step, as a share of each tensor's RMS. By default, larger for a fresh model."""
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None
    """Builds another optimizer from the parameters, with a learning rate of its own."""
    schedule: Callable[[int, int], float] = warm_up_and_decay
    """The factor on every learning rate, from the step and the number of steps."""
    accumulate: int = Field(default=1, ge=1)
    """The number of batches in one step."""
    clip_norm: float | None = Field(default=None, gt=0)
    precision: MixedPrecision = "auto"
    """The type that autocast computes in. "fp16" scales the loss, and has no effect on the CPU."""
    channels_last: bool | None = None
    """Whether to feed images in that memory layout. With a sample, verbs do only if the models take it."""
    augment: bool = True
    """Whether recovery varies images and signals when they come round again. Other training never does."""
    validations: int = Field(default=4, ge=1)
    """How often the run is scored on held-out data, besides once before it starts."""
    checkpoint: Path | None = None
    """The file that an interrupted run leaves and resumes from. A finished run removes it."""
    keep_checkpoint: bool = False
    """Whether a finished run leaves its last state in that file instead, for work that goes on after it."""
    checkpoint_seconds: float = Field(default=300, ge=0)


class TrainingSummary(BaseModel):
    """What a training run did."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    steps: int
    seconds: float
    held_out_before: float | None
    """The score on held-out data before training, lower being better. In recovery, the damage, which for a
    classifier is taken at its best temperature."""
    held_out_after: float | None
    """The held-out score of the model that was returned."""
    kept_step: int
    """The step whose weights were returned: the one that scored best, or 0 if none beat the start."""
    resumed_from: int = 0
    precision: str = "no"

    @property
    def kept(self) -> bool:
        """Whether the returned model is a trained one."""
        return self.kept_step > 0

    def then(self, later: "TrainingSummary") -> "TrainingSummary":
        """Sum up this run and one that went on from its result."""
        return self.model_copy(
            update={
                "steps": self.steps + later.steps,
                "seconds": self.seconds + later.seconds,
                "held_out_after": later.held_out_after,
                "kept_step": self.steps + later.kept_step if later.kept else self.kept_step,
            }
        )
