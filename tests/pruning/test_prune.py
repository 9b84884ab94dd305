"""The verb `prune`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import thinner
from tests.pruning.models import MODELS, cnn, labelled_images, mlp
from thinner.graph.edits import apply_edits, plan_of

X = torch.ones(2, 4, dtype=torch.float64)


def widths(model):
    return [layer.out_features for layer in model[:-1:2]]


def by_index(group, evidence):
    return list(range(group.width))


@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize("structure", MODELS)
def test_it_only_removes_and_its_plan_replays(structure, rounds):
    model, x = MODELS[structure]()
    before = copy.deepcopy(model)
    small = thinner.prune(model, x, 0.4, rounds=rounds)
    assert type(small) is type(model) and small(x[:3]).shape == (3, 3)
    assert sum(p.numel() for p in small.parameters()) < 0.7 * sum(p.numel() for p in model.parameters())
    assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert list(small.state_dict()) == list(model.state_dict())
    assert all(torch.isin(p, model.get_parameter(name)).all() for name, p in small.named_parameters())
    apply_edits(before, plan_of(small).edits)
    assert_close(before.state_dict(), small.state_dict(), atol=0, rtol=0)
    assert_close(before(x), small(x))


@pytest.mark.parametrize("method", thinner.methods("criterion", "reconstruction"), ids=lambda m: m.id)
def test_every_criterion_only_selects_and_keeps_modes_and_flags(method):
    model, data = cnn().train(), labelled_images(4, 4)
    model[3].eval().requires_grad_(False)
    small = thinner.prune(nn.DataParallel(model), data[0][0], 0.5, criterion=method.id, data=iter(data))
    assert small[0].out_channels == 3
    assert all(torch.isin(t, model.state_dict()[name]).all() for name, t in small.state_dict().items())
    assert [m.training for m in small.modules()] == [m.training for m in model.modules()]
    assert [p.requires_grad for p in small.parameters()] == [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("rounds", [1, 4])
@pytest.mark.parametrize(("ratio", "want"), [(0.3, [7, 14, 2]), (0.05, [10, 19, 3]), (0.99, [1, 1, 1])])
def test_each_group_loses_its_share_and_keeps_one(ratio, want, rounds):
    assert widths(thinner.prune(mlp(4, 10, 20, 3, 2), X, ratio, rounds=rounds)) == want


def test_rounds_score_the_model_as_it_then_is():
    seen = []

    def watching(group, evidence):
        seen.append(evidence.weights(group).shape[0])
        return by_index(group, evidence)

    model = mlp(4, 12, 2)
    small = thinner.prune(model, X, 0.5, criterion=watching, rounds=3)
    assert seen == [12, 10, 8]
    assert torch.equal(small[0].weight, model[0].weight[6:])


@pytest.mark.parametrize("rounds", [1, 3])
def test_global_ranking_takes_the_lowest_of_all_but_empties_no_group(rounds):
    model = mlp(4, 8, 12, 2)
    model[0].weight.data *= 1e-3
    assert widths(thinner.prune(model, X, 0.25, ranking="global", rounds=rounds)) == [3, 12]
    assert widths(thinner.prune(model, X, 0.5, ranking="global", rounds=rounds)) == [1, 9]


def test_global_ranking_spreads_equal_scores():
    small = thinner.prune(mlp(4, 8, 16, 2), X, 0.5, ranking="global", criterion=lambda g, _: [0] * g.width)
    assert widths(small) == [4, 8]


@pytest.mark.parametrize("options", [{}, {"rounds": 3}, {"ranking": "global", "criterion": "random"}])
def test_round_to_leaves_multiples_and_narrow_groups_whole(options):
    assert widths(thinner.prune(mlp(4, 64, 21, 6, 2), X, 0.25, round_to=16, **options)) == [48, 16, 6]


def test_round_to_counts_channels_not_heads_or_gates():
    model, x = MODELS["attentive"]()
    assert thinner.prune(model, x, 0.25, round_to=4).out.in_features == 12
    assert thinner.prune(model, x, 0.5, round_to=12).out.in_features == 12
    model, x = MODELS["recurrent"]()
    assert thinner.prune(model, x, 0.3, round_to=4).gru.hidden_size == 8


def test_ignore_protects_modules_in_every_round():
    assert widths(thinner.prune(mlp(4, 8, 8, 2), X, 0.5, ignore=iter(["0"]), rounds=2)) == [8, 4]


def test_the_seed_decides_a_random_cut():
    model = mlp(4, 32, 2)
    state = torch.get_rng_state()
    for criterion in ("random", lambda group, _: torch.rand(group.width)):
        a, b, c = (thinner.prune(model, X, 0.5, criterion=criterion, seed=s)[0].weight for s in (1, 1, 2))
        assert torch.equal(a, b) and not torch.equal(a, c)
    assert torch.equal(torch.get_rng_state(), state)


def test_labels_alone_mean_cross_entropy_and_a_loss_needs_no_labels():
    model, data = cnn(), labelled_images(8)

    def kept(**options):
        return thinner.prune(model, data[0][0], 0.5, criterion="fisher", **options)[0].weight

    assert torch.equal(kept(data=data), kept(data=data, loss=F.cross_entropy))
    assert len(kept(data=[data[0][0]], loss=lambda output, _: output.square().mean())) == 3


def test_a_function_gets_the_evidence_of_at_most_so_many_samples():
    seen = []

    def spread(group, evidence):
        seen.append(len(evidence.activations(group)[0]))
        return evidence.activations(group)[0].std(0)

    model, data = cnn(), labelled_images(30, 30)
    model[0].weight.data[1] = 0
    small = thinner.prune(model, data[0][0], 0.2, criterion=spread, data=data, samples=20)
    assert seen == [20]
    assert torch.equal(small[0].bias, model[0].bias[[0, 2, 3, 4, 5]])


def test_it_works_inside_inference_mode():
    model, data = cnn(), labelled_images(4)
    with torch.inference_mode():
        assert (
            thinner.prune(model, data[0][0], 0.5, criterion="snip", data=data, rounds=2)[0].out_channels == 3
        )


LABELLED = [(X, torch.tensor([0, 1]))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"ratio": ratio}, "above 0 and below 1") for ratio in (0, 1, -0.1, 30, float("nan"), "0.3", None)),
        ({"ratio": 0.01}, "removes nothing.*Raise ratio"),
        ({"round_to": 16}, "lower round_to"),
        ({"round_to": 0}, "round_to must be a whole number"),
        ({"rounds": 1.5}, "rounds must be a whole number"),
        ({"ranking": "local"}, "'group' or 'global'"),
        ({"ignore": "nowhere"}, "No module matches"),
        ({"ignore": "2"}, "protected by ignore"),
        ({"extra_examples": X}, "list of examples"),
        ({"example": X[:, :3]}, "rejects its input"),
        ({"criterion": "l1"}, "Closest: 'l1-norm'"),
        ({"criterion": None}, "an id such as"),
        ({"criterion": "apoz"}, "'apoz' needs data"),
        ({"criterion": "apoz", "data": []}, "data is empty"),
        ({"criterion": "fisher", "data": [X]}, "'fisher' needs a loss"),
        ({"criterion": "skeleton", "data": [X], "loss": F.l1_loss}, "'skeleton' needs labels"),
        ({"criterion": "fisher", "data": [(X, torch.tensor([0, 5]))]}, "label 5 is out of range"),
        ({"criterion": "snip", "data": [X], "loss": F.cross_entropy}, "has no labels"),
        ({"criterion": "snip", "data": LABELLED, "loss": "mse"}, "loss is a function"),
        ({"criterion": "snip", "data": LABELLED, "loss": lambda y, _: y}, "one number"),
        ({"criterion": "snip", "data": LABELLED, "loss": lambda y, _: y.sum().detach()}, "No gradient"),
        ({"criterion": "snip", "data": LABELLED, "loss": lambda y, _: y.sum() / 0}, "NaN or infinite"),
        ({"criterion": lambda g, e: e.activity(g)}, "needs data"),
        ({"criterion": lambda g, e: e.slopes(g)[0], "data": [X]}, "needs a loss"),
        ({"criterion": lambda g, e: e.weights(g)}, r"shape \[8, 4\].*8 units of '0'"),
        ({"criterion": lambda g, e: None}, "returned a NoneType"),
        ({"criterion": lambda g, e: torch.zeros(8) / 0}, "NaN for '0'"),
    ],
)
def test_bad_input_names_the_cause(options, message):
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.prune(mlp(4, 8, 2), **{"example": X, "ratio": 0.5} | options)


def test_nan_weights_are_named():
    model = mlp(4, 8, 2)
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(thinner.ThinnerError, match=r"'2\.weight' holds NaN"):
        thinner.prune(model, X, 0.5)


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.spare = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 2)

    def forward(self, x, spare=False):
        return (self.spare if spare else self.head)(self.body(x).relu())


def test_a_model_with_nothing_to_cut_says_what_froze_it():
    with pytest.raises(thinner.ThinnerError, match="the model's output"):
        thinner.prune(mlp(4, 2), X, 0.5)
    with pytest.raises(thinner.ThinnerError, match="softmax in 1"):
        thinner.prune(mlp(4, 8, 2, activation=lambda: nn.Softmax(1)), X, 0.5)
    with pytest.raises(thinner.ThinnerError, match=r"(?s)spare\.weight.*extra_examples"):
        thinner.prune(Switched().double(), X, 0.5)


def test_an_extra_example_frees_what_an_unused_parameter_froze():
    small = thinner.prune(Switched().double(), X, 0.5, extra_examples=[(X, True)])
    assert small.body.out_features == 4 and small(X, spare=True).shape == (2, 2)
