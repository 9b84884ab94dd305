import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import thinner
from tests.search.runs import loader, mlp, outcome, search
from tests.training.test_distributed import free_port
from tests.training.test_resuming import Noisy
from thinner.core.digests import digest_weights
from thinner.search import Lemonade, NeuroCell
from thinner.search.generations import TrialRunner

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def trained(monkeypatch):
    """The seed of each child that is trained. That of `trained.stop` is interrupted."""

    class Seeds(list):
        stop = None

    seeds, train = Seeds(), TrialRunner.train

    def spy(self, model, teacher, seed):
        if len(seeds) == seeds.stop:
            seeds.stop = None
            raise KeyboardInterrupt
        seeds.append(seed)
        train(self, model, teacher, seed)

    monkeypatch.setattr(TrialRunner, "train", spy)
    return seeds


def test_the_front_holds_saved_models_and_rejects_are_never_trained(tmp_path, trained):
    model, data, state = mlp(), loader(), torch.get_rng_state()
    order = data.generator.get_state()
    front = search(tmp_path / "<b>", model=model, data=data)
    assert trained == [proposal.seed for proposal in front.journal.proposals[:4]]
    assert digest_weights(model) == digest_weights(mlp()) and torch.equal(state, torch.get_rng_state())
    assert torch.equal(order, data.generator.get_state())
    assert any(trial.number for trial in front.trials) and not any(
        trial.error for trial in front.report.trials
    )
    for trial in front.trials:
        loaded = thinner.load(tmp_path / "<b>" / "trials" / f"{trial.number:04}", mlp())
        assert thinner.evaluate(loaded, loader(1)).value == trial.score.value
        assert sum(p.numel() for p in loaded.parameters()) == trial.size.parameters
    page = (tmp_path / "<b>" / "report.html").read_text()
    assert page.count("<circle") == 2 * 5 and "<b>" not in page and "&lt;b&gt;" in page
    assert json.loads((tmp_path / "<b>" / "report.json").read_text())["front"] == front.report.front
    assert front.report.verdict in repr(front) and "<svg" in front._repr_html_()


def test_a_search_that_is_interrupted_or_extended_equals_a_whole_one(tmp_path, trained):
    trained.stop = 1
    with pytest.raises(KeyboardInterrupt):
        search(tmp_path / "parts")
    assert len(search(tmp_path / "parts", trials=3).report.trials) == 4
    parts = search(tmp_path / "parts")
    assert len(trained) == len(set(trained)) == 4
    assert outcome(parts) == outcome(search(tmp_path / "whole"))


KILLED = """
import os, signal, sys
from tests.search.runs import search

def kill(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == sys.argv[2]:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
search(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="The system has no SIGKILL.")
def test_a_search_that_is_killed_as_it_writes_loses_only_that_trial(tmp_path, trained):
    for name in ("0002", "0003.json"):  # before a model is in place, and between a model and its entry
        command = [sys.executable, "-c", KILLED, tmp_path / "parts", name]
        assert (
            subprocess.run(command, cwd=Path(__file__).parents[2], timeout=300).returncode == -signal.SIGKILL
        )
    parts = search(tmp_path / "parts")
    assert trained == [proposal.seed for proposal in parts.journal.proposals[2:4]]
    assert outcome(parts) == outcome(search(tmp_path / "whole"))


def test_a_resume_with_other_settings_is_refused_and_loses_nothing(tmp_path):
    first = outcome(search(tmp_path, trials=1))
    others = {"steps": 3, "seed": 1, "eval_data": loader(2), "method": Lemonade(), "ignore": "0"}
    others |= {"data": loader(2), "loss": torch.nn.functional.cross_entropy, "samples": 8}
    for name, value in (others | {"model": mlp().apply(lambda m: m.requires_grad_(False))}).items():
        if name == "model":
            value[0].bias.add_(1)
        with pytest.raises(thinner.ThinnerError, match=f"differs in: {name}"):
            search(tmp_path, **{name: value})
    assert outcome(search(tmp_path, trials=1)) == first


def test_a_search_knows_labels_code_and_data_that_is_never_read_alike(tmp_path):
    def within(k):
        return lambda model, data: float(model(data[0][0]).topk(k).values.mean())

    def run(model=None, **changes):
        options = {"data": Noisy(list(loader())), "metric": within(1), "higher_is_better": True, "trials": 1}
        return outcome(search(tmp_path, model=model or mlp(), **options | changes))

    first, other = run(), mlp()
    other[1] = torch.nn.Tanh()
    changes = {"data": Noisy(list(loader(2))), "metric": within(2), "model": other}
    for name, value in (changes | {"eval_data": [(-x, y) for x, y in loader(1)]}).items():
        with pytest.raises(thinner.ThinnerError, match=f"differs in: {name}"):
            run(**{name: value})
    assert run() == first


def test_failed_trials_are_noted_and_the_search_goes_on(tmp_path):
    values = itertools.chain([1, 1, float("nan"), None], itertools.count(2))

    def metric(model, data):
        return next(values) * 1

    report = search(tmp_path, metric=metric, higher_is_better=True).report
    assert [trial.error.partition(":")[0] for trial in report.trials] == [
        "",
        "ThinnerError",
        "TypeError",
        "",
        "",
    ]
    assert report.front[0] == 4 and "2 failed" in report.verdict and "TypeError" in report.to_html()


def test_if_all_fail_the_first_cause_is_given_and_a_mended_search_tries_again(tmp_path):
    def metric(model, data):
        return 1 if fixed or digest_weights(model) == digest_weights(mlp()) else 1 / 0

    fixed = False
    with pytest.raises(thinner.ThinnerError, match="All 2 trials failed, the first with ZeroDivisionError"):
        search(tmp_path, metric=metric, higher_is_better=True, trials=2)
    fixed = True
    report = search(tmp_path, metric=metric, higher_is_better=True, trials=2).report
    assert [trial.error for trial in report.trials] == ["", "", ""]


def test_no_trial_starts_after_the_minutes(tmp_path, trained, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 60.0 * len(trained))
    assert len(search(tmp_path, trials=None, minutes=2.5).report.trials) == 1 + 3


def test_an_edited_model_is_searched_without_labels(tmp_path):
    inputs = [x for x, _ in loader()]
    front = search(tmp_path, model=thinner.prune(mlp(), inputs[0], 0.25), data=inputs, eval_data=inputs)
    assert (front.trials[0].score.name, front.trials[0].score.value) == ("damage", 0)
    assert digest_weights(front.load(4)) == digest_weights(thinner.load(tmp_path / "trials" / "0004", mlp()))


def test_neuro_cell_improves_a_model(tmp_path):
    front = search(tmp_path, method=NeuroCell(population=2, children=2), steps=25)
    assert front.trials[0].score.value > front.report.trials[0].score.value + 10
    assert all(trial.size >= front.report.trials[0].size for trial in front.report.trials)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trials": None}, "needs a limit"),
        ({"trials": 0}, "trials must be"),
        ({"minutes": float("nan")}, "minutes must be"),
        ({"method": "lemonaid"}, "Closest: 'lemonade'"),
        ({"method": NeuroCell(cell="layer*")}, "No module matches cell="),
        ({"method": "neuro-cell", "loss": None}, "need labels"),
        ({"eval_data": None}, "needs data to score on"),
        ({"ignore": "*"}, "No morphism applies"),
    ],
)
def test_bad_input(changes, message, tmp_path):
    with pytest.raises(thinner.ThinnerError, match=message):
        search(tmp_path, **changes)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    for folder, options in ((tmp_path, {}), (tmp_path / "new", {"times": tmp_path / "report.html"})):
        with pytest.raises(thinner.ThinnerError, match=r"other files|not a file of a search"):
            search(folder, **options)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.slow
def test_two_processes_find_what_one_does(tmp_path):
    options = {"times": tmp_path / "times.json", "runtime": "eager"}
    alone = outcome(search(tmp_path / "one", **options))
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = ["-m", "tests.search.runs", tmp_path / "two", options["times"]]
    environment = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *script],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        check=True,
        timeout=300,
    )
    assert len(list((tmp_path / "two" / "trials").glob("*.json"))) == 5
    assert outcome(search(tmp_path / "two", **options)) == alone
