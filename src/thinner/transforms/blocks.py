"""Depth pruning: removing whole residual blocks, or the branch of one."""

from collections.abc import Sequence

from thinner.calibration.backward import Trial, try_out
from thinner.graph import Graph
from thinner.graph.edits.blocks import Block, droppable, find_blocks
from thinner.nn import Bypass
from thinner.transforms.calibrator import Calibrator
from thinner.transforms.config import SlicedModel
from thinner.transforms.transform import TRANSFORMS, ChangedLayers, SizeGrid, Transform


class Blocks(Transform[Block, bool]):
    """Removes a block, with the cost of everything in it. The one option is True.

    Blocks hold other parts and each other, so the allocator tries them one at a time.
    """

    name, by_default, order, writes_weights = "blocks", True, 1, False

    def find_parts(self, graph: Graph) -> list[Block]:
        return droppable(graph, find_blocks(graph))

    def options(self, part: Block, grid: SizeGrid) -> list[bool]:
        return [True]

    def damage(self, part: Block, options: Sequence[bool], calibrator: Calibrator) -> list[float]:
        return [calibrator.once(_try_without_each)[part]]

    def apply(self, sliced: SlicedModel, part: Block, option: bool) -> None:
        """Do nothing, since a sliced model has lost its blocks."""

    def apply_fitted(self, sliced: SlicedModel, calibrator: Calibrator) -> ChangedLayers:
        return {layer: None for layer in calibrator.layers if sliced.config.drops(layer.name)}

    def describe(self, part: Block, option: bool) -> tuple[str, int, int]:
        return "block", 1, 0


TRANSFORMS.add(Blocks.name, Blocks)


def _try_without_each(calibrator: Calibrator) -> dict[Block, float]:
    blocks = calibrator.parts[Blocks.name]
    trials = {block: Trial(block.name, Bypass(block.passes, None)) for block in blocks}
    with calibrator.roughly():
        return try_out(calibrator.backward, trials, calibrator.sample.fitting, calibrator.seed)
