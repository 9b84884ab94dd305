"""The interface of a back end that serves a language model from packed weights."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import nn

from thinner.backends.backend import Artifact, Backend, BuildOptions
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.timing import Stopwatch
from thinner.nn.weight_formats import BlockFormat, FloatFormat, WeightFormat


class WeightsBackend(Backend):
    """A runtime that has the model's code itself, and reads only its weights.

    The models that it writes have a `Packed` layer for each matrix.
    """

    file_name: str
    """What its file, or its folder, is called in a saved result."""
    command: Sequence[str]
    """What runs that file, given its path next."""
    formats: Sequence[BlockFormat]
    ways: tuple[str, ...] = ()
    packs_tables = True
    """Whether the embedding and the head can be in a block format."""
    fuses_readers = False
    """Whether the layers that read the same input must have one format."""
    needs_tokenizer = False

    def build(self, model: nn.Module, example: Batch, options: BuildOptions) -> Artifact:
        raise ThinnerError(f"runtime={self.name!r} is only for compress, whose report has the figures.")

    def plain(self, model: nn.Module) -> FloatFormat:
        """Return the format of the 16-bit file that results are compared with."""
        raise NotImplementedError

    def check_model(self, model: nn.Module, tokenizer: Any) -> None:
        """Raise a ThinnerError for an original, or a tokenizer, that the runtime could not serve."""

    def tokens_for(self, model: nn.Module, tokenizer: Any, used: Collection[int]) -> list[int]:
        """Return the tokens to keep so that these can be made, if "vocabulary" is among the `ways`."""
        raise NotImplementedError

    def formats_for(self, columns: int) -> list[BlockFormat]:
        """Return the block formats that rows of this length can take."""
        return [format for format in self.formats if columns % format.block == 0]

    def relative_time(self, format: WeightFormat) -> float:
        """Return the time that a weight takes in decoding, as a share of a 16-bit weight's."""
        return format.block_bytes / format.block / 2

    def size(self, model: nn.Module, tokenizer: Any) -> int:
        """Return at least the bytes that `write` would write, without reading the weights."""
        raise NotImplementedError

    def write(self, model: nn.Module, tokenizer: Any, path: Path, *, overwrite: bool = False) -> list[Path]:
        """Write the served file atomically, and return what was written."""
        raise NotImplementedError

    def why_untimed(self) -> str:
        """Return why decoding cannot be timed here, or "" if it can."""
        return f"Speed is not measured for {self.name}."

    def decoding(self, model: nn.Module, *, mock: bool) -> AbstractContextManager[Stopwatch]:
        """Open a model in the runtime, to time one token. A `mock` has zeros for weights."""
        raise NotImplementedError

    def check_ways(self, ways: Collection[str]) -> None:
        """Refuse ways to shrink that the runtime's files cannot hold."""
        if others := [way for way in ways if way not in self.ways]:
            has = f"only {', '.join(self.ways)}" if self.ways else "nothing but fewer bits"
            raise ThinnerError(f"runtime={self.name!r} takes {has}. Leave {others[0]!r} out of using.")
