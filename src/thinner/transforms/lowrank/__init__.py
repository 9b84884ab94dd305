"""Low-rank factorization: replacing a layer by a product of thinner ones."""

from thinner.transforms.lowrank.cp import CP
from thinner.transforms.lowrank.factorize import analyse, factorize
from thinner.transforms.lowrank.form import Factorization
from thinner.transforms.lowrank.separable import Separable
from thinner.transforms.lowrank.spatial import SpatialSplit
from thinner.transforms.lowrank.svd import LowRank, TableRank
from thinner.transforms.lowrank.transform import LowRankFactorization, Rank, stage_of
from thinner.transforms.lowrank.tucker import Tucker1, Tucker2

COMPANIONS: dict[type[Factorization], type[Factorization]] = {LowRank: SpatialSplit, Tucker2: Tucker1}
"""A second form that comes with one that `method=` names."""

__all__ = [
    "COMPANIONS",
    "CP",
    "Factorization",
    "LowRank",
    "LowRankFactorization",
    "Rank",
    "Separable",
    "SpatialSplit",
    "TableRank",
    "Tucker2",
    "analyse",
    "factorize",
    "stage_of",
]
