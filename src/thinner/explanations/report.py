"""What a model looks at and what compression changed, as pictures with their figures."""

import os
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Annotated, TypeAlias

from pydantic import BaseModel, BeforeValidator, Field, computed_field
from rich.console import RenderableType
from rich.text import Text

from thinner.core.files import write_file
from thinner.core.printable import Printable, PrintedTable
from thinner.report.findings import current_command
from thinner.report.page import templates_of

_LISTED = 10

Name: TypeAlias = Annotated[str, BeforeValidator(lambda text: text.encode(errors="replace").decode())]
"""Text that may come from a file's name, where a byte need not be a character."""


class Picture(BaseModel):
    """One picture. Only the page holds its pixels."""

    title: Name
    caption: str = ""
    figures: dict[str, float] = Field(default_factory=dict)
    """The numbers behind the caption."""
    source: str = Field(exclude=True, repr=False)


class Strip(BaseModel):
    """The pictures of one image or one unit."""

    title: Name
    pictures: list[Picture]


class ClassChange(BaseModel):
    """How many of a class's images each model got right."""

    name: Name
    images: int
    before: int
    after: int
    taken_for: Name
    """The commonest new answer among those that were lost."""


class Change(BaseModel):
    """What a compressed model does differently. Without labels, the original's answers stand in for them."""

    labelled: bool
    flipped: int
    lost: int
    gained: int
    before: float
    """The share of right answers."""
    after: float
    classes: list[ClassChange]
    """The classes that lost right answers, the worst first."""
    examples: list[Strip]

    @property
    def table(self) -> PrintedTable:
        """The classes that lost most."""
        rows = []
        for each in self.classes[:_LISTED]:
            before, after = f"{each.before / each.images:.1%}", f"{each.after / each.images:.1%}"
            rows.append([each.name, each.images, before, after, each.before - each.after, each.taken_for])
        return PrintedTable(["class", ">images", ">before", ">after", ">lost", "now mostly taken for"], rows)


class Match(BaseModel):
    """A unit that detects a concept."""

    unit: int
    concept: Name
    iou: float


class Matches(BaseModel):
    """The detectors in a layer."""

    units: int
    concepts: int
    detectors: list[Match]
    """The best first."""
    examples: list[Strip]

    @property
    def table(self) -> PrintedTable:
        """Each concept that is detected, with its best unit."""
        found: dict[str, list[Match]] = {}
        for match in self.detectors:
            found.setdefault(match.concept, []).append(match)
        rows = ([name, len(ranked), ranked[0].unit, f"{ranked[0].iou:.3f}"] for name, ranked in found.items())
        return PrintedTable(["concept", ">detectors", ">best unit", ">its IoU"], rows)


class Explanation(Printable):
    """What `explain` found."""

    images: int
    accuracy: float | None
    change: Change | None
    examples: list[Strip]
    layer: str | None
    fields: list[Strip]
    matches: Matches | None
    command: str = Field(default_factory=current_command)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headline(self) -> str:
        """The outcome in a sentence or two."""
        if not (change := self.change):
            right = "" if self.accuracy is None else f" It is right on {self.accuracy:.1%} of them."
            return f"What the model looks at, in {self.images:,} images.{right}"
        flips = f"Compression changed the answer on {change.flipped:,} of {self.images:,} images."
        worst = f" The class that lost most is {change.classes[0].name}." if change.classes else ""
        return flips + worst

    def sections(self) -> Iterator[RenderableType]:
        yield Text(self.headline, style="bold")
        if self.change and self.change.classes:
            yield self.change.table
        if self.matches:
            yield Text(
                f"Detectors in {self.layer}: {len(self.matches.detectors)} of {self.matches.units} units."
            )
            if self.matches.detectors:
                yield self.matches.table

    def to_html(self) -> str:
        """Return the explanation as one page that needs no other file, no network and no script."""
        return templates_of("thinner.explanations").get_template("explanation.html").render(explanation=self)

    def save(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the page."""
        write_file(Path(file), self.to_html().encode(), overwrite=overwrite)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.to_html())}"></iframe>'
