"""The design of least damage within a budget."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from thinner.compression.allocate import Array, allocate, cost_of
from thinner.compression.config import CompressionConfig
from thinner.compression.space import SearchSpace
from thinner.core.distributed import broadcast
from thinner.graph.blocks import Block
from thinner.graph.edits.blocks import outermost


def choose(
    space: SearchSpace,
    damage: Mapping[Any, Array],
    removal: Mapping[Block, float],
    budget: float,
    slack: float = np.inf,
    dropped: Sequence[Block] = (),
) -> CompressionConfig:
    """Allocate the widths and ranks, and remove further blocks for as long as that lowers the damage.

    Blocks go in the order of their damage for each unit of cost that they hold.
    """
    best = _allocated(space, damage, removal, budget, slack, dropped)
    while True:
        affordable = space.share(best) <= budget
        # A block that alone does more damage than all the present changes cannot help.
        blocks = [
            block
            for block, lost in removal.items()
            if not (block.frozen or best.drops(block.name)) and (lost < best.total_damage or not affordable)
        ]
        if not blocks:
            return best
        whole = cost_of(space.terms(best.dropped), choice := space.choice(best))
        saved = {block: whole - cost_of(space.terms([*best.dropped, block]), choice) for block in blocks}
        block = min(blocks, key=lambda block: removal[block] / max(saved[block], 1e-30))
        rival = _allocated(space, damage, removal, budget, slack, outermost([*best.dropped, block]))
        if affordable and (rival.total_damage >= best.total_damage or space.share(rival) < budget - slack):
            return best
        best = rival


def _allocated(
    space: SearchSpace,
    damage: Mapping[Any, Array],
    removal: Mapping[Block, float],
    budget: float,
    slack: float,
    dropped: Sequence[Block],
) -> CompressionConfig:
    if space.floor(dropped) > budget:
        return space.least(dropped)
    choice = allocate(damage, space.terms(dropped), budget, slack)
    options, lost = broadcast((list(choice.values()), [float(damage[knob][o]) for knob, o in choice.items()]))
    harm = dict(zip(choice, lost, strict=True)) | {block: removal.get(block, 0.0) for block in dropped}
    return space.design(dict(zip(choice, options, strict=True)), dropped, harm)
