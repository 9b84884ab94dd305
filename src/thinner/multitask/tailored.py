"""The network that NetTailor trains: small proxies stand beside, or in place of, a backbone's blocks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from thinner.core.errors import ThinnerError
from thinner.core.forward import SignatureOf
from thinner.graph.links import Link
from thinner.multitask.handlers import allow_handlers, handling
from thinner.multitask.wrappers import AddedPart, Rewired, conv_norm, pool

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
        self.proxies = nn.ModuleDict(
            {
                str(n): conv_norm(link.dims, source.width, link.width)
                for n, source in enumerate(earlier[::-1], 1)
            }
        )

    def keep(self, paths: tuple[int, ...]) -> None:
        """Remove the other paths. The weights of those that stay do not change."""
        self.paths = tuple(path for path in self.paths if path in paths)
        for key in [key for key in self.proxies if int(key) not in paths]:
            del self.proxies[key]

    def forward(self, block: Tensor | None, earlier: list[Tensor]) -> Tensor:
        shares, last = self.shares(), earlier[-1]
        if block is None:
            scales = zip(last.shape[2:], self.link.size or (1,), self.before.size or (1,), strict=True)
            block = last.new_zeros(
                len(last), self.link.width, *(-(-n * new // old) for n, new, old in scales)
            )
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
        """Remove all paths but these."""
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
