import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

from tests.training.ranked_runs import results


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_processes_train_what_one_does(tmp_path):
    loopback = socket.if_indextoname(1)
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            "-m",
            "tests.training.ranked_runs",
            tmp_path,
        ],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=300,
    )
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert_close(first, second, atol=0, rtol=0)
    first.pop("pruned")  # noise and masks follow the rank, so one process takes another course
    alone = results(tmp_path)
    # The default optimizer magnifies rounding, so only its damage is compared.
    assert_close(first.pop("by default")["damage"], alone.pop("by default")["damage"], rtol=0.3, atol=0)
    # Each process takes the relative error of its own rows.
    assert_close(first.pop("recovered"), alone.pop("recovered"), atol=4e-3, rtol=0.02)
    assert_close(first.pop("own loop"), alone.pop("own loop"), atol=1e-3, rtol=0)
    assert_close(first, alone)
    assert first["stopped at"] == 3
