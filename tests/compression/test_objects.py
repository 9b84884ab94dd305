"""Detectors, segmenters and super-resolution."""

import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import noise, same_state
from thinner.calibration.backward import Probe
from thinner.calibration.pinned_decisions import PinnedBatch
from thinner.core.batches import Batch, read_batches
from thinner.core.outputs import Outputs
from thinner.core.state import clone

detection = pytest.importorskip("torchvision.models.detection")
ops = pytest.importorskip("torchvision.ops")


def backbone():
    layers = [m for n in (3, 24) for m in (nn.Conv2d(n, 24, 3, stride=2, padding=1), nn.ReLU())]
    model = nn.Sequential(*layers)
    model.out_channels = 24
    return model


def anchors():
    return detection.anchor_utils.AnchorGenerator(((12,),), ((1.0,),))


def one_stage():
    torch.manual_seed(0)
    sizes = {"min_size": 32, "max_size": 48, "score_thresh": 0.001, "topk_candidates": 20}
    return detection.RetinaNet(backbone(), 3, anchor_generator=anchors(), **sizes).eval()


def two_stage():
    torch.manual_seed(0)
    return detection.FasterRCNN(
        backbone(),
        min_size=32,
        max_size=48,
        rpn_anchor_generator=anchors(),
        rpn_post_nms_top_n_test=10,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(96, 48),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(48, 3),
    ).eval()


def pictures():
    """Lists of one, two and three images, all of different sizes."""
    generator = torch.Generator().manual_seed(0)
    return [
        [torch.rand(3, 30 + 3 * n + i, 44 - 5 * i, generator=generator) for i in range(n)]
        for n in (1, 2, 3, 2)
    ]


@pytest.mark.parametrize("make", [one_stage, two_stage])
def test_a_detector_is_compressed_as_it_is(make, tmp_path):
    model, data = make(), pictures()
    result = thinner.compress(model, data, macs=0.6, steps=2)
    assert result.report.after.macs <= 0.6 * result.report.before.macs
    assert 0 < result.report.agreement.damage < 0.1
    assert "7 samples were drawn" in str(result.report.notes)
    assert [found.keys() for found in result.model(data[2])] == [{"boxes", "scores", "labels"}] * 3
    result.save(tmp_path / "small")
    assert same_state(thinner.load(tmp_path / "small", make()), result.model)


def test_a_detector_with_batchnorm_is_made_sparse_gradually():
    model = one_stage()
    model.backbone.insert(1, nn.BatchNorm2d(24))
    result = thinner.sparsify(model.eval(), pictures(), 0.5, steps=3, method="gradual")
    assert result.report.agreement.damage < 0.1


def test_a_model_that_would_pick_nothing_is_held_to_the_originals_boxes():
    model = one_stage()
    blind, batch = clone(model), PinnedBatch.to_match(model, Batch((pictures()[1],)))
    blind.head.classification_head.cls_logits.bias.data -= 10
    assert not any(len(found["boxes"]) for found in batch.plain.run(blind))
    want, got = batch.run(model), batch.run(blind)
    assert len(want["boxes"]) > 1 and torch.allclose(
        got["boxes"].sort(0).values, want["boxes"].sort(0).values
    )
    assert got["candidates"].shape == want["candidates"].shape and got["candidates"].numel() > 400
    assert (got["candidates"] < want["candidates"] / 100).all()


def test_images_with_targets_are_read_as_torchvision_collates_them():
    images, targets = tuple(pictures()[2]), tuple({"boxes": torch.full((1, 4), float(i))} for i in range(3))
    (batch,) = read_batches(one_stage(), [(images, targets)])
    last = batch.rows([2])
    assert batch.size == 3 and last.images[0] is images[2] and last.labels == [targets[2]]


def queries(objects=2):
    """A hundred predictions in pixels, of which the first few are objects."""
    logits = torch.zeros(1, 100, 5).index_fill(2, torch.tensor([4]), 6.0)
    logits[0, :objects] = torch.tensor([6.0, 0, 0, 0, 0])
    return {"logits": logits, "pred_boxes": torch.tensor([300.0, 300, 340, 340]).repeat(1, 100, 1)}


@pytest.mark.parametrize("name", ["logits", "pred_boxes"])
def test_two_objects_outweigh_all_the_background(name):
    want = queries()
    outputs = Outputs.infer(want, Batch((torch.zeros(1, 3, 8, 8),)))
    assert outputs.kinds == {"logits": "logits", "pred_boxes": "boxes"}

    def damage(rows):
        got = {key: tensor.clone() for key, tensor in want.items()}
        got[name][0, rows] *= 0.98
        return outputs.damage(got, want)

    assert damage(slice(2)) > damage(slice(2, None)) > 0


def test_a_classifier_with_one_box_for_each_image_has_no_background():
    want = {"logits": 6 * torch.eye(8), "boxes": torch.tensor([0.0, 0, 1, 1]).repeat(8, 1)}
    outputs = Outputs.infer(want, Batch((torch.zeros(8, 3, 8, 8),)))
    assert outputs.logits == "logits" and all(len(w.unique()) == 1 for w in outputs.weights(want).values())


def test_boxes_count_alike_in_pixels_and_in_shares_and_the_probe_estimates_their_damage():
    scores, boxes = torch.tensor([0.9, 0.5]), torch.tensor([[10.0, 10, 50, 90], [200, 100, 400, 400]])
    outputs, damages = Outputs({"scores": "scores", "boxes": "boxes"}), []
    for unit in (1, 1 / 640):
        want = {"scores": scores, "boxes": boxes * unit}
        got = {"scores": scores - 0.05, "boxes": (boxes + 2) * unit}
        damages.append(float(outputs.damage(got, want)))
    assert damages[0] == pytest.approx(damages[1], rel=1e-3)
    given = {name: tensor.clone().requires_grad_() for name, tensor in want.items()}
    probe, generator, squares = Probe(outputs, given), torch.Generator().manual_seed(0), []
    for _ in range(400):
        slopes = torch.autograd.grad(probe.project(given, generator), list(given.values()))
        squares.append(sum((v * (got[n] - want[n])).sum() for n, v in zip(given, slopes, strict=True)) ** 2)
    assert float(torch.stack(squares).mean()) == pytest.approx(2 * damages[0], rel=0.2)


def test_a_segmenters_classes_lie_on_the_channel_axis():
    torch.manual_seed(0)
    model, images = nn.Sequential(backbone(), nn.Conv2d(24, 4, 1)).eval(), noise(4, 3, 16, 16)
    data = [(x, model(x).argmax(1)) for x in images]
    outputs = Outputs.infer(logits := model(images[0]), Batch((images[0],), {}, data[0][1]))
    shifted = logits + torch.randn(4, 1, 4, 4)
    assert outputs.damage(outputs.select(shifted), outputs.select(logits)) < 1e-6
    report = thinner.compress(model, data, macs=0.7, eval_data=data, metric="miou").report
    assert report.metric.before.value == 100 and report.agreement.top1 > 50


def test_super_resolution_works_at_any_size():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 72, 3, padding=1), nn.PixelShuffle(3), nn.ReLU(), nn.Conv2d(8, 12, 3, padding=1)
    model = nn.Sequential(*layers, nn.PixelShuffle(2)).eval()
    data = noise(4, 3, 6, 6, batches=2) + noise(2, 3, 5, 9, batches=2)
    small = thinner.compress(model, data, macs=0.6, using="channels").model
    assert small[0].out_channels in (27, 36) and small(torch.rand(1, 3, 13, 7)).shape == (1, 3, 78, 42)


def test_a_classifier_that_picks_is_scored_on_its_plain_outputs():
    class Picking(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 5))

        def forward(self, x):
            logits = self.body(x)
            return logits[torch.arange(len(x)), logits.amax(-1).topk(1).indices[:, 0]]

    torch.manual_seed(0)
    model, x = Picking().eval(), torch.randn(64, 3, 8)
    data = [(x, model(x).argmax(-1))]
    assert thinner.compress(model, data, macs=0.8).report.after.macs
    assert thinner.compress(model, data, macs=0.8, eval_data=data).report.metric.before.value == 100
