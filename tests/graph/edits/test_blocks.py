"""Removing blocks and folding norms."""

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import Net, noise, sentences, trained, transformer, unlabelled
from thinner.core.batches import Batch, as_example
from thinner.core.state import clone
from thinner.graph import Graph
from thinner.graph.edits.blocks import drop, droppable, find_blocks
from thinner.graph.edits.substitutions import NEGLIGIBLE, fold_norms


class Branches(nn.Module):
    """The sums are in the parent's code, and a gate is no residual block."""

    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)) for _ in range(3)
        )

    def forward(self, x):
        x = self.stem(x)
        for branch in self.branches:
            x = x + branch(x)
        return self.head(x * self.gate(x).sigmoid())


def blocks_of(model, example, **options):
    graph = Graph(clone(model).eval(), as_example(model, example), **options)
    return graph, {block.name: block for block in droppable(graph, find_blocks(graph))}


def test_blocks_and_bare_branches_are_found():
    _, blocks = blocks_of(trained(), unlabelled()[0])
    assert {name: block.passes for name, block in blocks.items()} == {"blocks.0": True, "blocks.1": True}
    _, blocks = blocks_of(Branches(), torch.randn(2, 8), ignore="branches.1.0")
    assert {name: block.passes for name, block in blocks.items()} == {
        "branches.0": False,
        "branches.2": False,
    }


@pytest.mark.parametrize("steps", [0, 3])
def test_the_idle_branch_goes_and_the_result_reloads_and_exports(steps, tmp_path):
    torch.manual_seed(0)
    model, data = Branches().eval(), noise(64, 8)
    for parameter in model.branches[1][2].parameters():
        parameter.data *= 1e-3
    result = thinner.compress(model, data, macs=0.75, using="blocks", steps=steps)
    assert [(part.name, part.way) for part in result.report.parts] == [("branches.1", "block")]
    assert (
        result.report.agreement.damage < 1e-3 and result.report.after.macs < 0.75 * result.report.before.macs
    )
    result.save(tmp_path / "small")
    assert torch.equal(thinner.load(tmp_path / "small", Branches())(data[0]), result.model(data[0]))
    assert result.export(tmp_path / "small.pt2").error < 1e-5


def test_blocks_go_beside_the_other_ways_when_nothing_else_reaches(tmp_path):
    data = unlabelled()
    result = thinner.compress(trained(), data, macs=0.1, using=["channels", "blocks"], round_to=8, steps=2)
    assert {"block", "channels"} <= {part.way for part in result.report.parts}
    result.save(tmp_path / "small")
    assert torch.equal(thinner.load(tmp_path / "small", Net())(data[0]), result.model(data[0]))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_decoder_generates_alike_with_and_without_its_cache_after_any_removal(name):
    model = transformer(name, num_hidden_layers=3, intermediate_size=48, pad_token_id=0)
    prompts = {key: value[:2].flip(1) for key, value in sentences()[0].items()}
    graph, blocks = blocks_of(model, sentences()[0])
    assert any(name.endswith(".1") for name in blocks) and any(name.endswith("0.mlp") for name in blocks)
    for block in blocks.values():
        small = clone(model)
        assert drop(small, [block], graph.batches)
        texts = [
            small.generate(**prompts, max_new_tokens=4, num_beams=2, use_cache=on) for on in (True, False)
        ]
        assert torch.equal(*texts), block.name


def test_folding_keeps_the_outputs_and_leaves_nothing_subnormal(tmp_path):
    model, x = trained(), unlabelled()[0]
    model.blocks[0].bn1.weight.data[3] = 1e-38
    folded = fold_norms(model, [Batch((x,))], protected={"blocks.1.conv2.weight"})
    assert [name for name, m in folded.named_modules() if isinstance(m, nn.BatchNorm2d)] == ["blocks.1.bn2"]
    assert torch.allclose(folded(x), model(x), atol=1e-4)
    assert all(((p == 0) | (p.abs() >= NEGLIGIBLE)).all() for p in folded.parameters())
    thinner.save(folded, tmp_path / "folded")
    assert torch.equal(thinner.load(tmp_path / "folded", Net())(x), folded(x))


def test_a_norm_with_its_own_activation_keeps_it():
    layers = pytest.importorskip("timm.layers")
    model, x = nn.Sequential(nn.Conv2d(2, 4, 1), layers.BatchNormAct2d(4)).eval(), torch.randn(2, 2, 3, 3)
    folded = fold_norms(model, [Batch((x,))])
    assert isinstance(folded[1], nn.ReLU) and torch.allclose(folded(x), model(x), atol=1e-5)


class TwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.small, self.large = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)

    def forward(self, x):
        return (self.small if x.shape[-1] < 4 else self.large)(self.conv(x))


@pytest.mark.parametrize("sides", [[5], [5, 3]])
def test_a_layer_that_feeds_another_norm_on_another_path_is_not_folded(sides):
    model = TwoPaths().eval()
    assert fold_norms(model, [Batch((torch.randn(2, 2, n, n),)) for n in sides]) is model


def test_a_block_whose_weights_live_on_elsewhere_is_not_offered():
    model = Branches()
    model.branches[1][0] = model.branches[0][0]
    assert list(blocks_of(model, torch.randn(2, 8))[1]) == ["branches.2"]
