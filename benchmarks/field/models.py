"""The models of the field, each with its test sets and the speed that thinner is to reach."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import serving
from benchmarks.tasks import SAMPLES, TASKS, Embedding, ImageNetSample, Inputs, Labelled, Task

SHORTEST, LONGEST = 128, 256
"""The tokens of a long text."""


class MixedEmbedding(Embedding):
    """An embedding model that must serve paragraphs of WikiText-2 as well as the sentences of SST-2."""

    @cached_property
    def calibration(self) -> list[Inputs]:
        """After every four batches of sentences comes one of paragraphs, with about as many tokens."""
        long = self._paragraphs("valid.txt", 64)
        short = self._encode(self._rows("train.tsv")[: SAMPLES - 64])
        return [batch for n, last in enumerate(long) for batch in (*short[4 * n : 4 * n + 4], last)]

    @cached_property
    @torch.no_grad()
    def long_test(self) -> Labelled:
        return [(inputs, self.predict(self.model, inputs)) for inputs in self._paragraphs("test.txt", 200)]

    def _paragraphs(self, name: str, count: int) -> list[Inputs]:
        """So many long texts from all along a file, in batches of eight."""
        lines = (self.folder / "wikitext2" / name).read_text(encoding="utf-8").splitlines()
        tokens = self.tokenizer(lines, verbose=False)["input_ids"]
        long = [line for line, ids in zip(lines, tokens, strict=True) if SHORTEST <= len(ids) <= LONGEST]
        rows = [{"sentence": line} for line in long[:: len(long) // count][:count]]
        return [batch for start in range(0, count, 8) for batch in self._encode(rows[start : start + 8])]


class Goal(NamedTuple):
    """What one of thinner's tools is to reach on a model."""

    target: float = 1.0
    """The speed, as a multiple of the best rival's."""
    most_lost: float | None = None
    """The points that it may lose. By default, half a point more than the best rival."""


MATCH = {"thinner": Goal(1, 1.5), "thinner-onnxruntime": Goal(), "thinner-openvino": Goal()}
LEAN = MATCH | {"thinner-faster": Goal(1.5, 2.5), "thinner-trained": Goal(2, 3)}
LARGE = MATCH | {"thinner-faster": Goal(2, 2.5)}
RESNET = LARGE | {"thinner-openvino": Goal(1.6, 1.5)}


@dataclass(frozen=True)
class Entry:
    """One model of the field."""

    title: str
    load: Callable[[Path], Task]
    goals: dict[str, Goal]
    test_samples: int | None = None
    nncf_samples: int = 300


def _timm(title: str, source: str, goals: dict[str, Goal], **options: int) -> Entry:
    return Entry(title, partial(ImageNetSample, title=title, source=source, macs=1), goals, **options)


def _embedding(title: str, source: str) -> Entry:
    return Entry(title, partial(MixedEmbedding, title=title, source=source, macs=1), MATCH)


FIELD = {
    "mobilenetv3": _timm("MobileNetV3-Small", "mobilenetv3_small_100.lamb_in1k", LEAN),
    "mobilenetv2": _timm("MobileNetV2", "mobilenetv2_100.ra_in1k", LEAN),
    "resnet18": _timm("ResNet-18", "resnet18.a1_in1k", RESNET),
    "efficientnet": _timm("EfficientNet-B0", "efficientnet_b0.ra_in1k", LEAN),
    "minilm": _embedding("MiniLM", "sentence-transformers/all-MiniLM-L6-v2"),
    "distilbert": Entry("DistilBERT", TASKS["distilbert"], MATCH | {"thinner-openvino": Goal(2.5, 1)}),
    "deit": _timm("DeiT-Tiny", "deit_tiny_patch16_224.fb_in1k", LEAN),
    "resnet50": _timm("ResNet-50", "resnet50.a1_in1k", RESNET),
    "vit": _timm(
        "ViT-B/16, 500 images",
        "vit_base_patch16_224.augreg2_in21k_ft_in1k",
        LARGE,
        test_samples=500,
        nncf_samples=100,
    ),
}
KEPT_BACK = {"e5": _embedding("e5-small-v2", "intfloat/e5-small-v2")}


def entry_of(name: str) -> Entry:
    """A model of the field, one that is kept back, or "timm:" and any of timm's names."""
    if name.startswith("timm:"):
        return _timm(source := name.removeprefix("timm:"), source, LEAN)
    return (FIELD | KEPT_BACK)[name]


def is_transformer(task: Task) -> bool:
    """Whether the model has attention, for which the rivals have settings of their own."""
    return any("Attention" in type(module).__name__ for module in task.model.modules())


def first(batches: Labelled, count: int | None) -> Labelled:
    """The first so many samples, or with no count all of them."""
    if count is None:
        return batches
    kept = []
    for inputs, labels in batches:
        if count > 0:
            kept.append((serving.apply(lambda t, count=count: t[:count], inputs), labels[:count]))
        count -= len(labels)
    return kept
