"""Methods that keep the units from which the next layers' outputs can best be rebuilt.

They only select. The least-squares refit that follows in their papers is the work of `compress`.
A group that is read by anything but dense layers is ordered by `obd`.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from thinner.calibration.moments import Gram
from thinner.calibration.statistics import rows_wanted
from thinner.calibration.taps import Taps, choose_rows, input_rows, positions
from thinner.core.batches import Batch
from thinner.core.progress import track
from thinner.core.state import observing
from thinner.graph import Group
from thinner.graph.layers import Layer
from thinner.pruning.criteria.curvature import obd
from thinner.pruning.evidence import Evidence
from thinner.registry import register


@register("thinet", "reconstruction", paper="ThiNet, Luo 2017", needs=("data",))
def thinet(group: Group, evidence: Evidence) -> Tensor:
    """Greedily grows the set of units whose summed contribution to the next layer is smallest.

    All of that layer's outputs count, where the paper samples some. Several layers' errors add up.
    """
    if group not in evidence.consumers:
        return _as_scores(obd(group, evidence).argsort(stable=True))
    gram = contributions(group, evidence)
    added, order = gram.diagonal().clone(), []
    for _ in range(group.width):
        unit = int(added.argmin())
        order.append(unit)
        added += 2 * gram[unit]
        added[unit] = torch.inf
    return _as_scores(torch.tensor(order))


@register(
    "lasso-channel",
    "reconstruction",
    paper="Channel Pruning for Accelerating Very Deep Neural Networks, He 2017",
    needs=("data",),
)
def lasso_channel(group: Group, evidence: Evidence) -> Tensor:
    """Rebuilds the next layer's output from the units by a lasso; those that drop out first go first.

    The paper searches for the penalty that leaves k units. Here one path of penalties orders all units,
    and every group is judged on the same model, not on one whose earlier layers are already cut.
    """
    if group not in evidence.consumers:
        return _as_scores(obd(group, evidence).argsort(stable=True))
    weights = [layer.matrix(evidence.model)[:, columns] for layer, columns in evidence.consumers[group]]
    norms = torch.stack([w.double().square().sum((0, 2)) for w in weights]).sum(0).sqrt().cpu()
    scale = torch.where(norms > 0, 1 / norms, 0)
    gram = contributions(group, evidence) * scale * scale[:, None]
    # The solver's tolerances are absolute, and the order depends on neither scale.
    gram /= float(gram.diagonal().mean()) or 1
    gram.diagonal().mul_(1 + 1e-4)  # equal units would make the path singular
    _, path = lasso_path(gram, norms / (float(norms.mean()) or 1))
    steps_in_use = (path != 0).flip(1).cumprod(1).sum(1)
    return _as_scores(steps_in_use.argsort(stable=True))


def lasso_path(gram: Tensor, full: Tensor) -> tuple[Tensor, Tensor]:
    """Return the falling penalties at which a unit enters or leaves, and a column of the best b for each.

    It minimises (full - b)^T gram (full - b) / 2 + penalty * sum |b|.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lars_path_gram

    # Units that are all but equal make the solver warn, and go on without one of them.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        penalties, _, path = lars_path_gram(
            (gram @ full).numpy(), gram.numpy(), n_samples=1, method="lasso", max_iter=4 * len(gram)
        )
    return torch.as_tensor(penalties), torch.as_tensor(path)


def contributions(group: Group, evidence: Evidence) -> Tensor:
    """Return the mean inner product of what each two units add to their consumers' outputs."""
    gram = torch.zeros(group.width, group.width, dtype=torch.float64)
    for layer, columns in evidence.consumers[group]:
        flat = columns.flatten()
        weight = layer.matrix(evidence.model)[:, flat].double()
        products = (weight.T @ weight) * evidence.once(_second_moments)[layer][flat][:, flat]
        gram += products.view(*columns.shape, *columns.shape).sum((1, 3)).cpu()
    return gram


def _second_moments(evidence: Evidence) -> dict[Layer, Tensor]:
    """Return the mean outer product of each layer's inputs, with all positions weighed alike."""
    model, generator = evidence.model, torch.Generator().manual_seed(evidence.seed)
    samples = sum(batch.size for batch in evidence.batches)
    grams = {layer: Gram(layer.fan_in, layer.matrix(model)) for layer in evidence.layers}

    def tap(batch: Batch, layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        y, share = compute(), batch.size / samples
        rows = choose_rows(positions(layer, y), rows_wanted(layer) * share, batch.mask, generator)
        if len(rows):
            grams[layer].add(input_rows(layer, x, rows), share / len(rows))
        return y

    with observing(model):
        for batch in track(evidence.batches, "Sampling inputs"):
            with Taps(model, grams, partial(tap, batch)):
                batch.attempt(model)
    return {layer: grams.pop(layer).scatter(centred=False)[1] for layer in evidence.layers}


def _as_scores(order: Tensor) -> Tensor:
    """Return the share of the group that is gone once each unit is."""
    return (order.argsort() + 1).double() / len(order)
