"""How much memory is left to this process, and giving back what files stand behind."""

import ctypes
import mmap
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import torch
from torch import Tensor

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For the controller of cgroup v2, and that of v1: the limit, the usage, and the prefix in memory.stat."""
_PAGE_OUT = 21
"""MADV_PAGEOUT, which never changes what memory holds."""


class MappedFiles:
    """The parts of this process's memory that are now mapped from files. Only Linux tells."""

    def __init__(self) -> None:
        maps = psutil.Process().memory_maps(grouped=False) if sys.platform == "linux" else []
        self.spans = [
            range(*(int(end, 16) for end in each.addr.split("-"))) for each in maps if each.path[0] == "/"
        ]

    def release(self, tensors: Iterable[Tensor]) -> None:
        """Let go of the pages of those tensors that are mapped. They are read again when next used."""
        for tensor in tensors:
            if tensor.is_cpu and any(tensor.data_ptr() in span for span in self.spans):
                before = tensor.data_ptr() % mmap.PAGESIZE
                start, length = (
                    ctypes.c_void_p(tensor.data_ptr() - before),
                    ctypes.c_size_t(tensor.nbytes + before),
                )
                ctypes.CDLL(None).madvise(start, length, _PAGE_OUT)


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
