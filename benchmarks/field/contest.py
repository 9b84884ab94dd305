"""Making, scoring and timing the files of one model."""

import json
import sys
import time
from functools import cached_property
from itertools import groupby
from pathlib import Path

import torch

from benchmarks import serving
from benchmarks.field import ours
from benchmarks.field.models import MixedEmbedding, entry_of, first
from benchmarks.field.rivals import RIVALS, Rivals
from benchmarks.field.standings import FLOAT32, OURS
from benchmarks.results import Results, Row
from benchmarks.tasks import Labelled, Text


class Contest:
    """One model, with a row for each of its files in each precision."""

    def __init__(self, name: str, data: Path, files: Path, results: Results, samples: int | None) -> None:
        self.name, self.entry, self.results = name, entry_of(name), results
        self.task, self.folder = self.entry.load(data), files / name.replace(":", "-")
        self.rivals = Rivals(self.task, self.folder, self.entry.nncf_samples)
        self.cap = min(filter(None, (samples, self.entry.test_samples)), default=None)

    def enter(self, tools: list[str], again: bool = False) -> None:
        """Make and score what the results lack of some tools. With `again`, thinner's are made afresh."""
        self._enter_rivals([tool for tool in tools if tool in RIVALS])
        entered = [tool for tool in tools if tool in self.entry.goals]
        missing = [tool for tool in entered if again or not self._with_files(tool=tool)]
        for _, alike in groupby(missing, lambda tool: (OURS[tool], self.entry.goals[tool].target > 1)):
            self._enter_ours(list(alike))
        for tool in entered:
            self._score(tool)

    def time(self) -> None:
        """Time all the files in turn."""
        if not (rows := self._with_files()):
            return
        example = self.rivals.example
        original = serving.Session(self.rivals.file("original")).work(example)
        others = [row for row in rows if row["tool"] != "original"]
        works = [self._opened(row, fixed=True).work(example) for row in others]
        for row, speed in zip(others, serving.speedups(original, works), strict=True):
            self.results.add(**row | {"speed": speed})

    def _enter_rivals(self, tools: list[str]) -> None:
        for tool in tools:
            print(f"{time.strftime('%X')} {self.name}: {tool}", file=sys.stderr)
            torch.manual_seed(0)
            self._enter_rival(tool)
            self._score(tool)

    def _enter_rival(self, tool: str) -> None:
        runtime, precisions = RIVALS[tool]
        if file := self.rivals.file(tool):
            for precision in precisions:
                keys = {"task": self.name, "tool": tool, "precision": precision}
                if not self.results.find(**keys):
                    unit = {"speed": 1.0} if tool == "original" else {}
                    self.results.add(**keys, runtime=runtime, **_described(file), **unit)

    def _enter_ours(self, tools: list[str]) -> None:
        """The tools differ only in their speed, so they share one call and its calibration."""
        self._enter_rivals(list(RIVALS))
        untimed = any("speed" not in row for row in self._with_files() if row["tool"] in RIVALS)
        if untimed and OURS[tools[0]].runtime:
            self.time()
        print(f"{time.strftime('%X')} {self.name}: {', '.join(tools)}", file=sys.stderr)
        request, rows = OURS[tools[0]], self.results.find(task=self.name)
        budget = ours.budget_for({tool: self.entry.goals[tool] for tool in tools}, rows)
        files = [self.folder / f"{tool}.onnx" for tool in tools]
        made = ours.make(request, self.task, self.rivals.example, budget, files)
        for tool, file, row in zip(tools, files, made, strict=True):
            self.results.remove(task=self.name, tool=tool)
            described = {} if "error" in row else _described(file)
            self.results.add(task=self.name, tool=tool, **row, **described)

    def _with_files(self, **fields: str) -> list[Row]:
        rows = self.results.find(task=self.name, **fields)
        return [row for row in rows if "file" in row and (self.folder / row["file"]).exists()]

    def _opened(self, row: Row, fixed: bool) -> serving.Served:
        file = self.folder / row["file"]
        if row["runtime"] == "onnxruntime":
            return serving.Session(file)
        return serving.OpenVinoSession(file, row["precision"], self.rivals.example if fixed else None)

    def _score(self, tool: str) -> None:
        for row in self._with_files(tool=tool):
            if row.get("samples", 0) < self._samples:
                self.results.add(**row | self._scored(row))

    def _scored(self, row: Row) -> Row:
        """The float32 original scores the same in both runtimes, so it is run in one at most."""
        task, is_original = self.task, row["tool"] in FLOAT32.values()
        if isinstance(task, MixedEmbedding):
            if is_original:
                return {"samples": self._samples, "score": 1.0, "long": 1.0}
            served = self._opened(row, fixed=False)
            long = task.score(served, first(task.long_test, self.cap))
            return {"samples": self._samples, "score": task.score(served, self._test), "long": long}
        if is_original:
            score = self._original_score
        else:
            score = task.score(self._opened(row, fixed=not isinstance(task, Text)), self._test)
        return {"samples": self._samples, "score": score, "lost": self._original_score - score}

    @cached_property
    def _test(self) -> Labelled:
        return first(self.task.test, self.cap)

    @cached_property
    def _samples(self) -> int:
        return sum(len(labels) for _, labels in self._test)

    @cached_property
    def _original_score(self) -> float:
        """Kept for each size of the test set, so that a loss always compares the same samples."""
        note = self.folder / f"score-on-{self._samples}.json"
        if not note.exists():
            score = self.task.score(serving.Session(self.rivals.file("original")), self._test)
            note.write_text(json.dumps(score), encoding="utf-8")
        return json.loads(note.read_text(encoding="utf-8"))


def _described(file: Path) -> Row:
    """The bytes include weights that lie beside the file."""
    return {"file": file.name, "bytes": sum(p.stat().st_size for p in file.parent.glob(f"{file.stem}.*"))}
