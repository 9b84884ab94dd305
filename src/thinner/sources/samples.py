"""What every reader of data gives: random access to samples that are decoded only when asked for."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from thinner.core.batches import Batch

MediaSource: TypeAlias = tuple[Path | io.BytesIO, str]
"""The file or bytes of an image or a recording, and its place for a message."""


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
