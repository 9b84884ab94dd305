"""The maths of each explanation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.testing import assert_close

from tests.explanations.shapes import SIDE, Planted, batch, drawn, to_tensor, write_concepts
from thinner import ThinnerError
from thinner.core.state import seeded
from thinner.explanations import Concepts, empirical_rf, fgvis, minimal_image, netdissect
from thinner.explanations.classifier import log_probabilities
from thinner.explanations.masks import Bounds, segment, shuffled
from thinner.explanations.units import as_maps

IMAGES, LABELS = batch()
SHAPES = torch.stack([torch.from_numpy(drawn(index)[1]) for index in range(len(IMAGES))])


@pytest.mark.parametrize("nonlinearity", [torch.relu, nn.LeakyReLU(0.5, inplace=True), torch.tanh])
def test_bounds_leave_the_forward_pass_and_stop_the_gradient_of_units_outside(nonlinearity):
    image, bounds = torch.tensor([2.0, 2.0, -2.0, -2.0, -2.0]), Bounds()
    explanation = torch.tensor([1.0, 3.0, 1.0, -1.0, -3.0], requires_grad=True)
    plain = nonlinearity(explanation * 1)
    with bounds:
        nonlinearity(image)
    with bounds:
        bounded = nonlinearity(explanation * 1)
    assert torch.equal(bounded, plain)
    free, clipped = (torch.autograd.grad(output.sum(), explanation)[0] for output in (plain, bounded))
    assert torch.equal(clipped, free * torch.tensor([1, 0, 0, 1, 0]))


class Soft(Planted):
    """Without the flat top, where no gradient would pass."""

    def __init__(self):
        super().__init__()
        self.units[1] = nn.ReLU()


def test_deletion_finds_the_shape_and_does_more_than_a_random_mask():
    model = Soft()
    masks = fgvis(model, IMAGES, steps=20)
    ours, random = (model(IMAGES * m).softmax(1)[range(9), LABELS] for m in (masks, shuffled(masks, None)))
    assert ours.max() < 0.4 and random.min() > 0.9
    assert masks.min() >= 0 and (masks.amin(1) < 1).equal(SHAPES)
    assert all(p.requires_grad and p.grad is None for p in model.parameters()) and model.training


def test_deletion_reaches_evidence_that_fading_has_pushed_out_of_bounds():
    """Fading the first pixel lowers one unit, and raises another that only the second pixel can lower."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    values = [[1, 0], [-0.5, 0.1]], [0, 0.5], [[100, 100], [0, 0]], [0, 55]
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.data = torch.tensor(value, dtype=torch.float32)
    image = torch.ones(1, 1, 1, 2)
    assert model(image).softmax(1)[0, 0] == 1
    assert model(image * fgvis(model, image)).softmax(1)[0, 0] < 0.02


def test_preservation_keeps_little_but_the_shape():
    masks = fgvis(model := Soft().double(), IMAGES, LABELS, game="preservation", steps=30)
    whole, kept = (model(x).softmax(1)[range(9), LABELS] for x in (IMAGES.double(), IMAGES * masks))
    assert (kept >= 0.9 * whole).all() and masks.amax(1)[~SHAPES].max() == 0


def test_each_step_of_a_minimal_image_equals_enumeration_and_the_answer_stays():
    with seeded(0):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 22 * 22, 3))
    image, regions = IMAGES[0] - 0.2, segment(IMAGES[0], 8)
    found, answer = minimal_image(model, image, segments=regions), model(image[None]).argmax()

    def scores(gone):
        return model((image * ~torch.isin(regions, torch.tensor(gone)))[None]).softmax(1)[0].detach()

    for step in range(len(found.removed) + 1):
        gone = found.removed[:step]
        best = max(set(range(8)) - {*gone}, key=lambda region: scores([*gone, region])[answer])
        assert found.removed[step:][:1] == [best] or scores([*gone, best]).argmax() != answer or step == 7
    assert found.removed and model(found.image[None]).argmax() == answer
    assert found.probability == pytest.approx(float(scores(found.removed)[answer]))


def test_a_minimal_image_is_the_shape():
    found = minimal_image(Planted(), IMAGES[3])
    assert found.kept.equal(SHAPES[3]) or (found.kept & ~SHAPES[3]).sum() == 0 < found.kept.sum()


def test_pixels_fade_to_a_reference_for_each_colour():
    found = minimal_image(Planted(), IMAGES[3], reference=(colour := torch.tensor([0.1, 0.2, 0.3])))
    assert (colour == found.image[:, ~found.kept].T).all() and not found.kept.all()
    with pytest.raises(ThinnerError, match="one for each colour"):
        fgvis(Planted(), IMAGES, reference=torch.zeros(2))


def test_a_measured_field_lies_within_the_theoretical_one_plus_the_occluder():
    with seeded(0):
        model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 3, padding=1))
    field = empirical_rf(model, IMAGES, 1, top=4, occluder=3, stride=1)
    reach = ((field.drops > 1e-6).nonzero() - SIDE // 2).abs().max()
    assert 2 <= reach <= 2 + (3 - 1)
    assert field.images == model(IMAGES)[:, 1].amax((1, 2)).topk(4).indices.tolist()


def test_a_units_activations_locate_its_shape():
    field = empirical_rf(Planted(), IMAGES, 1, "units", top=3)
    assert sorted(field.images) == [1, 4, 7] and field.located.equal(SHAPES[field.images])


def test_probabilities_are_told_from_logits_in_any_dtype():
    logits = torch.randn(9, 1, 1, 5, generator=torch.Generator().manual_seed(0)).bfloat16()
    for model in nn.Flatten(), nn.Sequential(nn.Flatten(), nn.Softmax(1)):
        assert_close(
            log_probabilities(model, logits), logits.flatten(1).float().log_softmax(1), atol=0.02, rtol=0
        )


def test_maps_are_read_from_either_layout_and_from_tokens():
    maps, image = torch.arange(30.0).view(1, 5, 2, 3), torch.zeros(3, 16, 24)
    tokens = F.pad(maps.flatten(2).mT, (0, 0, 1, 0))
    assert all(as_maps(features, image).equal(maps) for features in (maps, maps.movedim(1, -1), tokens))
    assert as_maps(torch.zeros(1, 5, 1, 1), image) is None


def test_planted_units_score_one_and_a_dead_one_nothing(tmp_path):
    found = netdissect(Planted(), Concepts(write_concepts(tmp_path), to_tensor))
    assert [(unit, found.concepts[c], iou) for unit, c, iou in found.detectors] == [
        (0, "square", 1),
        (1, "disc", 1),
        (2, "bar", 1),
    ]
    assert found.iou.sum() == 3


def test_iou_is_a_ratio_of_sums_and_not_a_mean_of_ratios(tmp_path):
    write_concepts(tmp_path)
    Image.new("L", (SIDE, SIDE), 255).save(tmp_path / "masks" / "square" / "0.png")
    areas = SHAPES[[0, 3, 6]].sum((1, 2)).double()
    iou = netdissect(Planted(), Concepts(tmp_path, to_tensor)).iou[0].max()
    assert_close(iou, areas.sum() / (SIDE**2 + areas[1:].sum()))
    assert abs(iou - (areas[0] / SIDE**2 + 2) / 3) > 0.2


def test_the_level_is_the_top_share_over_all_the_images(tmp_path):
    with seeded(0):
        model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2))
    values = model(IMAGES).transpose(0, 1).flatten(1).sort(descending=True).values
    found = netdissect(model, Concepts(write_concepts(tmp_path), to_tensor), share=0.01)
    assert_close(found.levels, values[:, int(np.ceil(0.01 * values.shape[1])) - 1])


def test_masks_are_cropped_and_normalised_with_their_images(tmp_path):
    concepts = Concepts(write_concepts(tmp_path), lambda image: 3 - 5 * to_tensor(image.crop((2, 4, 20, 18))))
    assert concepts.masks(4)[concepts.names.index("disc")].equal(SHAPES[4, 4:18, 2:20])


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("masks/bar/2.png", 12, "is 12x12, but its image is 24x24"),
        ("masks/bar/22.png", SIDE, "has no image of its name. Closest: '2'"),
        ("images/2.bmp", SIDE, "have one name"),
        ("masks/bar/2.png", 0, "Cannot read the image"),
    ],
)
def test_masks_that_do_not_match_their_images_are_refused(name, size, message, tmp_path):
    file = write_concepts(tmp_path) / name
    Image.new("L", (size, size)).save(file) if size else file.write_text("no picture")
    with pytest.raises(ThinnerError, match=message):
        Concepts(tmp_path, to_tensor)


def _saved_as(form, mask):
    """An image, and how it is saved."""
    white, clear = 255 * mask.astype(np.uint8), np.zeros((SIDE, SIDE, 3), np.uint8)

    def indexed(values, palette):
        (image := Image.fromarray(values.astype(np.uint8))).putpalette(palette)
        return image

    return {
        "black on clear.png": Image.fromarray(np.dstack([clear, white])),
        "white on clear.png": Image.fromarray(np.dstack([~clear, white])),
        "opaque.png": Image.fromarray(white).convert("RGBA"),
        "white first.png": indexed(~mask, [255, 255, 255, 0, 0, 0]),
        "no black.png": indexed(mask, [68, 1, 84, 253, 231, 37]),
        "16 bits.png": Image.fromarray(mask.astype(np.uint16)),
        "lossy.JPG": Image.fromarray(white),
    }[form]


@pytest.mark.parametrize(
    "form",
    [
        "black on clear.png",
        "white on clear.png",
        "opaque.png",
        "white first.png",
        "no black.png",
        "16 bits.png",
        "lossy.JPG",
    ],
)
def test_masks_are_read_as_editors_save_them(form, tmp_path):
    (file := write_concepts(tmp_path, count=1) / "masks/square/0.png").unlink()
    _saved_as(form, drawn(0)[1]).save(file.with_suffix(form[-4:]))
    assert Concepts(tmp_path, to_tensor).masks(0)[0].equal(SHAPES[0])


def test_photos_are_turned_upright_and_hidden_folders_are_no_concepts(tmp_path):
    write_concepts(tmp_path, [".ipynb_checkpoints"], count=1)
    (exif := Image.Exif())[0x0112] = 6
    sideways = Image.fromarray(drawn(0)[0]).transpose(Image.Transpose.ROTATE_90)
    sideways.save(write_concepts(tmp_path, count=1) / "images/0.png", exif=exif)
    concepts = Concepts(tmp_path, to_tensor)
    assert concepts.names == ["square"] and concepts.image(0).equal(IMAGES[0])
