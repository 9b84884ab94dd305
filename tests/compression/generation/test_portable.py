"""Results that work where thinner cannot be imported."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import thinner
from tests.compression.generation.models import bert, generated, gpt2, llama, prompts, t5, whisper
from tests.compression.models import Net, same_state, trained, unlabelled
from thinner.core.errors import BudgetError

_STRANGER = """
import sys
sys.modules["thinner"] = None
import torch, transformers

for folder in sys.argv[1:]:
    name, inputs, want = torch.load(f"{folder}.pt")
    model, found = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), (name, found)
    got = model.generate(**inputs, max_new_tokens=5) if model.can_generate() else model(**inputs).logits
    assert torch.allclose(got, want), name
"""


def test_stock_transformers_loads_the_folder_and_gives_the_same_tokens(tmp_path):
    folders, ways = [], set()
    for make in (llama, gpt2, bert, t5, whisper):
        model, data = make()
        result = thinner.compress(
            model, data, macs=0.5 if make in (llama, bert) else 0.7, portable=True, samples=32
        )
        assert result.report.after.macs <= 0.7 * result.report.before.macs
        assert {type(m) for m in result.model.modules()} <= {type(m) for m in model.modules()}
        assert any("Portability" in note for note in result.report.notes)
        assert model.config.to_dict() == make()[0].config.to_dict()
        result.save_pretrained(folder := tmp_path / make.__name__)
        reloaded = thinner.load(folder, make()[0])
        assert same_state(reloaded, result.model)
        assert reloaded.config.num_hidden_layers == result.model.config.num_hidden_layers
        inputs = prompts(model, data)
        want = generated(reloaded, data) if model.can_generate() else reloaded(**inputs).logits.detach()
        torch.save((type(model).__name__, inputs, want), f"{folder}.pt")
        folders.append(folder)
        ways |= {part.way for part in result.report.parts}
    assert ways == {"channels", "block"}
    run = subprocess.run([sys.executable, "-c", _STRANGER, *folders], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]


def test_an_overwrite_leaves_no_stale_files_for_transformers(tmp_path):
    model, data = bert()
    thinner.compress(model, data, macs=0.7, portable=True, samples=16).save_pretrained(tmp_path / "small")
    thinner.save(model, tmp_path / "small", overwrite=True)
    assert {file.name for file in (tmp_path / "small").iterdir()} == {"plan.json", "weights.safetensors"}


@pytest.mark.parametrize("using", [None, "blocks"])
def test_other_models_keep_their_types_so_that_their_own_tools_work(using, tmp_path):
    model, data = trained(), unlabelled()
    result = thinner.compress(model, data, macs=0.55, portable=True, using=using)
    assert {type(m) for m in result.model.modules()} == {type(m) for m in model.modules()}
    assert torch.allclose(torch.fx.symbolic_trace(result.model)(data[0]), result.model(data[0]))
    assert any(isinstance(module, nn.BatchNorm2d) for module in result.model.modules())
    result.save(tmp_path / "small")
    assert same_state(thinner.load(tmp_path / "small", Net()), result.model)
    with pytest.raises(thinner.ThinnerError, match="model of transformers"):
        result.save_pretrained(tmp_path / "other")


def test_a_budget_out_of_reach_says_what_can_be_met_with_and_without():
    with pytest.raises(BudgetError, match=r"keeps 0\.\d+ of the MACs.*without it, 0\.\d+ is within reach"):
        thinner.compress(*bert(), macs=0.08, portable=True)


@pytest.mark.parametrize("options", [{"method": "svd"}, {"method": "amc"}, {"using": "rank"}])
def test_other_ways_are_refused(options):
    with pytest.raises(thinner.ThinnerError, match="portable=True removes"):
        thinner.compress(trained(), unlabelled(1), macs=0.5, portable=True, **options)


def test_modes_follow_the_modules_that_move_up():
    model = trained()
    model.blocks.append(nn.Dropout()).train()
    model.blocks[2].eval()
    small = thinner.compress(model, unlabelled(2), macs=0.55, portable=True, using="blocks").model
    assert [module.training for module in small.blocks] == [True, False]


def test_a_model_that_already_needs_thinner_is_refused():
    small = thinner.compress(trained(), unlabelled(2), macs=0.7, using="rank").model
    with pytest.raises(thinner.ThinnerError, match="Start from the original"):
        thinner.compress(small, unlabelled(2), macs=0.7, portable=True)
