"""Facts about BatchNorm and PixelShuffle that cutting and refitting must respect."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thinner
from tests.pruning.models import cnn, evidence_of, labelled_images, scores
from thinner.core.batches import Batch
from thinner.graph.layers import find_layers
from thinner.training.batchnorm import match_batchnorm


def behind_identity(norm):
    """`norm` reading channels 0 to 2 of the input, and a fourth, dead channel that a cut removes."""
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), norm, nn.Conv2d(4, 2, 1))
    model[0].weight.data.copy_(torch.eye(4, 3)[..., None, None])
    return thinner.prune(model, torch.ones(2, 3, 2, 2), 0.25)


@pytest.mark.parametrize("count", [3, 5])
def test_a_cut_batchnorm_normalises_by_biased_variance_and_tracks_the_unbiased(count):
    small, x = behind_identity(nn.BatchNorm2d(4)), torch.arange(count * 12.0).view(count, 3, 2, 2)
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    assert_close(small[:2](x), (x - mean) / (variance + 1e-5).sqrt())
    assert_close(small[1].running_mean, 0.1 * mean.flatten())
    assert_close(small[1].running_var, 0.9 + 0.1 * x.var((0, 2, 3), correction=1))
    if count == 3:
        assert small[1].running_var.tolist() == pytest.approx([11.5091] * 3, abs=1e-4)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("tracks", [True, False])
def test_batchnorm_is_cut_with_or_without_its_tensors(affine, tracks):
    small = behind_identity(nn.BatchNorm2d(4, affine=affine, track_running_stats=tracks)).eval()
    x = torch.randn(5, 3, 2, 2) + 3
    assert small[1].num_features == 3
    assert_close(small[:2](x), nn.BatchNorm2d(3, affine=affine, track_running_stats=tracks).eval()(x))


def folded(convolution, norm):
    k = norm.weight / (norm.running_var + norm.eps).sqrt()
    bias = 0 if convolution.bias is None else convolution.bias
    return convolution.weight * k[:, None, None, None], norm.bias + k * (bias - norm.running_mean), k


def test_folding_batchnorm_equals_the_pair_after_a_cut():
    [(x, _)] = labelled_images(3)
    small = thinner.prune(cnn(), x, 0.5)
    weight, bias, _ = folded(small[0], small[1])
    assert_close(torch.conv2d(x, weight, bias, padding=1), small[:2](x))


def test_a_layer_without_a_bias_is_shifted_through_its_batchnorm():
    model, [(x, _)] = cnn(), labelled_images(3)
    model[0].bias = None
    weight, bias, k = folded(model[0], model[1])
    amount = torch.randn(6).double()
    find_layers(evidence_of(model, [x]).graph)[0].shift(model, amount)
    assert_close(model[:2](x), torch.conv2d(x, weight, bias + k * amount, padding=1))


def test_recalibration_forgets_old_statistics_and_the_order_of_batches():
    model, other, batches = cnn(), cnn(), [Batch((x,)) for x, _ in labelled_images(2, 5, 3)]
    other[1].running_mean.add_(7)
    other[1].running_var.mul_(3)
    match_batchnorm(model, batches)
    match_batchnorm(other, batches[::-1])
    variance, mean = torch.var_mean(
        model[0](torch.cat([b.args[0] for b in batches])), (0, 2, 3), correction=0
    )
    for norm in (model[1], other[1]):
        assert_close((norm.running_mean, norm.running_var), (mean, variance))


@pytest.mark.parametrize("absorber", ["batchnorm", "next layer"])
def test_rescaling_changes_l1_ranks_but_neither_outputs_nor_fisher_scores(absorber):
    model, data = cnn(), labelled_images(4)
    model[1].eps = 1e-30
    if absorber == "next layer":
        model[1] = nn.Identity()
    scaled, norms = copy.deepcopy(model), scores("l1-norm", model, data)["0"]
    a = norms**-2
    scaled[0].weight.data *= a[:, None, None, None]
    scaled[0].bias.data *= a
    if absorber == "batchnorm":
        scaled[1].running_mean *= a
        scaled[1].running_var *= a**2
    else:
        scaled[3].weight.data /= a[:, None, None]
    assert_close(scaled(data[0][0]), model(data[0][0]))
    assert torch.equal(scores("l1-norm", scaled, data)["0"].argsort(), norms.argsort(descending=True))
    assert_close(scores("fisher", scaled, data), scores("fisher", model, data), atol=0, rtol=1e-9)


class DepthToSpace(nn.Module):
    """PixelShuffle in TensorFlow's channel order, DCR."""

    def __init__(self, r):
        super().__init__()
        self.r = r

    def forward(self, x):
        n, c, h, w = x.shape
        x = x.view(n, self.r, self.r, c // self.r**2, h, w).permute(0, 3, 4, 1, 5, 2)
        return x.reshape(n, -1, h * self.r, w * self.r)


def upsampler(shuffle, r):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4 * r * r, 3, padding=1), shuffle(r), nn.ReLU(), nn.Conv2d(4, 1, 1))


@pytest.mark.parametrize(
    ("shuffle", "reads"), [(nn.PixelShuffle, [0, 1, 2, 3]), (DepthToSpace, [0, 4, 8, 12])]
)
def test_the_graph_knows_which_channels_a_shuffled_one_reads(shuffle, reads):
    assert shuffle(2)(torch.arange(16).view(1, 16, 1, 1))[0, 0].flatten().tolist() == reads
    (group,) = evidence_of(upsampler(shuffle, 2), [torch.randn(1, 2, 3, 5)]).graph.free
    assert (group.width, group.step) == (4, 4)
    assert group.with_role("produces")[0].positions[0].tolist() == reads


@pytest.mark.parametrize("r", [2, 3])
@pytest.mark.parametrize("shuffle", [nn.PixelShuffle, DepthToSpace])
def test_a_pruned_shuffle_gives_the_kept_channels(shuffle, r):
    model = upsampler(shuffle, r)
    norms = model[0].weight.detach().abs().sum((1, 2, 3))
    kept = shuffle(r)(norms.view(1, -1, 1, 1)).sum((0, 2, 3)).topk(2).indices.sort().values
    small = thinner.prune(model, torch.randn(1, 2, 3, 5), 0.5)
    x = torch.randn(3, 2, 4, 7)
    assert small[0].out_channels == 2 * r * r
    assert_close(small[:2](x), model[:2](x)[:, kept])
    assert torch.equal(small[3].weight, model[3].weight[:, kept])
