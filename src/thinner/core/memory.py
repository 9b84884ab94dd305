"""How much memory is left to this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import torch

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For the controller of cgroup v2, and that of v1: the limit, the usage, and the prefix in memory.stat."""


def free_memory(device: torch.device) -> int:
    """Return the bytes that new tensors on a device can take, within the limit of any container."""
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *_room_in_cgroups()])
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def _room_in_cgroups() -> Iterator[int]:
    """Yield the bytes left to the process's cgroup and to each above it. A container may see only one."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for controller in _FILES.keys() & controllers.split(","):
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # the group is hidden, or its limit is "max"
                    yield _room(_CGROUPS / controller / group, *_FILES[controller])


def _room(folder: Path, limit: str, usage: str, prefix: str) -> int:
    """Return the bytes left to one cgroup. Cached files count as used, but give way to new tensors."""
    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
    with suppress(OSError):
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        room += sum(int(figures.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return max(room, 0)
