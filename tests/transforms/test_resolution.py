"""Resizing: where it is found, what the outputs then look like, and what is left alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinner
from tests.backends.clocks import clock  # noqa: F401
from tests.backends.export.files import answers, both_formats, opened
from thinner.core.errors import BudgetError
from thinner.core.outputs import relative_error, same_outputs
from thinner.distillation.features import Recovery
from thinner.distillation.method import FeaturePair
from thinner.graph.edits import plan_of


def smooth(*shape, count=4, detail=4):
    """Batches with no fine detail, which lose little by a resize."""
    torch.manual_seed(0)
    mode = ("linear", "bilinear", "trilinear")[len(shape) - 2]
    coarse = (torch.randn(8, shape[0], *[detail] * (len(shape) - 1)) for _ in range(count))
    return [
        F.interpolate(x + torch.randn(x.shape[:2] + (1,) * (x.ndim - 2)), shape[1:], mode=mode)
        for x in coarse
    ]


def trunk(dimensions=2, inputs=3):
    conv = getattr(nn, f"Conv{dimensions}d")
    return nn.Sequential(conv(inputs, 8, 3, 2, 1), nn.ReLU(), conv(8, 16, 3, 2, 1), nn.ReLU())


class Net(nn.Module):
    """A trunk, and `end(self, features, input)`."""

    def __init__(self, end, body=None, **layers):
        super().__init__()
        self.end, self.body = end, body or trunk()
        for name, layer in layers.items():
            self.add_module(name, layer)
        torch.manual_seed(0)  # the caller made some of the layers, from whatever seed came before
        for layer in self.modules():
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()
        self.eval()

    def forward(self, x):
        return self.end(self, self.body(x), x)


def classify(self, features, x):
    return self.head(features.flatten(2).mean(2))


def classifier(dimensions=2, inputs=3):
    return Net(classify, trunk(dimensions, inputs), head=nn.Linear(16, 6))


def maps(self, features, x):
    logits = self.head(features)
    rows = torch.cat([features.mean((2, 3))[:, None], features.flatten(2).mT], 1)
    return {"map": logits, "fine": F.pixel_shuffle(features, 2), "rows": rows, "mask": logits.argmax(1)}


def mapper():
    return Net(maps, head=nn.Conv2d(16, 4, 3))


class Points(nn.Module):
    """Finds the bright spot of each channel, as (x, y, brightness), with x and y in pixels."""

    def __init__(self):
        super().__init__()
        self.blur = nn.Conv2d(2, 2, 3, 2, 1, bias=False)
        self.blur.weight.data = torch.eye(2)[:, :, None, None].expand(2, 2, 3, 3).clone()

    def forward(self, x):
        heat = self.blur(x)
        weights = (3 * heat).flatten(2).softmax(2).view_as(heat)
        xs, ys = (2.0 * torch.arange(side) for side in (heat.shape[3], heat.shape[2]))
        return torch.stack([weights.sum(2) @ xs, weights.sum(3) @ ys, heat.amax((2, 3)) / 9], 2)


def spots(count, height=64, width=64):
    centres = (0.2 + 0.6 * torch.rand(count, 2, 2, 1, 1)).unbind(2)
    ys, xs = torch.linspace(0, 1, height)[:, None], torch.linspace(0, 1, width)
    brightness = 1 + torch.rand(count, 2, 1, 1)
    return brightness * (-((ys - centres[0]) ** 2 + (xs - centres[1]) ** 2) / 0.02).exp()


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mlp, self.head = nn.Conv2d(3, 16, 4, 4), nn.Linear(16, 16), nn.Linear(16, 6)
        self.token = nn.Parameter(torch.randn(1, 1, 16))
        self.positions = nn.Parameter(torch.linspace(0, 1, 65)[None, :, None].repeat(1, 1, 16))

    def forward(self, x):
        assert x.shape[2:] == (32, 32)
        x = torch.cat([self.token.expand(x.shape[0], 1, -1), self.embed(x).flatten(2).mT], 1) + self.positions
        return {"logits": self.head(self.mlp(x).relu().mean(1)), "last_hidden_state": x}


def resized(model, data, macs=0.6, using="resolution", **options):
    return thinner.compress(model, data, macs=macs, using=using, **options)


def edits(result):
    return [edit.edit for edit in plan_of(result.model).edits]


def test_smooth_images_are_resized_by_default_and_noise_is_not():
    result = thinner.compress(classifier(), smooth(3, 32, 32), macs=0.3)
    assert "resize" in edits(result) and result.report.agreement.r2 > 0.9
    assert 0.27 < result.report.after.macs / result.report.before.macs <= 0.3
    noise = list(torch.randn(4, 16, 3, 32, 32))
    assert "resize" not in edits(thinner.compress(classifier(), noise, macs=0.8))


@pytest.mark.parametrize("options", [{"shims": False}, {"using": ["channels", "rank"]}, {"params": 0.5}])
def test_what_rules_it_out(options):
    budget = {} if "params" in options else {"macs": 0.3}
    assert "resize" not in edits(thinner.compress(classifier(), smooth(3, 32, 32), **budget, **options))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"params": 0.5}, "takes macs"), ({"macs": 0.5, "portable": True}, "portable=True removes")],
)
def test_what_it_cannot_serve_is_refused(options, words):
    with pytest.raises(thinner.ThinnerError, match=words):
        thinner.compress(classifier(), smooth(3, 32, 32), using=["channels", "resolution"], **options)


@pytest.mark.parametrize(
    "shape", [(5, 64), (1, 16, 64), (3, 8, 16, 16)], ids=["audio", "spectrogram", "video"]
)
def test_other_kinds_of_input(shape):
    result = resized(classifier(len(shape) - 1, shape[0]), smooth(*shape))
    assert result.report.agreement.r2 > 0.9 and result.report.after.macs <= 0.6 * result.report.before.macs


def test_only_time_is_resized_where_the_frequencies_are_fixed():
    model = Net(lambda self, y, x: self.head(y.mean(3).flatten(1)), trunk(2, 1), head=nn.Linear(64, 6))
    (resize,) = plan_of(resized(model, smooth(1, 16, 64)).model).edits
    assert [side.new < side.old for side in resize.sides] == [False, True]


def test_it_comes_after_an_early_stage_that_reads_fine_detail():
    model = classifier()
    model.body[0].weight.data -= model.body[0].weight.data.mean((2, 3), keepdim=True)
    stripes = torch.tensor([1.0, -1.0]).repeat(16)
    (part,) = resized(model, [x * stripes for x in smooth(3, 32, 32)], macs=0.7).report.parts
    assert part.way == "resolution at body.2"


@pytest.mark.parametrize("sides", [(48, 48), (49, 63), (96, 80), (20, 20)])
def test_maps_keep_their_shapes_and_places(sides):
    model = mapper()
    small, x = resized(model, smooth(3, 48, 48, count=1)).model, smooth(3, *sides)[0]
    got, want = small(x), model(x)
    assert {k: (y.shape, y.dtype) for k, y in got.items()} == {k: (y.shape, y.dtype) for k, y in want.items()}
    assert relative_error(got["map"], want["map"]) < 0.1 and relative_error(got["rows"], want["rows"]) < 0.1


@pytest.mark.parametrize("sides", [(64, 64), (64, 112), (40, 40)])
def test_key_points_stay_in_the_callers_pixels(sides):
    torch.manual_seed(0)
    small, x = resized(model := Points(), [spots(32)]).model, spots(8, *sides)
    difference = (small(x) - model(x)).abs().amax((0, 1))
    assert difference[:2].max() < 2 and difference[2] < 0.1


def test_a_model_that_scales_by_its_inputs_size_still_sees_that_size():
    model = Net(lambda self, y, x: classify(self, y, x).sigmoid() * x.shape[3], head=nn.Linear(16, 4))
    small, x = resized(model, smooth(3, 32, 32)).model, smooth(3, 64, 64)[0]
    assert relative_error(small(x), model(x)) < 1e-3


def test_a_small_input_is_not_shrunk():
    model, x = classifier(), smooth(3, 8, 8)[0]
    assert same_outputs(resized(model, smooth(3, 32, 32), refit=False).model(x), model(x))


def test_a_table_of_positions_is_interpolated():
    model, data = Patches().eval(), smooth(3, 32, 32)
    small = resized(model, data).model
    assert small.positions.shape == (1, 37, 16) and small(data[0])["last_hidden_state"].shape == (8, 65, 16)
    assert relative_error(small(data[0])["logits"], model(data[0])["logits"]) < 0.02


def test_pooling_over_fewer_positions_leaves_the_outputs_as_large():
    model = Net(lambda self, y, x: self.head(y.sum((2, 3))), head=nn.Linear(16, 6))
    data = smooth(3, 32, 32)
    matched, plain = (resized(model, data, macs=0.3, refit=refit).report for refit in (True, False))
    assert matched.agreement.damage < plain.agreement.damage / 5


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda self, y, x: self.head(y.flatten(1)), "head fixes the size of its input"),
        (
            lambda self, y, x: torch.cat([y.flatten(2), x.flatten(2)[:, :1].expand(-1, 16, -1)], 2),
            "is no map",
        ),
        (lambda self, y, x: y.flatten(1).gather(1, y.flatten(1).topk(3).indices), "picks its outputs"),
    ],
)
def test_the_analysis_says_why_a_model_is_left_alone(end, words):
    model, data = Net(end, head=nn.Linear(256, 4)), smooth(3, 16, 16, count=1)
    assert any(words in note for note in thinner.analyze(model, data[0]).notes)
    with pytest.raises(BudgetError):
        resized(model, data)


def test_a_crop_is_used_only_when_named_and_never_for_maps():
    model, data = classifier(), smooth(3, 32, 32)
    result = resized(model, data, using="crop", refit=False)
    assert same_outputs(result.model(data[0]), model(data[0][..., 4:28, 4:28]))
    assert resized(model, data, 0.3, ["crop", "resolution"]).report.agreement.r2 > 0.9
    with pytest.raises(BudgetError):
        resized(mapper(), data, using="crop")


@pytest.mark.parametrize(
    ("build", "data"),
    [(mapper, smooth(3, 48, 48, count=1)), (Patches, smooth(3, 32, 32, count=1)), (Points, [spots(32)])],
)
def test_it_saves_and_loads(build, data, tmp_path):
    result = resized(build().eval(), data)
    result.save(tmp_path / "small")
    assert same_outputs(thinner.load(tmp_path / "small", build())(data[0]), result.model(data[0]))


@both_formats
@pytest.mark.parametrize(
    ("build", "data"),
    [(lambda: Net(lambda self, y, x: y), smooth(3, 48, 48, count=1)), (Points, [spots(32)])],
    ids=["map", "points"],
)
def test_it_exports_for_other_sizes(build, data, suffix, tmp_path):
    result = resized(build(), data)
    result.export(path := tmp_path / f"small{suffix}")
    for sides in [(48, 48), (70, 96), (24, 24)]:
        assert answers(opened(path), result.model, smooth(data[0].shape[1], *sides)[0][:3])


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_the_quantized_file_resizes_as_the_model_does_at_any_size(runtime, clock):  # noqa: F811
    pytest.importorskip(runtime)
    model, data = classifier(), smooth(3, 56, 56, count=4, detail=56)
    result = resized(model, data, runtime=runtime, precision="int8")
    assert result.report.precision == "int8"
    for x in (data[0], smooth(3, 80, 64, detail=64)[0]):
        assert (
            relative_error(result.artifact.model(x), result.model(x))
            < relative_error(model(x), result.model(x)) / 5
        )


def test_recovery_wins_back_some_of_what_a_resize_lost():
    torch.manual_seed(0)
    model, data = classifier(), smooth(3, 32, 32, count=8, detail=16)
    options = {"macs": 0.3, "using": "resolution", "outputs": {"output": "logits"}}
    training = thinner.compress(model, data, steps=40, **options).report.training
    assert training.held_out_after < training.held_out_before


def test_pooled_recovery_does_not_mind_where_a_feature_is():
    maps = torch.rand(2, 4, 6, 6)
    pair = FeaturePair(maps.flip(3), maps)
    assert (
        Recovery(pooled=True).compare(pair, nn.Identity()) < 1e-10 < Recovery().compare(pair, nn.Identity())
    )


def test_an_image_without_a_batch_axis_gets_its_map():
    data = smooth(3, 48, 48, count=1)
    small = resized(trunk(), data).model
    assert same_outputs(small(data[0][0]), small(data[0])[0])


def test_a_resized_model_is_not_resized_again():
    data = [spots(32)]
    with pytest.raises(BudgetError, match="lowered already"):
        resized(resized(Points(), data).model, data, 0.7)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracing_and_scripting_are_refused():
    data = smooth(3, 32, 32, count=1)
    small = resized(classifier(), data).model
    with pytest.raises(thinner.ThinnerError, match="trace cannot follow a model that resizes its input"):
        torch.jit.trace(small, data[0])
    with pytest.raises(thinner.ThinnerError, match="script cannot follow a model that resizes its input"):
        torch.jit.script(small)


def test_a_method_that_assumes_the_old_grid_is_refused_also_after_loading(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(32, 4, num_classes=6, embed_dim=16, depth=1, num_heads=2).eval()
    data = smooth(3, 32, 32)
    thinner.save(resized(model, data, 0.3), tmp_path / "small")
    with pytest.raises(thinner.ThinnerError, match=r"forward_intermediates assumes \[8, 8\] positions"):
        thinner.load(tmp_path / "small", model).forward_intermediates(data[0])
    assert model.forward_intermediates(data[0], intermediates_only=True)[0].shape == (8, 16, 8, 8)
