"""thinner against ONNX Runtime's int8, OpenVINO and NNCF, on one thread at batch 1.

The best rival is the fastest that loses at most 1.5 points, and thinner is to reach a multiple of its speed.
Every file is scored and timed by `serving.py`. Files and scores are kept, so that tools can run apart. A run
of all tools, or with `--tools ""` of none, ends each model by timing all its files in turn. A run of some
times nothing, unless thinner needs the speed of a rival that has not been timed.
"""

from argparse import ArgumentTypeError
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.field.contest import Contest
from benchmarks.field.models import FIELD, KEPT_BACK
from benchmarks.field.plot import plot, plot_estimates
from benchmarks.field.rivals import RIVALS
from benchmarks.field.standings import OURS
from benchmarks.field.table import report
from benchmarks.results import Results

TOOLS = [*RIVALS, *OURS]
CHOICES = f"{', '.join(FIELD)} and, not by default, {', '.join(KEPT_BACK)} and timm:NAME"


def task_names(text: str) -> list[str]:
    names = [name for name in text.split(",") if name]
    if unknown := [name for name in names if name not in FIELD | KEPT_BACK and not name.startswith("timm:")]:
        raise ArgumentTypeError(f"unknown: {', '.join(unknown)}. Choose from {CHOICES}.")
    return names


def sample_count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--tasks", type=task_names, default=list(FIELD), help=f"some of {CHOICES}")
    add_names(parser, "--tools", TOOLS)
    parser.add_argument("--files", type=Path, help="a folder in which to keep the files")
    parser.add_argument("--again", action="store_true", help="make thinner's files afresh")
    parser.add_argument("--test-samples", type=sample_count, help="score on at most so many samples")
    parser.add_argument("--plot", type=Path, help="an SVG file for accuracy against speed")
    parser.add_argument("--estimates", type=Path, help="an SVG file for the estimated against the true loss")
    options = parser.parse_args()
    results = Results(options.results, keys=("task", "tool", "precision"))
    tools = [tool for tool in TOOLS if tool in options.tools]
    with TemporaryDirectory() as scratch:
        for name in options.tasks:
            contest = Contest(
                name, options.data, Path(options.files or scratch), results, options.test_samples
            )
            contest.enter(tools, options.again)
            if tools in ([], TOOLS):
                contest.time()
    names = dict.fromkeys([*FIELD, *(row["task"] for row in results.rows)])
    field = {name: rows for name in names if (rows := results.find(task=name))}
    print(report(field))
    if options.plot:
        plot(field, options.plot)
    if options.estimates:
        plot_estimates(results.rows, options.estimates)


if __name__ == "__main__":
    main()
