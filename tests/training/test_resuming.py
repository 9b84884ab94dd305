"""A checkpoint resumes the run that wrote it, and no other."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thinner
from tests.training.test_loop import SGD, Augmented, joined
from tests.training.tiny import cnn, images, mlp, same, weights
from thinner import ThinnerError
from thinner.training import Hook, Run, TrainingOptions, fit


@pytest.fixture
def interrupt(monkeypatch):
    """Make a call that is stopped in its fourth step."""

    def stop(call):
        terms = Run.terms

        def stopping(run, *arguments):
            if run.step == 3:
                raise KeyboardInterrupt
            return terms(run, *arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Run, "terms", stopping)
            call()

    return stop


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def train(path, model=None, data=None, hooks=(), loss=F.cross_entropy, **options):
    options = TrainingOptions(steps=6, checkpoint=path, **{"optimizer": SGD} | options)
    return fit(model or mlp(), data or images(), options, hooks=hooks, loss=loss)


def negated(model):
    """A model of the same norms."""
    next(model.parameters()).data.neg_()
    return model


def with_relu(model):
    model[2] = nn.ReLU()
    return model


class Noisy:
    """Shuffles itself and adds noise, with generators that nobody seeds."""

    def __init__(self, batches, noise=0.1):
        self.batches, self.noise, self.epoch = batches, noise, 0
        self.random, self.generator = random.Random(), torch.Generator()
        self.generator.seed()

    def __iter__(self):
        self.epoch += 1
        self.random.shuffle(self.batches)
        for x, y in self.batches:
            yield x + self.noise * torch.randn(x.shape, generator=self.generator), y


def loader(seed=0, **options):
    return DataLoader(TensorDataset(*joined(images(seed=seed))), 16, shuffle=True, **options)


def own_order(seed=0):
    return loader(seed, generator=torch.Generator())


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda: {"model": negated(mlp())}, "weights"),
        (lambda: {"model": with_relu(mlp())}, "model"),
        (lambda: {"data": images(seed=1)}, "data"),
        (lambda: {"data": [(x, 3 - y) for x, y in images()]}, "data"),
        (lambda: {"data": images()[:2] + images(seed=1)}, "data"),
        (lambda: {"data": Noisy(images())}, "data"),
        (lambda: {"loss": partial(F.cross_entropy, label_smoothing=0.1)}, "loss"),
        (lambda: {"optimizer": partial(SGD, lr=0.2)}, "optimizer"),
        (lambda: {"schedule": lambda step, steps: 0.5}, "schedule"),
    ],
)
def test_another_run_is_refused_and_the_right_one_still_resumes(path, interrupt, change, name):
    interrupt(lambda: train(path))
    saved = path.read_bytes()
    with pytest.raises(FileExistsError, match=f"differs in: {name}\\."):
        train(path, **change())
    assert path.read_bytes() == saved and train(path).resumed_from == 3


def test_a_hook_counts_by_its_code(path, interrupt):
    def hook(loss):
        return type("Penalty", (Hook,), {"loss": loss})()

    interrupt(lambda: train(path, hooks=[hook(lambda self, batch, output, terms: terms)]))
    with pytest.raises(FileExistsError, match="differs in: method"):
        train(path, hooks=[hook(lambda self, batch, output, terms: terms | {"size": output.mean()})])


def test_a_loss_that_is_written_anew_but_gives_the_same_resumes(path, interrupt):
    interrupt(lambda: train(path))
    assert train(path, loss=lambda output, labels: F.cross_entropy(output, labels)).resumed_from == 3


def test_a_model_that_was_trained_in_place_resumes_as_it_is(path, interrupt):
    model, whole = mlp(), mlp()
    interrupt(lambda: train(path, model))
    assert train(path, model).resumed_from == 3
    train(None, whole)
    assert same(model, weights(whole))


VERBS = {
    "fit": lambda path, data, model: train(path, model, data),
    "distill": lambda path, data, model: (
        thinner.distill(cnn(8), model, data, steps=6, checkpoint=path).report.training
    ),
    "teacher": lambda path, data, model: (
        thinner.distill(model, cnn(2), data, steps=6, checkpoint=path).report.training
    ),
    "sparsify": lambda path, data, model: (
        thinner.sparsify(model, data, sparsity=0.5, method="dpf", steps=6, checkpoint=path).report.training
    ),
    "compress": lambda path, data, model: (
        thinner.compress(model, data, macs=0.6, steps=6, checkpoint=path).report.training
    ),
}


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(
    "make",
    [loader, own_order, lambda seed=0: Noisy(images(seed=seed))],
    ids=["shuffled", "own order", "noisy"],
)
def test_data_that_changes_at_each_reading_resumes_only_with_the_same_samples(path, interrupt, verb, make):
    call, data = partial(VERBS[verb], path), make()
    interrupt(lambda: call(data, cnn(8)))
    for others in ((make(seed=1), cnn(8)), (data, negated(cnn(8)))):
        with pytest.raises(FileExistsError, match="differs in"):
            call(*others)
    assert call(data, cnn(8)).resumed_from == 3
    assert not list(path.parent.iterdir())


def test_augmentation_counts(path, interrupt):
    interrupt(lambda: train(path, data=Noisy(images())))
    for other in (Noisy(images(), noise=0.2), Augmented()):
        with pytest.raises(FileExistsError, match="differs in: data"):
            train(path, data=other)
    assert train(path, data=Noisy(images())).resumed_from == 3


def test_a_start_that_was_derived_in_another_way_is_refused(path, interrupt):
    call = partial(thinner.compress, cnn(8), images(), macs=0.6, using="channels", steps=6, checkpoint=path)
    interrupt(call)
    with pytest.raises(FileExistsError, match="differs in"):
        call(refit=False)


def test_a_write_that_fails_is_explained_and_the_earlier_checkpoint_stays(path, interrupt):
    resource = pytest.importorskip("resource")
    interrupt(lambda: train(path))
    saved, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (10, len(saved) // 2, len(saved) - 200):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(ThinnerError, match=r"Cannot write .*run\.pt .*too large"):
                train(path, checkpoint_seconds=0)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert path.read_bytes() == saved and list(path.parent.iterdir()) == [path]
