"""What the transforms of positions share: their place in the job, and how their damage is measured."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from thinner.calibration.backward import temperature
from thinner.calibration.heads import find_heads, matched
from thinner.core.batches import Batch, failing_module
from thinner.core.distributed import broadcast
from thinner.core.errors import brief
from thinner.core.nests import walk
from thinner.core.outputs import outputs_on
from thinner.core.state import clone
from thinner.graph import Graph
from thinner.graph.costs import count_macs
from thinner.graph.edits import apply_edits
from thinner.graph.edits.plan import Edit
from thinner.transforms.calibrator import Calibrator
from thinner.transforms.config import SlicedModel
from thinner.transforms.transform import ChangedLayers, Option, Part, Transform

SAMPLES, _FEWEST, _MACS = 128, 32, 2**39
"""So many samples are compared or, down to the second figure, as many as take so many MACs."""
_INPUT_VALUES, _OUTPUT_VALUES = 2**25, 2**26
"""Fewer samples are compared if their inputs, or the original's outputs, would pass so many values."""
_HOPELESS = 1e6
"""The damage that stands for an option that fails on the data."""


class LeftAlone(Exception):
    """A model cannot be shrunk in some way, for the reason given."""


class PositionTransform(Transform[Part, Option]):
    """A transform whose option is a list of edits, which are made after the refit."""

    shrinks_positions, writes_weights = True, False
    notes: Sequence[str] = ()
    """Why `find_parts` left a model alone."""

    def edits(self, part: Part, option: Option) -> list[Edit]:
        """Return the edits that carry out an option."""
        raise NotImplementedError

    def apply(self, sliced: SlicedModel, part: Part, option: Option) -> None:
        apply_edits(sliced.model, self.edits(part, option))

    def apply_fitted(self, sliced: SlicedModel, calibrator: Calibrator) -> ChangedLayers:
        """Change nothing yet, since the refit compares the two models position by position."""
        return {}

    def report_fields(self, chosen: Mapping[Part, Option]) -> dict[str, Any]:
        return {"notes": list(self.notes)}


def edited(model: nn.Module, edits: Iterable[Edit]) -> nn.Module:
    """Return a copy with some edits, which shares the model's weights."""
    twin = clone(model, share_weights=True)
    apply_edits(twin, edits)
    return twin


def shapes_on(model: nn.Module, batch: Batch) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of a model's outputs."""
    return {name: tuple(y.shape) for name, y in walk(outputs_on(model, [batch])[0])}


def verify_shapes(graph: Graph, model: nn.Module, others: Iterable[Batch] = ()) -> None:
    """Raise LeftAlone unless a model gives outputs of the original's shapes, wherever that gives any."""
    for batch in (*graph.runs, *others):
        try:
            want = shapes_on(graph.model, batch)
        except Exception:  # the original does not take it either
            continue
        try:
            got = shapes_on(model, batch)
        except Exception as error:
            where = failing_module(model, error) or "the model"
            raise LeftAlone(f"{where} would fail on an input of {batch.shapes} ({brief(error)})") from None
        if name := next((name for name in want | got if want.get(name) != got.get(name)), None):
            raise LeftAlone(f"the output {name!r} would have another shape for an input of {batch.shapes}")


class Reference:
    """The original's outputs on a few samples, against which whole models are measured."""

    def __init__(self, calibrator: Calibrator) -> None:
        self.model, self.outputs = calibrator.graph.model, calibrator.outputs
        self.roughly = calibrator.roughly
        self.heads = list(
            find_heads(calibrator.graph, calibrator.layers, self.outputs) if calibrator.refit else ()
        )
        self.batches, self.wanted, samples, read, made = [], [], 0, 0, 0
        example = calibrator.graph.batches[0]
        enough = min(SAMPLES, max(_FEWEST, _MACS * example.size / (count_macs(self.model, example) or 1)))
        for batch in calibrator.sample.fitting:
            self.batches.append(batch)
            self.wanted += self._selected(self.model, [batch])
            samples, read = samples + batch.size, read + sum(x.numel() for x in batch.tensors)
            made += sum(y.numel() for y in self.wanted[-1].values())
            if samples >= enough or read >= _INPUT_VALUES or made >= _OUTPUT_VALUES:
                break
        logits = [name for name, kind in self.outputs.kinds.items() if kind == "logits"]
        self.temperatures = {name: temperature(self.wanted[0][name]) for name in logits}

    def some(self, share: float) -> list[Batch]:
        """Return the first batches, with about a share of the samples."""
        ends = np.cumsum([batch.size for batch in self.batches])
        return self.batches[: 1 + int(abs(ends - share * ends[-1]).argmin())]

    def damage(self, model: nn.Module, share: float = 1.0) -> float:
        """Return a model's damage in the allocator's unit, as it will be once its heads are matched.

        Only a `share` of the samples may be used, for a rough figure.
        """
        batches = self.some(share)
        wanted = self.wanted[: len(batches)]
        try:
            got = self._selected(model, batches)
            for name in self.heads:
                match = matched([each[name] for each in got], [each[name] for each in wanted])
                got = [each | {name: match(each[name])} for each in got]
            total = sum(map(self._summed, got, wanted)) / sum(batch.size for batch in batches)
        except Exception:  # the data holds a size that the changed model cannot take
            total = _HOPELESS
        return broadcast(max(total, 0.0) if total < _HOPELESS else _HOPELESS)

    def _selected(self, model: nn.Module, batches: list[Batch]) -> list[dict[str, Tensor]]:
        with self.roughly():
            return list(map(self.outputs.select, outputs_on(model, batches), batches))

    def _summed(self, got: dict[str, Tensor], want: dict[str, Tensor]) -> float:
        """Sum over a batch's predictions what `Probe` estimates: squared errors, and twice a divergence."""
        softened = ({n: y / self.temperatures.get(n, 1.0) for n, y in side.items()} for side in (got, want))
        errors, total = self.outputs.errors(*softened), 0.0
        for name, error in errors.items():
            total += float(error.sum() / max(error.numel(), 1)) * (2 if name in self.temperatures else 1)
        return total * next(iter(want.values())).shape[:-1].numel()
