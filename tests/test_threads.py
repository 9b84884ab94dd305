"""Every kind of result serves four threads at once, with the answers that it gives one."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import thinner
from tests.compression.models import noise, same_state, sentences, trained, transformer, unlabelled
from tests.dynamic import nets as dynamic
from tests.elastic.models import elastic, images, varied
from tests.formats.nets import Net
from tests.morphism import models as morphism
from tests.multitask import nets as multitask
from thinner.core.batches import Batch
from thinner.core.digests import digest_weights
from thinner.core.nests import walk
from thinner.core.state import clone, seeded
from thinner.dynamic.tradeoff import score_inputs, with_setting
from thinner.elastic import extract, switch
from thinner.graph.saving.manifest import read_manifest
from thinner.multitask import Joint
from thinner.nn.routers import router_of
from thinner.nn.shim import Shim
from thinner.nn.sparse import Compiled

THREADS = 4
HEADS = {"colour": 3, "bright": 2}
SUBNETS = {
    "whole": ("us-net", {"width": 1}),
    "listed": ("us-net", {"width": 0.5}),
    "calibrated": ("us-net", {"width": 0.6, "data": images()}),
    "slimmable": ("slimmable", {"width": 0.75}),
    "autoslim": ("autoslim", {"width": {"left": 0.5}, "data": images()}),
    "ofa": ("ofa", {"width": 0.6, "skip": 1, "kernel": 3, "resolution": 0.75, "data": images()}),
}


def loading(original):
    """A way to save a model and load it again."""

    def again(model, folder):
        thinner.save(model, folder)
        assert read_manifest(folder).probe
        return thinner.load(folder, original())

    return again


def compressed(**options):
    data = unlabelled(2)
    return thinner.compress(trained(), data, macs=0.6, **options).model, data[0], loading(trained)


def shimmed():
    model = thinner.prune(Net().eval(), x := noise(16, 4, 4, 4)[0], 0.5)
    assert isinstance(vars(model)["forward"], Shim)
    return model, x, loading(Net)


def pruned():
    return thinner.prune(trained(), x := unlabelled()[0], 0.5), x, loading(trained)


def sparse():
    return thinner.sparsify(trained(), unlabelled(2), sparsity=0.8).model, unlabelled()[0], loading(trained)


def compiled():
    pytest.importorskip("numba")
    model, x, again = sparse()
    fast = thinner.compile_sparse(model, x[:4], method="sparse-conv")
    assert any(isinstance(module, Compiled) for module in fast.modules())
    return clone(fast), x, again  # a copy has yet to pack its weights and plan its sizes


def subnet(name):
    method, options = SUBNETS[name]
    switch(net := elastic(method), **options)
    return net, images()[0], loading(varied)


def elastic_factorized():
    model, x, again = compressed(using="rank")
    switch(net := thinner.make_elastic(model, [x], steps=0, widths=[0.5]).model, 0.5)
    return net, x, again


def extracted():
    net, x, again = subnet("ofa")
    return extract(net), x, again


def bert():
    return transformer("BertForSequenceClassification", intermediate_size=64)


def elastic_transformer():
    switch(net := thinner.make_elastic(bert(), sentences(1), steps=0, widths=[0.5]).model, 0.5)
    return net, Batch((), sentences(1)[0] | {"output_hidden_states": True}), loading(bert)


def portable():
    model = thinner.compress(bert(), sentences(2), macs=0.7, portable=True).model
    return model, Batch((), sentences(1)[0]), loading(bert)


def adaptive(method):
    x = dynamic.images(seed=1)
    model = dynamic.stirred(dynamic.routed(dynamic.resnet(), dynamic.images(), method))
    if router_of(model).branches:
        model = with_setting(model, 0.5, score_inputs(model, [Batch((x,))], 1)[0])
    return model, x, loading(dynamic.resnet)


def task(method):
    def again(tasks, folder):
        tasks.save("colour", file := folder / "task.safetensors")
        fresh = thinner.Tasks(multitask.net(), multitask.X)
        return fresh.use(fresh.load(file))

    tasks = thinner.Tasks(multitask.net(), multitask.X)
    tasks.add("colour", multitask.batches(multitask.colour), outputs=3, steps=2, method=method)
    return tasks.use("colour"), multitask.images(), again


def joint(method):
    def again(model, folder):
        model.save(folder)
        return Joint.load(folder, multitask.Net(), HEADS, multitask.X)

    data = multitask.batches(multitask.both)
    return (
        thinner.train_jointly(multitask.net(), HEADS, data, steps=4, method=method),
        multitask.images(),
        again,
    )


def morphed():
    model, x = morphism.resnet(), morphism.images()
    for method in ("branch", "net2wider", "net2deeper", "insert-skip", "widen-kernel"):
        model = thinner.morph(model, x, method, at="two.0.conv2")
    return model, torch.cat([x + shift for shift in range(8)]), loading(morphism.resnet)


KINDS = {
    **{make.__name__: make for make in (compressed, shimmed, pruned, sparse, compiled, portable, morphed)},
    "factorized": partial(compressed, using="rank"),
    **{f"elastic-{name}": partial(subnet, name) for name in SUBNETS},
    **{make.__name__: make for make in (elastic_factorized, elastic_transformer, extracted)},
    **{
        method.id: partial(make, method.id)
        for kind, make in (("dynamic", adaptive), ("adaptation", task), ("multitask", joint))
        for method in thinner.methods(kind)
    },
}


def interleave(model):
    """Have each thread give way to the others before every module."""
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: time.sleep(1e-5))


def serve(model, batch):
    """Call the model from all threads at once, each with other rows and its own mode of autograd."""
    start = threading.Barrier(THREADS)
    parts = [batch.rows(slice(number, 2 * number + 1)) for number in range(THREADS)]

    def answers(part, mode):
        start.wait(60)
        with mode():
            return [dict(walk(part.run(model))) for _ in range(3)]

    modes = torch.no_grad, torch.inference_mode, torch.enable_grad, torch.no_grad
    with ThreadPoolExecutor(THREADS) as pool:
        return parts, list(pool.map(answers, parts, modes))


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_serves_four_threads_and_so_does_its_saved_copy(kind, tmp_path):
    with seeded(0):
        model, x, again = KINDS[kind]()
    batch, alone, before = x if isinstance(x, Batch) else Batch((x,)), clone(model), digest_weights(model)
    for name in ("result", "loaded"):
        interleave(model)
        for part, answers in zip(*serve(model, batch), strict=True):
            for answer in answers:
                assert_close(answer, dict(walk(part.run(alone))))
        assert digest_weights(model) == before
        if name == "result":
            model = again(model, tmp_path)


def test_an_elastic_model_can_be_read_saved_and_switched_during_a_call(tmp_path):
    net, x, again = subnet("listed")
    want, entered, done = net(x), threading.Event(), threading.Event()

    def pause(*_):
        if not entered.is_set():
            entered.set()
            done.wait(60)

    net.join.register_forward_pre_hook(pause)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(net, x)
        try:
            assert entered.wait(60) and same_state(net, elastic("us-net")) and net.depthwise.groups == 12
            assert torch.equal(again(net, tmp_path)(x), want)
            switch(net, 0.6, data=images())
            assert_close(net(x), subnet("calibrated")[0](x))
        finally:
            done.set()
        assert torch.equal(call.result(), want)


def test_switching_never_puts_a_served_model_in_train_mode():
    class Watched(nn.BatchNorm2d):
        def train(self, mode=True):
            super().train(mode)
            modes.append(net.norm.training)
            return self

    net, modes = elastic("us-net"), []
    net.norm.__class__ = Watched
    switch(net, 0.6, data=images())
    assert modes and not any(modes)
