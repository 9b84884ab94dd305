"""Replacing a module's `forward`."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import Tensor, nn

from thinner.core.forward import ForwardOverride, SignatureOf, has_own_forward


class Doubled(ForwardOverride):
    def __call__(self, *args, **kwargs):
        return 2 * super().__call__(*args, **kwargs)


class PlusOne(ForwardOverride):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) + 1


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(3.0))

    def forward(self, x: Tensor, shift=0):
        return self.weight * x + shift


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        SignatureOf(self, model).install()

    def forward(self, *args, **kwargs):
        return -self.model(*args, **kwargs)


def stacked():
    module = Scale()
    Doubled(module).install()
    PlusOne(module).install()
    return module


def test_overrides_stack_and_come_off_in_reverse():
    module = stacked()
    assert module(1) == 7 and Doubled.find(module) is None
    PlusOne.find(module).remove()
    assert module(1) == 6
    Doubled.find(module).remove()
    assert module(1) == 3 and not has_own_forward(module)


def test_a_forward_that_the_user_set_is_called_and_put_back():
    module = Scale()
    module.forward = abs
    Doubled(module).install()
    assert module(-5) == 10
    Doubled.find(module).remove()
    assert module.forward is abs


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_runs_on_its_own_weights_and_keeps_the_signature(duplicate):
    original = Wrapper(stacked())
    twin = duplicate(original)
    twin.model.weight.data.fill_(10)
    assert (original(1), twin(1, shift=1)) == (-7, -23)
    for module in (twin, twin.model):
        assert list(inspect.signature(module.forward).parameters) == ["x", "shift"]
