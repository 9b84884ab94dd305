"""The script that `test_ranks` starts, alone and under torchrun. Each process saves what it trained."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from tests.distillation.test_recovery import damaged, run
from tests.training.tiny import cnn, images, mlp, weights
from thinner import Distiller, Pruner, Run, Sparsifier
from thinner.core import distributed
from thinner.training import NonFiniteError, TrainingOptions, fit

SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)


def recovered(folder, **options):
    small = damaged(cnn())
    summary = run(cnn(), small, [x for x, _ in images(size=15)], 8, checkpoint=folder / "run.pt", **options)
    return weights(small) | {"damage": torch.tensor(summary.held_out_after)}


def divided():
    """Batches of 15 do not divide evenly."""
    model = mlp()
    fit(model, images(size=15), TrainingOptions(steps=4, optimizer=SGD))
    return weights(model)


def sharded():
    rank, size = distributed.world()
    model = mlp()
    data = [(x[rank::size], y[rank::size]) for x, y in images()]
    fit(model, data, TrainingOptions(steps=4, optimizer=SGD))
    return weights(model)


def own_loop():
    rank, size = distributed.world()
    student, data = cnn(2), images()
    model = DistributedDataParallel(student) if size > 1 else student
    optimizer, hook = SGD(model.parameters()), Distiller(cnn(), data[0][0], "fitnet", taps="module.early")
    with Run(model, optimizer, [hook], steps=8) as session:
        for x, y in data:
            optimizer.zero_grad()
            session.loss(F.cross_entropy(model(x[rank::size]), y[rank::size])).backward()
            optimizer.step()
    return weights(student) | weights(hook.adapters)


def masked(method):
    """Each process has rows and a random state of its own."""
    rank, size = distributed.world()
    plain, data = mlp(), images()
    model = DistributedDataParallel(plain) if size > 1 else plain
    optimizer, hook = SGD(model.parameters()), Sparsifier(data[0][0], 0.8, method, data=data)
    torch.manual_seed(rank)
    with Run(model, optimizer, [hook], steps=8):
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x[rank::size]), y[rank::size]).backward()
            optimizer.step()
    return weights(plain)


def pruned(method):
    rank, size = distributed.world()
    plain, data = cnn(), images()
    model = DistributedDataParallel(plain) if size > 1 else plain
    optimizer, hook = SGD(model.parameters()), Pruner(data[0][0], method, macs=0.6)
    torch.manual_seed(rank)
    with Run(model, optimizer, [hook], steps=4) as session:
        for x, y in data:
            optimizer.zero_grad()
            session.loss(F.cross_entropy(model(x[rank::size]), y[rank::size])).backward()
            optimizer.step()
    return weights(hook.shrink())


def stopped_at():
    """One row is NaN, so only one process meets it."""
    data = images()
    data[2][0][1] = torch.nan
    try:
        fit(mlp(), data, TrainingOptions(steps=4))
    except NonFiniteError as error:
        return error.step


def results(folder):
    return {
        "recovered": recovered(folder, optimizer=SGD),
        "by default": recovered(folder),
        "divided": divided(),
        "sharded": sharded(),
        "own loop": own_loop(),
        **{method: masked(method) for method in ("rigl", "set", "dpf", "wanda")},
        "stopped at": stopped_at(),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    agreed = {"pruned": [pruned(method) for method in ("vib", "ssl", "c-sgd", "aofp")]}
    torch.save(results(folder) | agreed, folder / f"rank{distributed.world()[0]}.pt")
    torch.distributed.destroy_process_group()
