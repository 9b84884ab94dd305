"""The interface of a kernel: one way to run a layer of a compiled model."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from thinner.kernels.images import Image, StepWindow
from thinner.kernels.layer import SparseLayer
from thinner.nn.sparse import Step

if TYPE_CHECKING:
    from thinner.kernels.codegen.schedule import JobSchedule


class StepKernel(ABC):
    """A way to run one layer. It keeps the weights in its own form, for inputs of any shape."""

    def __init__(self, layer: SparseLayer) -> None:
        self.layer, self.window = layer, StepWindow.of(layer.step)

    @staticmethod
    def takes(step: Step) -> bool:
        """Return whether the kernel can run a step."""
        return True

    @abstractmethod
    def add(self, schedule: "JobSchedule", x: Image, residual: Image | None) -> Image:
        """Add the layer's jobs to a schedule, and return their result."""
