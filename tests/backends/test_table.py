"""Latency tables. Those in tables/ were written by 0.1.0, in format 1, and are never to be made again."""

import json
from pathlib import Path

import pytest
import torch

import thinner
from tests.compression.models import mlp, noise
from thinner.backends import Backend
from thinner.backends.table import KernelTimes, LatencyTable
from thinner.graph.costs import Kernel
from thinner.graph.layers import Window
from thinner.quantization.int8 import INT8

TABLES = Path(__file__).parent / "tables"
KERNEL = Kernel(Window(), (4,))


@pytest.mark.parametrize(("name", "precision"), [("float", None), ("int8", INT8)])
def test_a_table_of_format_1_keeps_its_times_and_its_precision(name, precision):
    file = TABLES / f"{name}.json"
    table, written = LatencyTable.read(file), json.loads(file.read_text())
    times = KernelTimes(Backend(), mlp(16, 32, 8), table)
    assert times.seconds(KERNEL, [(16, 32)], precision) == [written["kernels"]["dense 4 16>32"]]
    assert (table.precision, table.original) == (precision and "int8", written["original"])
    assert LatencyTable.model_validate_json(table.model_dump_json()) == table
    with pytest.raises(thinner.ThinnerError, match="has no time"):
        times.seconds(KERNEL, [(16, 32)], None if precision else INT8)


def test_an_int8_table_of_format_1_still_gives_an_int8_result(clock):
    pytest.importorskip("onnxruntime")
    options = {"runtime": TABLES / "int8.json", "example": torch.ones(4, 16)}
    assert thinner.compress(mlp(16, 32, 8), noise(64, 16), macs=0.8, **options).report.precision == "int8"


def test_each_precision_has_its_own_times_in_the_cache(clock):
    class HalfTheTime(Backend):
        def time_kernel(self, kernel, sizes, like, precision):
            return [1.0 if precision else 2.0] * len(sizes)

    times = KernelTimes(HalfTheTime(), mlp(16, 8))
    assert [times.seconds(KERNEL, [(16, 8)], precision) for precision in (None, INT8)] == [[2], [1]]
    times.save()
    assert KernelTimes(HalfTheTime(), mlp(16, 8)).table.kernels == {"dense 4 16>8": 2, "int8 dense 4 16>8": 1}
    assert not KernelTimes(Backend(), mlp(16, 8)).table.kernels
