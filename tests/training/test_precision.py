import pytest
import torch

from tests.training.test_loop import SGD, At, joined, press_ctrl_c, train
from tests.training.tiny import accuracy, cnn, images, mlp, same, weights
from thinner.training import Hook, TrainingOptions, fit

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
HALVES = [("fp16", torch.float16), ("bf16", torch.bfloat16)]


class Watch(Hook):
    """Notes the types of the outputs, and the number of updates."""

    def setup(self, run):
        self.dtypes, self.updates = set(), 0

    def loss(self, batch, output, terms):
        self.dtypes.add(output.dtype)
        return terms

    def after_step(self):
        self.updates += 1


@pytest.mark.parametrize(
    ("wanted", "used", "dtype"),
    [("auto", "no", torch.float32), ("fp16", "no", torch.float32), ("bf16", "bf16", torch.bfloat16)],
)
def test_precision_on_the_cpu(wanted, used, dtype):
    watch = Watch()
    summary = fit(mlp(), images(), TrainingOptions(steps=1, precision=wanted), hooks=[watch])
    assert (summary.precision, watch.dtypes) == (used, {dtype})


@needs_cuda
@pytest.mark.parametrize(("precision", "dtype"), HALVES)
def test_a_float32_model_learns_in_16_bits(precision, dtype):
    model, watch = cnn().cuda(), Watch()
    summary = fit(model, images(), TrainingOptions(steps=50, precision=precision), hooks=[watch])
    assert (summary.precision, watch.dtypes, model.head.weight.dtype) == (precision, {dtype}, torch.float32)
    assert accuracy(model.cpu(), images()) > 0.9


@needs_cuda
def test_the_default_precision_follows_the_models_device():
    options = TrainingOptions(steps=1)
    assert fit(mlp(), images(), options).precision == "no"
    assert fit(mlp().cuda(), images(), options).precision in ("bf16", "fp16")


@needs_cuda
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_accumulating_and_clipping_see_unscaled_gradients(precision):
    whole = train(mlp(), [tuple(joined(images()))], 3, optimizer=SGD, clip_norm=0.3)
    parts = train(mlp().cuda(), images(), 3, optimizer=SGD, clip_norm=0.3, accumulate=4, precision=precision)
    torch.testing.assert_close(weights(parts.cpu()), weights(whole), atol=1e-3, rtol=0)


def overflow(model):
    """A finite loss term whose gradient is infinite."""
    return At(1, "loss", lambda: {"root": (model[1].bias * 0).sqrt().sum()})


@needs_cuda
def test_float16_skips_a_step_that_overflows():
    model, watch = mlp().cuda(), Watch()
    train(model, images(), 4, [overflow(model), watch], precision="fp16")
    assert watch.updates == 3 and all(parameter.isfinite().all() for parameter in model.parameters())


@needs_cuda
def test_float16_resumes_with_its_loss_scale(tmp_path):
    def run(stop, **options):
        model = mlp().cuda()
        return train(model, images(), 6, [overflow(model), stop], precision="fp16", **options)

    path = tmp_path / "run.pt"
    with pytest.raises(KeyboardInterrupt):
        run(At(3, "loss", press_ctrl_c), checkpoint=path)
    resumed = run(At(), checkpoint=path, keep_checkpoint=True)
    assert same(resumed, weights(run(At())))
    assert torch.load(path)["state"]["scaler"]["scale"] == 2**15  # halved once, before the interruption
