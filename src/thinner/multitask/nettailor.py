"""NetTailor: frozen blocks give way to small proxies where a task does not need them."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.forward import SignatureOf
from thinner.core.outputs import relative_error
from thinner.core.state import evaluating
from thinner.graph.features import Link
from thinner.multitask.adaptation import Adaptation
from thinner.multitask.backbone import Backbone
from thinner.multitask.staged_training import StagedTraining
from thinner.multitask.wrappers import AddedPart, Rewired, allow_handlers, conv_norm, handling, pool
from thinner.registry import register
from thinner.training import Hook, Run, Terms

Paths: TypeAlias = tuple[tuple[int, ...], ...]
"""For each link after the first, what it keeps: 0 is its block, and n the proxy from n links before."""


class Shares(AddedPart):
    """Softmax weights over a block, which starts with nearly all, and its proxies."""

    rate = 1.0

    def __init__(self, proxies: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.tensor([2.0] + [-2.0] * proxies))

    def forward(self) -> Tensor:
        return self.logits.softmax(0)


class Mixture(AddedPart):
    """One link's output, as a weighted sum of its frozen block's and of proxies of earlier links'."""

    def __init__(self, link: Link, earlier: Sequence[Link]) -> None:
        super().__init__()
        self.link, self.before = link, earlier[-1]
        self.shares, self.paths = Shares(len(earlier)), tuple(range(len(earlier) + 1))
        self.proxies = nn.ModuleDict()
        for distance, source in enumerate(reversed(earlier), 1):
            self.proxies[str(distance)] = conv_norm(link.dims, source.width, link.width)

    def keep(self, paths: tuple[int, ...]) -> None:
        """Remove the other paths. The weights of those that stay do not change."""
        self.paths = tuple(path for path in self.paths if path in paths)
        for key in [key for key in self.proxies if int(key) not in paths]:
            del self.proxies[key]

    def forward(self, block: Tensor | None, earlier: list[Tensor]) -> Tensor:
        shares, last = self.shares(), earlier[-1]
        if block is None:
            scales = zip(last.shape[2:], self.link.size or (1,), self.before.size or (1,), strict=True)
            size = [-(-n * new // old) for n, new, old in scales]
            block = last.new_zeros(len(last), self.link.width, *size)
        total = shares[0] * block
        for key, proxy in self.proxies.items():
            total = total + shares[int(key)] * proxy(pool(earlier[-int(key)], block.shape[2:]))
        return total.to(block.dtype)


class Tailored(Rewired):
    """A model in which each link but the first is a `Mixture`. A block that was removed does not run."""

    def __init__(self, model: nn.Module, links: list[Link], reach: int) -> None:
        super().__init__()
        self.model, self.links = model, links
        self.mixtures: Any = nn.ModuleList(
            Mixture(links[i], links[max(0, i - reach) : i]).placed(model) for i in range(1, len(links))
        )
        for link in links:
            allow_handlers(model.get_submodule(link.name))
        SignatureOf(self, model).install()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        earlier: list[Tensor] = []

        def mix(link: Link, mixture: Mixture | None, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
            output = proceed(*args, **kwargs) if mixture is None or 0 in mixture.paths else None
            maps: Any = None if output is None else link.maps(output)
            earlier.append(maps if mixture is None else mixture(maps, earlier))
            return link.output(earlier[-1].clone(), output)

        steps = zip(self.links, [None, *self.mixtures], strict=True)
        with handling({self.model.get_submodule(link.name): partial(mix, link, m) for link, m in steps}):
            return self.model(*args, **kwargs)

    def keep(self, paths: Paths) -> None:
        if len(paths) != len(self.mixtures):
            raise ThinnerError(f"paths has {len(paths)} entries, for {len(self.mixtures)} blocks.")
        for mixture, kept in zip(self.mixtures, paths, strict=True):
            mixture.keep(kept)

    def complexity(self) -> Tensor:
        """Return the expected share of the blocks' parameters that is in use."""
        blocks = [_count(self.model.get_submodule(link.name)) for link in self.links[1:]]
        costs = [[n, *map(_count, m.proxies.values())] for n, m in zip(blocks, self.mixtures, strict=True)]
        return expected_cost([mixture.shares() for mixture in self.mixtures], costs) / sum(blocks)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _source(link: int, path: int) -> int:
    """Return the link whose output a path reads. The one before the first mixture is -1."""
    return link - max(path, 1)


def expected_cost(shares: Sequence[Tensor], costs: Sequence[Sequence[float]]) -> Tensor:
    """Sum, over the paths, cost * (share - P(nothing feeds its input) - P(nothing reads its output))."""
    edges = [(link, path) for link, weights in enumerate(shares) for path in range(len(weights))]
    unfed = [(1 - weights).prod() for weights in shares]
    unread = [
        torch.stack([1 - shares[link][path] for link, path in edges if _source(link, path) == source]).prod()
        for source in range(len(shares) - 1)
    ]
    never = torch.zeros_like(unfed[0])  # the first link is always fed, and the last always read
    unfed, unread = [*unfed, never], [*unread, never]
    terms = [
        costs[link][path] * (shares[link][path] - unfed[_source(link, path)] - unread[link])
        for link, path in edges
    ]
    return torch.stack(terms).sum()


def choose_paths(shares: list[list[float]], threshold: float, remove: int) -> Paths:
    """Keep each link's paths of at least `threshold`, or else its best. An unread link keeps none."""
    weakest = sorted(range(len(shares)), key=lambda link: shares[link][0])[:remove]
    paths, read = [], {len(shares) - 1}
    for link in reversed(range(len(shares))):
        offered = range(1 if link in weakest else 0, len(shares[link]))
        strong = [path for path in offered if shares[link][path] >= threshold]
        kept = tuple(strong or [max(offered, key=shares[link].__getitem__)]) if link in read else ()
        read |= {_source(link, path) for path in kept}
        paths.append(kept)
    return tuple(paths[::-1])


class _TailoringLoss(Hook):
    """Pulls each link's output towards a teacher's, and the mixtures towards few parameters."""

    def __init__(self, student: Tailored, teacher: nn.Module, imitation: float, strength: float) -> None:
        self.student, self.teacher, self.imitation, self.strength = student, teacher, imitation, strength
        self.links = [mixture.link for mixture in student.mixtures if mixture.paths]
        self.maps: dict[tuple[nn.Module, Link], Tensor] = {}

    def setup(self, run: Run) -> None:
        self.listeners = ExitStack()
        for model in (self.student.model, self.teacher):
            for link in self.links:
                record = partial(self._record, model, link)
                self.listeners.enter_context(model.get_submodule(link.name).register_forward_hook(record))

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        with evaluating(self.teacher):
            batch.run(self.teacher)
        ours = [self.maps.pop((self.student.model, link)).float() for link in self.links]
        theirs = [self.maps.pop((self.teacher, link)).float() for link in self.links]
        errors = torch.stack(list(map(relative_error, ours, theirs)))
        terms = terms | {"teacher": self.imitation * errors.mean()}
        return terms | {"complexity": self.strength * self.student.complexity()} if self.strength else terms

    def finish(self) -> None:
        self.listeners.close()

    def _record(self, model: nn.Module, link: Link, module: nn.Module, args: Any, output: Any) -> None:
        self.maps[model, link] = link.maps(output)


@register(
    "nettailor",
    "adaptation",
    paper="NetTailor: Tuning the Architecture, Not Just the Weights, Morgado 2019",
    needs=("data", "labels", "steps"),
)
class NetTailor(Adaptation):
    """Mix each frozen block with pool + 1x1 + BN proxies of earlier blocks, then prune the weak paths.

    A third of the steps fine-tunes a teacher. The next learns softmax weights a, under the task's loss, the
    squared distance to the teacher's features, and strength * sum of cost (a - P(inputs dead) - P(outputs
    dead)), where cost is a share of the parameters. The last tunes what is left.

    Unlike the paper, the distance is relative to the features' size, the task has its own norms, and blocks
    are mixed after their last activation. The result has other connections, so it does not fuse.
    """

    reach: int = Field(default=3, ge=1, le=8)
    """From how many earlier blocks proxies come."""
    strength: float = Field(default=0.3, ge=0)
    imitation: float = Field(default=1.0, ge=0)
    """The factor on the distance to the teacher."""
    threshold: float = Field(default=0.05, ge=0, le=1)
    """Paths with a lower weight go."""
    remove: int = Field(default=0, ge=0)
    """This many of the weakest blocks go, whatever their weight."""
    paths: Paths | None = None
    """The paths that are kept. By default training finds them."""

    rate: ClassVar[float] = 0.045

    def attach(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        tailored = Tailored(model, backbone.chain(2, "nettailor"), self.reach)
        if self.paths is not None:
            tailored.keep(self.paths)
        return tailored

    def train(self, model: Any, outputs: int | None, staged: StagedTraining) -> Self:
        teacher = self.fine_tune_first(model.model, outputs, staged)
        search = _TailoringLoss(model, teacher, self.imitation, self.strength if self.paths is None else 0)
        self.run(model, outputs, staged, during=(1 / 3, 2 / 3), hooks=[search])
        shares = [mixture.shares().tolist() for mixture in model.mixtures]
        paths = self.paths or choose_paths(shares, self.threshold, self.remove)
        model.keep(paths)
        tuning = _TailoringLoss(model, teacher, self.imitation, 0)
        self.run(model, outputs, staged, during=(2 / 3, 1), hooks=[tuning])
        return self.model_copy(update={"paths": paths})

    def fuse(self, model: nn.Module, backbone: Backbone, outputs: int | None) -> nn.Module:
        raise ThinnerError(
            "A nettailor task has connections that the backbone lacks, so it does not fuse. "
            "Use tasks[name] as it is, or train the task with 'parallel-adapter'."
        )
