"""`explain`, its page and its command."""

import json
import re
from html import unescape

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import thinner
from tests.explanations.shapes import NAMES, Planted, batch, drawn, to_tensor, write_concepts
from thinner import ThinnerError
from thinner.cli import main
from thinner.core.digests import digest_weights

DATA = [batch(12)]
HOSTILE = "<img src=x onerror=\"a('&')\">"


def damaged():
    """It takes bars for discs."""
    model = Planted()
    model.head.weight.data[1:, 2] = torch.tensor([100.0, 0.0])
    return model


def test_the_page_shows_what_compression_changed():
    found = thinner.explain(
        Planted(), iter(DATA), compressed=damaged(), classes=NAMES, methods="fgvis", images=2, steps=2
    )
    change = found.change
    assert (change.flipped, change.lost, change.gained, change.before) == (4, 4, 0, 1)
    assert change.table.rows == [["bar", "4", "100.0%", "0.0%", "4", "disc"]]
    assert "4 of 12 images. The class that lost most is bar." in str(found)
    assert [picture.title for picture in change.examples[0].pictures] == [
        "Original: bar",
        "Its evidence",
        "Compressed: disc",
        "Its evidence",
    ]
    assert change.examples[0].title == "Image 11, labelled bar"  # the largest bar
    assert found.to_html().count("<img") == 2 * 4 + 2 * 3 and "base64" not in found.to_json()


def test_without_labels_the_originals_answers_stand_in():
    images = [x for x, _ in DATA]
    change = thinner.explain(Planted(), images, compressed=damaged(), methods=()).change
    assert (
        not change.labelled and change.after == pytest.approx(8 / 12) and change.classes[0].name == "class 2"
    )
    same = thinner.explain(Planted(), images, compressed=Planted(), methods=())
    assert "on 0 of 12" in same.to_html() and not same.change.examples


def without_gradients(model):
    model.units.register_forward_hook(lambda _, __, output: output.detach())
    return model


def test_what_cannot_run_is_left_out_unless_it_is_asked_for():
    options = {"images": 1, "units": 1, "steps": 2}
    found = thinner.explain(
        Planted(), DATA, compressed=without_gradients(damaged()), methods="fgvis", **options
    )
    assert [picture.title for picture in found.change.examples[0].pictures[1::2]] == ["Its minimal image"] * 2
    found = thinner.explain(without_gradients(Planted()), DATA, **options)
    assert [picture.title for picture in found.examples[0].pictures[1:]] == ["Minimal image"] and found.fields
    found = thinner.explain(nn.Sequential(nn.Flatten(), nn.Linear(3 * 24 * 24, 3)), DATA, **options)
    assert len(found.examples[0].pictures) == 4 and not found.fields


def test_names_stay_text_and_nothing_is_touched(tmp_path):
    model, other, before, state = Planted(), damaged(), digest_weights(Planted()), torch.get_rng_state()
    folder = write_concepts(tmp_path / "concepts", [HOSTILE, "disc", "bar"])
    for file in list(folder.rglob("3.png")):
        file.rename(file.with_name(f"{HOSTILE}.png"))
    options = {"concepts": folder, "transform": to_tensor, "images": 1, "units": np.arange(1), "steps": 2}
    found = thinner.explain(model, DATA, compressed=other, classes=[*"ab", HOSTILE], target="b", **options)
    assert model.training and digest_weights(model) == before and torch.equal(state, torch.get_rng_state())
    assert found.examples[0].pictures[0].title == "b" and found.matches.detectors[0].concept == HOSTILE
    found.save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert f"{HOSTILE}.png" in unescape(page) and HOSTILE not in page + found._repr_html_()
    assert all(source.startswith('"data:image/') for source in re.findall(r"<img src=(\S+)", page))
    with pytest.raises(ThinnerError, match="already exists"):
        found.save(tmp_path / "page.html")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"target": 3}, "class 3 is out of range: the model has 0 to 2"),
        ({"target": -1}, "class -1 is out of range"),
        ({"target": "sqare", "classes": NAMES}, "Closest: 'square'"),
        ({"classes": ["a"]}, "names 1 classes"),
        ({"units": [4]}, "unit 4 is out of range"),
        ({"layer": "head"}, "'head' is no module that returns a map"),
        ({"methods": ["fgviz"]}, "Closest: 'fgvis'"),
        ({"model": without_gradients(Planted()), "methods": ["fgvis"]}, "fgvis needs gradients"),
        ({"titles": ["one"]}, "names 1 images, but the data has 12"),
        ({"concepts": "."}, "the transform= for its images"),
        ({"concepts": "nowhere", "transform": to_tensor}, "has no images"),
        ({"data": [(DATA[0][0], DATA[0][1] + 1)]}, "label 3 is out of range"),
        ({"data": [torch.zeros(2, 3)]}, "Explanations are pictures"),
        ({"model": nn.Conv2d(3, 2, 1)}, "Only a classifier"),
        ({"compressed": nn.Sequential(Planted(), nn.Linear(3, 2))}, "have 3 and 2 classes"),
    ],
)
def test_bad_input_is_refused_before_any_picture(given, message, monkeypatch):
    monkeypatch.setattr("thinner.explanations.explain.Galleries", None)
    with pytest.raises(ThinnerError, match=message):
        thinner.explain(**{"model": Planted(), "data": DATA} | given)


def test_the_command_compares_a_model_with_its_saved_result(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("from tests.explanations.shapes import Planted\n")
    np.savez("test.npz", x=DATA[0][0].numpy(), y=DATA[0][1].numpy())
    thinner.save(damaged(), "small")
    write_concepts(tmp_path / "concepts")
    line = (
        "explain net.py:Planted --data test.npz --compressed small --concepts concepts --images 1 --steps 2"
    )
    answers = []
    for status in (0, 1):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), "--classes", ",".join(NAMES), "--unit", "1", "--json"])
        answers.append(json.loads(capsys.readouterr().out))
        assert stop.value.code == status, answers
    assert answers[0]["change"]["classes"][0]["name"] == "bar" and "--overwrite" in answers[1]["error"]
    assert [match["iou"] for match in answers[0]["matches"]["detectors"]] == [1, 1, 1]
    assert "Unit 1" in (tmp_path / "explanation.html").read_text(encoding="utf-8")


def test_the_command_calls_images_by_their_files_also_in_a_draw(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("from tests.explanations.shapes import Planted\n")
    for index in range(9):
        (folder := tmp_path / "test" / NAMES[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(drawn(index)[0]).save(folder / f"{index} {HOSTILE}\udce9.png")  # and a Latin-1 byte
    line = "explain net.py:Planted --data test --limit 3 --method minimal-image --json --classes"
    with pytest.raises(SystemExit):
        main([*line.split(), ",".join(NAMES)])
    for strip in json.loads(capsys.readouterr().out)["examples"]:
        assert (
            strip["title"].startswith(f"test/{strip['pictures'][0]['title']}/") and HOSTILE in strip["title"]
        )
    assert HOSTILE not in (tmp_path / "explanation.html").read_text(encoding="utf-8")
