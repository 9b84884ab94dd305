"""What every reader of data gives: random access to samples that are decoded only when asked for."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from thinner.core.batches import Batch

Source: TypeAlias = tuple[Path | io.BytesIO, str]
"""What holds an image or a recording, and its place for a message."""


@dataclass(frozen=True)
class Samples:
    """A data set, read a batch at a time."""

    count: int
    read: Callable[[list[int]], Batch]
    """The batch of the samples with these numbers."""
    labels: Sequence[Any] | None = None
    """Each sample's class or quantities, as the file spells it."""
    label_names: Sequence[str] = ()
    """What the file says that its numeric labels mean."""
    running_text: bool = False
    """Whether the samples are consecutive windows of one text."""
    batch_size: int = 32
    """Unless the options state one."""
