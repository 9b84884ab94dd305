from types import SimpleNamespace

import pytest

import thinner
from tests.compression.models import same_state
from tests.sources.tiny import cnn, write
from thinner.backends.saved import read_artifact
from thinner.sources.models import build
from thinner.sources.options import DataOptions
from thinner.sources.saved import has_artifact, open_saved, save_result


def test_an_int8_file_may_not_take_its_weights_from_another(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.ModelProto()
    weight = model.graph.node.add().attribute.add().t
    result = SimpleNamespace(model=cnn(), files=lambda: {"model.int8.onnx": model.SerializeToString()})
    thinner.save(result, tmp_path / "out")
    assert read_artifact(tmp_path / "out").content == model.SerializeToString()
    weight.external_data.add(key="location", value="../other")
    thinner.save(result, tmp_path / "out", overwrite=True)
    with pytest.raises(thinner.ThinnerError, match="refers to another file"):
        read_artifact(tmp_path / "out")


def test_an_int8_file_that_was_not_saved_with_the_result_does_not_stand_for_it(tmp_path):
    thinner.save(cnn(), tmp_path)
    write(tmp_path / "model.int8.onnx", b"mine")
    assert not has_artifact(str(tmp_path))


def test_a_hub_model_without_settings_opens_from_its_folder_alone(tmp_path):
    pytest.importorskip("torchvision")
    loaded = build("torchvision:squeezenet1_1", DataOptions(), {}, pretrained=False)
    loaded.model.features[0].bias.data.fill_(0.5)
    save_result(loaded.model, loaded, tmp_path)
    assert not loaded.config and same_state(open_saved(tmp_path, DataOptions()).model, loaded.model)
