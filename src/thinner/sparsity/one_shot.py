"""One-shot methods, which prune the whole model at once or block by block, without training."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.calibration.statistics import rows_wanted
from thinner.calibration.taps import Taps, choose_rows, input_rows, positions
from thinner.core import distributed
from thinner.core.linalg import reversed_cholesky
from thinner.core.progress import track
from thinner.core.state import clone, evaluating, sandbox
from thinner.core.weights import at_least_float32, is_finite
from thinner.graph.layers import Layer
from thinner.pruning import Evidence
from thinner.registry import register
from thinner.sparsity.goal import Distribution, Goal, Score
from thinner.sparsity.method import OneShot
from thinner.transforms.zeros.pattern import Pattern
from thinner.transforms.zeros.weights import Counts, weight_of

_COLUMNS = 128


@register(
    "admm",
    "sparsity",
    paper="ALPS: Improved Optimization for Highly Sparse One-Shot Pruning (Meng et al., 2024)",
    needs=("data",),
)
class Admm(OneShot):
    """Choose each layer's zeros and its remaining weights together, for the least damage to the output.

    Alternating directions under a growing penalty find the mask, and conjugate gradients the weights. The
    paper minimises each layer's own squared error at one sparsity for all. Here the damage is
    trace(G D A D^T), the layers share the weights by it, and each first makes up for errors that reach it.
    """

    distribution: Distribution = "damage"
    refit: bool = True
    """Whether a layer makes up for those before it."""

    def apply(self, goal: Goal) -> tuple[nn.Module, Counts]:
        counts = goal.counts(self.distribution, goal.scores("magnitude"))
        return goal.solver.solve(counts, refitted=self.refit), counts


@register("magnitude", "sparsity", paper="Learning both Weights and Connections (Han et al., 2015)")
class Magnitude(OneShot):
    """Zero the smallest weights of the whole model, and change no other.

    Another `score` gives SNIP (on an untrained model), Optimal Brain Damage, the choice that Optimal Brain
    Surgeon makes without its update, or a random mask.
    """

    distribution: Distribution = "global"
    score: Score = "magnitude"

    def apply(self, goal: Goal) -> tuple[nn.Module, Counts]:
        model, scores = clone(goal.evidence.model), goal.scores(self.score)
        counts = goal.counts(self.distribution, scores)
        for layer, count in counts.items():
            weight_of(layer, model).masked_fill_(~goal.pattern.keep(scores[layer], count), 0)
        return model, counts


def wanda(weight: Tensor, squares: Tensor, pattern: Pattern, count: int) -> Tensor:
    """Prune a weight, given each input's sum of squares. Rows keep equally many, to within one."""
    scores = weight.flatten(1).abs() * squares.sqrt()
    places = scores.argsort(1).argsort(1) + scores / (2 * scores.max()).clamp(min=1e-30)
    return weight.where(pattern.keep(places.view(weight.shape), count), 0)


def sparsegpt(weight: Tensor, gram: Tensor, pattern: Pattern, count: int, damping: float = 0.01) -> Tensor:
    """Prune a weight of shape (outputs, inputs, *kernel), given X^T X of its unfolded inputs."""
    # With the inputs innermost, a pattern's columns lie side by side.
    order = torch.arange(len(gram), device=gram.device).view(weight.shape[1], -1).T.flatten()
    w, h = weight.flatten(1)[:, order], gram[order][:, order]
    dead = h.diagonal() == 0
    w[:, dead] = 0
    h.diagonal().masked_fill_(dead, 1)
    h.diagonal().add_(damping * h.diagonal().mean())
    # The upper Cholesky factor of inv(H).
    u = torch.linalg.solve_triangular(reversed_cholesky(h), torch.eye(len(h)).to(h), upper=True)
    width = max(_COLUMNS // pattern.columns, 1) * pattern.columns
    chosen_at_once = pattern.columns if pattern.sparsity else width
    for start in range(0, len(u), width):
        block, inner = w[:, start : start + width], u[start : start + width, start : start + width]
        errors, mask = torch.zeros_like(block), torch.ones_like(block, dtype=torch.bool)
        for j in range(len(inner)):
            if j % chosen_at_once == 0:
                some = slice(j, j + chosen_at_once)
                scores = (block[:, some] / inner.diagonal()[some]).square()
                share = count * scores.shape[1] // (len(u) - start - j) // pattern.unit * pattern.unit
                mask[:, some], count = pattern.keep(scores, share), count - share
            errors[:, j] = block[:, j].masked_fill(mask[:, j], 0) / inner[j, j]
            block[:, j:].addr_(errors[:, j], inner[j, j:], alpha=-1)
        block.masked_fill_(~mask, 0)
        w[:, start + width :] -= errors @ u[start : start + width, start + width :]
    return w[:, order.argsort()].view(weight.shape)


class Blockwise(OneShot):
    """A method that prunes one block, an item of the model's outermost lists, per pass over the data."""

    distribution: Distribution = "uniform"

    def summary(self, rows: Tensor) -> Tensor:
        """Compute the statistic of some input rows that is summed over the data."""
        raise NotImplementedError

    def solve(self, weight: Tensor, summary: Tensor, pattern: Pattern, count: int) -> Tensor:
        """Prune one weight, given the summed statistic of its inputs."""
        raise NotImplementedError

    def apply(self, goal: Goal) -> tuple[nn.Module, Counts]:
        model, counts = clone(goal.evidence.model), goal.counts(self.distribution, goal.scores("magnitude"))
        for block in track([list(layers) for _, layers in groupby(goal.layers, _block_of)], "Pruning blocks"):
            for layer, summary in _summed_inputs(model, block, goal.evidence, self.summary).items():
                weight = weight_of(layer, model)
                if not (summary.any() and is_finite(summary)):  # without inputs to go by, all are alike
                    summary = self.summary(torch.eye(len(summary)).to(summary))
                weight.copy_(self.solve(at_least_float32(weight), summary, goal.pattern, counts[layer]))
        return model, counts


@register(
    "wanda",
    "sparsity",
    paper="A Simple and Effective Pruning Approach for Large Language Models (Sun et al., 2024)",
    needs=("data",),
)
class Wanda(Blockwise):
    """In each row, zero the least |w| times the norm of its input. No other weight changes."""

    def summary(self, rows: Tensor) -> Tensor:
        return rows.square().sum(0)

    def solve(self, weight: Tensor, summary: Tensor, pattern: Pattern, count: int) -> Tensor:
        return wanda(weight, summary, pattern, count)


@register(
    "sparsegpt",
    "sparsity",
    paper="SparseGPT: Massive Language Models Can Be Accurately Pruned in One-Shot (Frantar et al., 2023)",
    needs=("data",),
)
class SparseGpt(Blockwise):
    """Zero weights column by column, and have the columns to the right make up for each.

    With U the upper Cholesky factor of inv(X^T X), the least w^2 / U_jj^2 of each 128 columns go.
    """

    damping: float = Field(default=0.01, gt=0)
    """The share of its mean that is added to the diagonal of X^T X."""

    def summary(self, rows: Tensor) -> Tensor:
        return rows.T @ rows

    def solve(self, weight: Tensor, summary: Tensor, pattern: Pattern, count: int) -> Tensor:
        return sparsegpt(weight, summary, pattern, count, self.damping)


def _block_of(layer: Layer) -> str:
    """Cut a layer's name off after its first index."""
    found = re.match(r"(.*?\.)??\d+(?=\.|$)", layer.name)
    return found[0] if found else layer.name


class _BlockDone(BaseException):
    """Ends a forward pass once every layer of the block has run."""


def _summed_inputs(
    model: nn.Module, layers: Sequence[Layer], evidence: Evidence, summary: Callable[[Tensor], Tensor]
) -> dict[Layer, Tensor]:
    sums = {layer: summary(at_least_float32(layer.matrix(model)[:0])) for layer in layers}
    samples = sum(batch.size for batch in evidence.batches)

    def tap(layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        y = compute()
        if count := positions(layer, y):
            rows = choose_rows(count, rows_wanted(layer) * batch.size / samples, batch.mask, generator)
            sums[layer] += summary(input_rows(layer, x, rows))
        calls[layer] -= 1
        if max(calls.values()) <= 0:
            raise _BlockDone
        return y

    for index, batch in distributed.share(evidence.batches):
        calls = {layer: len(layer.ops) for layer in layers}
        generator = torch.Generator().manual_seed(evidence.seed + index)
        with sandbox(model), evaluating(model), suppress(_BlockDone), Taps(model, layers, tap):
            batch.run(model)
    distributed.all_reduce(sums.values())
    return sums
