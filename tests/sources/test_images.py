import json

import numpy as np
import pytest
import torch

from tests.sources.tiny import batches, labels_of, loaded_cnn, png, write, write_parquet
from thinner.core.errors import DataError
from thinner.sources import parquet
from thinner.sources.data import open_data

Image = pytest.importorskip("PIL.Image")


def greys(found):
    return [round(float(image[0, 0, 0]) * 255) for batch in found for image in batch.args[0]]


def test_pixels_are_scaled_and_normalised(tmp_path):
    write(tmp_path / "a.png", png([255, 51, 0], size=12))
    (batch,) = batches(tmp_path, loaded_cnn(mean="0.5,0.1,0", std="0.25", size="4x6"))
    assert batch.args[0].shape == (1, 3, 4, 6)
    assert batch.args[0][0, :, 0, 0].tolist() == pytest.approx([2, 0.4, 0])
    assert labels_of(tmp_path, loaded_cnn()) is None


@pytest.mark.parametrize("channels", [1, 3])
def test_every_colour_mode_among_stray_files(tmp_path, channels):
    grey = Image.new("L", (8, 8), 102)
    (tmp_path / "0").mkdir()
    for mode, name in {"L": "a.PNG", "RGBA": "b.png", "CMYK": "c.JPG", "P": "d.gif", "RGB": "e.JPEG"}.items():
        grey.convert(mode).save(tmp_path / "0" / name)
    Image.fromarray(np.full((8, 8), 102 * 257, np.uint16)).save(tmp_path / "0" / "deep.png")
    for stray in ("0/Thumbs.db", "0/._a.png", "__MACOSX/0/a.png", "notes.txt", "labels.csv", "preview.png"):
        write(tmp_path / stray, "not an image")
    assert greys(batches(tmp_path, loaded_cnn(channels=channels))) == [102] * 6


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (12, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert batches(tmp_path, loaded_cnn())[0].args[0].shape == (1, 3, 12, 4)


def test_a_broken_image_and_mixed_sizes_are_explained(tmp_path):
    write(tmp_path / "a.png", png(0))
    write(tmp_path / "b.png", png(0, size=9))
    with pytest.raises(DataError, match="--size"):
        batches(tmp_path, loaded_cnn())
    write(tmp_path / "b.png", png(0)[:45])
    with pytest.raises(DataError, match=r"b\.png"):
        batches(tmp_path, loaded_cnn())


def test_folders_are_matched_by_name_not_by_order(tmp_path):
    for name in ("Sea_lion", "train"):
        write(tmp_path / name / "a.png", png(0))
    assert labels_of(tmp_path, loaded_cnn(["train, railway", "cat", "sea lion"])) == [2, 0]
    assert labels_of(tmp_path, loaded_cnn(classes="cat,train,sea lion")) == [2, 1]


def test_unmatched_folders_stop_evaluation_but_not_fitting(tmp_path):
    for name in ("ant", "bee", "cat"):
        write(tmp_path / name / "a.png", png(0))
    with pytest.raises(DataError, match="--classes ant,bee,cat"):
        labels_of(tmp_path, loaded_cnn())
    with pytest.raises(DataError, match="Closest: 'cats'"):
        labels_of(tmp_path, loaded_cnn(["ant", "bee", "cats"]))
    with pytest.raises(DataError, match="3 outputs"):
        labels_of(tmp_path, loaded_cnn(classes="ant,bee"))
    assert labels_of(tmp_path, loaded_cnn(), "fitting") is None


def test_each_use_takes_its_own_split(tmp_path):
    for grey, name in enumerate(["train-00000", "train-00001", "validation", "test"]):
        write_parquet(tmp_path / "tables" / f"{name}.parquet", [png(grey)], [0])
        write(tmp_path / "folders" / name.split("-")[0] / "0" / f"{name}.png", png(grey))
    for folder in tmp_path.iterdir():
        assert sorted(greys(batches(folder, loaded_cnn(), "fitting"))) == [0, 1]
        assert greys(batches(folder, loaded_cnn(), "evaluation")) == [3]


def test_classes_that_sound_like_splits_stay_classes(tmp_path):
    for grey, name in enumerate(["cat", "test_tube", "train"]):
        write(tmp_path / name / "a.png", png(grey))
    assert sorted(greys(batches(tmp_path, loaded_cnn(), "fitting"))) == [0, 1, 2]


def test_test_data_is_fitted_to_only_when_named(tmp_path):
    file = write_parquet(tmp_path / "test.parquet", [png(7)], [0])
    with pytest.raises(DataError, match="only test data"):
        batches(tmp_path, loaded_cnn(), "fitting")
    assert greys(batches(file, loaded_cnn(), "fitting")) == [7]


def test_shuffling_is_seeded_and_keeps_labels_with_their_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "CACHE_BYTES", 1)
    file = write_parquet(tmp_path / "a.parquet", map(png, range(30)), [i % 3 for i in range(30)])
    loaded, state = loaded_cnn(batch_size=8), torch.get_rng_state()
    loader = open_data(file, loaded, "fitting")
    first, second = list(loader), list(loader)
    assert sorted(greys(first)) == list(range(30)) != greys(first) != greys(second)
    assert greys(first) == greys(batches(file, loaded, "fitting"))
    assert torch.cat([batch.labels for batch in first]).tolist() == [grey % 3 for grey in greys(first)]
    assert torch.equal(state, torch.get_rng_state())


def test_a_limit_draws_from_all_of_a_sorted_file(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", [png(0)] * 60, [i // 20 for i in range(60)])
    labels = labels_of(file, loaded_cnn(limit=12))
    assert len(labels) == 12 and set(labels) == {0, 1, 2}
    assert labels == labels_of(file, loaded_cnn(limit=12))


def test_rows_are_decoded_only_when_drawn(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", [png(0)] * 5 + [b"broken"], [0] * 6)
    loader = open_data(file, loaded_cnn(), "evaluation")
    with pytest.raises(DataError, match=r"row 6 of .*a\.parquet"):
        list(loader)


def test_class_names_in_the_metadata_are_honoured(tmp_path):
    described = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["a", "b", "c"]}}}})}
    file = write_parquet(tmp_path / "a.parquet", [png(0)] * 3, [0, 1, 2], described)
    assert labels_of(file, loaded_cnn()) == [0, 1, 2]
    assert labels_of(file, loaded_cnn(["c", "a", "b"])) == [1, 2, 0]
    with pytest.raises(DataError, match="none of the model's classes"):
        labels_of(file, loaded_cnn(["x", "y", "z"]))


@pytest.mark.parametrize(
    ("labels", "message"),
    [([1, 3], "0 to 2"), ([1, None], "Sample 2 .* no label"), ([0.5, 1.0], "label 0.5")],
)
def test_labels_that_are_no_class(tmp_path, labels, message):
    with pytest.raises(DataError, match=message):
        labels_of(write_parquet(tmp_path / "a.parquet", [png(0)] * 2, labels), loaded_cnn())


def test_labels_counted_from_one_can_be_stated(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", [png(0)] * 2, [1, 3])
    assert labels_of(file, loaded_cnn(classes="1,2,3")) == [0, 2]


def test_paths_that_hold_no_data(tmp_path):
    cases = {
        "no file": tmp_path / "gone",
        "no known kind": write(tmp_path / "a.xlsx", ""),
        "no data": tmp_path,
    }
    for message, path in cases.items():
        with pytest.raises(DataError, match=message):
            batches(path, loaded_cnn())
    with pytest.raises(DataError, match="as Parquet"):
        batches(write(tmp_path / "a.parquet", "PAR1"), loaded_cnn())


def test_a_name_like_a_stray_files_and_a_decomposed_accent(tmp_path):
    write(tmp_path / "cafe\u0301" / "license_plate.png", png(0))
    write(tmp_path / "LICENSE.txt", "")
    assert labels_of(tmp_path, loaded_cnn(("a", "caf\u00e9", "b"))) == [1]
