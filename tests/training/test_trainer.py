import pytest
import torch

from tests.training.tiny import cnn, images, mlp, same, weights
from thinner.calibration.sample import draw
from thinner.training import Hook, Trainer, TrainingOptions
from thinner.training.labels import label_loss


class Spy(Hook):
    def setup(self, run):
        self.groups = [(group["lr"], len(group["params"])) for group in run.optimizer.param_groups]
        self.inputs = []

    def loss(self, batch, output, terms):
        self.inputs.append(batch.args[0])
        return terms


def trainer_for(original, protected=(), **options):
    data = images()
    return Trainer(data, TrainingOptions(steps=4, **options), original, draw(original, data), protected)


def test_protected_weights_and_statistics_stay_put():
    model, protected = cnn(), {f"early.{name}" for name in cnn().early.state_dict()}
    with torch.no_grad():
        trainer_for(cnn(), protected).train(model, loss=label_loss, train_mode=True)
    assert same(model.early, weights(cnn().early))
    assert not torch.equal(model.late.norm.running_mean, cnn().late.norm.running_mean)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(("given", "used"), [(None, 0.02), (0.5, 0.5)])
def test_the_callers_rate_overrides_the_verbs(given, used):
    model, spy = mlp(), Spy()
    trainer = trainer_for(mlp(), learning_rate=given)
    trainer.train(model, [spy], loss=label_loss, rate=0.02, rates={model[3].bias: 0.3})
    assert spy.groups == [(used, 3), (0.3, 1)]


def test_the_sample_decides_the_rows_and_the_layout():
    trainer, spy = trainer_for(cnn()), Spy()
    trainer.train(cnn(), [spy], loss=label_loss)
    assert sum(map(len, spy.inputs)) == trainer.sample.sizes[0] < 64
    assert spy.inputs[0].is_contiguous(memory_format=torch.channels_last)
    trainer.with_options(channels_last=False).train(cnn(), [spy], loss=label_loss)
    assert spy.inputs[0].is_contiguous()


def test_a_layout_that_would_corrupt_memory_is_not_used_even_if_asked_for():
    strided = torch.nn.Conv2d(images()[0][0].shape[1], 8, 1, stride=2)
    model, spy = torch.nn.Sequential(strided, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()), Spy()
    trainer_for(model, channels_last=True).train(model, [spy], loss=label_loss)
    assert spy.inputs[0].is_contiguous()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_visits_another_device():
    original, model, spy = cnn(), cnn(), Spy()
    trainer_for(original).on(torch.device("cuda", 0)).train(model, [spy], loss=label_loss)
    assert spy.inputs[0].is_cuda and not model.head.weight.is_cuda and not original.head.weight.is_cuda
    assert not same(model, weights(original))
