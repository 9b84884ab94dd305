import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import thinner
from thinner.calibration.sample import draw
from thinner.core.batches import read_batches

NUMBERS = torch.arange(4000.0)[:, None]


def values(batches):
    return torch.cat([batch.args[0] for batch in batches]).flatten()


@pytest.mark.parametrize(
    "data",
    [list(NUMBERS.split(1000)), DataLoader(TensorDataset(NUMBERS), 50), iter(NUMBERS.split(7))],
    ids=["list", "loader", "generator"],
)
def test_sorted_data_is_sampled_evenly_and_split_cleanly(data):
    sample = draw(nn.Linear(1, 2), data, 400)
    fitting, held_out = values(sample.fitting), values(sample.held_out)
    assert sample.sizes == (350, 50) and sample.capped and not torch.isin(held_out, fitting).any()
    assert fitting.histc(4, 0, 4000).min() > 60


def test_a_loaders_own_subset_is_respected():
    loader = DataLoader(TensorDataset(NUMBERS), 8, sampler=SubsetRandomSampler(range(100)))
    assert values(draw(nn.Linear(1, 2), loader, 64).fitting).max() < 100


@pytest.mark.parametrize("loader", [False, True])
def test_held_out_samples_can_be_found_in_the_data(loader):
    rows = [torch.full((2 + number % 3, 1), float(number)) for number in range(200)]
    data = DataLoader(rows, 1, shuffle=True) if loader else [row[None] for row in rows]
    sample = draw(nn.Linear(1, 2), data, 80)
    assert sample.positions == [int(row[0]) for batch in sample.held_out for row in batch.args[0]]
    assert len(sample.positions) == 10


def test_labels_stay_with_their_rows():
    sample = draw(nn.Linear(1, 2), [(NUMBERS[:90], torch.arange(90))])
    assert all(torch.equal(batch.args[0].flatten().long(), batch.labels) for batch in sample.fitting)


def test_what_a_pair_means():
    class Optional(nn.Module):
        def forward(self, x=None, mask=None):
            return x

    x, y = torch.ones(2, 3), torch.zeros(2)
    assert next(read_batches(nn.ReLU(), [(x, y)])).labels is y
    assert next(read_batches(nn.Bilinear(3, 3, 1), [(x, x)])).labels is None
    assert next(read_batches(nn.Bilinear(3, 3, 1), [((x, x), y)])).labels is y
    assert next(read_batches(Optional(), [({"x": x}, y)])).labels is y
    with pytest.raises(thinner.ThinnerError, match=r"ambiguous.*\(\{'x': x\}, labels\)"):
        next(read_batches(Optional(), [(x, y)]))
