"""Reading and checking the budget that the caller gives `compress`."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from pydantic import ByteSize, TypeAdapter

from thinner.core.errors import BudgetError
from thinner.graph import Graph

_SHARES = {"macs": "MACs", "params": "parameters", "energy": "energy"}
"""The budgets that are a share to keep, and what they are a share of."""


@dataclass(frozen=True)
class Budget:
    """One of `compress`'s budget arguments, and its value."""

    name: str
    value: float
    is_default: bool = False
    """Whether the caller gave none, which stands for the fastest model that loses at most one point."""

    @classmethod
    def all_of(cls, **given: Any) -> list[Self]:
        """Read the budget arguments, of which at most one may be set, to a number or to several."""
        chosen = {name: value for name, value in given.items() if value is not None}
        if not chosen:
            return [cls("max_drop", 1.0, is_default=True)]
        if len(chosen) > 1:
            raise BudgetError(
                f"There are several budgets ({', '.join(chosen)}). Pass one of speedup=2, macs=0.5, "
                "params=0.5, energy=0.5, max_bytes='50MB' or max_drop=1.0, or none."
            )
        ((name, values),) = chosen.items()
        return [cls(name, _number(name, value)) for value in (values if is_several(values) else [values])]

    @property
    def share(self) -> float | None:
        """The share to keep, if the budget is one."""
        return self.value if self.name in _SHARES else None

    def check_reach(self, floor: float, graph: Graph) -> None:
        """Refuse a share below `floor`, the least that can be reached, and a model with nothing to cut."""
        if self.share == 1 or floor < min(self.share or 1, 1 - 1e-9):
            return
        causes = list(dict.fromkeys(str(group.frozen) for group in graph.groups if group.frozen))
        frozen = f" Channels are frozen by: {'; '.join(causes[:5])}." if causes else ""
        advice = f"{frozen} The options ignore, using, method and round_to narrow what can go."
        if floor >= 1 - 1e-9:
            raise BudgetError(
                f"There is nothing to cut: no channel can go and no layer can be factorized.{advice}"
            )
        least = math.floor(floor * 1000 + 1) / 1000
        raise BudgetError(
            f"{self} cannot be met: the smallest model within reach keeps "
            f"{least:g} of the {_SHARES[self.name]}. Ask for that or more.{advice}"
        )

    def __str__(self) -> str:
        return f"{self.name}={self.value:{'.0f' if self.name == 'max_bytes' else 'g'}}"


def is_several(value: Any) -> bool:
    """Return whether a budget argument lists values."""
    return isinstance(value, Sequence) and not isinstance(value, str) and len(value) > 0


class _Size(ByteSize):
    byte_string_pattern = r"^\s*(\d*\.?\d+)\s*([a-zA-Z]+)?\s*$"
    byte_string_re = re.compile(byte_string_pattern)


def _bytes(value: Any) -> int:
    with suppress(ValueError, OverflowError):
        if not isinstance(value, bool) and (size := TypeAdapter(_Size).validate_python(value)) > 0:
            return size
    raise BudgetError(f"max_bytes is a number of bytes, or a size such as '92MB' or '1.5GiB'; got {value!r}.")


def _number(name: str, value: Any) -> float:
    if name == "max_bytes":
        return _bytes(value)
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if name == "max_drop" and not 0 <= number < math.inf:
        raise BudgetError(f"max_drop is a number of at least 0, in the metric's units; got {value!r}.")
    if name == "speedup" and not 1 < number < math.inf:
        raise BudgetError(f"speedup is how many times as fast to be, above 1, such as 2; got {value!r}.")
    if name in _SHARES and not 0 < number <= 1:
        raise BudgetError(f"{name} is the share to keep, in (0, 1], such as 0.5 for half; got {value!r}.")
    return number
