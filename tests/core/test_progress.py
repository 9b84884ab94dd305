from types import SimpleNamespace

from rich.console import Console

from thinner.core import progress
from thinner.core.printable import PrintedTable
from thinner.core.progress import expect, show_progress, stage, track


def test_without_a_terminal_each_stage_gets_a_line_and_a_long_one_more(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with show_progress():
        expect(200)
        for _ in range(3):
            with stage("Exporting"):
                now[0] += 1
        for _ in track(range(40), "Calibrating"):
            now[0] += 4
    printed = capsys.readouterr()
    lines = printed.err.splitlines()
    assert lines[:2] == ["[0:00] Exporting, about 3 min left", "[0:03] Calibrating, about 3 min left"]
    assert lines[-1] == "[2:39] Calibrating, 98%, about 40 s left" and len(lines) == 15 and not printed.out


def test_a_library_call_is_silent(capsys):
    expect(10)
    with stage("Exporting"):
        assert list(track(range(3), "Adding")) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


def test_a_narrow_table_breaks_names_between_their_words():
    name, console = "encoder.layer.10.attention.self.query_projection", Console(width=30)
    with console.capture() as capture:
        console.print(PrintedTable(["name", ">width"], [[name, 64]]))
    pieces = [line.split()[0] for line in capture.get().splitlines()[3:] if line.strip()]
    assert "".join(pieces) == name and len(pieces) > 2 and all(p[-1] in "._" for p in pieces[:-1])
