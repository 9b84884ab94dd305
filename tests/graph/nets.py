"""Small networks written in a line, and a cut that the independent oracle checks."""

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from benchmarks.oracle import TOLERANCE, Oracle
from thinner.core.batches import as_example
from thinner.core.state import clone
from thinner.graph import Cut, Graph
from thinner.graph.edits import cut_safely, plan_of


class Net(nn.Module):
    """`Net(lambda m, x: m.b(m.a(x)), a=..., b=...)`."""

    def __init__(self, code, **parts):
        super().__init__()
        self.code = code
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs, **options):
        return self.code(self, *inputs, **options)


def conv(inputs, outputs, kernel=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def graph_of(model, example, extra=(), **options):
    extra = [as_example(model, other) for other in extra]
    return Graph(clone(model), as_example(model, example), extra=extra, **options)


def cut_unevenly(graph, seed=0, only=lambda group: True, shims=True):
    """Remove random units from each free group, each group by another share."""
    random = np.random.default_rng(seed)
    gone = {
        group: random.permutation(group.width)[: max(1, int(group.width * random.uniform(0.1, 0.6)))]
        for group in graph.free
        if only(group)
    }
    return cut_safely(graph, lambda: Cut(graph, {g: gone[g] for g in gone if not g.frozen}), shims=shims)[0]


class CheckedCut(Oracle):
    """An uneven cut of a model, which must agree with the oracle on the example and on `others`."""

    def __init__(self, model, example, *others, extra=(), **options):
        def cut(original):
            self.graph = graph_of(original, _double(model, example), [_double(model, x) for x in extra])
            return cut_unevenly(self.graph, **options)

        super().__init__(model, cut)
        for inputs in (example, *extra, *others):
            assert self.error(as_example(model, inputs).feed) < TOLERANCE, "the oracle disagrees"

    @property
    def shrunk(self):
        """The modules, or the model's own parameters, that lost something."""
        before = dict(self.masked.named_parameters())
        names = (name for name, p in self.small.named_parameters() if p.shape != before[name].shape)
        return {name.rpartition(".")[0] or name for name in names}

    @property
    def reasons(self):
        return " | ".join(str(group.frozen) for group in self.graph.groups if group.frozen)

    @property
    def shims(self):
        return [edit.module for edit in plan_of(self.small).edits if edit.edit == "shim"]

    def trains(self, inputs):
        """Whether a backward pass in train mode reaches every parameter that was cut."""
        model = clone(self.small).train()
        output = _double(model, inputs).feed(model)
        sum(t.square().sum() for t in tree_leaves(output) if getattr(t, "requires_grad", False)).backward()
        cut = (p for name, p in model.named_parameters() if (name.rpartition(".")[0] or name) in self.shrunk)
        return all(p.grad is not None and p.grad.isfinite().all() for p in cut if p.requires_grad)


def _double(model, example):
    return as_example(model, example).map(lambda t: t.double() if t.is_floating_point() else t)
