import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import thinner
from thinner.calibration.sample import draw
from thinner.core import streams

NUMBERS = torch.arange(130_000.0)[:, None]


class Stream(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return self.start()


def counting():
    return (torch.arange(start, start + 10.0)[:, None] for start in itertools.count(0, 10))


def values(sample):
    return torch.cat([batch.args[0] for batch in sample.fitting]).flatten()


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(streams, "MOST_BATCHES", 50)


WRAPPERS = {
    "generator": lambda start: start(),
    "iterable": Stream,
    "loader": lambda start: DataLoader(Stream(start), batch_size=None),
}
wrapped = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@wrapped
def test_a_long_sorted_stream_is_sampled_whole(wrap):
    sample = draw(nn.Linear(1, 2), wrap(lambda: iter(NUMBERS.split(500))), 400)
    assert values(sample).histc(4, 0, 130_000).min() > 60 and sample.stopped_at is None


@wrapped
def test_an_endless_stream_ends_at_the_same_sample_however_it_is_wrapped(wrap, short_limit):
    sample = draw(nn.Linear(1, 2), wrap(counting), 64)
    assert sample.stopped_at == 500
    assert torch.equal(values(sample), values(draw(nn.Linear(1, 2), NUMBERS[:500].split(10), 64)))


@pytest.mark.parametrize(
    ("limits", "read"),
    [({"MOST_SAMPLES": 100, "FEWEST_BATCHES": 20}, 200), ({"MOST_VALUES": 300, "FEWEST_SAMPLES": 100}, 300)],
)
def test_many_samples_or_values_end_a_stream_too(limits, read, monkeypatch):
    for name, limit in limits.items():
        monkeypatch.setattr(streams, name, limit)
    assert draw(nn.Linear(1, 2), counting(), 16).stopped_at == read


def test_data_with_a_length_has_no_limit(short_limit):
    sample = draw(nn.Linear(1, 2), NUMBERS[:2000].split(10), 64)
    assert sample.stopped_at is None and values(sample).max() > 1500


def test_a_cycle_is_read_for_one_turn():
    sample = draw(nn.Linear(1, 2), itertools.cycle(NUMBERS[:16].split(4)))
    assert sample.sizes == (14, 2) and len(values(sample).unique()) == 14


def test_a_loader_with_an_endless_sampler_ends(monkeypatch):
    monkeypatch.setattr("thinner.calibration.sample.MOST_SAMPLES", 1000)
    loader = DataLoader(TensorDataset(NUMBERS), 8, sampler=Stream(lambda: itertools.cycle(range(500))))
    assert draw(nn.Linear(1, 2), loader, 64).sizes == (56, 8)


def test_a_sorted_stream_past_the_limit_is_refused(short_limit):
    data = ((x, x[:, 0].long() // 200) for x in counting())
    with pytest.raises(thinner.ThinnerError, match="sorted by class and has not ended after 500 samples"):
        draw(nn.Linear(1, 9), data, 64)


@wrapped
def test_an_endless_stream_cannot_be_scored(wrap, short_limit):
    data = wrap(lambda: ((x, torch.zeros(10, dtype=torch.long)) for x in counting()))
    with pytest.raises(thinner.ThinnerError, match="has not ended after 500 samples"):
        thinner.evaluate(nn.Linear(1, 2), data)


def test_a_generator_is_kept_only_if_it_fits_in_memory(monkeypatch):
    monkeypatch.setattr(streams, "free_memory", lambda device: 1000)
    assert len(streams.repeatable(itertools.islice(counting(), 12))) == 12
    with pytest.raises(thinner.ThinnerError, match="too large to keep"):
        streams.repeatable(counting())


def test_the_report_says_where_an_endless_stream_was_left(short_limit):
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2))
    notes = thinner.compress(model, (x / 500 for x in counting()), macs=0.6).report.notes
    assert any("had not ended after 500 samples" in note for note in notes)


def test_endless_eval_data_is_refused(short_limit):
    with pytest.raises(thinner.ThinnerError, match="has not ended after 500 samples"):
        thinner.compress(nn.Linear(1, 2), [NUMBERS[:8]], macs=0.6, eval_data=counting())
