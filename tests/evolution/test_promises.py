"""What every evolution strategy promises, and `maximize`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import thinner
from tests.compression.models import Net, mlp, noise, same_state, trained, unlabelled
from tests.evolution import ranked
from tests.evolution.test_rules import bowl, evolved
from tests.training.test_distributed import free_port
from thinner import ThinnerError, maximize
from thinner.evolution import XNES
from thinner.strategies import Evolve

KINDS = {method.id: method.implementation for method in thinner.methods("evolution")}
FIXED_SIGMA = ("simple-es", "simple-ga", "openai-es")


def shifted(x):
    return bowl(x - [1, -1, 0.5])


@pytest.mark.parametrize("id", KINDS)
def test_it_climbs_a_bowl_and_leaves_the_global_generator(id):
    state = np.random.get_state()[1].copy()
    best = maximize(shifted, np.zeros(3), 0.1 if id in FIXED_SIGMA else 1, evaluations=2000, method=id)
    assert best.value > (-0.01 if id in FIXED_SIGMA else -1e-6) and best.value == shifted(best.x)
    assert best.evaluations == 2000 and (np.random.get_state()[1] == state).all()


@pytest.mark.parametrize("id", KINDS)
def test_it_keeps_within_bounds_and_goes_on_past_failures(id):
    seen = []

    def flaky(x):
        seen.append(x)
        return {0: np.nan, 3: np.inf}.get(len(seen) % 23, shifted(x)) + 0 // (len(seen) % 29)

    sigma = 0.3 if id in FIXED_SIGMA else 1
    best = maximize(flaky, np.zeros(3), sigma, evaluations=800, method=id, bounds=(-0.5, [0.5, 1, 2]))
    assert (np.array(seen) >= -0.5).all() and (np.array(seen) <= [0.5, 1, 2]).all()
    assert_allclose(best.x, [0.5, -0.5, 0.5], atol=0.1)
    assert best.failures == sum(n % 23 in (0, 3) or n % 29 == 0 for n in range(1, 801))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_state_dict_resumes_exactly(kind):
    search, resumed = evolved(kind(np.ones(4), seed=3), bowl, 4), kind(np.ones(4), seed=3)
    state = search.state_dict()
    evolved(search, bowl, 4)
    resumed.load_state_dict(state)
    assert_array_equal(evolved(resumed, bowl, 4).ask(), search.ask())
    with pytest.raises(ThinnerError, match="differs in: seed"):
        kind(np.ones(4)).load_state_dict(state)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_it_survives_convergence_and_plateaus(kind):
    search = evolved(kind([0.0, 0.0]), lambda x: bowl(x - 3), 400)
    assert np.isfinite(evolved(search, lambda x: 0 * x[:, 0], 20).ask()).all()


def test_a_vectorized_function_gives_the_same_search_even_if_one_point_breaks_it():
    def picky(x):
        assert (x[..., 0] < 1.2).all()
        return shifted(x)

    one, many = (maximize(picky, np.zeros(3), evaluations=100, vectorized=flag) for flag in (False, True))
    assert_array_equal(one.history, many.history)
    assert one.failures and one.first_failure.startswith("AssertionError")


def test_a_killed_search_resumes_without_losing_a_trial(tmp_path):
    calls, file = [], tmp_path / "trials"

    def mortal(x):
        calls.append(x)
        if len(calls) == 24:
            raise KeyboardInterrupt
        return shifted(x)

    with pytest.raises(KeyboardInterrupt):
        maximize(mortal, np.zeros(3), evaluations=60, checkpoint=file)
    file.write_text(file.read_text() + "-0.12")
    with pytest.raises(ThinnerError, match="differs in: sigma"):
        maximize(mortal, np.zeros(3), 2, evaluations=60, checkpoint=file)
    resumed = maximize(mortal, np.zeros(3), evaluations=60, checkpoint=file)
    assert_array_equal(resumed.history, maximize(shifted, np.zeros(3), evaluations=60).history)
    assert len(calls) == 61
    file.write_text("my notes\n")
    with pytest.raises(ThinnerError, match="not the checkpoint"):
        maximize(shifted, np.zeros(3), checkpoint=file)
    assert file.read_text() == "my notes\n"


def test_if_all_fail_it_stops_early_with_the_first_cause(tmp_path):
    with pytest.raises(ThinnerError, match=r"All 1\d\d trials failed, the first with IndexError") as caught:
        maximize(lambda x: x[5], [0, 0], evaluations=10_000, checkpoint=tmp_path / "trials")
    assert isinstance(caught.value.__cause__, IndexError)
    assert not maximize(bowl, [0, 0], evaluations=20, checkpoint=tmp_path / "trials").failures


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x0": [[1, 2]]}, "flat sequence"),
        ({"x0": [np.nan]}, "finite"),
        ({"sigma": 0}, "above 0"),
        ({"sigma": [1, 2, 3]}, "one number or 2"),
        ({"bounds": (1, 2)}, "within bounds"),
        ({"bounds": 1}, "a pair"),
        ({"method": "xnez"}, "'xnes'"),
        ({"method": "l1-norm"}, "cma-es"),
        ({"method": "pepg", "population": 7}, "even"),
        ({"populaton": 8}, "'population'"),
        ({"evaluations": 0}, "at least 1"),
        ({"bounds": [(-1, 0), (0, 1)]}, "one pair"),
        ({"x0": [[1], [1, 2]]}, "flat sequence"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ThinnerError, match=message):
        maximize(**{"f": bowl, "x0": [0, 0]} | options)


def test_a_tell_must_match_its_ask():
    search = XNES([0, 0])
    with pytest.raises(ThinnerError, match="Call ask"):
        search.tell([], [])
    points = search.ask()
    with pytest.raises(ThinnerError, match="not the points"):
        search.tell(points[::-1], bowl(points))
    with pytest.raises(ThinnerError, match="values told"):
        search.tell(points, bowl(points)[1:])
    assert_array_equal(search.ask(), points)
    assert evolved(search, bowl).generation == 1


@pytest.mark.slow
def test_two_processes_share_the_trials_and_find_what_one_does(tmp_path):
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "-m", ranked.__name__, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        check=True,
        timeout=600,
    )
    alone, shared = ranked.search(), [np.load(tmp_path / f"rank{rank}.npz") for rank in (0, 1)]
    assert [int(part["calls"]) for part in shared] == [41, 40]
    assert all((part[key] == alone[key]).all() for part in shared for key in ("x", "history"))
    assert ranked.search(tmp_path / "trials")["calls"] == 0


def test_a_search_over_widths_meets_the_budget_repeats_and_reloads(tmp_path):
    data, method = unlabelled(2), Evolve(method="snes", trials=6, population=4)
    result, again = (thinner.compress(trained(), data, macs=0.5, method=method) for _ in range(2))
    assert 0.47 <= result.report.after.macs / result.report.before.macs <= 0.5
    assert result.report.agreement.top1 > 80 and same_state(result.model, again.model)
    result.save(tmp_path / "out")
    assert same_state(thinner.load(tmp_path / "out", Net()), result.model)


def test_a_search_over_widths_finds_the_idle_layer():
    model, data = mlp(16, 16, 16, 16), noise(64, 16)
    model[4].weight.data[:, 3:] = 0
    uniform = thinner.compress(model, data, macs=0.5, method=Evolve(trials=1, start="uniform")).report
    for method in ("simple-es", Evolve(trials=31, start="uniform", sigma=1)):
        found = thinner.compress(model, data, macs=0.5, method=method).report
        assert found.agreement.damage < uniform.agreement.damage / 2


def test_a_search_that_runs_off_keeps_its_trials(caplog):
    best = maximize(sum, np.zeros(2), evaluations=10_000)
    assert best.evaluations < 10_000 and best.value == best.history.max() > 1e20 and "infinity" in caplog.text


def test_tensors_open_bounds_and_arrays_of_one_value_are_taken():
    best = maximize(lambda x: -((x + 1) ** 2), torch.ones(1, requires_grad=True), bounds=(0, None))
    assert_allclose(best.x, 0, atol=1e-6)


def test_a_checkpoint_knows_its_function(tmp_path):
    def bowl_at(centre):
        return lambda x: -np.sum((x - centre["at"]) ** 2)

    def search(f, evaluations=60):
        return maximize(f, np.zeros(3), evaluations=evaluations, checkpoint=tmp_path / "trials")

    search(bowl_at({"at": 1}), 30)
    saved = (tmp_path / "trials").read_bytes()
    for other in (bowl_at({"at": -1}), lambda x: -np.sum(abs(x - 1))):  # both agree with it at the start
        with pytest.raises(FileExistsError, match="differs in: f"):
            search(other)
    assert (tmp_path / "trials").read_bytes() == saved
    rewritten = search(lambda x: -np.sum(np.square(1 - x)))
    assert_array_equal(rewritten.history, maximize(bowl_at({"at": 1}), np.zeros(3), evaluations=60).history)


def test_a_noisy_function_resumes(tmp_path):
    noise = np.random.default_rng()

    def noisy(x):
        return bowl(x) + noise.normal()

    first, second = (maximize(noisy, [0, 0], evaluations=n, checkpoint=tmp_path / "trials") for n in (20, 40))
    assert_array_equal(second.history[:20], first.history)
