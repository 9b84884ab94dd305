"""Merging the tokens of a sequence that are alike, and giving each position its token back.

The tokens that stay are the density peaks (Rodriguez and Laio, 2014): those that matter much, and are unlike
every token that matters more. Each other token joins the nearest of them, in a mean weighted by size.

Products are written as `einsum`, which the quantizer leaves in float.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

_FEWEST = 3
"""A short sequence keeps so many tokens, besides those that are never merged."""


class Quota(NamedTuple):
    """After one attention, `keep` of every `length` tokens stay, among them the `first` and the `last` few.

    A token matters by its size and, if this is `guided`, by how much the first one attends to it.

    >>> Quota(keep=50, length=200).of(100), Quota(keep=50, length=200).of(2)
    (25, 2)
    """

    keep: int
    length: int
    first: int = 1
    last: int = 0
    guided: bool = False

    def of(self, length: Any) -> Any:
        """Return how many tokens stay of a length, which may be a symbol, or a tensor of lengths."""
        share, least = length * self.keep // self.length, min(self.keep, self.first + self.last + _FEWEST)
        if isinstance(length, Tensor):
            return share.clamp(min=least).minimum(length)
        return torch.sym_min(length, torch.sym_max(least, share))


class Tokens(NamedTuple):
    """A batch of sequences in which one token may stand for several positions."""

    x: Tensor
    """The tokens, as (batch, count, width), in the order of their places."""
    sizes: Tensor
    """How many real positions each token stands for. Padding has none."""
    places: Tensor
    """The position that each token came from."""
    slots: Tensor | None = None
    """The token that stands for each position, once any have been merged."""
    lengths: Tensor | None = None
    """The real positions of each row, as (batch, 1), if there may be padding."""
    share: float = 1.0
    """The share of the tokens that the last quota kept."""

    @classmethod
    def of(cls, x: Tensor, real: Tensor | None = None) -> Self:
        """Begin with a token for each position. `real` is False for padding."""
        places = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
        if real is None:
            return cls(x, torch.ones_like(places, dtype=torch.float32), places)
        real = real.expand(x.shape[:2])
        return cls(x, real.float(), places, lengths=real.long().sum(1, keepdim=True))

    @property
    def length(self) -> int:
        """The number of positions."""
        return (self.sizes if self.slots is None else self.slots).shape[1]

    def restored(self) -> Tensor:
        """Return the token of each position."""
        return self.x if self.slots is None else _rows(self.x, self.slots)

    def read_from(self, restored: Tensor) -> Self:
        """Take each token from a position that it stands for, which is its own place if it can be."""
        if self.slots is None:
            return self._replace(x=restored)
        numbers = torch.arange(self.length, device=restored.device).expand_as(self.slots)
        some = torch.full_like(self.places, -1).scatter_reduce(1, self.slots, numbers, "amax")
        is_own = self.slots.gather(1, self.places) == numbers[:, : self.places.shape[1]]
        x = _rows(restored, torch.where(is_own, self.places, some.clamp(min=0)))
        return self._replace(x=torch.where(some[:, :, None] >= 0, x, self.x.detach()))

    def merged(self, quota: Quota, attention: Tensor | None = None) -> "Tokens":
        """Merge down to a quota. `attention` is what the first token paid to each."""
        return Likeness(self, quota, attention).merged(quota)


class Likeness:
    """How alike some tokens are and how much each is needed, which serves any quota with the same ends."""

    def __init__(self, tokens: Tokens, quota: Quota, attention: Tensor | None = None) -> None:
        self.tokens, x, sizes = tokens, tokens.x.detach().float(), tokens.sizes
        directions = F.normalize(x, dim=2)
        self.cosines = torch.einsum("bic,bjc->bij", directions, directions).float()
        self.is_end = _ends(x.shape[1], quota, x.device)
        if quota.guided and attention is not None:
            weights = (attention.detach().float().sqrt() * sizes).sqrt()
        else:  # the golden ratio breaks ties evenly along the sequence, so that no long run becomes one token
            weights = sizes * (1 + (tokens.places * 618 % 1000).float() / 4000)
        weights = weights * (1 - self.is_end)
        nearest = torch.where(weights[:, None] > weights[:, :, None], self.cosines, -1.0).amax(2)
        self.needs = weights * (1 - nearest)
        if tokens.lengths is not None:
            self.needs = torch.where(sizes > 0, self.needs, -1.0)
        self.needs = self.needs + 1e9 * self.is_end

    def merged(self, quota: Quota) -> Tokens:
        """Return the tokens that a quota leaves. A padded row gets as many as it would get alone."""
        tokens = self.tokens
        count = quota.of(tokens.length)
        numbers = torch.arange(count, device=tokens.x.device)
        kept, ranks = self.needs.topk(count).indices.sort()
        barred = (_ends(count, quota, numbers.device)[:, None] - self.is_end).abs()
        if tokens.lengths is not None:
            barred = barred + 2 * (ranks >= quota.of(tokens.lengths))[:, :, None]
        chosen = (_rows(self.cosines, kept) - 4 * barred).argmax(1)

        members = (chosen[:, None] == numbers[:, None]) * tokens.sizes[:, None]
        sizes = members.sum(2)
        weights = (members / sizes.clamp(min=1)[:, :, None]).to(tokens.x.dtype)
        return tokens._replace(
            x=torch.einsum("bki,bic->bkc", weights, tokens.x).to(tokens.x.dtype),
            sizes=sizes,
            places=tokens.places.gather(1, kept),
            slots=chosen if tokens.slots is None else chosen.gather(1, tokens.slots),
            share=quota.keep / quota.length,
        )


def _ends(count: int, quota: Quota, device: torch.device) -> Tensor:
    """Return 1 for the tokens at either end that are never merged, and 0 for the others."""
    numbers = torch.arange(count, device=device)
    return ((numbers < quota.first) | (numbers >= count - quota.last)).float()


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Pick rows of each sample's matrix, by one lookup of whole rows, which runtimes do quickly."""
    starts = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).index_select(0, (index + starts).flatten()).view(*index.shape, x.shape[2])
