"""Random projections of a model's output, whose gradients give the Fisher matrix without labels."""

import torch
from torch import Tensor

from thinner.core.outputs import Outputs
from thinner.core.weights import check_finite_output

_SIGN_ROWS = 256
_GUESSED_SHARE = 0.05
"""Where logits were only guessed, their plain values weigh this much too, in case they are not."""


class Probe:
    """A source of directions v such that E[(v . dy)^2] is the damage of a small change dy, up to a factor."""

    def __init__(self, outputs: Outputs, selected: dict[str, Tensor]) -> None:
        self.outputs = outputs
        self.temperatures = {
            name: temperature(selected[name].detach())
            for name, kind in outputs.kinds.items()
            if kind == "logits"
        }

    def project(self, selected: dict[str, Tensor], generator: torch.Generator) -> Tensor:
        """Return the sum of v . y over the selected outputs y, to call backward on."""
        for y in selected.values():
            check_finite_output(y)
        total = next(max(1, t.shape[:-1].numel()) for t in selected.values())
        weights, terms = self.outputs.weights(selected), []
        for name, y in selected.items():
            rows = y.reshape(-1, y.shape[-1]) if y.ndim and y.numel() else y.reshape(-1, 1)
            with torch.no_grad():
                if self.outputs.kinds[name] in ("scores", "boxes"):
                    v = _signs(rows, generator).view(y.shape).mul_((total * weights[name]).sqrt())
                else:
                    v = self._direction(name, y, rows, generator).mul_((total / max(len(rows), 1)) ** 0.5)
                    v = v.mul_(weights[name].reshape(-1, 1).sqrt()) if name in weights else v
            terms.append(torch.dot(v.flatten(), rows.flatten()))
        return torch.stack(terms).sum()

    def _direction(self, name: str, y: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
        if name not in self.temperatures:
            return self._along_values(name, y, rows, generator)
        # The covariance of v is diag(p) - p p^T, the Fisher matrix of the softened prediction p.
        p = (rows / self.temperatures[name]).softmax(-1)
        v = _signs(rows, generator).mul_(p.sqrt())
        # Softening shrinks a divergence about in proportion, which must not let boxes outweigh their classes.
        softening = self.temperatures[name] ** (0.5 if self.outputs.finds_objects else 1)
        v.addcmul_(p, v.sum(-1, keepdim=True), value=-1).div_(softening)
        if self.outputs.guessed:
            v.add_(self._along_values(name, y, rows, generator), alpha=_GUESSED_SHARE**0.5)
        return v

    def _along_values(self, name: str, y: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
        """Draw random signs, each divided by the spread of its column."""
        weights = self.outputs.spreads[name].weights(y) / rows.shape[1]
        return _signs(rows, generator).view(y.shape).mul_(weights.sqrt()).view_as(rows)


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw random signs. Rows are reused under new signs, since a vocabulary makes drawing them all slow."""
    rows, width = like.shape
    table = torch.randint(2, (min(rows, _SIGN_ROWS), width), generator=generator, dtype=torch.int8) * 2 - 1
    flips = torch.randint(2, (rows, 1), generator=generator, dtype=torch.int8) * 2 - 1
    return (table[torch.arange(rows) % _SIGN_ROWS] * flips).to(like)


def temperature(logits: Tensor) -> float:
    """Return the least temperature at which the top class holds about half of what lies above chance.

    A classifier is so sure of its training data that its own Fisher matrix would rest on a few samples.
    """
    logits = logits.reshape(-1, logits.shape[-1])[:_SIGN_ROWS]
    goal = 0.5 + 0.5 / logits.shape[-1]
    candidates = (1.25**step for step in range(40))
    return next((t for t in candidates if (logits / t).softmax(-1).amax(-1).mean() <= goal), 1.0)
