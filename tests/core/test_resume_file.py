import pytest

from thinner.core.errors import OutputExistsError, ThinnerError
from thinner.core.resume_file import ResumeFile, check_same_run


def test_what_is_written_is_read_back_until_it_is_removed(tmp_path):
    file = ResumeFile(tmp_path / "new" / "run.json", "a record")
    assert file.read_json(list[int]) is None
    file.write(b"[1]")
    file.write(lambda path: path.write_text("[1, 2]"))
    assert file.read_json(list[int]) == [1, 2]
    file.remove()
    assert not list(file.path.parent.iterdir())


def test_another_file_and_an_unwritable_place_are_refused(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("notes")
    with pytest.raises(OutputExistsError, match="is not a record"):
        ResumeFile(path, "a record").read_json(list[int])
    with pytest.raises(ThinnerError, match="Cannot write"):
        ResumeFile(path / "run.json", "a record").read_json(list[int])
    assert path.read_text() == "notes"


def test_every_difference_is_named_and_short_values_are_quoted():
    saved = {"steps": 2, "seed": 0, "data": "a" * 16}
    check_same_run("run", saved, saved)
    with pytest.raises(
        OutputExistsError, match=r"differs in: steps, data\. Its steps was 2 and is now 3\. Rep"
    ):
        check_same_run("run", saved, {"steps": 3, "seed": 0, "data": "b" * 16})
