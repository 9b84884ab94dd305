import numpy as np
import pytest
import torch

from tests.sources.tiny import cnn, write

NET = """
from tests.sources.tiny import cnn

def narrow():
    model = cnn()
    return model[:3] + model[5:]

def constant(model, data):
    return 42.0
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with a model and data, which is not the working folder."""
    monkeypatch.chdir(tmp_path)
    folder = write(tmp_path / "project" / "net.py", NET).parent
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = cnn()
    random = np.random.default_rng(0)
    images = (random.normal(size=(64, 3, 1, 1)) + random.normal(size=(64, 3, 8, 8))).astype(np.float32)
    with torch.no_grad():  # so that the model predicts every class, and its predictions can be the labels
        model[-1].weight *= 10
        model[-1].bias -= model(torch.from_numpy(images)).mean(0)
        labels = model(torch.from_numpy(images)).argmax(1).numpy()
    torch.save(model.state_dict(), folder / "weights.pt")
    for name, rows in (("train", slice(32)), ("test", slice(32, None))):
        np.savez(folder / f"{name}.npz", x=images[rows], y=labels[rows])
    return folder.relative_to(tmp_path)


@pytest.fixture
def recipe(project):
    """Write a recipe whose steps are given as `verb; key = value; ...`."""

    def make(*steps, top=""):
        text = f'model = "net.py:cnn"\nweights = "weights.pt"\ndata = "train.npz"\nout = "out"\n{top}\n'
        for step in steps:
            verb, *lines = step.split("; ")
            text += "\n".join(["[[step]]", f'verb = "{verb}"', *lines, ""])
        return write(project / "recipe.toml", text)

    return make
