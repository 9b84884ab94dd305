"""ThiNet, the lasso and NISP against slow references."""

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn
from torch.testing import assert_close

from tests.pruning.models import cnn, evidence_of, labelled_images, mlp, scores
from thinner.pruning.channels import compensate
from thinner.pruning.criteria.reconstruction import contributions, infinite_selection, lasso_path


def shares_of_output(model, x):
    """Row c: what hidden channel c of the CNN adds to every output of the next layer."""
    hidden, weight = model[:3](x).detach(), model[3].weight.detach()
    return torch.stack(
        [F.conv2d(hidden[:, [c]], weight[:, [c]], padding=1).flatten() for c in range(hidden.shape[1])]
    )


def test_contributions_are_inner_products_of_each_channels_share():
    model, [(x, _)] = cnn(), labelled_images(200)
    evidence, shares = evidence_of(model, [x]), shares_of_output(model, x)
    want = shares @ shares.T / (200 * 16)
    assert_close(contributions(evidence.graph.free[0], evidence), want)


def test_each_thinet_pick_equals_enumeration():
    model, [(x, _)] = cnn(8), labelled_images(200)
    shares, removed = shares_of_output(model, x), []
    while rest := [c for c in range(8) if c not in removed]:
        removed.append(min(rest, key=lambda c: shares[[*removed, c]].sum(0).norm()))
    assert removed != shares.norm(dim=1).argsort().tolist(), "cross terms must matter in this case"
    assert scores("thinet", model, [x])["0"].argsort().tolist() == removed


def test_the_lasso_path_meets_the_kkt_conditions():
    torch.manual_seed(0)
    z, full = torch.randn(50, 6).double() + 0.5, torch.rand(6).double()
    penalties, path = lasso_path(z.T @ z / 50, full)
    assert (path[:, 0].abs() < 1e-12).all() and path[:, -1].all()
    for penalty, b in zip(penalties, path.T, strict=True):
        pull = z.T @ (z @ full - z @ b) / 50
        assert_close(pull[b != 0], penalty * b[b != 0].sign())
        assert (pull.abs() <= penalty + 1e-9).all()


def test_lasso_channel_keeps_what_a_lasso_on_the_samples_keeps():
    from sklearn.linear_model import lars_path

    model, [(x, _)] = cnn(8), labelled_images(200)
    shares = shares_of_output(model, x)
    scaled = shares / model[3].weight.detach().square().sum((0, 2, 3)).sqrt()[:, None]
    entered = lars_path(scaled.T.numpy(), shares.sum(0).numpy(), method="lasso")[1]
    assert scores("lasso-channel", model, [x])["0"].argsort(descending=True).tolist() == entered


def test_the_refit_leaves_a_residual_orthogonal_to_the_kept_inputs():
    torch.manual_seed(0)
    x, weight, kept = torch.randn(40, 6).double(), torch.randn(3, 6).double(), torch.tensor([0, 2, 5])
    residual = x @ weight.T - x[:, kept] @ compensate(weight, x.T @ x, kept).T
    assert (x[:, kept].T @ residual).abs().max() < 1e-10


def test_infinite_selection_sums_all_paths():
    torch.manual_seed(0)
    features = torch.randn(30, 4).double() * torch.arange(1, 5)
    spread, correlation = features.std(0, correction=0), torch.tensor(spearmanr(features).statistic)
    edges = (torch.maximum(spread, spread[:, None]) + 1 - correlation.abs()) / 2
    edges *= 0.9 / torch.linalg.eigvals(edges).abs().max()
    assert_close(infinite_selection(features), sum(edges.matrix_power(n) for n in range(1, 300)).sum(1))


@pytest.mark.parametrize("ratio", [0, 0.5])
def test_nisp_through_a_convolution_equals_its_unrolled_matrix(ratio):
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 4, 3, stride=2, padding=1)
    model = nn.Sequential(
        nn.Conv2d(2, 3, 1), nn.ReLU(), convolution, nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
    )
    model, [(x, _)] = model.double(), labelled_images(20)
    final = infinite_selection(model[:5](x).detach()).view(4, 4)
    last = final.sum(1)
    final[last.argsort()[: round(4 * ratio)]] = 0
    unrolled = torch.autograd.functional.jacobian(convolution, torch.zeros(3, 4, 4).double()).view(16, 48)
    first = (unrolled.abs().T @ final.flatten()).view(3, 16).sum(1)
    assert_close(
        scores("nisp", model, [x], ratio=ratio), {"0": first / first.mean(), "2": last / last.mean()}
    )


def test_nisp_does_not_overflow_in_a_deep_network():
    model = mlp(*[3] * 14, activation=nn.Tanh)
    for layer in model[2:-1:2]:
        layer.weight.data *= 1e30
    assert all(row.isfinite().all() for row in scores("nisp", model, [torch.randn(20, 3).double()]).values())
