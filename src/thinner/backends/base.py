"""What every runtime offers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from torch import nn

from thinner.backends.workload import Workload
from thinner.calibration.sample import Sample
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs
from thinner.core.state import device_of
from thinner.core.timing import Stopwatch
from thinner.graph.cost.kernels import Kernel


@dataclass(frozen=True)
class Served:
    """A model as a runtime runs it."""

    model: nn.Module
    """What to score: it takes the model's arguments and gives the outputs that will be served."""
    stopwatch: Stopwatch
    """Runs the example."""
    file: bytes | None = None
    """A quantized model, which only this file holds."""
    floats: Sequence[str] = ()
    """The layers that the file leaves in float."""
    repaired: bool = False
    """Whether some are there because a first file was far off."""


class Data(NamedTuple):
    """What an int8 model is fitted to, and what its file is checked on."""

    sample: Sample
    outputs: Outputs
    lost: float = 0.0
    """The damage that the float model has already. Its rounding may add half as much."""


@dataclass
class Runtime(ABC):
    """A way to run models, with a number of threads."""

    name: str
    threads: int
    int8: bool = False
    workload: Workload | None = field(default=None, kw_only=True)
    """What to time in place of one forward pass."""
    crowded: bool = field(default=False, kw_only=True)
    """Whether it has one thread in place of torch's several, because other work holds the cores."""
    folds: ClassVar[bool] = False
    """Whether a model gains here from having its norms folded beforehand."""

    @property
    @abstractmethod
    def version(self) -> str:
        """The library whose kernels do the work."""

    def device(self, model: nn.Module) -> str:
        """Where it runs a model."""
        return str(device_of(model))

    @abstractmethod
    def serve(self, model: nn.Module, example: Batch, *, check: bool = True) -> Served:
        """Load a model that is in eval mode, in its own precision."""

    def quantize(
        self, model: nn.Module, example: Batch, floats: Collection[str], data: Data | None
    ) -> Served:
        """Load it in int8, except for the modules in `floats`. Without data, it is only good for timing."""
        raise NotImplementedError

    @abstractmethod
    def time_kernel(self, kernel: Kernel, sizes: Sequence[tuple[int, int]], like: nn.Module) -> list[float]:
        """A kernel's seconds for each number of inputs and outputs, in the dtype and device of a model."""
