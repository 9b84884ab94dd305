"""The report on a search: its Pareto front, as tables and as plots."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydantic import Field, computed_field
from rich.console import RenderableType
from rich.text import Text

from thinner.core.printable import Printable, PrintedTable
from thinner.report.findings import current_command
from thinner.report.page import Axis, templates_of
from thinner.report.wording import plural
from thinner.search.searcher import SearchTrial, pareto_front

_PAGES = templates_of("thinner.search")
_LINE = 5.5
"""About how high a line of text is, in percent of a plot."""


class Plot(NamedTuple):
    """The score against one cost, with each trial at a share of the original's, in percent."""

    title: str
    x: Axis
    y: Axis
    dots: list[tuple[SearchTrial, float]]
    labels: dict[int, int]
    """For the trials whose numbers have room, how many pixels below the dot to write them."""
    stairs: list[tuple[float, float]]
    """The corners of the line that gives the best score within each cost."""


class FrontReport(Printable):
    """Every trial of a search, the original first, and those that no other beats."""

    settings: dict[str, Any]
    folder: str
    trials: list[SearchTrial]
    command: str = Field(default_factory=current_command)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def front(self) -> list[int]:
        """The numbers of the trials on the Pareto front, the best score first."""
        return [trial.number for trial in pareto_front(self.trials)]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        """The outcome in a sentence or two."""
        tried, found = len(self.trials) - 1, len(set(self.front) - {0})
        failed = sum(bool(trial.error) for trial in self.trials)
        text = (
            f"{found or 'None'} of {plural(tried, 'trial')} reached the Pareto front of "
            f"{self.trials[0].score.name}, parameters and measured time."
        )
        return f"{text} {failed} failed." if failed else text

    @property
    def notes(self) -> list[str]:
        """What to know when reading the figures."""
        return [
            f"The models are in {self.folder}/trials, by number.",
            f"MACs and time are for an input of {self.settings['example']}, in {self.settings['runtime']}.",
            "The search chose by these scores, so they may flatter. Score your choice on other data.",
        ]

    def table(self) -> PrintedTable:
        """Tabulate the trials on the front."""
        original = self.trials[0]
        rows = []
        for trial in pareto_front(self.trials):
            if timing := trial.timing:
                name, parameters = trial.number or "original", f"{trial.size.parameters:,}"
                macs = f"{trial.size.macs / max(original.size.macs, 1):.1%}"
                interval = f" ({timing.low:.2f} to {timing.high:.2f})" if trial.number else ""
                rows.append([name, trial.score.figure, parameters, macs, f"{timing.speedup:.2f}x{interval}"])
        headers = ["trial", f">{original.score.name}", ">parameters", ">MACs", ">measured speed"]
        return PrintedTable(headers, rows)

    def history(self) -> PrintedTable:
        """Tabulate where each trial came from, and what became of it."""
        rows = []
        for trial in self.trials[1:]:
            outcome = trial.error or trial.score.figure.replace(" ", "\N{NO-BREAK SPACE}")
            rows.append([trial.number, trial.parent, "; ".join(trial.changes), outcome])
        return PrintedTable(["trial", "parent", "changes", f">{self.trials[0].score.name}"], rows)

    def plots(self) -> list[Plot]:
        """Lay out the score against parameters, and against time."""
        whole = self.trials[0].size.parameters
        return [
            self._plot("parameters", lambda trial: 100 * trial.size.parameters / whole),
            self._plot("measured time", lambda trial: 100 * trial.objectives[-1]),
        ]

    def sections(self) -> Iterator[RenderableType]:
        yield Text(self.verdict, style="bold")
        yield self.table()
        yield from map(Text, self.notes)

    def to_html(self) -> str:
        """Return the report as one page that needs no other file, no network and no script."""
        return _PAGES.get_template("page.html").render(report=self)

    def _repr_html_(self) -> str:
        return _PAGES.get_template("fragment.html").render(report=self)

    def _plot(self, title: str, cost: Callable[[SearchTrial], float]) -> Plot:
        on_top = {0, *self.front}
        dots = [(trial, cost(trial)) for trial in self.trials if not trial.error]
        dots.sort(key=lambda dot: dot[0].number in on_top)
        stairs: list[tuple[float, float]] = []
        best = None
        for trial, x in sorted(dots, key=lambda dot: (dot[1], dot[0].loss)):
            if best is None or trial.loss < best.loss:
                stairs += [(x, each.score.value) for each in (best, trial) if each]
                best = trial
        x_axis, y_axis = Axis.around([x for _, x in dots]), Axis.around([t.score.value for t, _ in dots])
        places = {
            trial.number: (x_axis.place(x), y_axis.place(trial.score.value))
            for trial, x in dots
            if trial.number in on_top
        }
        return Plot(title, x_axis, y_axis, dots, _labels(places), stairs)


def _labels(places: dict[int, tuple[float, float]]) -> dict[int, int]:
    """Place each label above its dot or else below, wherever no earlier label or dot is in the way."""
    taken, labels = [(x, y, 1.0) for x, y in places.values()], {}
    for number, (x, y) in places.items():
        reach = 0.6 * len(str(number or "original"))
        for pixels, middle in ((-9, y + _LINE), (18, y - _LINE)):
            if all(abs(x - a) > reach + other or abs(middle - b) > 0.9 * _LINE for a, b, other in taken):
                labels[number] = pixels
                taken.append((x, middle, reach))
                break
    return labels
