"""Tasks that are trained together: the promises, then each method's maths."""

from functools import cache
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import thinner
from tests.multitask.nets import Net, X, batches, both, bright, colour, net
from thinner import ThinnerError, train_jointly
from thinner.core.digests import digest_weights
from thinner.core.state import seeded
from thinner.core.weights import named_tensors
from thinner.multitask import DynamicWeightAverage, Joint, cluster_tasks, decathlon
from thinner.multitask.backbone import Backbone
from thinner.multitask.clusters import best_partition
from thinner.multitask.cross_domain import cluster_rows
from thinner.multitask.joint_training import JointDesign
from thinner.multitask.mtan import task_weights
from thinner.multitask.sharing import shrink_rows, shrink_spectrum

METHODS = [method.id for method in thinner.methods("multitask")]
HEADS = {"colour": 3, "bright": 2}
SAME = batches(both)
OWN = {"colour": batches(colour), "bright": [(x[..., :4] + 3, y) for x, y in batches(bright, seed=1)]}


@cache
def trained(method):
    backbone, state = net(), torch.get_rng_state()
    joint = train_jointly(backbone, HEADS, SAME, steps=16, method=method)
    assert digest_weights(backbone) == digest_weights(net()) and torch.equal(state, torch.get_rng_state())
    return joint


def untrained(method, **options):
    design = JointDesign(method=method, options=options, tasks=list(HEADS), head=None, domains=False)
    with seeded(0):
        return Joint(Backbone(net(), X), HEADS, design)


@pytest.mark.parametrize("method", METHODS)
def test_every_task_is_learnt_and_reloads(method, tmp_path):
    joint, (x, labels) = trained(method), SAME[0]
    joint.save(tmp_path / "joint")
    outputs, again = joint(x), Joint.load(tmp_path / "joint", Net(), HEADS, X)(x)
    for name, classes in HEADS.items():
        assert F.cross_entropy(outputs[name], labels[name]) < 0.9 * torch.tensor(classes).log()
        assert torch.equal(outputs[name], joint[name](x)) and torch.equal(outputs[name], again[name])


@pytest.mark.parametrize("method", ["mtl-baselines", "cross-domain-share"])
def test_a_fused_task_is_a_plain_model_that_saves(method, tmp_path):
    plain = trained(method).fuse("bright")
    assert list(named_tensors(plain)) == list(named_tensors(Net()))
    assert not any("forward" in vars(module) for module in plain.modules())
    thinner.save(plain, tmp_path / "plain")
    assert torch.equal(thinner.load(tmp_path / "plain", Net())(X), trained(method)["bright"](X))


@pytest.mark.parametrize("method", ["mtl-baselines", "cross-stitch", "mtan", "cross-domain-share"])
def test_tasks_with_their_own_inputs_have_their_own_statistics(method, tmp_path):
    joint = train_jointly(net(), HEADS, OWN, steps=2, method=method)
    ours, theirs = (next(m for m in joint[n].modules() if isinstance(m, nn.BatchNorm2d)) for n in HEADS)
    assert not torch.allclose(ours.running_mean, theirs.running_mean)
    assert (ours.weight is theirs.weight) == (method != "cross-domain-share")
    joint.save(tmp_path / "joint")
    assert_close(Joint.load(tmp_path / "joint", Net(), HEADS, X)(X), joint(X), atol=0, rtol=0)


def test_the_users_heads_and_losses_and_a_hook_are_used_and_the_seed_fixes_the_result():
    backbone, head, seen = net(), nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 1)), []
    backbone.fc, before = nn.Identity(), digest_weights(head)

    def hinge(output, labels):
        seen.append(output.shape)
        return (1 - output[:, 0] * (2 * labels - 1)).relu().mean()

    hooks, heads = [DynamicWeightAverage(period=1)], {"colour": 3, "bright": head}
    first, second = (
        train_jointly(backbone, heads, SAME, steps=3, losses={"bright": hinge}, hooks=hooks) for _ in range(2)
    )
    assert seen == [(16, 1)] * 6 and digest_weights(head) == before != digest_weights(first["bright"].head)
    assert sum(hooks[0].weights.values()) == pytest.approx(2) and hooks[0].weights["colour"] != 1
    assert digest_weights(first) == digest_weights(second)
    assert thinner.evaluate(first["colour"], OWN["colour"]).samples == 32


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"heads": {"colour": 3}}, "two or more"),
        ({"heads": HEADS | {"colour": 2}}, "In the task 'colour': The label 2 is out of range"),
        ({"heads": HEADS | {"third": 2}}, "no labels for the task 'third'"),
        ({"heads": HEADS | {"colour": nn.Linear(8, 3)}}, "name that with head="),
        ({"data": OWN["colour"]}, "Labels must come by task"),
        ({"data": OWN | {"color": []}}, "no task 'color'. Closest: 'colour'"),
        ({"losses": {"brigt": F.cross_entropy}}, "no task 'brigt'"),
        ({"options": {"split": "lat"}}, "Closest: 'late'"),
        ({"method": "task-cluster", "options": {"clusters": 3}}, "cannot make 3 clusters"),
        ({"method": "mtan", "backbone": nn.Sequential(nn.Flatten(), nn.Linear(108, 2))}, "needs at least 1"),
    ],
)
def test_bad_input_is_refused_before_training(given, message, monkeypatch):
    monkeypatch.setattr("thinner.training.trainer.fit", None)
    with pytest.raises(ThinnerError, match=message):
        train_jointly(**{"backbone": net(), "heads": HEADS, "data": SAME, "steps": 5} | given)


def test_the_trunk_runs_once_and_its_gradient_is_the_sum_of_the_tasks():
    joint, ran = untrained("mtl-baselines", split="late"), []
    colours, brights = joint.networks
    assert colours.early is brights.early and colours.late[0].conv1.weight is not brights.late[0].conv1.weight
    weight = colours.early.conv1.weight
    apart = [torch.autograd.grad(joint[name](X).square().sum(), weight)[0] for name in HEADS]
    colours.early.conv1.register_forward_hook(lambda *_: ran.append(1))
    sum(output.square().sum() for output in joint(X).values()).backward()
    assert_close(weight.grad, sum(apart))
    assert len(ran) == 1


@pytest.mark.parametrize(("split", "shared"), [(0, 0), (0.4, 3), (1, 7)])
def test_a_split_is_a_share_of_the_layers(split, shared):
    ours, theirs = ({p for p in n.parameters() if p.ndim > 1} for n in untrained("dwa", split=split).networks)
    assert len(ours & theirs) == shared


def test_identity_stitches_leave_two_independent_networks():
    joint = untrained("cross-stitch", own=1)
    streams = joint["colour"].streams
    streams.nets[1].conv.weight.data.neg_()
    alone = [model(X) for model in streams.nets]
    assert_close(list(joint(X).values()), alone)
    streams.stitches[-1].mix.data[:] = torch.tensor([[0.0, 1.0], [0.0, 1.0]])
    streams.nets[1].fc = streams.nets[0].fc
    assert_close(joint["colour"](X), streams.nets[1](X))


def test_one_tasks_loss_gives_anothers_attention_no_gradient():
    joint = trained("mtan")
    joint(X)["colour"].square().sum().backward()
    assert all(p.grad.any() for p in joint["colour"].masks.parameters())
    assert all(p.grad is None for p in joint["bright"].masks.parameters())
    assert joint["bright"].model.conv.weight.grad.any() and joint["bright"].bridges is joint["colour"].bridges
    joint.zero_grad()


def test_dwa_weights_sum_to_the_number_of_tasks_whatever_the_scales():
    earlier, later, scale = torch.tensor([[2.0, 4.0, 1.0], [2.0, 1.0, 0.5], [1e3, 1.0, 1e-3]])
    weights = task_weights(earlier, later, 2.0)
    assert_close(weights, 3 * torch.tensor([0.5, 0.125, 0.25]).softmax(0))
    assert_close(task_weights(earlier * scale, later * scale, 2.0), weights)


def test_dwa_weights_are_one_for_two_periods():
    weight, hook, seen = nn.Linear(1, 1), DynamicWeightAverage(period=2), []
    optimizer = torch.optim.SGD(weight.parameters(), 0.1)
    with thinner.Run(weight, optimizer, [hook], steps=5):
        for a in (4.0, 4.0, 1.0, 3.0, 1.0):
            seen.append(float(hook.loss(None, None, {"a": torch.tensor(a), "b": torch.tensor(1.0)})["b"]))
            optimizer.step()
    assert seen == pytest.approx([1, 1, 1, 1, 2 * float(torch.tensor([0.25, 0.5]).softmax(0)[1])])


def test_planted_clusters_of_channels_are_found():
    with seeded(0):
        planted = torch.arange(24) % 5
        found = cluster_rows(torch.randn(5, 9)[planted] + torch.randn(24, 9) / 20, 5)
    assert torch.equal(found[:, None] == found, planted[:, None] == planted)
    assert len(cluster_rows(torch.ones(8, 3), 5).unique()) == 5


def test_clustered_channels_stay_tied_through_fine_tuning():
    joint = trained("cross-domain-share")
    ours, theirs = (joint.fuse(name) for name in HEADS)
    channels = torch.cat([model.late[1].conv2.weight.transpose(0, 1) for model in (ours, theirs)])
    assert len(channels.unique(dim=0)) == 12 and not torch.equal(ours.conv.weight, theirs.conv.weight)
    assert sum(p.numel() for p in joint.parameters()) < 1.6 * sum(p.numel() for p in ours.parameters())


def test_the_proximal_steps_shrink_whole_rows_or_singular_values():
    assert_close(shrink_rows(torch.tensor([[3.0, 4.0], [0.6, 0.0]]), 1), torch.tensor([[2.4, 3.2], [0, 0]]))
    turn = torch.tensor([[0.6, 0.8], [-0.8, 0.6]])
    assert_close(shrink_spectrum(turn * torch.tensor([3, 0.5]), 1), turn * torch.tensor([2, 0]))


@pytest.mark.parametrize("penalty", ["rows", "nuclear"])
def test_the_penalty_finds_the_features_that_the_tasks_share(penalty):
    with seeded(0):
        x = torch.randn(128, 6)
        labels = {name: (x[:, :2] @ torch.randn(2) + torch.randn(128) / 20)[:, None] for name in "abcd"}
    options = {"penalty": penalty, "strength": 0.1}
    joint = train_jointly(
        nn.Identity(),
        dict.fromkeys("abcd", 1),
        [(x, labels)],
        steps=60,
        method="mtl-structure",
        options=options,
    )
    matrix = torch.cat([joint[name].head.weight for name in "abcd"]).T
    assert torch.linalg.matrix_rank(matrix, rtol=1e-4) == 2
    assert penalty == "nuclear" or matrix.any(1).tolist() == [True] * 2 + [False] * 4


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_the_partition_of_tasks_equals_enumeration(count):
    transfer = torch.rand(5, 5, generator=torch.Generator().manual_seed(count))
    partitions = [
        sorted(tuple(t for t in range(5) if owners[t] == group) for group in range(count))
        for owners in product(range(count), repeat=5)
        if len(set(owners)) == count
    ]
    scores = {tuple(p): sum(transfer[i, j] / len(g) for g in p for i in g for j in g) for p in partitions}
    assert tuple(best_partition(transfer, count)) == max(scores, key=scores.get)


def test_many_tasks_are_partitioned_too():
    planted = torch.arange(14) % 2
    assert best_partition((planted[:, None] == planted).float(), 2) == [
        (*range(0, 14, 2),),
        (*range(1, 14, 2),),
    ]


def test_tasks_that_read_the_same_features_cluster_and_share_a_trunk():
    x = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
    labels = {"a": x[:, 0] > 0, "b": x[:, 5] > 0, "c": x[:, 0] > 0.5, "d": x[:, 5] < -0.5}
    labels = {name: truth.long() for name, truth in labels.items()}
    found = cluster_tasks({name: (x, classes) for name, classes in labels.items()}, 2)
    assert found.groups == [["a", "c"], ["b", "d"]] and [int(m.argmax()) for m in found.metrics] == [0, 5]
    backbone = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 2))
    joint = train_jointly(backbone, dict.fromkeys(labels, 2), [(x, labels)], steps=1, method="task-cluster")
    assert joint["a"][0] is joint["c"][0] and joint["a"][0].weight is not joint["b"][0].weight


def test_the_baseline_earns_250_a_task_in_the_decathlon():
    baseline = {"a": 0.1, "b": 0.3, "c": 0.0}
    assert decathlon(baseline, baseline) == 750
    assert decathlon({"a": 0, "b": 0.9, "c": 0.1}, baseline) == 1000
