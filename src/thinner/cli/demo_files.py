"""The files that a user would bring, made for the demo: a model, its weights and data."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import Tensor, nn

from thinner.cli import demo_model
from thinner.core.progress import track
from thinner.core.state import seeded

_STEPS, _HELD_OUT = 120, 500


@contextmanager
def one_thread() -> Iterator[None]:
    """Run on one thread. Layers this small gain little from more, and lose much on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def write_demo(folder: Path) -> tuple[str, Path, Path, Path]:
    """Write the demo's files. Return the model's source, and its weights, training data and test data."""
    folder.mkdir(parents=True, exist_ok=True)
    code, weights = folder / "model.py", folder / "weights.safetensors"
    train, test = folder / "train.npz", folder / "test.npz"
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    held_out, seen = np.split(np.random.default_rng(0).permutation(len(images)), [_HELD_OUT])
    x, y = images[seen], digits.target[seen]
    np.savez(train, x=x, y=y)
    np.savez(test, x=images[held_out], y=digits.target[held_out])
    code.write_text(inspect.getsource(demo_model), encoding="utf-8")
    with seeded(0):
        save_file(_train(torch.from_numpy(x), torch.from_numpy(y)).state_dict(), weights)
    return f"{code}:{demo_model.DigitNet.__name__}", weights, train, test


def _train(images: Tensor, labels: Tensor) -> nn.Module:
    model = demo_model.DigitNet()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=_STEPS)
    for _ in track(range(_STEPS), "Training"):
        rows = torch.randperm(len(images))[:64]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return model
