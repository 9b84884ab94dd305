"""Low-rank factorization: replacing a layer by a product of thinner ones."""

from thinner.transforms.lowrank.cp import CP
from thinner.transforms.lowrank.factorize import analyse, blank, factorize
from thinner.transforms.lowrank.form import Factorization, Forms
from thinner.transforms.lowrank.separable import Separable
from thinner.transforms.lowrank.spatial import SpatialSplit
from thinner.transforms.lowrank.svd import LowRank, TableRank
from thinner.transforms.lowrank.tucker import Tucker1, Tucker2

USUAL_FORMS: tuple[type[Factorization], ...] = (LowRank, SpatialSplit, Separable, TableRank)
"""What the allocator chooses from unless a method is named."""
COMPANIONS: dict[type[Factorization], type[Factorization]] = {LowRank: SpatialSplit, Tucker2: Tucker1}
"""A second form that comes with a named one."""

__all__ = [
    "COMPANIONS",
    "CP",
    "USUAL_FORMS",
    "Factorization",
    "Forms",
    "LowRank",
    "Separable",
    "SpatialSplit",
    "TableRank",
    "Tucker2",
    "analyse",
    "blank",
    "factorize",
]
