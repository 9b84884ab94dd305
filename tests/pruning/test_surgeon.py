"""The closed forms against least squares done the slow way."""

import pytest
import torch

from thinner.calibration.moments import Gram, Moments
from thinner.pruning import channels


def problem(seed, units, k):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    x, g = draw(400, units * k) @ draw(units * k, units * k), draw(30, 5)
    moments = Moments(torch.zeros(units * k), x.T @ x / len(x), g.T @ g)
    weight, columns = draw(5, units * k), torch.arange(units * k).view(units, k)

    def damage(gone):
        kept = columns[[u for u in range(units) if u not in gone]].flatten()
        y = x @ weight.T
        return float(
            ((y - x[:, kept] @ torch.linalg.lstsq(x[:, kept], y).solution) @ g.T).square().sum() / len(x)
        )

    return (
        x,
        weight,
        moments,
        channels.GroupReader.of(weight, moments, channels.invert(moments), columns),
        damage,
    )


@pytest.mark.parametrize(("seed", "k"), [(0, 1), (1, 1), (2, 3)])
def test_each_pick_equals_enumeration(seed, k):
    *_, reader, damage = problem(seed, 6, k)
    order, added = channels.greedy([reader])
    for step in range(5):
        gone = order[:step].tolist()
        assert order[step] == min(set(range(6)) - set(gone), key=lambda unit: damage([*gone, unit]))
        assert added[: step + 1].sum() == pytest.approx(damage(order[: step + 1].tolist()))
    assert torch.allclose(channels.in_order([reader], order), added)


def test_blocks_predict_their_damage_exactly():
    *_, reader, damage = problem(3, 120, 1)
    order, added = channels.greedy([reader])
    assert sorted(order.tolist()) == list(range(120))
    assert added[:47].sum() == pytest.approx(damage(order[:47].tolist()), rel=1e-5)


def test_compensation_is_the_least_squares_refit():
    x, weight, moments, *_ = problem(4, 8, 1)
    kept = torch.tensor([0, 2, 3, 7])
    refit = torch.linalg.lstsq(x[:, kept], x @ weight.T).solution.T
    assert torch.allclose(channels.compensate(weight, moments.inputs, kept), refit)


def test_a_streamed_covariance_equals_the_whole():
    rows = torch.randn(50, 900, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 2
    gram = Gram(900, rows)
    for part in rows.split(17):
        gram.add(part, 1 / 50)
    mean, covariance = gram.scatter(centred=True)
    assert torch.allclose(mean, rows.mean(0)) and torch.allclose(covariance, rows.T.cov(correction=0))
