"""Portable results, which work without thinner: limiting what may change, and restating the config."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from thinner.compression.parts import PrunableParts, Tie
from thinner.compression.portable_config import Config, Width
from thinner.core.errors import ThinnerError, brief
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.torch_private import child_table
from thinner.core.weights import device_of
from thinner.graph import Group
from thinner.graph.edits.blocks import Block
from thinner.graph.edits.plan import Edit, apply_edits
from thinner.graph.edits.primitives import Configure, Delete
from thinner.graph.saving.companions import has_config
from thinner.nn import Bypass, Factorized
from thinner.nn.shim import Shim
from thinner.transforms.config import CompressionConfig


class Portable:
    """Narrows `parts` to channels, and blocks that are items of a list, as far as a config states them."""

    def __init__(self, parts: PrunableParts) -> None:
        self.graph = parts.graph
        for name, module in self.graph.model.named_modules():
            if isinstance(module, Factorized | Bypass) or Shim.find(module):
                raise ThinnerError(
                    f"An earlier compression left {name or 'the model'!r} in need of thinner. "
                    "Start from the original, with portable=True."
                )
        self.config = Config(self.graph) if has_config(self.graph.model) else None
        self.widths: list[Width] = []
        self.depths: dict[str, str | None] = {}
        blocks = [block for block in parts["blocks"] if self._is_item(block)]
        self.parts = PrunableParts(
            self.graph, {"channels": parts["channels"], "blocks": blocks}, round_to=parts.round_to
        )
        if config := self.config:
            self.widths = _stated_widths(config, parts["channels"])
            self.depths = {name: config.depth_of(name) for name in {_place(block)[0] for block in blocks}}
            stated = self.parts.with_parts(
                channels=[group for width in self.widths for group in width.groups],
                blocks=[block for block in blocks if self.depths[_place(block)[0]]],
            )
            ties = [Tie(width.groups, cache(partial(_takes, config, width))) for width in self.widths]
            self.parts = replace(stated, ties=ties)

    def restated(self, model: nn.Module, changes: CompressionConfig) -> tuple[nn.Module, dict[str, str]]:
        """Return a copy without the gaps that removed blocks left, whose config is proven to build it.

        With the copy comes the new name of each module that is left.
        """
        gone, values = defaultdict[str, list[int]](list), dict[str, Any]()
        for container, index in map(_place, changes["blocks"]):
            gone[container].append(index)
        edits: list[Edit] = [Delete(module=container, items=items) for container, items in gone.items()]
        if self.config:
            for width in self.widths:
                if kept := changes["channels"].get(width.groups[0]):
                    values |= width.values(kept)
            for container, items in gone.items():
                values |= self.config.without(self.depths[container] or "", items)
            edits.append(Configure(values=values))
        batches = self.graph.batches
        want, model = outputs_on(model, batches), clone(model, share_weights=True)
        before = {module: name for name, module in model.named_modules()}
        try:
            apply_edits(model, edits)
            twins = [model, _rebuilt(model)] if self.config else [model]
            same = all(same_outputs(outputs_on(twin, batches), want) for twin in twins)
            problem = None if same else "its outputs change"
        except Exception as error:
            problem = brief(error)
        if problem:
            raise ThinnerError(
                f"The smaller model cannot stand without thinner ({problem}). "
                "Pass using='channels', or leave out portable."
            )
        return model, {before[module]: name for name, module in model.named_modules()}

    def _is_item(self, block: Block) -> bool:
        """Return whether a block can leave its list. The first stays, so that the list is never empty."""
        container, _, name = block.name.rpartition(".")
        holder = self.graph.model.get_submodule(container)
        if not (block.passes and isinstance(holder, nn.ModuleList | nn.Sequential)):
            return False
        return name != "0" and list(child_table(holder)) == list(map(str, range(len(holder))))


def _stated_widths(config: Config, groups: Sequence[Group]) -> list[Width]:
    widths, tried = list[Width](), set[Any]()
    for group in groups:
        # Groups that differ only in a number in their names are alike, so one failure speaks for all.
        kind = group.width, group.step, "".join(filter(str.isalpha, group.name))
        if kind not in tried and not any(group in width.groups for width in widths):
            if (width := config.width_of(group)) and set(width.groups) <= set(groups):
                widths.append(width)
            else:
                tried.add(kind)
    return widths


def _takes(config: Config, width: Width, size: int) -> bool:
    return config.takes(width.values(size))


def _place(block: Block) -> tuple[str, int]:
    container, _, index = block.name.rpartition(".")
    return container, int(index)


def _rebuilt(model: Any) -> nn.Module:
    """Return a model that is made from the config alone, on the same weights."""
    config = type(model.config).from_dict(model.config.to_dict())
    with torch.device("meta"):
        twin = type(model)(config)
    twin.load_state_dict(model.state_dict(), assign=True)
    for name, buffer in model.named_buffers():  # those that are no state hold no values yet
        holder, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(holder), attribute, buffer)
    return twin.to(device_of(model))
