"""What every strategy and tensor factorization promises."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import thinner
from tests.compression.models import (
    Net,
    digits,
    mlp,
    noise,
    same_state,
    sentences,
    trained,
    transformer,
    unlabelled,
)
from thinner import ThinnerError
from thinner.elastic import AutoSlim, OnceForAll
from thinner.strategies import AMC, Proposal, Strategy
from thinner.strategies.netadapt import NetAdapt
from thinner.strategies.ranks import EncMap, EncSearch

NEEDS = {m.id: m.needs for m in thinner.methods("strategy", "factorization") if m.id != "svd"}
QUICK = {"amc": AMC(episodes=4), "netadapt": NetAdapt(rounds=2), "enc-search": EncSearch(validated=2)}
QUICK |= {"autoslim": AutoSlim(bins=4), "ofa": OnceForAll(measured=6, generations=1)}


def compress(model, data, id, **options):
    return thinner.compress(
        model, data, method=QUICK.get(id, id), steps=12 * ("steps" in NEEDS[id]), **options
    )


@pytest.mark.parametrize("id", NEEDS)
def test_a_cnn_meets_the_budget_repeats_and_reloads(id, tmp_path):
    model, data, state = trained(), digits()[0][:3], torch.get_rng_state()
    result, again = (compress(model, data, id, macs=0.5) for _ in range(2))
    assert 0.47 <= result.report.after.macs / result.report.before.macs <= 0.5
    assert result.report.agreement.top1 > 80
    assert same_state(result.model, again.model) and same_state(model, trained())
    assert torch.equal(state, torch.get_rng_state())
    result.save(tmp_path / "out")
    assert torch.equal(thinner.load(tmp_path / "out", Net())(data[0][0]), result.model(data[0][0]))


@pytest.mark.parametrize("id", [id for id in NEEDS if id != "cp"])
def test_a_transformer_without_labels(id, tmp_path):
    def fresh():
        return transformer("BertForSequenceClassification", intermediate_size=96, num_hidden_layers=1)

    data = sentences(2)
    result = compress(fresh(), data, id, params=0.85)
    assert 0.8 <= result.report.after.parameters / result.report.before.parameters <= 0.85
    result.save(tmp_path / "out")
    loaded = thinner.load(tmp_path / "out", fresh())
    assert torch.equal(loaded(**data[0]).logits, result.model(**data[0]).logits)


@pytest.mark.parametrize("id", ["width-mult", "ecc", "enc-map"])
def test_a_speed_up(id):
    def timer(model, example):
        return 1e-7 * sum(p.numel() for p in model.parameters())

    model = mlp(64, 256, 256, 8)
    result = compress(model, noise(64, 64), id, speedup=1.5, runtime=timer, example=torch.randn(64, 64))
    assert timer(model, None) / timer(result.model, None) >= 0.95 * 1.5


@pytest.mark.parametrize("id", ["netadapt", "ecc", "morphnet"])
def test_steps_are_a_total_and_ignored_modules_stay(id):
    taken, model = [], trained()

    def count(optimizer, *_):
        taken.append(any(p.ndim > 1 for group in optimizer.param_groups for p in group["params"]))

    with register_optimizer_step_post_hook(count):
        result = compress(model, unlabelled(2), id, macs=0.7, ignore="head")
    assert sum(taken) == 12 and 6 <= result.report.training.steps < 12
    assert same_state(result.model.head, model.head)


@pytest.mark.parametrize("id", ["ecc", "morphnet", "amc", "energy-aware", "tucker2"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(id, dtype):
    result = compress(trained().to(dtype), [x.to(dtype) for x in unlabelled(2)], id, macs=0.7)
    assert {p.dtype for p in result.model.parameters()} == {dtype} and result.report.agreement.top1 > 80


def test_max_drop_with_a_strategy():
    method = EncMap(measured=True)
    report = thinner.compress(
        trained(), unlabelled(2), max_drop=2, eval_data=digits()[1], method=method
    ).report
    assert report.after.macs < report.before.macs
    assert report.metric.after.value >= report.metric.before.value - 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"macs": 0.5, "method": "netadapt"}, "Pass steps="),
        ({"macs": 0.5, "method": NetAdapt(rounds=3)}, "Pass steps="),
        ({"max_drop": 1, "method": "ecc", "steps": 4}, "one size"),
        ({"macs": 0.5, "method": "cp"}, "convolutions.*'svd'"),
        ({"macs": 0.5, "method": "amc", "using": "rank"}, "leaves out"),
        ({"macs": 0.5, "method": "amc", "using": ["rank", "channels"]}, "alone"),
        ({"macs": 0.001, "method": "vbmf"}, "cannot be met"),
        ({"energy": 0.5, "method": "ecc-energy"}, "meter="),
        ({"macs": 0.5, "meter": lambda model, example: 1.0}, "energy="),
        ({"energy": 2}, "share to keep"),
        ({"energy": 0.5, "meter": lambda model, example: None}, "joules"),
        ({"energy": 0.5, "meter": lambda model, example: 3.0}, "nothing to cut|cannot be met"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ThinnerError, match=message):
        thinner.compress(mlp(8, 32, 4), noise(16, 8), **options)


def test_a_strategy_of_ones_own():
    class Uniform(Strategy):
        way = "rank"

        def propose(self, context, share):
            return Proposal(context.offer.scaled(context.offer.whole, share))

    parts = thinner.compress(mlp(40, 40, 40), noise(32, 40), macs=0.5, method=Uniform()).report.parts
    assert [part.after for part in parts] == [10, 10]
