"""What opening a source gives: a model with all that is needed to feed and rebuild it, or samples."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.weights import dtype_of
from thinner.sources.options import DataOptions

ImageTransform: TypeAlias = Callable[[Any], Tensor]
"""From a Pillow image to the model's input for that image."""
MediaSource: TypeAlias = tuple[Path | io.BytesIO, str]
"""The file or bytes of an image or a recording, and its place for a message."""


@dataclass(frozen=True)
class ModelTask:
    """The task that a model's output shows it to be for."""

    metric: str | None = None
    """The metric that suits the task, if any does."""
    classes: int = 0
    """The number of classes, if the model is a classifier."""
    values: tuple[int, ...] | None = None
    """The shape of a sample's output, if that is one number or a row of quantities."""
    takes_list: bool = False
    """Whether a batch is a list of images, which the model scales and pads itself."""


@dataclass
class LoadedModel:
    """A model that has been opened, with its preprocessing and the options for its data."""

    model: nn.Module
    options: DataOptions
    config: dict[str, Any] = field(default_factory=dict)
    """The JSON from which the source builds the same architecture without its weights."""
    transform: ImageTransform | None = None
    """The model's own image preprocessing, if it has any."""
    tokenizer: Any = None
    processor: Any = None
    """The transformers processor of the model's images or audio."""
    stored: torch.dtype | None = None
    """The type in which the weights came, if the source changed it."""
    classes: Sequence[str] = ()
    """The name of each output. Commas separate synonyms."""
    spec: str = ""
    """The source's name, such as `timm:resnet18`."""
    task: ModelTask | None = None
    """The model's task, known once `detect_task` has tried it on data."""
    channels: int | None = None
    """The number of colour channels, known once the model has been tried on an image."""

    @property
    def is_regressor(self) -> bool:
        """Whether the metric or the model's config says that its outputs are quantities or a score."""
        config = getattr(self.model, "config", None)
        return (
            self.options.metric in ("r2", "spearman")
            or getattr(config, "problem_type", None) == "regression"
            or getattr(config, "num_labels", None) == 1
        )

    @property
    def takes_audio(self) -> bool:
        """Whether the model takes audio."""
        return hasattr(self.processor, "sampling_rate") or bool(self.options.sample_rate)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the model's floating-point inputs."""
        return dtype_of(self.model)


@dataclass(frozen=True)
class Samples:
    """A data set, read a batch at a time."""

    count: int
    read: Callable[[list[int]], Batch]
    """Reads the samples with these numbers as one batch."""
    labels: Sequence[Any] | None = None
    """Each sample's class or quantities, as the file spells it."""
    label_names: Sequence[str] = ()
    """What the file says that its numeric labels mean."""
    running_text: bool = False
    """Whether the samples are consecutive windows of one text."""
    batch_size: int = 32
    """The batch size to use unless the options state one."""
