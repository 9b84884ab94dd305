"""How the time of `analyze` grows with depth, and a 7B decoder on the meta device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import nn

import thinner
from benchmarks.cifar_resnet import ResNet
from benchmarks.results import markdown_table
from benchmarks.trial import seconds
from thinner.core.batches import as_example
from thinner.graph import record

IMAGE, TOKENS = torch.randn(1, 3, 32, 32), torch.randint(1000, (1, 12))


def llama(layers: int, **sizes: int) -> nn.Module:
    """The configuration's default sizes are those of Llama 7B."""
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))


def vit(depth: int) -> nn.Module:
    """Each block's attention needs a repair."""
    return timm.create_model("vit_tiny_patch16_224", img_size=32, depth=depth)


SMALL = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 8}
FAMILIES: dict[str, tuple[Callable[[int], nn.Module], Any]] = {
    "ResNet": (lambda blocks: ResNet(blocks // 3), IMAGE),
    "ViT": (vit, IMAGE),
    "Llama": (partial(llama, **SMALL, num_key_value_heads=4), TOKENS),
}


def measure(name: str, model: nn.Module, example: Any) -> tuple[object, ...]:
    """A row of the table."""
    ops = len(record(model, as_example(model, example)).ops)
    analysis, taken = seconds(lambda: thinner.analyze(model.eval(), example))
    parameters = sum(p.numel() for p in model.parameters())
    return (
        name,
        f"{parameters / 1e6:,.1f}M",
        ops,
        len(analysis.groups),
        f"{taken:.2f}",
        f"{1000 * taken / ops:.2f}",
    )


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for name, (build, example) in FAMILIES.items():
        thinner.analyze(build(3), example)  # warm-up
        rows += [measure(f"{name}, {blocks} blocks", build(blocks), example) for blocks in (9, 90)]
    with torch.device("meta"):
        large = llama(32)
    rows.append(measure("Llama 7B, meta device", large, TOKENS))
    print(markdown_table(("Model", "Parameters", "Ops", "Groups", "Seconds", "ms per op"), rows))


if __name__ == "__main__":
    main()
