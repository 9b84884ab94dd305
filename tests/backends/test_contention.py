"""What other work on the machine does to a time. The clocks here are stand-ins."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch

import thinner
from tests.compression.models import mlp, noise
from thinner.core import timing


@pytest.mark.parametrize(("slept", "preempted", "seconds"), [(0, 3, 4), (1, 3, 10), (0, 0, 10)])
def test_a_call_is_not_charged_for_the_time_that_others_took(monkeypatch, slept, preempted, seconds):
    clocks = SimpleNamespace(perf_counter=count(0, 10).__next__, process_time=count(0, 4).__next__)
    monkeypatch.setattr(timing, "time", clocks)
    monkeypatch.setattr(timing, "_switches", iter([(0, 0), (slept, preempted)]).__next__)
    assert timing.seconds_of(lambda: None, torch.device("cpu")) == seconds


@pytest.mark.parametrize(("asked", "timed", "doubt"), [(None, 1, 1.25), (2, 2, 2)])
def test_threads_that_share_their_cores_widen_the_interval(clock, monkeypatch, asked, timed, doubt):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("thinner.backends.contention.cores_are_free", lambda threads: threads == 1)
    report = thinner.compress(mlp(64, 256, 8), noise(64, 64), macs=0.5, threads=asked).report
    assert report.after.latency.threads == timed and "Other work held the cores" in str(report)
    assert report.speedup.high == pytest.approx(doubt * report.speedup.median)
