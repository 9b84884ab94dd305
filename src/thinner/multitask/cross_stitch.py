"""Cross-stitch networks: one network for each task, with learned mixing of their features."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.forward import SignatureOf
from thinner.graph.features import Link
from thinner.multitask.backbone import Backbone, Head
from thinner.multitask.sharing import NEEDS, JointMethod
from thinner.multitask.wrappers import AddedPart, Rewired, allow_handlers, handling
from thinner.registry import register

_PLACES = 4
"""A backbone with fewer stages is stitched at this many evenly spaced links."""


class Stitch(AddedPart):
    """For each channel, a matrix that mixes the tasks' features."""

    rate = 0.02

    def __init__(self, link: Link, tasks: int, own: float) -> None:
        super().__init__()
        eye, self.link = torch.eye(tasks), link
        self.mix = nn.Parameter((own * eye + (1 - own) * (1 - eye) / (tasks - 1)).repeat(link.width, 1, 1))

    def forward(self, outputs: list[Any]) -> list[Any]:
        maps: Tensor = torch.stack([self.link.maps(output) for output in outputs])
        mixed = torch.einsum("cij,jbc...->ibc...", self.mix, maps).to(maps.dtype)
        return [self.link.output(mixed[i].contiguous().clone(), output) for i, output in enumerate(outputs)]


class Streams(nn.Module):
    """Runs networks in turns, each pausing at every stitch, and returns all their outputs."""

    def __init__(self, nets: list[nn.Module], stitches: list[Stitch]) -> None:
        super().__init__()
        self.nets, self.stitches = nn.ModuleList(nets), nn.ModuleList(stitches)
        self.names = [stitch.link.name for stitch in stitches]
        for module in (self, *(net.get_submodule(name) for net in nets for name in self.names)):
            allow_handlers(module)

    def forward(self, *args: Any, **kwargs: Any) -> list[Any]:
        runners = [greenlet(partial(self._run, net, Batch(args, kwargs))) for net in self.nets]
        outputs = [runner.switch() for runner in runners]
        for stitch in self.stitches:
            if any(runner.dead for runner in runners):
                raise ThinnerError(f"cross-stitch needs {self.names} to run in every forward pass.")
            outputs = [runner.switch([mixed]) for runner, mixed in zip(runners, stitch(outputs), strict=True)]
        return outputs

    def _run(self, net: nn.Module, batch: Batch) -> Any:
        def pause(proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller: Any = getcurrent().parent
            return caller.switch(proceed(*args, **kwargs))[0]

        with handling({net.get_submodule(name): pause for name in self.names}):
            return batch.run(net)


class Stitched(Rewired):
    """One task's output of the streams."""

    def __init__(self, streams: Streams, index: int) -> None:
        super().__init__()
        self.streams, self.index = streams, index
        SignatureOf(self, self.model).install()

    @property
    def model(self) -> nn.Module:  # type: ignore[override]
        """The task's own stream."""
        return self.streams.nets[self.index]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.streams(*args, **kwargs)[self.index]


@register(
    "cross-stitch",
    "multitask",
    paper="Cross-stitch Networks for Multi-task Learning, Misra 2016",
    needs=NEEDS,
)
class CrossStitch(JointMethod):
    """Each task has a whole network. After each stage, [xA; xB] becomes M [xA; xB], with an M per channel.

    M starts near the identity. Every input passes through all the networks, so with inputs of their own,
    K tasks cost K^2 passes a step. The networks start from the backbone, not from a first training apart.
    """

    own: float = Field(default=0.9, ge=0, le=1)
    """The diagonal of M at the start. The rest of each row shares what is left to 1."""

    def build(self, backbone: Backbone, heads: Mapping[str, Head]) -> list[nn.Module]:
        places, links = [stage[-1] for stage in backbone.stages("cross-stitch")], backbone.links
        places = places if len(places) > 1 else links[:: -max(1, len(links) // _PLACES)][::-1]
        stitches = [Stitch(link, len(heads), self.own).placed(backbone.model) for link in places]
        streams = Streams(backbone.branches(heads.values(), 0), stitches)
        return [Stitched(streams, index) for index in range(len(heads))]
