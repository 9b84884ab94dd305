"""The report of `analyze`: which channels can be cut, and why others are frozen. A Report lists those too."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pydantic import BaseModel
from rich.console import RenderableType
from rich.text import Text

from thinner.core.printable import Printable, PrintedTable
from thinner.graph import Reason

_LISTED = 3


class GroupInfo(BaseModel):
    """Channels that can be removed only together."""

    name: str
    width: int
    """The number of units, each of `step` channels."""
    step: int
    members: list[str]
    """Each sliced tensor, as "name[axis]"."""
    macs: float
    """The share of the model's MACs that scales with this width."""
    params: float
    exact: bool
    """False where a norm takes its statistic over the channels."""
    frozen: Reason | None = None


class Analysis(Printable):
    """The groups of channels in a model, and the smallest size that it can reach."""

    groups: list[GroupInfo]
    """The groups that can be cut."""
    frozen: list[GroupInfo]
    smallest: dict[str, float]
    """The least share of "macs" and of "params" that `compress` can reach."""
    unknown_ops: dict[str, str]
    """Each op without a rule, with a module that runs it."""
    notes: list[str]

    def sections(self) -> Iterator[RenderableType]:
        macs, params = self.smallest["macs"], self.smallest["params"]
        yield Text(
            f"{len(self.groups)} groups can be cut and {len(self.frozen)} are frozen. "
            f"The smallest reachable model keeps {macs:.1%} of the MACs or {params:.1%} of the parameters.",
            style="bold",
        )
        if self.groups:
            headers = ["group", ">width", ">step", ">MACs", ">params", "cut", "members"]
            yield PrintedTable(headers, map(_row, self.groups))
        yield from frozen_table(self.frozen)
        yield from map(Text, self.notes)


def frozen_table(groups: Sequence[GroupInfo]) -> Iterator[PrintedTable]:
    """Yield a table with one row for each kind of reason, or nothing if no group is frozen."""
    alike = defaultdict(list)
    for group in groups:
        if reason := group.frozen:
            alike[reason.why, reason.op].append((f"{group.name} ({group.width * group.step})", reason.module))
    rows = []
    for (why, op), found in alike.items():
        names, modules = zip(*found, strict=True)
        rows.append([first_few(names), why, op, first_few(filter(None, modules))])
    if rows:
        yield PrintedTable(["frozen", "why", "op", "module"], rows)


def _row(group: GroupInfo) -> list[object]:
    modules = first_few([member.rpartition(".")[0] or member for member in group.members])
    cut = "exact" if group.exact else "renorm"
    return [group.name, group.width, group.step, f"{group.macs:.1%}", f"{group.params:.1%}", cut, modules]


def first_few(names: Iterable[str]) -> str:
    """List the first distinct names, and count the rest."""
    names = list(dict.fromkeys(names))
    more = len(names) - _LISTED
    return ", ".join(names[:_LISTED]) + (f" and {more} more" if more > 0 else "")
