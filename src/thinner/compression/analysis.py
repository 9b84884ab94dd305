"""A layer's factorizations, worked out when they are needed."""

from collections.abc import Callable, Collection
from functools import cache

import numpy as np
from torch import Tensor

from thinner.compression.allocate import Array
from thinner.transforms.lowrank import Factorization, Forms


class Analysis:
    """Unless it is to `keep` the forms, which are larger than the layer, it holds only their damages."""

    def __init__(self, forms: Callable[[], Forms], *, keep: bool) -> None:
        self.forms = cache(forms) if keep else forms
        self._damage: dict[type[Factorization], Array] = {}

    def damage(self, wanted: Collection[type[Factorization]]) -> dict[type[Factorization], Array]:
        """For each form, the damage of each rank."""
        if missing := [form for form in wanted if form not in self._damage]:
            forms = self.forms()
            self._damage |= {form: tails(forms[form].lost) for form in missing}
        return self._damage


def tails(lost: Tensor) -> Array:
    """Entry n is the damage of keeping only the first n."""
    return np.append(lost.double().cpu().numpy()[::-1].cumsum()[::-1], 0.0)
