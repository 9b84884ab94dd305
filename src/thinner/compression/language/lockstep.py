"""Rounding a model from front to back, with the original and the rounded network running side by side.

Before a layer is rounded, it moves towards the weights that turn the rounded network's inputs into the
original's outputs. For a layer that writes to the residual stream, that includes the stream's drift.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinner.backends.language.families import HEAD
from thinner.compression.language.decoder import Decoder, Place, WorkingBranch
from thinner.compression.language.design import Design
from thinner.compression.language.moments import SecondMoment, caps
from thinner.compression.language.planner import kept_units
from thinner.compression.language.stages import Stages, Tensors
from thinner.compression.language.study import moment_of
from thinner.core.progress import track
from thinner.quantization.blocks import Moments, round_matrix, rounded_inputs

_REFIT = 0.5
"""The share of the way to the ridge solution, the rest of which is mostly noise. After a cut it is all."""
_HEAD_ROWS = 4096


@dataclass
class Lockstep:
    """Fills a design's packed model. The first `fitted` of the texts are fitted, and the rest go along."""

    decoder: Decoder
    design: Design
    findings: Mapping[str, Tensors]
    texts: list[Tensor]
    fitted: int
    stages: Stages

    def __post_init__(self) -> None:
        self.model: Any = self.design.build(self.decoder)
        self.exact: list[Tensor] = []
        self.rounded: list[Tensor] = []
        """Each text's residual stream in either network and, in the end, its head's inputs."""

    def run(self, name: str) -> None:
        """Round every matrix. What an interrupted run of this `name` has finished is only run through."""
        decoder, table, stages = self.decoder, self.decoder.family.table, self.stages
        self._set(stages.kept(f"{name}-table", self._round_table))
        original, packed = decoder.matrix(table), self.model.get_submodule(table)
        self.exact = [decoder.embedded(original[ids.to(original.device)]) for ids in self.texts]
        self.rounded = [decoder.embedded(packed(ids)) for ids in self.texts]
        for place in track(decoder.places, "Rounding weights"):
            self._pass(place, f"{name}-{place}")
        norm = decoder.in_float(decoder.family.last_norm)
        for streams in (self.exact, self.rounded):
            streams[:] = map(norm, streams)
        if not decoder.is_tied:
            self._set(stages.kept(f"{name}-head", self._round_head))

    def _pass(self, place: Place, stage: str) -> None:
        exact, moved = self._rescaled(place), 0
        if place.block not in self.design.cuts.blocks:
            ours = self._rescaled(place)
            if count := self.design.cuts.units.get(place.branch.kind):
                ours.keep(kept_units(self.findings[str(place)], count).to(self.decoder.device))
            if (found := self.stages.read(stage)) is None:
                found, moved = self._round_readers(ours), self.fitted
                self.stages.write(
                    stage, found := found | self._round_writer(exact, ours) | self._floats(ours)
                )
            self._set(found)
            self._decode_into(ours, found)
            _apply(ours, self.rounded, 0, self.fitted)
            for name, layer in ours.by_full_name.items():
                layer.register_forward_pre_hook(partial(_as_served, self.design.formats[name].input_block))
            _apply(ours, self.rounded, self.fitted, len(self.texts))
        _apply(exact, self.exact, moved, len(self.texts))

    def _rescaled(self, place: Place) -> WorkingBranch:
        branch, found = WorkingBranch(self.decoder, place), self.findings[str(place)]
        branch.rescale(found["inputs"].to(self.decoder.device), found["hidden"].to(self.decoder.device))
        return branch

    def _round_table(self) -> Tensors:
        name = self.decoder.family.table
        moment = moment_of(self.stages, "tables", name)
        assert moment is not None
        inputs = Moments.of(moment.to(self.decoder.device))
        return {f"{name}.blocks": round_matrix(self._kept_rows(name), self.design.formats[name], inputs)}

    def _round_head(self) -> Tensors:
        inputs, shift = self._input_drift(lambda x: x)
        parts = (rows.to(shift) for rows in self._kept_rows(HEAD).split(_HEAD_ROWS))
        blocks = [
            round_matrix(self._moved(HEAD, rows, rows @ shift), self.design.formats[HEAD], inputs)
            for rows in parts
        ]
        return {f"{HEAD}.blocks": torch.cat(blocks)}

    def _kept_rows(self, name: str) -> Tensor:
        tokens = self.design.cuts.tokens
        return self.decoder.matrix(name)[list(tokens) if tokens else slice(None)]

    def _input_drift(self, norm: Any) -> tuple[Moments, Tensor]:
        """Return the moments of the normed rounded stream, and the matrix that takes it to its drift."""
        moment = SecondMoment()
        for exact, rounded in zip(self.exact[: self.fitted], self.rounded, strict=False):
            factors = caps(x := norm(rounded))
            moment.add(x * factors, (norm(exact) - x) * factors)
        inputs = Moments.of(moment.of_inputs())
        return inputs, inputs.solve(moment.cross).T

    def _round_readers(self, ours: WorkingBranch) -> Tensors:
        inputs, shift = self._input_drift(ours.norm)
        found = {}
        for name, layer in zip(self.decoder.layers(ours.place), ours.readers, strict=False):
            weight = self._moved(name, layer.weight, layer.weight @ shift)
            found[f"{name}.blocks"] = round_matrix(
                weight, self.design.formats[name], inputs, self._gradients(ours, name)
            )
        self._decode_into(ours, found)
        return found

    def _round_writer(self, exact: WorkingBranch, ours: WorkingBranch) -> Tensors:
        """This also moves the fitted texts through the original's branch."""
        moment, name = SecondMoment(), self.decoder.layers(ours.place)[-1]
        for at, rounded in enumerate(self.rounded[: self.fitted]):
            self.exact[at] = wanted = exact(self.exact[at])
            hidden = ours.hidden(ours.norm(rounded))
            factors = caps(hidden) * caps(wanted)
            moment.add(hidden * factors, (wanted - rounded - ours.writer(hidden)) * factors)
        inputs, cross = Moments.of(moment.of_inputs()), moment.cross
        del moment
        is_cut = (
            ours.place.branch.kind in self.design.cuts.units
            or ours.place.block - 1 in self.design.cuts.blocks
        )
        weight = self._moved(name, ours.writer.weight, inputs.solve(cross).T, 1.0 if is_cut else _REFIT)
        return {
            f"{name}.blocks": round_matrix(
                weight, self.design.formats[name], inputs, self._gradients(ours, name)
            )
        }

    def _moved(self, name: str, weight: Tensor, correction: Tensor, share: float = _REFIT) -> Tensor:
        """A matrix that stays in 16 bits stays as it is."""
        return weight if self.design.formats[name].block == 1 else weight + share * correction

    def _gradients(self, branch: WorkingBranch, name: str) -> Tensor | None:
        found = self.findings[str(branch.place)]
        if (moment := moment_of(self.stages, str(branch.place), name)) is None:
            return None
        count = self.design.cuts.units.get(branch.place.branch.kind)
        if count and name != self.decoder.layers(branch.place)[-1]:
            rows = branch.indices(kept_units(found, count), len(moment))
            moment = moment[rows[:, None], rows]
        return moment.to(self.decoder.device, torch.float32)

    def _floats(self, branch: WorkingBranch) -> Tensors:
        """Return the norm's parameters and the biases, which rescaling and cuts have changed."""
        found = dict(branch.norm.named_parameters(self.decoder.path(branch.place, branch.place.branch.norm)))
        layers = branch.by_full_name.items()
        return {**found, **{f"{name}.bias": layer.bias for name, layer in layers if layer.bias is not None}}

    def _decode_into(self, branch: WorkingBranch, found: Tensors) -> None:
        for name, layer in branch.by_full_name.items():
            if (blocks := found.get(f"{name}.blocks")) is not None:
                layer.weight.data = self.design.formats[name].decode(blocks.to(self.decoder.device))

    def _set(self, found: Tensors) -> None:
        for name, values in found.items():
            self.model.get_parameter(name).copy_(values)


def _apply(branch: WorkingBranch, streams: list[Tensor], start: int, stop: int) -> None:
    for at in range(start, stop):
        streams[at] = branch(streams[at])


def _as_served(block: int | None, layer: object, inputs: tuple[Tensor]) -> Tensor:
    """Round a layer's inputs as the runtime will, for the texts that are scored."""
    return rounded_inputs(inputs[0], block)
