"""The names and files that the manual's examples take for granted."""

import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import thinner

ROOT = Path(__file__).parents[2]


class MyModel(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.layer1 = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU())
        self.layer2 = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.ReLU())
        self.head = nn.Linear(width, 3)

    def forward(self, x, targets=None, return_features=False):
        features = self.layer2(self.layer1(x)).mean((2, 3))
        return features if return_features else self.head(features)


class Encoded(NamedTuple):
    output: torch.Tensor
    last_hidden_state: torch.Tensor


class Encoder(MyModel):
    def forward(self, x):
        states = self.layer2(self.layer1(x)).flatten(2).mT
        return Encoded(self.head(states), states)


def blocks(page, languages="python|py"):
    """Each fenced block's language and code, with as many empty lines before it as keep its line numbers."""
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(rf"^```({languages})\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        yield found[1], "\n" * text.count("\n", 0, found.start(2)) + found[2]


def batches(size):
    return [
        (torch.randn(size, 3, 1, 1) + torch.randn(size, 3, 4, 4), torch.randint(3, (size,))) for _ in range(4)
    ]


def names():
    """A tiny classifier with its data, under every name that the manual uses."""
    data = batches(8)
    (x, y), model, student = data[0], MyModel().eval(), MyModel(4)
    return {
        "thinner": thinner,
        "torch": torch,
        "F": nn.functional,
        "MyModel": MyModel,
        **dict.fromkeys(("model", "teacher"), model),
        **dict.fromkeys(("data", "loader", "val"), data),
        **dict.fromkeys(("example", "x", "images"), x),
        "targets": y,
        "student": student,
        "optimizer": torch.optim.SGD(student.parameters(), 0.01),
    }


def for_block(code, known):
    """Further names, which are costly or replace a usual one, for a block that uses them."""
    more = {}
    if re.search(r"\bresult\b(?! =)", code) and "result =" not in code and "result" not in known:
        more["result"] = thinner.compress(known["model"], known["data"], macs=0.5)
    if "compress(model, data)" in code:
        more["data"] = batches(64)
    if "compress(sparse, data" in code:  # the labels are random, and a model at chance on them is refused
        more["data"] = [x for x, _ in known["data"]]
    if "last_hidden_state" in code:
        more["model"] = Encoder().eval()
    if re.search("onnx|int8|recipe.toml", code):
        pytest.importorskip("onnxruntime")
    if re.search(r"openvino|\.xml", code) and not importlib.util.find_spec("openvino"):
        pytest.skip("needs the openvino extra")
    if "lightning" in code:
        more |= {
            "lightning": pytest.importorskip("lightning"),
            "module": nn.ModuleDict({"net": known["student"]}),
        }
    if "transformers" in code:
        transformers = pytest.importorskip("transformers")
        more |= {
            "transformers": transformers,
            "arguments": transformers.TrainingArguments(),
            "rows": known["data"],
        }
    return more


def write_files(folder):
    """What the recipes name. recipe.toml is the first one in the manual."""
    (folder / "net.py").write_text(f"from {__name__} import MyModel as build\n\nnarrow = lambda: build(4)\n")
    torch.save(MyModel().state_dict(), folder / "weights.pt")
    for name in ("train", "test"):
        np.savez(folder / f"{name}.npz", x=torch.randn(32, 3, 4, 4), y=torch.randint(3, (32,)))
    (folder / "recipe.toml").write_text(next(blocks(ROOT / "docs" / "recipes.md", "toml"))[1])
