"""The refusal of a job that this machine has no room for."""

import shutil
from pathlib import Path

import torch
from rich.filesize import decimal

from thinner.compression.language.decoder import Decoder
from thinner.compression.language.study import studied_tokens
from thinner.core.errors import ThinnerError
from thinner.core.files import check_writable
from thinner.core.memory import free_memory


def check_room(decoder: Decoder, tokens: int, file_bytes: int, folder: Path) -> None:
    """Refuse a job whose stages would not fit in a folder, or whose work would not fit in memory."""
    width, branches = decoder.config.hidden_size, len(decoder.places)
    widest = max(columns for _, columns in decoder.shapes.values())
    on_disk = 2 * file_bytes + 2 * branches * width * (studied_tokens(decoder) + 2 * width)
    check_writable(folder / "stage")
    free = shutil.disk_usage(
        next(above for above in (folder, *folder.resolve().parents) if above.exists())
    ).free
    if free < on_disk:
        raise ThinnerError(
            f"The job needs {decimal(on_disk)} of disk in {folder}, which has {decimal(free)}. Free some "
            "space, or name a folder on another disk as checkpoint=."
        )
    working = 4 * (3 * widest**2 + 10 * widest * width + 3 * width * tokens)
    needs = {torch.device("cpu"): file_bytes}
    needs[decoder.device] = needs.get(decoder.device, 0) + working
    for device, needed in needs.items():
        if (free := free_memory(device)) < needed:
            raise ThinnerError(
                f"Beside the model, the job needs {decimal(needed)} of memory on {device}, which has "
                f"{decimal(free)}. Free some, or load the model in its own 16 bits, straight from its files."
            )
