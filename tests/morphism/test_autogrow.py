import itertools

import pytest
import torch
import torch.nn.functional as F

import thinner
from tests.morphism.models import gap, images, labelled, mixed, resnet
from thinner.core.digests import digest_weights
from thinner.core.state import clone
from thinner.morphism import AutoGrow
from thinner.training import Hook, TrainingOptions, fit


def step(model, optimizer):
    x, y = labelled(1)[0]
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def test_blocks_that_start_at_zero_change_nothing_and_the_optimizer_keeps_its_state():
    model = resnet()
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    hook = AutoGrow(images(), lambda model: 0, every=1, init="zero")
    with thinner.Run(model, optimizer, [hook], steps=100):
        for _ in range(3):
            step(model, optimizer)
    assert hook.grown == ["one", "two", "one"] and (len(model.one), len(model.two)) == (4, 2)
    assert type(model.one[3]) is type(model.one[0]) and gap(model, resnet()) < 1e-12
    assert [optimizer.state[p]["step"] for p in (model.head.weight, model.one[2].conv1.weight)] == [3, 2]


def test_the_gradients_of_new_blocks_are_averaged_over_processes(monkeypatch):
    model, averaged = resnet(), []
    old = set(model.parameters())
    monkeypatch.setattr("thinner.morphism.autogrow.average_gradients", averaged.extend)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with thinner.Run(model, optimizer, [AutoGrow(images(), lambda _: 0, every=2)], steps=100):
        for _ in range(3):
            step(model, optimizer)
    assert averaged and set(averaged) == set(model.parameters()) - old


def test_adam_moves_only_the_last_norm_of_the_new_block():
    model = resnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)

    def moved():
        before = dict(clone(model).named_parameters())
        step(model, optimizer)
        return {name for name, old in before.items() if not torch.equal(old, model.get_parameter(name))}

    with thinner.Run(model, optimizer, [AutoGrow(images(), lambda _: 0, every=4, init="adam")], steps=100):
        steps = [moved() for _ in range(7)]
    assert steps[4] == steps[5] == {"one.2.bn2.weight", "one.2.bn2.bias"}
    assert steps[6] == set(dict(model.named_parameters()))


def test_a_block_that_joins_a_frozen_stage_learns():
    model = resnet()
    model.one.requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    with thinner.Run(model, optimizer, [AutoGrow(images(), lambda _: 0, every=1, init="zero")], steps=100):
        for _ in range(2):
            step(model, optimizer)
    assert model.one[2].bn2.weight.any() and digest_weights(model.one[1]) == digest_weights(resnet().one[1])


def test_a_plateau_stops_one_stage_at_a_time():
    model, scores = resnet(), itertools.chain([1, 2, 3], itertools.repeat(3.04))
    optimizer, left = torch.optim.SGD(model.parameters(), 0), []
    hook = AutoGrow(images(), lambda model: next(scores), every=1, patience=2)
    with thinner.Run(model, optimizer, [hook], steps=100):
        for _ in range(7):
            step(model, optimizer)
            left.append(sorted(hook.growing))
    assert left[3:] == [["one", "two"], ["one"], [], []]
    assert hook.grown == ["one", "two", "one", "two", "one"]


def test_an_interrupted_run_resumes_with_its_blocks(tmp_path):
    class Interrupt(Hook):
        def __init__(self, at):
            self.at, self.calls = at, itertools.count()

        def loss(self, batch, output, terms):
            if next(self.calls) == self.at:
                raise KeyboardInterrupt
            return terms

    def train(stop=None):
        hooks = [AutoGrow(images(), lambda model: 0, every=4, init="adam"), Interrupt(stop)]
        options = TrainingOptions(steps=12, checkpoint=tmp_path / "run")
        return fit(model := resnet(), labelled(), options, hooks=hooks).resumed_from, digest_weights(model)

    _, whole = train()
    with pytest.raises(KeyboardInterrupt):
        train(stop=9)
    assert train() == (9, whole)


def test_the_verb_returns_a_deeper_and_better_model_that_reloads(tmp_path, clock):
    model = resnet()
    result = thinner.autogrow(model, labelled(), steps=24, eval_data=labelled(2), every=6)
    assert (len(model.one), len(result.model.one), len(result.model.two)) == (2, 4, 2)
    assert result.report.metric.after.value > result.report.metric.before.value + 20
    assert "Blocks added: 2 to one, 1 to two" in " ".join(result.report.notes)
    result.save(tmp_path / "grown")
    assert gap(thinner.load(tmp_path / "grown", resnet()), result.model) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": mixed()}, "no stage to grow"),
        ({"data": [images()]}, "trains on labels"),
        ({"init": "ones"}, "init='ones' is not valid"),
        ({"metric": lambda model, data: 0}, "higher_is_better"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(thinner.ThinnerError, match=message):
        thinner.autogrow(
            **{"model": resnet(), "data": labelled(1), "steps": 4, "eval_data": labelled(1)} | changes
        )
