import numpy as np
import pytest
import torch
from torch import nn

from tests.sources.tiny import batches, labels_of, loaded_cnn
from thinner.core.errors import DataError
from thinner.sources.loaded import LoadedModel
from thinner.sources.options import DataOptions

X, Y = np.random.default_rng(0).random((4, 3, 8, 8)), np.array([0, 1, 2, 1])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.npz"


@pytest.mark.parametrize(
    "arrays", [{"x": X, "y": Y}, {"arr_0": X, "arr_1": Y[:, None]}, {"pixels": X, "Labels": Y * 1.0}]
)
def test_usual_names_in_the_models_dtype(file, arrays):
    np.savez(file, **arrays)
    (batch,) = batches(file, loaded_cnn())
    assert torch.equal(batch.args[0], torch.from_numpy(X).float())
    assert batch.labels.tolist() == Y.tolist()


def test_splits_in_one_file(file):
    np.savez(file, x_train=X[:3], y_train=Y[:3], x_test=X[3:], y_test=Y[3:])
    assert labels_of(file, loaded_cnn()) == [1]
    assert sorted(labels_of(file, loaded_cnn(), "fitting")) == [0, 1, 2]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_bytes_are_images(file, axes):
    pytest.importorskip("PIL")
    pixels = (X * 255).astype(np.uint8)
    np.savez(file, images=pixels.transpose(axes))
    (batch,) = batches(file, loaded_cnn(mean="0.5"))
    torch.testing.assert_close(batch.args[0], torch.from_numpy(pixels) / 255 - 0.5)


def test_arrays_named_after_arguments(file):
    np.savez(file, input1=X[:, 0, 0], input2=X[:, 1, 1], y=Y)
    (batch,) = batches(file, LoadedModel(nn.Bilinear(8, 8, 3), DataOptions()))
    assert set(batch.kwargs) == {"input1", "input2"}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}, {}])}, "cannot be read"),
        ({"x": X, "y": Y[:3]}, "differ in length"),
        ({"a": X, "b": X}, "--input-column"),
        ({"x": X[:, :2]}, "rejects its input"),
        ({"x": X[:0]}, "no samples"),
    ],
)
def test_what_cannot_be_used(file, arrays, message):
    np.savez(file, **arrays)
    with pytest.raises(DataError, match=message):
        batches(file, loaded_cnn())
