"""Choosing the config of least damage within a budget: options by the allocator, and blocks one at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from thinner.compression.allocate import Array, allocate
from thinner.compression.space import SearchSpace, Variable
from thinner.core.distributed import broadcast
from thinner.graph.edits.blocks import Block, outermost
from thinner.transforms.config import CompressionConfig


def choose(
    space: SearchSpace,
    damage: Mapping[Variable, Array],
    block_damage: Mapping[Block, float],
    budget: float,
    slack: float = np.inf,
    dropped: Iterable[Block] = (),
) -> CompressionConfig:
    """Allocate the options, and remove further blocks for as long as that lowers the damage.

    Args:
        space: The options and their cost.
        damage: For each variable, the damage of each option. Tied groups have a row each.
        block_damage: The damage of removing each block. They go in the order of damage for each unit of cost.
        budget: The share of the cost that may be kept.
        slack: How far under the budget a choice may land, if one that close exists.
        dropped: The blocks that are removed in any case.
    """

    def allocated(blocks: list[Block]) -> CompressionConfig:
        if space.floor(blocks) > budget:
            return space.least(blocks)
        summed = {variable: rows.sum(0) for variable, rows in damage.items()}
        choice = allocate(summed, space.terms(blocks), budget, slack)
        losses = [damage[variable][:, option].tolist() for variable, option in choice.items()]
        options, losses = broadcast((list(choice.values()), losses))
        lost = {
            (variable.transform.name, part): loss
            for variable, by_part in zip(choice, losses, strict=True)
            for part, loss in zip(variable.parts, by_part, strict=True)
        }
        lost |= {("blocks", block): block_damage.get(block, 0.0) for block in blocks}
        return replace(space.config(dict(zip(choice, options, strict=True)), blocks), damage=lost)

    best = allocated(list(dropped))
    while True:
        costs = space.costs(best)
        affordable = sum(costs.values()) <= budget
        # A block that alone does more damage than all the present changes cannot help.
        candidates = [
            block
            for block, lost in block_damage.items()
            if not (block.frozen or best.drops(block.name)) and (lost < best.total_damage or not affordable)
        ]
        if not candidates:
            return best
        saved = {b: sum(cost for charges, cost in costs.items() if b in charges.blocks) for b in candidates}
        block = min(candidates, key=lambda block: block_damage[block] / max(saved[block], 1e-30))
        rival = allocated(outermost([*best["blocks"], block]))
        if affordable and (rival.total_damage >= best.total_damage or space.share(rival) < budget - slack):
            return best
        best = rival
