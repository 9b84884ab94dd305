import os
import subprocess
import sys

import numpy as np
import torch
from torch import nn

from thinner.core.digests import digest_model, digest_of

SCRIPT = """
import torch
from thinner.core.digests import digest_of

NAMES = {"a", "b", "c"}

class Net(torch.nn.Linear):
    def forward(self, x):
        return [x for name in NAMES if name in {"d", "e", "f"}]

torch.manual_seed(0)
net = Net(2, 2)
print(digest_of([lambda x: (net(x), NAMES), torch.utils.data.DataLoader(range(4), shuffle=True)]))
"""


def test_a_digest_is_the_same_in_another_process():
    def digest(seed):
        return subprocess.check_output(
            [sys.executable, "-c", SCRIPT], env=os.environ | {"PYTHONHASHSEED": seed}
        )

    assert digest("1") == digest("2")


def test_a_function_counts_by_what_it_reads_and_not_by_what_it_counts():
    def make(factor):
        calls, log, state = 0, [], {"calls": 0}

        def scaled(x):
            nonlocal calls
            calls += 1
            state["calls"] += 1
            log.append(x)
            return factor * x

        return scaled

    used = make(2)
    used(1)
    assert digest_of(used) == digest_of(make(2))
    factors = [2, 3, 2.5, True, np.ones(2), -np.ones(2), torch.ones(2), torch.ones(1, 2), [1, 2], [2, 1]]
    assert len({digest_of(make(factor)) for factor in factors}) == len(factors)


def test_a_model_counts_by_its_settings_and_not_by_its_mode():
    class Scaled(nn.Module):
        def __init__(self, factor, activation):
            super().__init__()
            self.factor, self.activation = factor, activation

    models = [Scaled(1, torch.relu), Scaled(2, torch.relu), Scaled(1, torch.tanh), nn.ELU(1), nn.ELU(2)]
    assert len(set(map(digest_model, models))) == len(models)
    assert digest_model(Scaled(1, torch.relu).eval()) == digest_model(models[0])
