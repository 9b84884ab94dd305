"""Keeping a timed search's sizes beside the checkpoint, as timing again would find others."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from thinner.backends.harness import LatencyHarness
from thinner.compression.config import CompressionConfig, Rank
from thinner.compression.parts import PrunableParts
from thinner.core.digests import digest_model, digest_of
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import OutputExistsError
from thinner.core.files import write_file
from thinner.graph.layers import Layer
from thinner.training.checkpoint import refuse_differences


class _File(BaseModel):
    """What the sizes were found for."""

    request: float
    model: str
    harness: str


class _Sizes(_File):
    widths: dict[str, int]
    ranks: dict[str, tuple[str, int]]
    dropped: list[str]


class _Densities(_File):
    layers: dict[str, float]


F = TypeVar("F", bound=_File)


@dataclass(frozen=True)
class _Beside:
    checkpoint: Path
    request: float
    harness: LatencyHarness

    @property
    def path(self) -> Path:
        """The file."""
        return self.checkpoint.with_name(f"{self.checkpoint.name}.sizes")

    def remove(self) -> None:
        """Delete it, once the training is over."""
        if is_main():
            self.path.unlink(missing_ok=True)

    @property
    def _header(self) -> dict[str, Any]:
        backend = self.harness.backend
        where = (
            backend.name,
            self.harness.precision,
            backend.workload,
            self.harness.remote_table,
            self.harness.example.shapes,
        )
        return {
            "request": self.request,
            "model": digest_model(self.harness.model),
            "harness": digest_of(where),
        }

    def _read(self, kind: type[F]) -> F | None:
        """What an interrupted run left. Another run's file is refused while its checkpoint is there."""
        content, interrupted = broadcast(
            (self.path.read_bytes() if self.path.is_file() else None, self.checkpoint.exists())
        )
        if content is None:
            return None
        try:
            saved = kind.model_validate_json(content)
        except ValidationError as error:
            raise OutputExistsError(
                f"{self.path} exists and is not from such a run of this version. Name another checkpoint."
            ) from error
        if not interrupted:
            return None
        names = {"request": "budget", "model": "model", "harness": "runtime or example"}
        refuse_differences(
            self.checkpoint, [names[k] for k, v in self._header.items() if getattr(saved, k) != v]
        )
        return saved

    def _write(self, sizes: _File) -> None:
        if not self._read(type(sizes)) and is_main():
            write_file(self.path, sizes.model_dump_json().encode(), overwrite=True)


class SavedDesign(_Beside):
    """The design that a training checkpoint belongs to."""

    def load(self, menu: PrunableParts) -> CompressionConfig | None:
        """None unless an interrupted run left one that fits the model."""
        groups = {group.name: group for group in menu.groups}
        layers = {layer.name: layer for layer in menu.factorable}
        blocks = {block.name: block for block in menu.blocks}
        forms = {form.label: form for form in menu.forms}
        with suppress(KeyError):
            if sizes := self._read(_Sizes):
                return CompressionConfig(
                    {groups[name]: width for name, width in sizes.widths.items()},
                    {layers[name]: Rank(forms[form], rank) for name, (form, rank) in sizes.ranks.items()},
                    [blocks[name] for name in sizes.dropped],
                )
        return None

    def save(self, design: CompressionConfig) -> None:
        """Write it, before the training starts."""
        sizes = _Sizes(
            **self._header,
            widths={group.name: width for group, width in design.widths.items()},
            ranks={layer.name: (form.label, rank) for layer, (form, rank) in design.ranks.items()},
            dropped=[block.name for block in design.dropped],
        )
        self._write(sizes)


class SavedDensities(_Beside):
    """The layers' densities that a training checkpoint belongs to."""

    def load(self, layers: Iterable[Layer]) -> dict[Layer, float] | None:
        """None unless an interrupted run left some that fit the model."""
        named = {layer.weight: layer for layer in layers}
        with suppress(KeyError):
            if saved := self._read(_Densities):
                return {named[name]: density for name, density in saved.layers.items()}
        return None

    def save(self, densities: dict[Layer, float]) -> None:
        """Write them, before the training starts."""
        self._write(_Densities(**self._header, layers={k.weight: v for k, v in densities.items()}))
