import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thinner
from tests.compression.generation.models import gpt2, t5, whisper
from tests.compression.models import digits, noise, trained, transformer, unlabelled

torchmetrics = pytest.importorskip("torchmetrics")


class Returns(nn.Module):
    def __init__(self, function, **config):
        super().__init__()
        self.function, self.config = function, SimpleNamespace(**config)

    def forward(self, x, pixel_mask=None, attention_mask=None):
        return self.function(x)


def objects(boxes, labels, scores=None):
    found = {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}
    return found | ({"scores": torch.tensor(scores)} if scores else {})


def test_map_of_lists_of_dicts():
    # Class 1 is found exactly. Class 2 has an IoU of 0.72, which passes five thresholds of ten.
    found = objects([[0, 0, 10, 10], [20, 20, 30, 27.2], [5, 5, 9, 9]], [1, 2, 1], [0.9, 0.8, 0.1])
    model = Returns(lambda images: [found for _ in images])
    images, truth = [torch.rand(3, 40, 40), torch.rand(3, 30, 50)], [[0, 0, 10, 10], [20, 20, 30, 30]]
    score = thinner.evaluate(model, [(images, [objects(truth, [1, 2])] * 2)])
    assert (score.name, score.samples, score.higher_is_better) == ("map", 2, True)
    assert score.value == pytest.approx(75)
    same = thinner.evaluate(model, [thinner.Batch((images,))], "map", original=model)
    assert (same.name, same.value) == ("map agreement", pytest.approx(100))
    with pytest.raises(thinner.ThinnerError, match="no objects to find"):
        strict = thinner.MeanAveragePrecision(confidence=0.95)
        thinner.evaluate(model, [thinner.Batch((images,))], strict, original=model)


@pytest.mark.parametrize("classes", [2, 3], ids=["softmax", "sigmoid"])
def test_map_of_queries_takes_boxes_as_shares_of_the_unpadded_image(classes):
    logits = torch.tensor([[[-9.0, 9, -9], [-9, -9, 9 if classes == 2 else -9]]])
    boxes = torch.tensor([[[0.25, 0.5, 0.5, 0.2], [0.5, 0.5, 0.1, 0.1]]])
    model = Returns(lambda x: {"logits": logits, "pred_boxes": boxes}, num_labels=classes)
    inputs = {"x": torch.rand(1, 3, 64, 64), "pixel_mask": F.pad(torch.ones(1, 20, 40), (0, 24, 0, 44))}
    for label in (objects([[0, 8, 20, 12]], [1]), {"boxes": boxes[0, :1], "class_labels": torch.tensor([1])}):
        assert thinner.evaluate(model, [(inputs, [label])], "map").value == pytest.approx(100)
    assert thinner.evaluate(model, [(inputs, [objects([[0, 26, 32, 38]], [1])])], "map").value == 0


def test_miou_is_the_librarys_on_scores_scaled_to_the_mask():
    model = Returns(lambda x: {"out": F.avg_pool2d(x, 2), "aux": x})
    images = noise(3, 4, 8, 8)
    masks = [x.argmax(1).index_fill(1, torch.tensor([0]), 255) for x in images]
    scaled = F.interpolate(F.avg_pool2d(torch.cat(images), 2), (8, 8), mode="bilinear")
    expected = torchmetrics.functional.jaccard_index(
        scaled, torch.cat(masks), "multiclass", num_classes=4, ignore_index=255
    )
    score = thinner.evaluate(model, list(zip(images, masks, strict=True)), "miou")
    assert score.value == pytest.approx(100 * float(expected)) and score.standard_error > 0
    assert thinner.evaluate(model, images, "miou", original=model).value == 100
    assert thinner.evaluate(nn.Identity(), [(x[:, :1], x[:, :1] > 0) for x in images], "miou").value == 100
    with pytest.raises(thinner.ThinnerError, match="Label 7 is not one"):
        thinner.evaluate(model, [(images[0], masks[0] * 0 + 7)], "miou")


@pytest.mark.parametrize(("black", "white"), [(0, 1), (-1, 1), (0, 255)])
def test_psnr_on_any_usual_scale(black, white):
    images = torch.linspace(black, white, 96).view(2, 3, 4, 4)
    model = Returns(lambda x: x + (white - black) / 100)
    score = thinner.evaluate(model, [(images, images)])
    assert (score.name, score.value) == ("psnr", pytest.approx(40, abs=1e-3))
    stated = thinner.PeakSignalNoiseRatio(data_range=2 * (white - black))
    assert thinner.evaluate(model, [images], stated, original=nn.Identity()).value == pytest.approx(
        40 + 20 * math.log10(2), abs=1e-3
    )
    assert thinner.evaluate(model, [images], "psnr", original=model).value == 100


def test_cosine_pools_the_real_positions():
    sequences, mask = torch.tensor([[[2.0, 0], [0, 2], [9, -9]]]), torch.tensor([[1, 1, 0]])
    data = [({"x": sequences, "attention_mask": mask}, torch.tensor([[3.0, 0]]))]
    assert thinner.evaluate(Returns(lambda x: x), data, "cosine").value == pytest.approx(0.5**0.5)


class Letters:
    def decode(self, tokens, **options):
        return "".join("_ abehlot"[token] for token in tokens)


def test_wer_of_ctc_logits_keeps_double_letters_and_drops_padding():
    frames = torch.tensor([["_ abehlot".index(c) for c in row] for row in ("hhel_llo bb", "a_ baat_ hh")])
    mask = torch.ones(2, 110).index_fill(1, torch.arange(80, 110), 0)
    data = [({"x": F.one_hot(frames).float(), "attention_mask": mask}, ["Hello!", "a, bet too"])]
    score = thinner.evaluate(Returns(lambda x: x), data, thinner.WordErrorRate(Letters()))
    assert (score.name, score.value, score.higher_is_better) == ("wer", 50, False)
    with pytest.raises(thinner.ThinnerError, match=r"WordErrorRate\(tokenizer\)"):
        thinner.evaluate(Returns(lambda x: x), data)


@pytest.mark.parametrize("make", [whisper, t5])
def test_wer_of_generated_tokens(make):
    model, data = make()
    model.generation_config.suppress_tokens = [1]  # untrained, it would repeat its first token
    metric, batch = thinner.WordErrorRate(tokens=4), {key: t[:4] for key, t in data[0].items()}
    said = model.generate(**batch, max_new_tokens=4)[:, -4:]
    said[0, 0] += 1
    score = thinner.evaluate(model, [batch | {"labels": said}], metric)
    assert (score.name, score.value) == ("token error rate", 100 / 16)
    assert thinner.evaluate(model, [batch], metric, original=model).value == 0


def test_a_prompt_is_no_part_of_the_answer():
    model, _ = gpt2()
    prompt = torch.tensor([[5, 6, 7]])
    said = model.generate(prompt, max_new_tokens=3)[:, 3:]
    assert (
        thinner.evaluate(model, [({"input_ids": prompt}, said)], thinner.WordErrorRate(tokens=3)).value == 0
    )


def test_a_real_ctc_model_agrees_with_itself():
    sizes = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,), "num_conv_pos_embeddings": 4}
    model = transformer("Wav2Vec2ForCTC", **sizes, intermediate_size=8, num_conv_pos_embedding_groups=2)
    score = thinner.evaluate(model, noise(2, 200), "wer", original=model)
    assert (score.name, score.value, score.samples) == ("token error rate agreement", 0, 8)


def test_max_drop_without_labels_is_agreement_in_the_report():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3, 3, padding=1))
    held = noise(4, 3, 8, 8, seed=2)
    result = thinner.compress(model, noise(8, 3, 8, 8), max_drop=30, eval_data=held, metric="miou")
    scores = result.report.metric
    assert scores.before.value == 100 and 70 <= scores.after.value < 100
    assert scores.after == thinner.evaluate(result.model, held, "miou", original=model)
    assert "miou agreement" in result.report.to_html() and "miou agreement" in str(result.report)


def test_top1_agreement_and_labels_come_first():
    model, other = trained(), trained()
    other.head.bias.data[0] += 5
    x = torch.cat(unlabelled(2))
    score = thinner.evaluate(other, unlabelled(2), "top-1", original=model)
    assert score.name == "top-1 agreement" and score.value < 100
    assert score.value == pytest.approx(
        100 * float((model(x).argmax(1) == other(x).argmax(1)).float().mean())
    )
    assert thinner.evaluate(other, digits()[1], "top-1", original=model).name == "top-1"


@pytest.mark.parametrize("metric", ["cosine", "map", "miou", "psnr", "wer"])
def test_a_metric_that_does_not_suit_says_so(metric):
    with pytest.raises(thinner.ThinnerError, match="no labels"):
        thinner.evaluate(trained(), unlabelled(1), metric)
    with pytest.raises(thinner.ThinnerError, match=r"needs|unclear"):
        thinner.evaluate(trained(), digits()[1], metric)


def test_map_follows_the_processor_which_scales_boxes_to_the_padded_canvas():
    processor = pytest.importorskip("transformers").DetrImageProcessor(do_resize=False)
    images, corner = [torch.rand(3, 40, 80), torch.rand(3, 100, 40)], {"category_id": 1, "area": 1}
    notes = [
        {"image_id": 0, "annotations": [corner | {"bbox": [0, 0, x.shape[2] / 2, x.shape[1] / 2]}]}
        for x in images
    ]
    batch = processor(images, annotations=notes, return_tensors="pt")
    found = {"logits": torch.tensor([[-9.0, 9, -9]]), "pred_boxes": torch.tensor([[0.25, 0.25, 0.5, 0.5]])}
    model = Returns(lambda x: {name: t.expand(len(x), -1, -1) for name, t in found.items()})
    inputs = {"x": batch["pixel_values"], "pixel_mask": batch["pixel_mask"]}
    assert thinner.evaluate(model, [(inputs, batch["labels"])], "map").value == pytest.approx(100)


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_r2_and_spearman_are_the_librarys_over_all_batches(shape):
    from scipy.stats import spearmanr
    from sklearn.metrics import r2_score

    xs, errors = (noise(10, *shape, seed=seed) for seed in (1, 2))
    data = [(x, (x + error / 2).round().squeeze(-1)) for x, error in zip(xs, errors, strict=True)]
    got, want = (torch.cat(side).reshape(40, -1) for side in zip(*data, strict=True))
    model, score = Returns(lambda x: x), thinner.evaluate(Returns(lambda x: x), data)
    assert score.name == "r2" and score.value == pytest.approx(r2_score(want, got), abs=1e-6)
    ranked = [spearmanr(a, b)[0] for a, b in zip(got.T, want.T, strict=True)]
    assert thinner.evaluate(model, data, "spearman").value == pytest.approx(sum(ranked) / len(ranked))
