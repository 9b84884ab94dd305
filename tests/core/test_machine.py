from types import SimpleNamespace

import pytest
import torch
from torch import nn

import thinner
from thinner.core import memory, weights

V1 = {
    "memory.limit_in_bytes": "1000",
    "memory.usage_in_bytes": "700",
    "memory.stat": "total_inactive_file 50",
}
V2 = {
    "memory.max": "1000",
    "memory.current": "700",
    "memory.stat": "anon 650\ninactive_file 30\nactive_file 20",
}
UNLIMITED = {"memory.max": "max", "memory.current": "100"}


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        ("0::/", {"": V2}, 350),
        ("0::/jobs/one", {"jobs": V2, "jobs/one": UNLIMITED}, 350),
        ("5:cpu:/other\n4:memory:/jobs/one\n0::/", {"memory/jobs/one": V1}, 350),
        ("4:memory:/docker/hidden", {"memory": V1}, 350),
        ("0::/", {"": V2 | {"memory.max": "99999"}}, 5000),
        ("0::/", {"": UNLIMITED}, 5000),
        (None, {}, 5000),
    ],
    ids=["v2", "v2 parent", "v1", "v1 in a container", "a high limit", "no limit", "no cgroups"],
)
def test_a_containers_limit_counts(membership, groups, free, tmp_path, monkeypatch):
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / group / name).write_text(f"{text}\n")
    if membership:
        (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert memory.free_memory(torch.device("cpu")) == free


def test_a_model_on_mps_is_refused(monkeypatch):
    monkeypatch.setattr(weights, "device_of", lambda model: torch.device("mps:0"))
    with pytest.raises(thinner.ThinnerError, match=r"does not run on mps.*model\.cpu\(\)"):
        thinner.compress(nn.Linear(4, 4), [torch.ones(2, 4)], macs=0.5)


def test_training_on_mps_is_refused():
    with pytest.raises(thinner.ThinnerError, match="does not run on mps"):
        thinner.compress(nn.Linear(4, 4), [torch.ones(2, 4)], macs=0.5, steps=1, train_on="mps")
