import gc
import random
import signal
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.training.tiny import accuracy, cnn, has_hooks, images, mlp, same, weights
from thinner import Batch, ThinnerError
from thinner.training import Hook, NonFiniteError, TrainingOptions, check_repeatable, fit
from thinner.training.options import warm_up_and_decay

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def train(model, data, steps, hooks=(), **options):
    fit(model, data, TrainingOptions(steps=steps, **options), hooks=hooks)
    return model


def joined(data):
    return [torch.cat(part) for part in zip(*data, strict=True)]


class Augmented:
    """Shuffles and adds noise, drawing on all three global generators."""

    def __iter__(self):
        for x, y in DataLoader(TensorDataset(*joined(images(3))), batch_size=16, shuffle=True):
            yield x + 0.1 * (torch.randn_like(x) + random.random() + np.random.rand()), y


class At(Hook):
    """Calls `action` at one place of one step."""

    def __init__(self, step=None, place=None, action=None):
        self.when, self.action = (step, place), action

    def setup(self, run):
        self.run = run

    def loss(self, batch, output, terms):
        return terms | (self.action() or {}) if self.when == (self.run.step, "loss") else terms

    def after_backward(self):
        if self.when == (self.run.step, "update"):
            self.action()


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_the_defaults_learn():
    assert accuracy(train(cnn(), images(), 40), images(seed=1)) > 0.9


def test_it_equals_a_bare_loop():
    data, bare = images(), mlp()
    optimizer = SGD(bare.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(warm_up_and_decay, steps=8))
    for x, y in data * 2:
        optimizer.zero_grad()
        F.cross_entropy(bare(x), y).backward()
        nn.utils.clip_grad_norm_(bare.parameters(), 0.3)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(weights(train(mlp(), data, 8, optimizer=SGD, clip_norm=0.3)), weights(bare))


def test_accumulating_equals_a_larger_batch():
    whole = train(mlp(), [tuple(joined(images()))], 3, optimizer=SGD)
    torch.testing.assert_close(
        weights(train(mlp(), images(), 3, optimizer=SGD, accumulate=4)), weights(whole)
    )


def test_the_seed_decides_the_result_and_the_process_is_left_alone():
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    first = train(cnn(), Augmented(), 4)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), np.random.get_state()[1].tolist())
    assert not first.training and not has_hooks(first) and all(p.grad is None for p in first.parameters())
    assert same(train(cnn(), Augmented(), 4), weights(first))
    assert not same(train(cnn(), Augmented(), 4, seed=1), weights(first))


@pytest.mark.parametrize("place", ["loss", "update"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ctrl_c_leaves_a_checkpoint_that_resumes_to_the_same_result(tmp_path, place, dtype):
    class Data:
        def __iter__(self):
            return ((x.to(dtype), y) for x, y in Augmented())

    path = tmp_path / "run.pt"
    options = TrainingOptions(steps=7, checkpoint=path)
    with pytest.raises(KeyboardInterrupt):
        fit(cnn().to(dtype), Data(), options, hooks=[At(4, place, press_ctrl_c)])
    resumed = cnn().to(dtype)
    assert fit(resumed, Data(), options, hooks=[At()]).resumed_from == (4 if place == "loss" else 5)
    assert same(resumed, weights(train(cnn().to(dtype), Data(), 7)))
    assert not list(tmp_path.iterdir())


def test_checkpoints_are_also_written_by_the_clock(tmp_path):
    path, seen = tmp_path / "run.pt", []
    look = At(2, "loss", lambda: seen.append(path.exists()))
    train(mlp(), images(), 3, [look], checkpoint=path, checkpoint_seconds=0)
    assert seen == [True]


def test_other_files_and_other_runs_are_not_overwritten(tmp_path):
    path = tmp_path / "run.pt"
    with pytest.raises(KeyboardInterrupt):
        train(mlp(), images(), 4, [At(1, "loss", press_ctrl_c)], checkpoint=path)
    with pytest.raises(ThinnerError, match="differs in: steps"):
        train(mlp(), images(), 5, [At()], checkpoint=path)
    path.write_text("notes")
    with pytest.raises(ThinnerError, match="not a training checkpoint"):
        train(mlp(), images(), 4, checkpoint=path)
    with pytest.raises(ThinnerError, match="Cannot write"):
        train(mlp(), images(), 4, checkpoint=path / "run.pt")
    assert path.read_text() == "notes"


def test_nan_stops_the_run_and_the_mended_run_resumes(tmp_path):
    data, path = images(), tmp_path / "run.pt"
    data[2] = (data[2][0] * torch.nan, data[2][1])
    with pytest.raises(NonFiniteError, match="step 3: the loss term 'task'") as caught:
        train(cnn(), data, 4, checkpoint=path)
    assert all(tensor.isfinite().all() for tensor in caught.value.model.state_dict().values())
    assert same(train(cnn(), images(), 4, checkpoint=path), weights(train(cnn(), images(), 4)))


def test_the_error_names_a_hooks_term_or_the_gradient():
    model = mlp()
    with pytest.raises(NonFiniteError, match="step 2: the loss term 'penalty'"):
        train(model, images(), 4, [At(1, "loss", lambda: {"penalty": torch.tensor(torch.inf)})])
    with pytest.raises(NonFiniteError, match="gradient of task \\+ root"):
        train(model, images(), 4, [At(1, "loss", lambda: {"root": (model[1].bias * 0).sqrt().sum()})])


def test_the_weights_that_scored_best_are_kept():
    model, scores, seen = mlp(), iter([5, 4, 2, torch.nan, 3]), []

    def score(scored):
        seen.append(weights(scored))
        return next(scores)

    summary = fit(model, images(), TrainingOptions(steps=8), score=score)
    assert (summary.held_out_before, summary.held_out_after, summary.kept_step) == (5, 2, 4)
    assert same(model, seen[2])


def test_scores_are_not_taken_on_what_eval_mode_cached_earlier():
    class Caching(nn.Sequential):
        cached = None

        def train(self, mode=True):
            self.cached = None if mode else self.cached
            return super().train(mode)

    def score(scored):
        scored.cached = scored[1].bias.clone() if scored.cached is None else scored.cached
        assert torch.equal(scored.cached, scored[1].bias)
        return 1.0

    model = Caching(*mlp())
    fit(model, images(), TrainingOptions(steps=2), score=score)
    assert model.cached is None


def test_held_out_rows_and_lone_leftovers_are_not_trained_on():
    class Count(Hook):
        def loss(self, batch, output, terms):
            sizes.append(batch.size)
            return terms

    sizes, data = [], images(2) + images(1, size=1, seed=1)
    held_out = [Batch((data[0][0][3:6].clone(),))]
    fit(mlp(), data, TrainingOptions(steps=4), hooks=[Count()], held_out=held_out)
    assert sizes == [13, 16, 13, 16]
    fit(
        mlp(),
        [(data[0][0][3:6], data[0][1][3:6])],
        TrainingOptions(steps=1),
        hooks=[Count()],
        held_out=held_out,
    )
    assert sizes[-1] == 3


def test_frozen_parameters_stay_put_unless_all_are_frozen():
    model = mlp()
    model[1].requires_grad_(False)
    assert same(train(model, images(), 2)[1], weights(mlp()[1])) and not same(model, weights(mlp()))
    model.requires_grad_(False)
    with torch.no_grad():
        train(model, images(), 2)
    assert not same(model[1], weights(mlp()[1])) and not any(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_dtypes_learn(dtype):
    data = [(x.to(dtype), y) for x, y in images()]
    model = train(mlp().to(dtype), data, 20, learning_rate=0.1)
    assert accuracy(model, data) > 0.9 and model[1].weight.dtype == dtype


def test_no_tensors_pile_up():
    class Census(Hook):
        def setup(self, run):
            self.run, self.counts = run, []

        def after_step(self):
            if self.run.step in (5, 45):
                self.counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))

    census = Census()
    train(mlp(), images(), 45, [census])
    assert census.counts[1] <= census.counts[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x, y + 1), "label 4 is out of range: the model has 4 classes"),
        (lambda x, y: (x, y.float()), "do not fit"),
        (lambda x, y: x, "no loss to minimise"),
    ],
)
def test_bad_labels(change, message):
    with pytest.raises(ThinnerError, match=message):
        train(mlp(), [change(*batch) for batch in images()], 2)


def test_class_shares_count_as_classes():
    shares = [(x, F.one_hot(y, 4).float()) for x, y in images()]
    torch.testing.assert_close(
        weights(train(mlp(), shares, 3, optimizer=SGD)), weights(train(mlp(), images(), 3, optimizer=SGD))
    )


def test_bad_options_and_one_shot_data():
    with pytest.raises(ThinnerError, match="steps=0"):
        TrainingOptions(steps=0)
    with pytest.raises(ThinnerError, match="Closest: 'learning_rate'"):
        TrainingOptions(steps=1, learnig_rate=1)
    with pytest.raises(ThinnerError, match="only once"):
        check_repeatable((batch for batch in images()), 10)
