"""A language model as an embedding, a row of residual branches and a head, each of which can run alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from thinner.backends.language.families import HEAD, Branch, family_of, head_width, is_tied, matrix_of
from thinner.core.errors import ThinnerError
from thinner.core.memory import MappedFiles
from thinner.core.state import clone
from thinner.core.weights import device_of

_LARGE = 2**29
"""A model of more weights is read from its files again in each pass, and is never in memory twice."""
_TABLE_ROWS = 4096
"""So many rows of the head are in float32 at a time."""


class Place(NamedTuple):
    """One branch of one block."""

    block: int
    branch: Branch

    def __str__(self) -> str:
        return f"{self.block}.{self.branch.kind}"


class Decoder:
    """A view of a model, which shares its weights and never changes them. The work is done on `device`."""

    def __init__(self, model: nn.Module, device: torch.device | None = None) -> None:
        self.family, self.device = family_of(model), device or device_of(model)
        self.model = cast(Any, clone(model, share_weights=True).eval())
        self.model.set_attn_implementation("sdpa")
        self.config, self.is_tied = self.model.config, is_tied(model)
        count = self.config.num_hidden_layers
        self.places = [Place(block, branch) for block in range(count) for branch in self.family.branches]
        self.tables = [self.family.table] if self.is_tied else [self.family.table, HEAD]
        """The embedding, and the head if it has a matrix of its own."""
        self._arguments: dict[int, list[_Call]] = {}
        self._mapped = MappedFiles()
        self._check_layers()
        names = (*self.tables, *(layer for place in self.places for layer in self.layers(place)))
        self.shapes = {name: self.matrix(name).shape for name in names}
        """The rows and columns of each matrix."""
        self.is_large = sum(map(math.prod, self.shapes.values())) > _LARGE

    def layers(self, place: Place) -> list[str]:
        """Return the full names of a branch's layers, the writer last."""
        return list(self.family.layers(*place))

    def matrix(self, layer: str) -> Tensor:
        """Return a layer's own weight, with a row for each output or token."""
        return matrix_of(self.model.get_submodule(layer)).detach()

    def units(self, branch: Branch) -> int:
        """Count a branch's hidden units, or its heads of keys and values."""
        if branch.kind == "attention" and branch.feeder:
            return self.shapes[self.layers(Place(0, branch))[-2]][0] // head_width(self.config)
        return self.shapes[self.layers(Place(0, branch))[-1]][1]

    def path(self, place: Place, part: str) -> str:
        """Return the full name of a branch's norm or body."""
        return f"{self.family.blocks}.{place.block}.{part}"

    def in_float(self, name: str) -> nn.Module:
        """Return a copy of a module to work on."""
        return clone(self.model.get_submodule(name)).to(self.device, torch.float32).requires_grad_(False)

    def release(self) -> None:
        """Give back the memory of weights that are mapped from their files, if the model is large."""
        if self.is_large:
            self._mapped.release(self.model.parameters())

    def embedded(self, vectors: Tensor) -> Tensor:
        """Return the residual stream before the first block, given the vectors of a text's tokens."""
        return vectors.to(self.device, torch.float32) + self._calls(len(vectors))[0].stream

    def arguments(self, place: Place, length: int) -> dict[str, Any]:
        """Return what a branch's body takes besides its input, such as a mask or rotary positions."""
        return self._calls(length)[place.block].arguments if place.branch.kind == "attention" else {}

    def head_parts(self) -> Iterator[Tensor]:
        """Yield the head's matrix, some rows at a time."""
        return (rows.to(self.device, torch.float32) for rows in self.matrix(HEAD).split(_TABLE_ROWS))

    def logits(self, normed: Tensor) -> Tensor:
        """Apply the head."""
        return torch.cat([normed @ rows.T for rows in self.head_parts()], 1)

    def _calls(self, length: int) -> list["_Call"]:
        """Run the model without its layers, and note how each attention is called."""
        if length not in self._arguments:
            zeros = torch.zeros(1, length, self.config.hidden_size, device=self.device)
            with torch.no_grad():
                self._frame.base_model(inputs_embeds=zeros, use_cache=False)
            self._arguments[length] = [m.call for m in self._frame.modules() if isinstance(m, _Listener)]
        return self._arguments[length]

    @cached_property
    def _frame(self) -> Any:
        frame = clone(self.model, share_weights=True)
        for name in (self.family.table, HEAD):
            frame.set_submodule(name, nn.Identity())
        for place in self.places:
            body = _Listener() if place.branch.kind == "attention" else nn.Identity()
            frame.set_submodule(self.path(place, place.branch.norm), nn.Identity())
            frame.set_submodule(self.path(place, place.branch.body), body)
        return clone(frame).to(self.device, torch.float32)

    def _check_layers(self) -> None:
        modules = dict(self.model.named_modules())
        for name in (*self.tables, *(layer for place in self.places for layer in self.layers(place))):
            if type(modules.get(name)).__name__ not in ("Linear", "Embedding", "Conv1D"):
                raise ThinnerError(
                    f"{name} is not a plain layer with weights in float, so it cannot be packed. Pass the "
                    "original model, with any adapters merged into it."
                )
        for branch in self.family.branches:
            blocks = (self.layers(place) for place in self.places if place.branch is branch)
            if len({tuple(self.matrix(layer).shape for layer in layers) for layers in blocks}) > 1:
                raise ThinnerError(
                    f"The blocks differ in the width of their {branch.kind} layers, which the runtime cannot "
                    "load. Pass the original model, or one that was compressed with portable=True."
                )


class _Call(NamedTuple):
    stream: Tensor
    arguments: dict[str, Any]


class _Listener(nn.Module):
    call: _Call

    def forward(self, hidden_states: Tensor, **arguments: Any) -> tuple[Tensor, None]:
        self.call = _Call(hidden_states[0], arguments)
        return torch.zeros_like(hidden_states), None


@dataclass(eq=False)
class WorkingBranch:
    """A copy of one branch in float32, which takes and gives a row for each token of one text."""

    decoder: Decoder
    place: Place

    def __post_init__(self) -> None:
        branch = self.place.branch
        self.norm, self.body = (
            self.decoder.in_float(self.decoder.path(self.place, part)) for part in (branch.norm, branch.body)
        )
        self.decoder.release()
        self.layers = {name: _as_linear(self.body.get_submodule(name)) for name in branch.layers}
        self.by_full_name = dict(zip(self.decoder.layers(self.place), self.layers.values(), strict=True))
        *self.readers, self.writer = self.layers.values()
        for name, layer in self.layers.items():
            self.body.set_submodule(name, nn.Identity() if layer is self.writer else layer)

    def hidden(self, normed: Tensor) -> Tensor:
        """Return the writer's input."""
        found = self.body(normed[None], **self.decoder.arguments(self.place, len(normed)))
        return (found[0] if isinstance(found, tuple) else found)[0]

    def __call__(self, stream: Tensor) -> Tensor:
        return stream + self.writer(self.hidden(self.norm(stream)))

    def rescale(self, inputs: Tensor, hidden: Tensor) -> None:
        """Multiply the readers' and the writer's columns, and divide what they read, to no effect."""
        for values in self.norm.parameters():
            values.div_(inputs)
        for reader in self.readers:
            reader.weight.mul_(inputs)
        if name := self.place.branch.feeder:
            for values in self.layers[name].parameters():
                values.view(len(hidden), -1).div_(hidden[:, None])
            self.writer.weight.mul_(self.by_column(hidden))

    def by_column(self, values: Tensor) -> Tensor:
        """Turn a value for each of the feeder's rows into one for each of the writer's columns."""
        columns = self.writer.weight.shape[1]
        units = self.decoder.units(self.place.branch) if self.place.branch.feeder else 1
        return (
            values.view(units, 1, -1).expand(-1, columns // len(values), -1).flatten().to(self.decoder.device)
        )

    def indices(self, units: Tensor, length: int) -> Tensor:
        """Return the entries of an axis of this length that belong to some units."""
        each = length // self.decoder.units(self.place.branch)
        return (units[:, None] * each + torch.arange(each, device=units.device)).flatten()

    def keep(self, units: Tensor) -> None:
        """Remove all other units."""
        for reader in self.readers:
            for values in reader.parameters():
                values.data = values[self.indices(units, len(values))]
        self.writer.weight.data = self.writer.weight[:, self.indices(units, self.writer.weight.shape[1])]


def _as_linear(layer: Any) -> nn.Linear:
    linear = nn.Linear(1, 1, device="meta")
    linear.weight, linear.bias = nn.Parameter(matrix_of(layer).contiguous(), requires_grad=False), layer.bias
    return linear
