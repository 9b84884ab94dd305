"""What a packed model consists of, and the model with that structure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from thinner.backends.language.families import HEAD
from thinner.compression.language.decoder import Decoder, Place
from thinner.core.state import clone
from thinner.graph.edits.packed import Pack
from thinner.graph.edits.plan import Edit, apply_edits
from thinner.graph.edits.primitives import Drop
from thinner.nn.weight_formats import WeightFormat


@dataclass(frozen=True)
class Cuts:
    """What is left out of a model. All blocks keep the same widths, since the runtimes need that."""

    units: Mapping[str, int] = field(default_factory=dict)
    """How many units each kind of branch keeps, if not all."""
    blocks: frozenset[int] = frozenset()
    tokens: tuple[int, ...] | None = None
    """The tokens that are kept, if not all."""

    def places(self, decoder: Decoder) -> list[Place]:
        """Return the branches that are left."""
        return [place for place in decoder.places if place.block not in self.blocks]

    def shapes(self, decoder: Decoder) -> Iterator[tuple[str, int, int]]:
        """Yield the name, the rows and the columns of each matrix that is left."""
        for name in decoder.tables:
            rows, columns = decoder.shapes[name]
            yield name, len(self.tokens) if self.tokens else rows, columns
        for place in self.places(decoder):
            whole = decoder.units(place.branch)
            kept, (*readers, writer) = self.units.get(place.branch.kind, whole), decoder.layers(place)
            for name in readers:
                yield name, decoder.shapes[name][0] * kept // whole, decoder.shapes[name][1]
            yield writer, decoder.shapes[writer][0], decoder.shapes[writer][1] * kept // whole


@dataclass(frozen=True)
class Design:
    """Some cuts, and a format for each matrix that is left."""

    cuts: Cuts
    formats: Mapping[str, WeightFormat]

    def build(self, decoder: Decoder) -> Any:
        """Return the packed model, on the CPU and in float32. Its matrices are yet to be set."""
        model: Any = clone(decoder.model, share_weights=True)
        table, vocabulary = decoder.family.table, decoder.config.vocab_size if self.cuts.tokens else None
        packs = {
            name: Pack(
                module=name,
                format=self.formats[name].name,
                rows=rows,
                columns=columns,
                vocabulary=vocabulary if name in decoder.tables else None,
            )
            for name, rows, columns in self.cuts.shapes(decoder)
        }
        packs.setdefault(HEAD, packs[table].model_copy(update={"module": HEAD}))
        blocks = (f"{decoder.family.blocks}.{block}" for block in sorted(self.cuts.blocks))
        edits: list[Edit] = [*packs.values(), *(Drop(module=name, passes=True) for name in blocks)]
        matrices = {model.get_parameter(f"{name}.weight") for name in decoder.shapes}
        for module in model.modules():
            for name, values in [*module.named_parameters(recurse=False)]:
                own = (
                    torch.empty(()).expand_as(values) if values in matrices else values.detach().cpu().clone()
                )
                setattr(module, name, nn.Parameter(own.float()))
        apply_edits(model.cpu(), edits)
        if decoder.is_tied:
            model.get_submodule(HEAD).blocks = model.get_submodule(table).blocks
        for name in (table, HEAD) if self.cuts.tokens else ():
            model.get_submodule(name).tokens = torch.tensor(self.cuts.tokens)
        return model
