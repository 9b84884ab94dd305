"""The verbs on a GPU, where there is one."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import thinner
from tests.compression.generation.models import t5
from tests.compression.generation.test_tables import wordy
from tests.compression.models import Net, digits, same_state, sentences, trained
from tests.compression.test_objects import pictures, two_stage
from tests.dynamic.nets import LOGITS, images, resnet

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(data):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, data)


def compressed(**options):
    return lambda model, data: thinner.compress(model, data, macs=0.6, **options).model


def sparsified(**options):
    return lambda model, data: thinner.sparsify(model, data, 0.5, **options).model


VERBS = {
    "compress": compressed(),
    "recover": compressed(steps=8),
    "portable": compressed(portable=True),
    "prune": lambda model, data: thinner.prune(model, data[0][0], 0.1, criterion="taylor-act", data=data),
    "distill": lambda model, data: thinner.distill(model, trained().cuda(), data, steps=4, method="at").model,
    "widen": lambda model, data: thinner.widen(model, data[0][0], factor=1.5),
    **{name: compressed(method=name, steps=20) for name in ("slimming", "c-sgd", "netadapt")},
    **{name: sparsified(method=name) for name in ("wanda", "sparsegpt")},
    **{name: sparsified(method=name, steps=20) for name in ("gradual", "rigl")},
}


@pytest.mark.parametrize("verb", VERBS)
def test_a_result_stays_on_the_gpu_and_reloads_on_the_cpu(verb, tmp_path):
    training, test = digits()
    small = VERBS[verb](trained().cuda(), training)
    assert all(parameter.is_cuda for parameter in small.parameters())
    assert thinner.evaluate(small, test).value > 60
    thinner.save(small, tmp_path / "small")
    assert same_state(thinner.load(tmp_path / "small", Net()), small.cpu())


@pytest.mark.parametrize(
    "make",
    [t5, lambda: (wordy(intermediate_size=96).bfloat16(), sentences()), lambda: (two_stage(), pictures())],
)
def test_other_kinds_of_model_are_compressed_there(make):
    model, data = make()
    report = thinner.compress(model.cuda(), on_gpu(data), params=0.7, steps=2).report
    assert report.after.parameters <= 0.7 * report.before.parameters and report.agreement.damage < 0.5


@pytest.mark.parametrize("make", [lambda: (trained(), digits()[0]), lambda: (two_stage(), pictures())])
def test_recovery_can_visit_the_gpu(make):
    result = thinner.compress(*make(), params=0.7, steps=4, train_on="cuda")
    assert result.report.training.precision != "no" and result.report.after.latency.device == "cpu"
    assert not any(tensor.is_cuda for tensor in result.model.state_dict().values())


@pytest.mark.parametrize("method", ["cascade", "multi-exit", "aig", "fbs", "pag"])
def test_an_adaptive_model_routes_there_as_on_the_cpu(method, tmp_path):
    result = thinner.make_adaptive(
        resnet().cuda(), [images(32)], macs=0.9, steps=4, method=method, outputs=LOGITS
    )
    result.save(tmp_path / "out")
    x, loaded = images(seed=1), thinner.load(tmp_path / "out", resnet())
    assert (result.model(x.cuda()).cpu() - loaded(x)).abs().median() < 0.01
