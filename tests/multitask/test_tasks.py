"""What every method promises for a task on a frozen backbone."""

import copy
import json
from functools import cache

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import thinner
from benchmarks.cifar_resnet import resnet20
from tests.multitask.nets import Net, X, batches, bright, colour, net
from thinner import Tasks, ThinnerError
from thinner.core.digests import digest_weights
from thinner.core.state import seeded
from thinner.core.weights import named_tensors
from thinner.multitask import Headed

METHODS = ["head", "fine-tune", *(method.id for method in thinner.methods("adaptation"))]
FUSING = [method for method in METHODS if method != "nettailor"]
DATA = batches(colour)


@cache
def trained():
    """A task for each method, and what each gave just after it was added."""
    backbone, state = net(), torch.get_rng_state()
    tasks, first = Tasks(backbone, X), {}
    for method in METHODS:
        tasks.add(method, DATA, outputs=3, steps=18, method=method)
        first[method] = tasks[method](X).detach()
    assert digest_weights(backbone) == digest_weights(net()) and all(
        p.requires_grad for p in backbone.parameters()
    )
    assert torch.equal(state, torch.get_rng_state())
    return tasks, first


@pytest.mark.parametrize("method", METHODS)
def test_later_tasks_leave_a_task_and_the_backbone_bit_identical(method):
    tasks, first = trained()
    assert torch.equal(tasks.use(method)(X), first[method])
    assert torch.equal(tasks.use(None)(X), net()(X)) and digest_weights(tasks.backbone) == digest_weights(
        net()
    )


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_method_learns_more_than_a_head_alone(method):
    tasks, _ = trained()
    ours, head = (sum(nn.functional.cross_entropy(tasks[m](x), y) for x, y in DATA) for m in (method, "head"))
    assert ours < head


def test_files_restore_tasks_exactly_on_the_same_backbone(tmp_path):
    (tasks, first), fresh = trained(), Tasks(net(), X[:1])
    for method in METHODS:
        assert tasks.save(method, tmp_path / method) == (tmp_path / method).stat().st_size
        assert fresh.load(tmp_path / method) == method
        assert torch.equal(fresh[method](X), first[method])
    assert torch.equal(copy.deepcopy(fresh).use("nettailor")(X), first["nettailor"])


@pytest.mark.parametrize("method", FUSING)
def test_a_fused_task_is_a_plain_model_that_saves(method, tmp_path):
    tasks, first = trained()
    plain = tasks.fuse(method)
    assert [type(m) for m in plain.modules()] == [type(m) for m in Net().modules()] and plain.num_classes == 3
    assert named_tensors(plain).keys() == named_tensors(Net()).keys()
    assert_close(plain(X), first[method], atol=1e-4, rtol=1e-4)
    thinner.save(plain, tmp_path / "plain")
    assert torch.equal(thinner.load(tmp_path / "plain", Net())(X), plain(X))
    assert torch.equal(tasks[method](X), first[method])


def test_a_fused_task_compresses_and_reloads_onto_the_backbone(tmp_path):
    result = thinner.compress(trained()[0].fuse("parallel-adapter"), DATA, macs=0.7)
    thinner.save(result, tmp_path / "small")
    assert torch.equal(thinner.load(tmp_path / "small", Net())(X), result.model(X))


def test_train_mode_never_moves_the_backbones_statistics():
    tasks, first = trained()
    twin = copy.deepcopy(tasks).train()
    assert twin["dan"].training and torch.equal(twin.use("head")(X), first["head"])
    assert torch.equal(twin.use(None)(X), net()(X)) and digest_weights(twin.backbone) == digest_weights(net())


@pytest.mark.parametrize("momentum", [0.01, None])
def test_slow_statistics_reach_a_new_domain_in_a_short_run(momentum):
    (backbone := net()).norm.momentum = momentum
    backbone.norm.num_batches_tracked.fill_(10**5)
    tasks, x = Tasks(backbone, X), DATA[0][0] + 5
    tasks.add("far", [(x, DATA[0][1])], outputs=3, steps=6, learning_rate=1e-6)
    assert_close(tasks["far"].norm.running_mean, backbone.conv(x).mean((0, 2, 3)), atol=0.01, rtol=0)
    assert tasks.fuse("far").norm.momentum == momentum


def test_a_series_adapter_trains_on_single_rows():
    tasks = Tasks(nn.Sequential(nn.Flatten(), nn.Linear(108, 8), nn.Tanh(), nn.Linear(8, 2)), X)
    tasks.add("a", [(X[:1], colour(X[:1]))], outputs=3, steps=2, method="series-adapter")
    assert_close(tasks.fuse("a")(X), tasks["a"](X))


def test_the_same_seed_gives_the_same_task():
    tasks = Tasks(net().double(), X.double())
    data = [(x.double(), y) for x, y in DATA]
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        tasks.add(name, data, outputs=3, steps=2, seed=seed)
    a, b, c = (tasks[name](X.double()) for name in "abc")
    assert a.dtype == torch.float64 and torch.equal(a, b) and not torch.equal(a, c)


def test_adapters_and_masks_take_a_small_share_of_a_resnets_bytes(tmp_path):
    x = torch.zeros(2, 3, 8, 8)
    tasks = Tasks(backbone := resnet20(), x)
    whole = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    for method, most in (("series-adapter", 0.15), ("piggyback", 0.05)):  # the largest and the smallest
        tasks.add(
            method, [(x, torch.arange(2))], outputs=10, steps=1, method=method, optimizer=torch.optim.Adam
        )
        assert tasks.save(method, tmp_path / method) < most * whole


@pytest.mark.parametrize("end", [nn.Identity(), nn.Flatten()], ids=["slot", "no slot"])
def test_a_backbone_without_a_head_gets_one(end):
    with seeded(0):
        backbone = nn.Sequential(nn.Flatten(), nn.Linear(108, 32), nn.Tanh(), end)
    tasks = Tasks(backbone, X)
    tasks.add("value", [(x, x.mean((1, 2, 3))) for x, _ in DATA], outputs=1, steps=2, method="series-adapter")
    plain = tasks.fuse("value")
    assert type(plain) is (nn.Sequential if type(end) is nn.Identity else Headed)
    assert_close(plain(X), tasks["value"](X))
    assert plain(X).shape == (4, 1)


def test_a_task_can_keep_the_backbones_head():
    tasks = Tasks(net(), X)
    tasks.add("same", DATA, outputs=None, steps=2, options={"layers": ["late.*"]})
    plain = tasks.fuse("same")
    changed = {name for name, p in plain.named_parameters() if not torch.equal(p, net().get_parameter(name))}
    assert {name for name in changed if "conv" in name or name == "fc.weight"} == {
        f"late.{block}.conv{n}.weight" for block in (0, 1) for n in (1, 2)
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "head"}, "already is a task 'head'"),
        ({"name": ""}, "name is text"),
        ({"outputs": 2}, "In the task 'new': The label 2 is out of range"),
        ({"outputs": 0}, "at least 1"),
        ({"outputs": nn.Linear(8, 3)}, "outputs must be a whole number"),
        ({"data": [x for x, _ in DATA]}, "no labels"),
        ({"data": iter(DATA)}, "only once"),
        ({"method": "mtan"}, "multitask method"),
        ({"options": {"rnak": 2}}, "Closest: 'rank'"),
        ({"options": {"layers": ["lat.*"]}}, "No layer of the backbone matches"),
        ({"outputs": None, "method": "head"}, "nothing to train"),
    ],
)
def test_bad_input_is_refused_before_training(given, message, monkeypatch):
    tasks, _ = trained()
    monkeypatch.setattr("thinner.training.trainer.fit", None)
    with pytest.raises(ThinnerError, match=message):
        tasks.add(**{"name": "new", "data": DATA, "outputs": 3, "steps": 5} | given)
    assert tasks.names == METHODS


def test_tasks_are_found_and_removed_by_any_name():
    tasks = Tasks(net(), X)
    for name in ("a.b/<c>", "training"):
        with torch.inference_mode():
            tasks.add(name, batches(bright), outputs=2, steps=1, method="head")
    for use in (tasks.use, tasks.fuse, tasks.remove, tasks.__getitem__):
        with pytest.raises(ThinnerError, match=r"no task 'trainin'\. Closest: 'training'"):
            use("trainin")
    kept = tasks["training"]
    tasks.use("a.b/<c>").remove("a.b/<c>")
    assert (tasks.names, tasks.active, tasks["training"]) == (["training"], None, kept)
    with pytest.raises(ThinnerError, match="head='fx' is no module"):
        Tasks(net(), X, head="fx")
    with pytest.raises(ThinnerError, match="does not fuse"):
        trained()[0].fuse("nettailor")


def test_a_file_refuses_the_wrong_backbone_damage_and_overwriting(tmp_path):
    tasks, file = trained()[0], tmp_path / "task.safetensors"
    tasks.save("dan", file)
    with pytest.raises(ThinnerError, match="already exists"):
        tasks.save("head", file)
    with pytest.raises(ThinnerError, match="already is a task"):
        tasks.load(file)
    other = net()
    other.norm.running_mean[0] += 1e-6
    with pytest.raises(ThinnerError, match="another backbone"):
        Tasks(other, X).load(file)

    fresh, content = Tasks(net(), X), file.read_bytes()
    with safe_open(file, "pt") as opened:
        ((key, header),) = opened.metadata().items()
        tensors = {name: opened.get_tensor(name).clone() for name in ("values", "bits")}
    for change in ({"outputs": 10**6}, {"outputs": 2}, {"method": "piggyback", "options": {}}, {"format": 2}):
        edited = json.loads(header)
        edited["task"] |= change
        save_file(tensors, file, {key: json.dumps(edited)})
        with pytest.raises(ThinnerError, match="damaged"):
            fresh.load(file)
    for broken in (content[:-9], content[:-1] + bytes([content[-1] ^ 1])):
        file.write_bytes(broken)
        with pytest.raises(ThinnerError, match="damaged"):
            fresh.load(file)
    save_file(tensors, file)
    with pytest.raises(ThinnerError, match="holds no task"):
        fresh.load(file)
    assert fresh.names == []
