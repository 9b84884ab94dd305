"""What every dynamic method promises."""

import json
from contextlib import ExitStack
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import thinner
from tests.dynamic.nets import LOGITS, images, resnet, routed, stirred
from thinner.core.batches import Batch
from thinner.core.digests import digest_weights
from thinner.core.state import seeded
from thinner.dynamic.tradeoff import score_inputs, with_setting
from thinner.nn.routers import router_of

IDS = [method.id for method in thinner.methods("dynamic")]
SKIPPING = [method.id for method in thinner.methods("dynamic") if method.implementation.skips]
SMALL = {"blockdrop": {"width": 4}, "multi-exit": {"width": 4}, "dcn": {"width": 2}}


def adapt(method, model=None, **more):
    budget = {"macs": 0.9} if method in SKIPPING else {}
    more = {"options": SMALL.get(method), "outputs": LOGITS, "runtime": lambda *_: 1e-3} | budget | more
    data = more.pop("data", None) or images(32).split(16)
    return thinner.make_adaptive(model or resnet(3), data, steps=4, method=method, **more)


@cache
def made(method):
    return adapt(method, resnet(3, nn.BatchNorm2d), eval_data=[images(16, seed=1)])


def mostly_slow(*quick):
    return [id if id in quick else pytest.param(id, marks=pytest.mark.slow) for id in IDS]


def by_blocks(model, example):
    """A millisecond for each block that runs, and one more."""
    ran = []
    with ExitStack() as hooks:
        for block in model[1]:
            hooks.enter_context(block.conv1.register_forward_hook(lambda *_: ran.append(1)))
        example.feed(model)
    return 1e-3 * (1 + len(ran))


def flops(model, x):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(x)
    return counter.get_total_flops()


def test_the_catalogue_is_whole():
    assert set(IDS) == {"aig", "blockdrop", "cascade", "dcn", "fbs", "multi-exit", "multipool", "pag", "se"}


@pytest.mark.parametrize("method", IDS)
def test_it_starts_as_the_original_and_keeps_every_name(method):
    model, x = resnet(), images(5, size=10, seed=1)
    adaptive = routed(model, images(), method)
    torch.testing.assert_close(adaptive(x), model(x))
    assert set(model.state_dict()) < set(adaptive.state_dict())


@pytest.mark.parametrize("method", SKIPPING)
def test_a_batch_gives_and_costs_what_its_rows_do_alone(method):
    model, x = resnet(8 if method == "dcn" else 4), images(6, seed=1)
    adaptive = stirred(routed(model, images(), method, **SMALL.get(method, {})))
    half = with_setting(adaptive, 0.53, score_inputs(adaptive, [Batch((x,))], 2)[0])
    with torch.inference_mode():
        torch.testing.assert_close(
            half(x), torch.cat([half(row) for row in x.split(1)]), atol=1e-4, rtol=1e-4
        )
    alone = [flops(half, row) for row in x.split(1)]
    assert flops(half, x) == sum(alone) < flops(adaptive, x)
    assert router_of(half).fixed_share or len(set(alone)) > 1


@pytest.mark.parametrize("method", SKIPPING)
def test_it_meets_a_budget_in_macs_as_torch_counts_them(method):
    report, x = made(method).report, images(16, seed=1)
    assert report.after.macs == pytest.approx(flops(made(method).model, x) / 2 / len(x), rel=0.01)
    assert report.after.macs <= 0.9 * report.before.macs
    assert report.after.worst_macs >= report.after.macs
    assert len(report.curve) > 2 and report.method == method


@pytest.mark.parametrize("method", IDS)
def test_it_reloads(method, tmp_path):
    result, x = made(method), images(seed=2)
    result.save(tmp_path / "out")
    assert torch.equal(thinner.load(tmp_path / "out", resnet(3, nn.BatchNorm2d))(x), result.model(x))
    assert "worst-case MACs" in (tmp_path / "out" / "report.html").read_text()
    assert json.loads((tmp_path / "out" / "report.json").read_text())["after"]["latency"]["mean_ms"] > 0


@pytest.mark.parametrize("method", SKIPPING)
def test_export_refuses_to_freeze_a_path(method, tmp_path):
    with pytest.raises(thinner.ThinnerError, match="chooses its path"):
        made(method).export(tmp_path / "model.pt2")
    with pytest.raises(thinner.ThinnerError, match="chooses its path"), pytest.warns():
        torch.jit.trace(made(method).model, images(1))
    assert not list(tmp_path.iterdir())


def test_a_model_without_branches_exports(tmp_path):
    assert made("se").export(tmp_path / "model.pt2").error < 1e-5


@pytest.mark.parametrize("method", mostly_slow("aig", "blockdrop"))
def test_a_seed_repeats_and_the_caller_is_left_alone(method):
    model = resnet(3, nn.BatchNorm2d).train().requires_grad_(False)
    before, state = digest_weights(model), torch.get_rng_state()
    again = adapt(method, model, eval_data=[images(16, seed=1)]).model
    assert digest_weights(again) == digest_weights(made(method).model)
    assert digest_weights(model) == before and torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in again.modules())
    assert not any(parameter.requires_grad for parameter in again.parameters())


@pytest.mark.parametrize("method", mostly_slow("multi-exit"))
@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_other_dtypes(method, dtype):
    x = images(8).to(dtype)
    macs = 1 if method in SKIPPING else None
    result = adapt(method, resnet(3).to(dtype), data=[x], train_on="cpu", macs=macs)
    assert result.model(x).dtype == dtype


def test_a_budget_in_time_is_met_in_the_mean():
    x = images(16, seed=1)
    result = adapt("aig", macs=None, speedup=1.3, runtime=by_blocks, eval_data=[x])
    seconds = [sum(by_blocks(m, Batch((row,))) for row in x.split(1)) for m in (resnet(3), result.model)]
    assert 1.3 <= result.report.speedup.median == pytest.approx(seconds[0] / seconds[1])
    assert result.report.speedup.median < 1.4

    faster = thinner.recalibrate(result.model, resnet(3), [x], macs=0.4, outputs=LOGITS, runtime=by_blocks)
    assert faster.report.threshold > result.report.threshold
    assert faster.report.after.macs <= 0.4 * faster.report.before.macs


def test_the_report_says_when_macs_buy_no_time():
    report = adapt("fbs", macs=None, speedup=1.4).report
    assert report.after.macs <= report.before.macs / 1.4
    assert "was missed" in report.verdict and "saves MACs here but no time" in str(report)


def test_a_cascade_needs_neither_steps_nor_residual_blocks(tmp_path):
    with seeded(0):
        model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
        x = torch.randn(256, 4) @ torch.randn(4, 32)
    result = thinner.make_adaptive(model, [x], macs=0.6, steps=0, outputs=LOGITS, runtime=lambda *_: 1e-3)
    assert result.report.method == "cascade" and result.report.training is None
    assert result.report.after.macs <= 0.6 * result.report.before.macs
    assert (result.model(x).argmax(1) == model(x).argmax(1)).float().mean() > 0.98
    result.save(tmp_path / "out")
    assert torch.equal(thinner.load(tmp_path / "out", model)(x), result.model(x))


def test_an_interrupted_cascade_resumes_with_the_copy_that_it_had(tmp_path):
    def schedule(step, steps):
        if step == 2 and not stopped:
            stopped.append(step)
            raise KeyboardInterrupt
        return 1.0

    stopped, options = [], {"checkpoint": tmp_path / "run", "schedule": schedule}
    with pytest.raises(KeyboardInterrupt):
        adapt("cascade", **options)
    assert any(path.is_dir() for path in tmp_path.iterdir())
    assert adapt("cascade", **options).report.training.resumed_from == 2
    assert not list(tmp_path.iterdir())


def test_a_budget_in_accuracy():
    def closeness(model, data):
        return -float((model(data[0]) - resnet(3)(data[0])).abs().mean())

    options = {"eval_data": [images(8, seed=1)], "metric": closeness, "higher_is_better": True}
    report = adapt("cascade", macs=None, max_drop=0.05, **options).report
    assert -0.05 <= report.metric.after.value < 0
    assert report.after.macs < report.after.worst_macs
