from random import Random

import numpy as np
import pytest
from torch import nn

from tests.sources.tiny import (
    batches,
    cnn,
    labels_of,
    loaded_cnn,
    png,
    save_transformer,
    write,
    write_parquet,
)
from thinner.core.errors import DataError
from thinner.sources.data import files_of, open_data
from thinner.sources.files import find_files
from thinner.sources.loaded import LoadedModel
from thinner.sources.models import open_model
from thinner.sources.options import DataOptions

pytest.importorskip("PIL")

NAMES = [
    "valid",
    "invalid",
    "test",
    "train",
    "dev",
    "test_tube",
    "images",
    "text",
    "labels",
    "cat",
    "__other__",
]


def fill(folder, names):
    """One image in each subfolder, whose grey is the subfolder's number."""
    for grey, name in enumerate(names):
        write(folder / name / "0.png", png(grey))
    return folder


def greys(folder, loaded, purpose):
    return [
        round(float(image[0, 0, 0]) * 255) for b in batches(folder, loaded, purpose) for image in b.args[0]
    ]


@pytest.mark.parametrize("seed", range(40))
def test_class_folders_are_read_whole_whatever_their_names(tmp_path, seed):
    random = Random(seed)
    names = random.sample(NAMES, random.randint(2, 4))
    loaded = LoadedModel(cnn(classes=len(names)), DataOptions(), classes=names)
    above, below = random.choice(["", "val/"]), random.choice(["", "/monday"])
    fill(tmp_path, [f"{above}{name}{below}" for name in names])
    assert sorted(greys(tmp_path, loaded, "fitting")) == list(range(len(names)))
    assert labels_of(tmp_path, loaded) == greys(tmp_path, loaded, "evaluation")


@pytest.mark.parametrize("names", ["valid invalid", "valid not_valid", "test_positive test_negative"])
def test_opposites_are_classes_also_where_the_model_names_none(tmp_path, names):
    assert sorted(greys(fill(tmp_path, names.split()), loaded_cnn(), "fitting")) == [0, 1]


@pytest.mark.parametrize("names", ["images text tables", "test control", "train test car", "train test_tube"])
def test_what_may_be_classes_or_not_is_refused(tmp_path, names):
    with pytest.raises(DataError, match=r"is ambiguous.*--classes"):
        batches(fill(tmp_path, names.split()), loaded_cnn(), "evaluation")


@pytest.mark.parametrize(
    "names",
    ["train test", "train_images test_images", "train/0 test/0 extra", "train/images test/images test/masks"],
)
def test_splits_stay_splits(tmp_path, names):
    fill(tmp_path, names.split())
    assert [greys(tmp_path, loaded_cnn(), purpose) for purpose in ("fitting", "evaluation")] == [[0], [1]]


def test_every_folder_that_names_no_split_is_read(tmp_path):
    fill(tmp_path, ["day", "night", "test"])
    assert sorted(greys(tmp_path, LoadedModel(nn.Identity(), DataOptions()), "fitting")) == [0, 1]


def test_a_link_to_a_folder_above_is_not_followed(tmp_path):
    for name in "ab":
        (fill(tmp_path, [name]) / name / "up").symlink_to(tmp_path)
    assert len(find_files(tmp_path, "fitting").paths) == 2


def test_the_labelled_split_is_scored(tmp_path):
    for name, labels in {"train": [0], "validation": [2, 1], "test": [-1, -1, -1]}.items():
        write_parquet(tmp_path / "tables" / f"{name}-0.parquet", [png(0)] * len(labels), labels)
    fill(tmp_path / "folders", ["test", "val/2"])
    x = np.zeros((2, 3, 8, 8))
    np.savez(tmp_path / "a.npz", x_test=x, x_val=x, y_val=[1, 0])
    found = [labels_of(tmp_path / name, loaded_cnn()) for name in ("tables", "folders", "a.npz")]
    assert found == [[2, 1], [2], [1, 0]]
    read = files_of(open_data(tmp_path / "tables", loaded_cnn(), "evaluation")).paths
    assert [file.name for file in read] == ["validation-0.parquet"]
    assert set(read) < find_files(tmp_path / "tables", "evaluation").candidates


def test_a_test_table_without_a_label_column_gives_way(tmp_path):
    pytest.importorskip("duckdb")
    write(tmp_path / "data" / "test.tsv", "index\tsentence\n0\tgood\n")
    write(tmp_path / "data" / "dev.tsv", "sentence\tlabel\nbad\t0\ngood\t1\n")
    loaded = open_model(save_transformer(tmp_path / "model", "classifier"), DataOptions())
    assert labels_of(tmp_path / "data", loaded) == [0, 1]


def test_a_table_may_name_its_images(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pytest.importorskip("duckdb")
    fill(tmp_path, ["a", "b"])
    cells = [{"bytes": None, "path": path} for path in ("b/0.png", str(tmp_path / "a" / "0.png"))]
    parquet.write_table(arrow.table({"image": cells, "label": [2, 0]}), tmp_path / "a.parquet")
    for file in (tmp_path / "a.parquet", write(tmp_path / "a.csv", "image,label\nb\\0.png,2\na/0.png,0\n")):
        assert greys(file, loaded_cnn(), "evaluation") == [1, 0] and labels_of(file, loaded_cnn()) == [2, 0]
    write(tmp_path / "a.csv", "image\na/0.png\nb/0.png\nc/0.png\n")
    with pytest.raises(DataError, match=r"no file .*0\.png, which line 4"):
        open_data(tmp_path / "a.csv", loaded_cnn(), "fitting")
