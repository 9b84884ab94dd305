"""The interface of a method that trains tasks together, and the plainest one: hard parameter sharing."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Protocol, Self

from pydantic import Field
from torch import nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError, suggest
from thinner.multitask.backbone import Backbone, Head
from thinner.registry import register
from thinner.training import Hook
from thinner.training.options import Options

NEEDS: Any = ("data", "labels", "steps")


class TrainStage(Protocol):
    """Trains all the tasks from one share of the steps to another."""

    def __call__(self, hooks: Sequence[Hook] = (), during: tuple[float, float] = (0, 1)) -> None: ...


class JointMethod(Options):
    """A way for the tasks' networks to share weights. The fields are the method's options."""

    def resolved(self, backbone: Backbone, samples: Mapping[str, list[Batch]]) -> Self:
        """Return a copy with the options that depend on the tasks' data spelled out."""
        return self

    def build(self, backbone: Backbone, heads: Mapping[str, Head]) -> list[nn.Module]:
        """Build each task's untrained network. A shared module that takes handlers runs once for all."""
        raise NotImplementedError

    def train(self, nets: list[nn.Module], backbone: Backbone, stage: TrainStage) -> None:
        """Spend all the steps, in one call of `stage` or several."""
        stage()

    def reshape(self, nets: list[nn.Module], backbone: Backbone) -> None:
        """Give untrained networks the tensors that trained ones have, to load those into."""

    def make_plain(self, net: nn.Module) -> None:
        """Take what the method added off a copy of a task's network."""


@register("mtl-baselines", "multitask", paper="Multitask Learning, Caruana 1997", needs=NEEDS)
class HardSharing(JointMethod):
    """Tasks share the layers up to a split, and each has its own from there on. Their losses add up.

    The extremes are one network for each task, and all shared but the heads. Where tasks have the same
    inputs, the trunk runs once. There is no ensemble of networks for a task.
    """

    split: Annotated[float, Field(ge=0, le=1)] | str = 1.0
    """The share of the layers that is shared, or the name of the first module that is not."""

    def build(self, backbone: Backbone, heads: Mapping[str, Head]) -> list[nn.Module]:
        return backbone.branches(heads.values(), self._first_private_op(backbone))

    def _first_private_op(self, backbone: Backbone) -> int:
        if not isinstance(self.split, str):
            ends = [backbone.first_uses[layer.weight] for layer in backbone.choose_layers(None)]
            shared = round(self.split * len(ends))
            return 0 if not self.split else [*sorted(ends), backbone.end][shared]
        starts = [
            span.start for name, span in backbone.spans.items() if f"{name}.".startswith(f"{self.split}.")
        ]
        if not starts:
            raise ThinnerError(
                f"split={self.split!r} is no module that runs once.{suggest(self.split, backbone.spans)}"
            )
        return min(starts)
