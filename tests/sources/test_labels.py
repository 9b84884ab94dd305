from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from torch import nn

from tests.sources.tiny import labels_of, loaded_cnn, png, save_transformer, write, write_parquet
from thinner.core.errors import DataError
from thinner.sources.data import open_data
from thinner.sources.labels import match_labels
from thinner.sources.loaded import LoadedModel, Samples
from thinner.sources.models import open_model
from thinner.sources.options import DataOptions
from thinner.sources.tasks import metric_for


def matched(in_file, in_model):
    """The output for each class of a file that names its classes."""
    samples = Samples(len(in_file), None, range(len(in_file)), in_file)
    return match_labels(samples, LoadedModel(None, DataOptions(), classes=in_model), len(in_model), Path("a"))


def test_imagenets_classes_keep_their_indices_however_they_are_spelled():
    imagenet = pytest.importorskip("timm.data").ImageNetInfo()
    weights = pytest.importorskip("torchvision.models").ResNet18_Weights.DEFAULT
    long = list(imagenet.label_descriptions())
    repeating = [*long[:134], "crane", *long[135:517], "crane", *long[518:]]
    numbered = [*repeating[:517], "crane2", *repeating[518:]]
    lists = [long, repeating, numbered, weights.meta["categories"]]
    for in_model in lists:
        for in_file in [*lists, imagenet.label_names()]:
            assert matched(in_file, in_model) == list(range(1000))


def test_a_name_that_repeats_is_never_matched_to_another_place():
    assert matched(["crane", "cat", "crane"], ["crane bird", "cat", "crane"]) == [0, 1, 2]
    with pytest.raises(DataError, match="'crane', which names several classes"):
        matched(["crane", "crane", "cat"], ["cat", "crane bird", "crane"])
    with pytest.raises(DataError, match="none of the model's classes"):
        matched(["cat", "dog", "car"], ["cat", "dog", "bird"])


@pytest.mark.parametrize("seed", range(30))
def test_classes_are_found_in_any_order_and_spelling(seed):
    random = Random(seed)
    count = random.choice([2, 10, 100])
    order = list(range(count))
    for _ in range(random.choice([0, 1, count])):
        order.insert(max(0, (place := random.randrange(count)) - 3), order.pop(place))
    in_file = [random.choice(["Kind_{0}", "KIND {0}", "kind {0}, sort {0}"]).format(n) for n in order]
    in_model = [random.choice(["kind {0}", "type {0}, kind {0}"]).format(n) for n in range(count)]
    assert matched(in_file, in_model) == order


def test_a_list_that_has_shifted_is_not_taken_for_the_models():
    names = [f"kind {n}" for n in range(100)]
    with pytest.raises(DataError, match="'new'"):
        matched([*names[:96], "new", *names[96:99]], names)


def scorer(folder, outputs=1, problem=None, **options):
    loaded = open_model(save_transformer(folder, "classifier"), DataOptions(**options))
    loaded.model.classifier = nn.Linear(32, outputs)
    loaded.model.config.num_labels, loaded.model.config.problem_type = outputs, problem
    return loaded


@pytest.mark.parametrize(("problem", "metric"), [(None, "spearman"), ("regression", None)])
def test_a_table_gives_a_scorer_floats(tmp_path, problem, metric):
    pytest.importorskip("duckdb")
    loaded = scorer(tmp_path, problem=problem)
    file = write(tmp_path / "a.csv", "sentence1,sentence2,score\ngood,fine,4.5\nbad,film,-1\nbad,a,2e0\n")
    assert labels_of(file, loaded) == [[4.5], [-1], [2]]
    assert sorted(labels_of(file, loaded, "fitting")) == [[-1], [2], [4.5]]
    assert metric_for(loaded, open_data(file, loaded, "evaluation")) == metric
    assert labels_of(write(file, "text,label\ngood,-1.0\nbad,-1.0\n"), loaded) is None
    assert metric_for(loaded, open_data(file, loaded, "evaluation")) == (metric or "r2")
    with pytest.raises(DataError, match=r"Sample 2 .* '0,5'.*decimal point"):
        labels_of(write(file, "text;label\ngood;1\nbad;0,5\n"), loaded)


def test_several_columns_are_several_targets(tmp_path):
    pytest.importorskip("duckdb")
    loaded = scorer(tmp_path, 2, "regression", label_column="y,x")
    file = write(tmp_path / "a.csv", "text,x,y\ngood,1,2\nbad,3,4.5\n")
    assert labels_of(file, loaded) == [[2, 1], [4.5, 3]]
    loaded.options = DataOptions(label_column="x")
    assert labels_of(write(tmp_path / "a.jsonl", '{"text": "good", "x": [1, 2]}'), loaded) == [[1, 2]]
    with pytest.raises(DataError, match="returns 2 numbers"):
        labels_of(file, loaded)


def test_lists_in_parquet_are_targets_unless_they_mark_one_class(tmp_path):
    file = tmp_path / "a.parquet"
    assert labels_of(write_parquet(file, [png(0)], [[0.5, 2, 3]]), loaded_cnn()) == [[0.5, 2, 3]]
    assert labels_of(write_parquet(file, [png(0)], [[0, 0, 1]]), loaded_cnn()) == [2]


@pytest.mark.parametrize("dtype", [np.int16, np.float64])
@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_arrays_give_a_regressor_floats_in_the_shape_of_its_output(tmp_path, shape, dtype):
    y = np.arange(3 * max(shape, default=1), dtype=dtype).reshape(3, -1).squeeze() + 290
    np.savez(tmp_path / "a.npz", x=np.ones((3, 4)), y=y)
    model = nn.Linear(4, *shape) if shape else nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
    (batch,) = open_data(tmp_path / "a.npz", LoadedModel(model, DataOptions()), "evaluation")
    torch.testing.assert_close(batch.labels, torch.tensor(y).float().reshape(3, *shape))


def test_one_logit_is_ranked_and_not_trained_towards_its_labels(tmp_path):
    np.savez(file := tmp_path / "a.npz", x=np.ones((3, 4)), y=[0, 1, 1])
    loaded = LoadedModel(nn.Linear(4, 1), DataOptions())
    assert metric_for(loaded, open_data(file, loaded, "evaluation")) == "spearman"
    assert labels_of(file, loaded, "fitting") is None


def test_one_hot_arrays_are_classes(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 4)), y=np.eye(3)[[2, 0]])
    assert labels_of(tmp_path / "a.npz", LoadedModel(nn.Linear(4, 3), DataOptions())) == [2, 0]
