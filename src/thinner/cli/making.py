"""Running a verb that makes a result, as the one step of a recipe."""

import shlex
from pathlib import Path
from typing import Any

from thinner.cli.running import Answer, command_line
from thinner.sources.opener import Opener


def make(
    verb: str,
    opener: Opener,
    options: dict[str, Any],
    *,
    data: Path,
    eval_data: Path | None,
    shape: list[int],
    out: Path | None,
    overwrite: bool,
) -> Answer:
    """Check the options, call the verb, and save each result with the recipe that repeats it."""
    from thinner.graph.saving import store
    from thinner.graph.saving.manifest import is_saved, read_manifest
    from thinner.recipes.document import one_step
    from thinner.recipes.step import Step
    from thinner.recipes.work import reports_of
    from thinner.sources.files import find_files

    step = Step(
        f"1-{verb}",
        one_step(opener, verb, {"data": data, "eval_data": eval_data, "shape": shape or None} | options),
        {name: value for name, value in options.items() if value is not None},
        opener,
        out or unused_folder("thinner-out"),
        data=find_files(data, "fitting"),
        eval_data=find_files(eval_data, "evaluation") if eval_data else None,
        shape=shape,
    )
    for folder in step.targets:
        store.check_destination(folder, overwrite)
    step.rehearse()
    answers, shown = [], []
    for report, folder in zip(reports_of(step, command_line.get(), overwrite), step.targets, strict=True):
        saved = (read_manifest(folder).source or {}).get("model", "")
        spec = opener.architecture or (saved if is_saved(opener.model) else opener.model)
        labelled = report.metric and not report.metric.after.is_agreement
        scoring = eval_command(folder, spec, eval_data or "DATA", None if labelled else opener)
        answers.append(report.to_dict() | {"folder": str(folder)})
        shown += [report, f"\nSaved in {folder}, with {store.PAGE}. To score it:\n  {scoring}"]
    return Answer(answers if answers[1:] else answers[0], shown)


def unused_folder(stem: str) -> Path:
    """`stem`, or if that exists `stem-2`, `stem-3` and so on."""
    path, number = Path(stem), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}")
    return path


def eval_command(folder: Path, spec: str, data: Path | str, original: Opener | None = None) -> str:
    """The command that scores a result that was made from the source `spec`, or compares it with that."""
    from thinner.sources.saved import needs_architecture

    options = {"--model": needs_architecture(spec) and spec, "--data": data}
    if original:
        options |= {"--original": original.model, "--original-weights": original.weights or ""}
    words = [str(word) for option in options.items() if option[1] for word in option]
    return shlex.join(["thinner", "eval", str(folder), *words])
