"""A transform that is written outside the package, and the built-in one that only has the defaults."""

from math import gcd

import pytest
import torch
from torch import nn

import thinner
from tests.backends.clocks import clock  # noqa: F401
from thinner import ThinnerError
from thinner.calibration.backward import Trial, measure_damage, try_out
from thinner.calibration.sample import draw
from thinner.core.errors import BudgetError
from thinner.core.outputs import Outputs, same_outputs
from thinner.core.state import clone
from thinner.graph import Graph
from thinner.graph.edits import SetSize, Slice, apply_edits
from thinner.graph.layers import find_layers
from thinner.transforms import TRANSFORMS, Transform
from thinner.transforms.calibrator import Calibrator
from thinner.transforms.kernel_size import cropping, find_convs


class Pointwise(Transform):
    name = "pointwise"

    def find_parts(self, graph):
        return [conv.name for conv in find_convs(graph, 1)]

    def options(self, part, grid):
        return ["summed"]

    def cost_share(self, part, option, widths):
        return 1 / 9

    def apply(self, sliced, part, option):
        conv = sliced.model.get_submodule(part)
        summed = conv.weight.sum((2, 3), keepdim=True)
        apply_edits(sliced.model, cropping(part, conv, 1))
        conv.weight.copy_(summed)


class Grouped(Transform):
    name = "grouped"

    def find_parts(self, graph):
        return find_layers(graph)

    def options(self, part, grid):
        return [n for n in (2, 4) if gcd(len(part.inputs), len(part.outputs)) % n == 0]

    def cost_share(self, part, option, widths):
        return 1 / option

    def adjusted(self, part, option, cut):
        groups = gcd(option, cut.length(part.inputs), cut.length(part.outputs))
        return groups if groups > 1 else None

    def apply(self, sliced, part, option):
        conv = sliced.model.get_submodule(part.name)
        blocks = torch.cat([rows.chunk(option, 1)[i] for i, rows in enumerate(conv.weight.chunk(option))])
        narrow = Slice(axes=[(part.weight, 1)], keep=[*range(conv.in_channels // option)])
        apply_edits(sliced.model, [narrow, SetSize(module=part.name, attribute="groups", old=1, new=option)])
        conv.weight.copy_(blocks)


class Idle(Pointwise):
    def apply(self, sliced, part, option):
        pass


class Unrecorded(Pointwise):
    def apply(self, sliced, part, option):
        setattr(sliced.model, part, nn.Conv2d(sliced.model.get_submodule(part).in_channels, 16, 1))


class UnrecordedAndUnmeasured(Unrecorded):
    def damage(self, part, options, calibrator):
        return [1.0]


def network():
    """The layer "4" has only the centre of its kernel, so that it loses nothing without the rest."""
    torch.manual_seed(0)
    convs = [nn.Conv2d(inputs, 16, 3, padding=1) for inputs in (3, 16, 16, 16)]
    convs[2].weight.data *= 9 * torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 0]])
    body = [module for conv in convs for module in (conv, nn.ReLU())]
    return nn.Sequential(*body, nn.Conv2d(16, 2, 1)).eval()


WAY = "pointwise (% of cost)"
DATA = list(torch.randn(4, 16, 3, 8, 8, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize(("using", "way"), [(Pointwise, WAY), (Pointwise(), WAY), ("kernels", "kernel area")])
def test_the_allocator_finds_the_harmless_option_and_the_result_reloads(using, way, tmp_path):
    result = thinner.compress(network(), DATA, macs=0.75, using=using)
    assert [(part.name, part.way) for part in result.report.parts] == [("4", way)]
    assert (
        result.report.agreement.damage < 1e-4 and result.report.after.macs < 0.75 * result.report.before.macs
    )
    result.save(tmp_path / "small")
    assert same_outputs(thinner.load(tmp_path / "small", network())(DATA[0]), result.model(DATA[0]))


def test_it_is_mixed_with_the_usual_ways_and_beats_them_alone():
    usual, mixed = (
        thinner.compress(network(), DATA, macs=0.4, using=["channels", "rank", "blocks", *more]).report
        for more in ([], [Pointwise])
    )
    assert [part.name for part in mixed.parts if part.way == WAY] == ["4"]
    assert 0.38 < mixed.after.macs / mixed.before.macs <= 0.4
    alone = thinner.compress(network(), DATA, macs=0.4, using="channels").report
    assert mixed.agreement.damage < alone.agreement.damage and "pointwise" not in str(usual)


@pytest.mark.usefixtures("clock")
def test_it_meets_a_speedup_and_recovers_without_touching_the_original():
    model = network()
    result = thinner.compress(model, DATA, speedup=1.3, using=Pointwise, steps=2)
    assert result.report.speedup.median >= 1.3 and result.model[4].kernel_size == (1, 1)
    assert same_outputs(model(DATA[0]), network()(DATA[0]))


@pytest.mark.parametrize("head", [[], [nn.AdaptiveAvgPool2d(1), nn.Flatten()]], ids=["map", "logits"])
def test_a_measured_damage_is_in_the_unit_of_a_predicted_one(head):
    model = nn.Sequential(*network(), *head).eval()
    sample = draw(model, DATA)
    graph, outputs = Graph(model, sample.example), Outputs.of(model, sample.fitting, None)
    calibrator, changed = Calibrator(graph, find_layers(graph), {}, sample, outputs), clone(model)
    changed[6].weight.data *= 1.01
    trials = {"6": Trial("6", changed[6])}
    predicted = try_out(calibrator.backward, trials, sample.fitting, 0)["6"]
    with torch.no_grad():
        assert measure_damage(model, changed, sample.fitting, outputs, 0) == pytest.approx(
            predicted, rel=0.05
        )


@pytest.mark.parametrize("macs", [0.5, 0.3, 0.2])
def test_an_option_that_the_cut_weakens_does_not_break_the_budget(macs):
    model = network()
    model[4] = nn.Conv2d(16, 16, 3, padding=1)
    model[4].weight.data *= 2 * torch.block_diag(*[torch.ones(4, 4)] * 4)[..., None, None]
    report = thinner.compress(model, DATA, macs=macs, using=["channels", Grouped]).report
    assert report.after.macs <= macs * report.before.macs


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"macs": 0.8, "using": Idle}, "macs=0.8 was missed: with 'pointwise', the model keeps 1.000"),
        ({"params": 0.8, "using": Idle}, "params=0.8 was missed"),
        ({"macs": 0.05, "using": [Pointwise, "kernels"]}, "with 'kernels' and 'pointwise'"),
    ],
)
def test_a_wrong_price_is_an_error_and_not_a_missed_budget(options, words):
    with pytest.raises(BudgetError, match=words):
        thinner.compress(network(), DATA, **options)


def test_ignore_holds_for_a_transform_that_does_not_look_at_it():
    class Careless(Pointwise):
        def find_parts(self, graph):
            return ["2", "4"]

    result = thinner.compress(network(), DATA, macs=0.75, using=Careless, ignore="4")
    assert [part.name for part in result.report.parts] == ["2"]


def test_a_registered_transform_is_used_by_name(monkeypatch):
    monkeypatch.setitem(TRANSFORMS._entered, Pointwise.name, Pointwise)
    assert thinner.compress(network(), DATA, macs=0.75, using="pointwise").report.parts[0].way == WAY


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"using": nn.ReLU}, "or a Transform"),
        ({"using": Transform}, "must define name, find_parts"),
        ({"using": Unrecorded}, "'pointwise' changed the model's structure.*apply_edits"),
        ({"using": UnrecordedAndUnmeasured}, "'pointwise' changed the model's structure.*apply_edits"),
        ({"using": "chanels"}, "channels"),
        ({"using": "zeros"}, "needs runtime='sparse'"),
        ({"using": ["channels", Pointwise], "portable": True}, "portable=True removes channels and blocks"),
        ({"options": {"episodes": 3}}, "a strategy's own options"),
    ],
)
def test_what_cannot_be_used_is_refused(options, words):
    with pytest.raises(ThinnerError, match=words):
        thinner.compress(network(), DATA, macs=0.5, **options)
