import pytest
import torch
from torch import nn

from tests.sources.tiny import batches, denoiser, save_detector, write_photos
from thinner.sources.data import open_data
from thinner.sources.example import example_from
from thinner.sources.loaded import LoadedModel
from thinner.sources.models import open_model
from thinner.sources.options import DataOptions
from thinner.sources.tasks import metric_for


def shapes(found):
    return [[tuple(tensor.shape) for tensor in batch.tensors] for batch in found]


def test_images_of_several_sizes_go_one_at_a_time_and_subfolders_are_no_classes(tmp_path):
    write_photos(tmp_path, [(8, 12), (8, 12)])
    assert shapes(batches(tmp_path, LoadedModel(denoiser(), DataOptions()))) == [[(2, 3, 8, 12)]]
    write_photos(tmp_path / "more", [(10, 6)])
    found = batches(tmp_path, LoadedModel(denoiser(), DataOptions()), "evaluation")
    assert shapes(found) == [[(1, 3, 8, 12)], [(1, 3, 8, 12)], [(1, 3, 10, 6)]] and found[0].labels is None


@pytest.mark.parametrize("layout", ["images/val masks/val images/train", "val/images val/masks train/images"])
def test_masks_are_not_taken_for_images(tmp_path, layout):
    for width, folder in enumerate(layout.split(), 4):
        write_photos(tmp_path / folder, [(4, width)])
    loaded = LoadedModel(nn.Conv2d(3, 5, 1), DataOptions())
    data = open_data(tmp_path, loaded, "evaluation")
    assert shapes(data) == [[(1, 3, 4, 4)]] and metric_for(loaded, data) == "miou"


def test_a_detector_that_returns_lists_is_given_lists(tmp_path):
    class Detector(nn.Module):
        def forward(self, images):
            return [{"boxes": torch.ones(0, 4)} for _ in images]

    loaded = LoadedModel(Detector(), DataOptions(batch_size=2))
    data = open_data(write_photos(tmp_path, [(8, 12), (10, 6)]), loaded, "evaluation")
    assert shapes(data) == [[(3, 8, 12), (3, 10, 6)]] and metric_for(loaded, data) == "map"


def test_a_detectors_batch_is_its_processors(tmp_path):
    loaded = open_model(save_detector(tmp_path / "model"), DataOptions(batch_size=2))
    folder = write_photos(tmp_path / "photos", [(20, 30), (40, 20)])
    (batch,) = batches(folder, loaded)
    opened = [pytest.importorskip("PIL.Image").open(file) for file in sorted(folder.iterdir())]
    theirs = loaded.processor(opened, return_tensors="pt")
    torch.testing.assert_close(batch.tensors, [theirs["pixel_values"], theirs["pixel_mask"]])
    smaller = open_model(loaded.spec, DataOptions(size=(8,)))
    data = open_data(folder, smaller, "inspection")
    assert shapes(data) == [[(1, 3, 8, 12), (1, 8, 12)], [(1, 3, 16, 8), (1, 16, 8)]]
    assert shapes([example_from(data, smaller, (2, 3, 6, 7))]) == [[(2, 3, 6, 7), (2, 6, 7)]]
