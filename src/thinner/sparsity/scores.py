"""Scores of how much each single weight matters."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from thinner.calibration.statistics import gather
from thinner.graph.layers import Layer
from thinner.pruning import Evidence
from thinner.pruning.gradients import backward
from thinner.transforms.zeros.weights import Scores, at_least_float32, outputs_first, weight_of

Score: TypeAlias = Literal["magnitude", "random", "snip", "obd", "obs"]


def magnitude(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score by |w|."""
    return {layer: at_least_float32(weight_of(layer, evidence.model)).abs() for layer in layers}


def random(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score at random."""
    return {layer: torch.rand_like(size) for layer, size in magnitude(evidence, layers).items()}


def snip(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score by |w dL/dw|: the slope of the loss as the weight is scaled."""
    sizes = magnitude(evidence, layers)
    sums = {layer: torch.zeros_like(size) for layer, size in sizes.items()}

    def add(gradients: dict[str, Tensor]) -> None:
        for layer in layers:
            sums[layer] += outputs_first(layer, gradients[layer.weight])

    names = [layer.weight for layer in layers]
    backward(evidence.model, names, evidence.batches, lambda b: evidence.loss_on(b) * b.size, add)
    return {layer: sums[layer].abs() * sizes[layer] for layer in layers}


def obd(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score by w^2 H_ii, where the Hessian H is the Kronecker product of the gradient and input moments."""
    return _curved(evidence, layers, Tensor.diagonal)


def obs(evidence: Evidence, layers: Sequence[Layer]) -> Scores:
    """Score by w^2 / inv(H)_ii: the damage if the other weights were to make up for it."""
    return _curved(evidence, layers, lambda matrix: 1 / torch.linalg.inv(matrix.double()).diagonal())


def _curved(evidence: Evidence, layers: Sequence[Layer], diagonal: Callable[[Tensor], Tensor]) -> Scores:
    """Weigh w^2 by a curvature. A layer that calibration cannot see is scaled to the others' scores."""
    moments = gather(evidence.model, layers, evidence.batches, evidence.outputs, seed=evidence.seed).moments
    scores = {layer: size.square() for layer, size in magnitude(evidence, layers).items()}
    for layer, found in moments.items():
        curvature = diagonal(found.gradients)[:, None] * diagonal(found.inputs)
        scores[layer] *= curvature.view(scores[layer].shape)
    if not moments:
        return scores
    for layer in scores.keys() - moments.keys():
        typical = torch.stack([scores[seen].median() for seen in moments]).median()
        scores[layer] *= typical / scores[layer].median().clamp(min=1e-30)
    return scores


SCORES = {score.__name__: score for score in (magnitude, random, snip, obd, obs)}
