"""Keeping the chosen config beside a training checkpoint, since timing again would choose another."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from thinner.backends.harness import LatencyHarness
from thinner.compression.shrinker import Shrinker
from thinner.core.digests import digest_model, digest_of
from thinner.core.distributed import broadcast
from thinner.core.resume_file import ResumeFile, check_same_run
from thinner.transforms.config import CompressionConfig, name_of
from thinner.transforms.transform import SizeGrid


class _Content(BaseModel):
    settings: dict[str, Any]
    options: list[tuple[str, str, str]]
    """The name of a transform, the name of a part, and the `repr` of its option."""
    damage: dict[int, float] = {}
    """The predicted damage of each of those, by its place."""


class SavedConfig:
    """The file that holds the config to which a training checkpoint belongs."""

    def __init__(self, checkpoint: Path, budget: float, harness: LatencyHarness) -> None:
        self.checkpoint, backend = checkpoint, harness.backend
        self.file = ResumeFile(Path(f"{checkpoint}.sizes"), "the sizes of a run of compress")
        where = (
            backend.name,
            bool(harness.precision),
            backend.workload,
            harness.remote_table,
            harness.example.shapes,
        )
        self.settings = {
            "budget": budget,
            "model": digest_model(harness.model),
            "runtime or example": digest_of(where),
        }

    def load(self, shrinker: Shrinker) -> CompressionConfig | None:
        """Return the config of an interrupted run, if there is one and all its options are on offer."""
        if not (saved := self._read()):
            return None
        parts = shrinker.calibrated(shrinker.parts)
        grids = [SizeGrid(shrinker.cost, steps, parts.round_to) for steps in shrinker.grids]
        options: dict[str, dict[Any, Any]] = {}
        damage = {}
        for place, (way, name, text) in enumerate(saved.options):
            offered = (
                (part, option)
                for part in parts[way]
                if name_of(part) == name
                for grid in grids
                for option in parts.transform(way).options(part, grid)
            )
            found = next(((part, option) for part, option in offered if repr(option) == text), None)
            if not found:
                return None
            options.setdefault(way, {})[found[0]] = found[1]
            if place in saved.damage:
                damage[way, found[0]] = saved.damage[place]
        return CompressionConfig(options, damage)

    def save(self, config: CompressionConfig) -> None:
        """Write the config before training starts, unless an interrupted run has."""
        if not self._read():
            keys = [(way, part) for way in config.options for part in config[way]]
            content = _Content(
                settings=self.settings,
                options=[(way, name_of(part), repr(config[way][part])) for way, part in keys],
                damage={place: config.damage[key] for place, key in enumerate(keys) if key in config.damage},
            )
            self.file.write(content.model_dump_json().encode())

    def _read(self) -> _Content | None:
        """Return what an interrupted run left. Another run's file is refused while its checkpoint exists."""
        saved = self.file.read_json(_Content)
        if not (saved and broadcast(self.checkpoint.exists())):
            return None
        check_same_run(self.checkpoint, saved.settings, self.settings)
        return saved
