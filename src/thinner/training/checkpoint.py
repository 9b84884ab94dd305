"""The file from which an interrupted run resumes, and the fingerprints that tie it to that run's inputs."""

import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from thinner.core import distributed
from thinner.core.batches import Batch
from thinner.core.digests import digest_architecture, digest_code, digest_model, digest_of, digest_weights
from thinner.core.resume_file import ResumeFile, changed_settings, refuse_differences
from thinner.core.weights import device_of
from thinner.training.hooks import Run
from thinner.training.labels import Loss, label_loss
from thinner.training.options import TrainingOptions
from thinner.training.stream import digest_batch, digest_holdings, draws_anew

_FORMAT = "thinner training checkpoint 2"
_SKETCHED, _TOLERANCE = 256, 0.02
"""Derived weights are compared on so many values of each tensor, up to this share of their size."""
_PROBED = 2**20
"""The most values of an output that a checkpoint keeps to try a loss on."""

_interrupted: WeakKeyDictionary[nn.Module, tuple[str, "InitialModel"]] = WeakKeyDictionary()
"""For each model that an interrupted run left behind, the digest of its weights and how that run started."""


@dataclass(frozen=True)
class InitialModel:
    """The fingerprint of a model before its first step."""

    architecture: str
    weights: str
    """The digest of its own weights, or of the model that it was derived from."""
    sketch: list[Tensor]
    """Some values of weights that were derived. Another machine rounds those differently."""

    @classmethod
    def of(cls, model: nn.Module, origin: nn.Module | None) -> "InitialModel":
        """Fingerprint a model. One that is just as an interrupted run left it keeps that run's start."""
        left, start = _interrupted.get(model, ("", None))
        if start and left == digest_weights(model):
            return start
        if origin is None:
            return cls(digest_architecture(model), digest_weights(model), [])
        flat = (parameter.detach().flatten() for parameter in model.parameters())
        sketch = [values[:: len(values) // _SKETCHED + 1].float().cpu().clone() for values in flat]
        return cls(digest_architecture(model), digest_model(origin), sketch)

    @contextmanager
    def remembered(self, model: nn.Module) -> Iterator[None]:
        """Note how an error leaves the model, so that the same call can be repeated on it."""
        try:
            yield
        except BaseException:
            _interrupted[model] = digest_weights(model), self
            raise

    def resembles(self, sketch: list[Tensor]) -> bool:
        """Tell whether another run's sketch equals this one up to rounding."""
        if [ours.shape for ours in self.sketch] != [theirs.shape for theirs in sketch]:
            return False
        pairs = zip(self.sketch, sketch, strict=True)
        return all((ours - theirs).norm() <= _TOLERANCE * (ours.norm() + 1e-3) for ours, theirs in pairs)


class Checkpoint:
    """Saves a run with a record of its inputs so far, and resumes only a run that has had the same inputs.

    The data and the schedule count by what they gave to the steps that are done. Data that draws on a random
    generator of its own never gives that again, so it counts by what it holds.
    """

    def __init__(
        self,
        start: InitialModel,
        run: Run,
        data: Iterable[Any],
        held_out: Sequence[Batch],
        loss: Loss | None,
        options: TrainingOptions,
    ) -> None:
        assert options.checkpoint
        self.file, self.options = ResumeFile(options.checkpoint, "a training checkpoint"), options
        self.start, self.model, self.data, self.loss = start, run.model, data, loss
        groups = [{k: v for k, v in group.items() if k != "params"} for group in run.optimizer.param_groups]
        self.fixed = options.model_dump(include={"steps", "seed", "learning_rate", "accumulate", "clip_norm"})
        self.fixed |= {
            "optimizer": digest_of([digest_code(type(run.optimizer)), groups]),
            "method": [f"{hook!r} {digest_code(type(hook))}" for hook in run.hooks],
            "model": start.architecture,
            "frozen parameters": [name for name, p in run.model.named_parameters() if not p.requires_grad],
            "weights": start.weights,
        }
        self.holdings, self.loss_code = digest_holdings(data), digest_of(loss)
        self.read = digest_of(list(map(digest_batch, held_out)))
        self.schedule = ""
        self.probe: list[Tensor] = []
        """An output, its labels, and their loss."""
        self._pending: list[str] = []

    def note_batch(self, batch: Batch) -> None:
        """Count a batch towards the step that is under way."""
        self._pending.append(digest_batch(batch))

    def note_loss(self, output: Any, labels: Any, loss: Tensor | None) -> None:
        """Keep the first call of the caller's own loss function, to recognise that function by."""
        call = [output, labels, loss]
        tensors = all(isinstance(part, Tensor) and part.numel() <= _PROBED for part in call)
        if tensors and not self.probe and self.loss is not label_loss:
            self.probe = [part.detach().to("cpu", copy=True) for part in call if part is not None]

    def note_step(self, factor: float) -> None:
        """Count a step as done, with this factor on its learning rates."""
        self.read, self._pending = digest_of([self.read, *self._pending]), []
        self.schedule = digest_of([self.schedule, f"{float(factor):.6g}"])

    def save(self, parts: dict[str, Any]) -> None:
        """Replace the file by the state dicts of the parts. If that fails, the earlier one stays."""
        with uninterrupted():
            state = {name: part.state_dict() for name, part in parts.items()}
            names = ("fixed", "holdings", "loss_code", "read", "schedule", "probe")
            state["identity"] = {name: getattr(self, name) for name in names} | {"sketch": self.start.sketch}
            self.file.write(partial(write_tensors, {"format": _FORMAT, "state": state}))

    def resume(self, parts: dict[str, Any], batches: Iterator[object]) -> None:
        """Load the parts from the file, if there is one, and skip the batches that its steps have used."""
        state = self.file.read(_read_state)
        if not state:
            return
        path, saved = self.file.path, state["identity"]
        refuse_differences(path, distributed.broadcast(self._differences_at_start(saved)))
        for step in range(state["run"]["step"]):
            list(islice(batches, self.options.accumulate))
            self.note_step(self.options.schedule(step, self.options.steps))
        refuse_differences(path, distributed.on_main(partial(self._differences_so_far, saved)))
        for name, part in parts.items():
            if name in state:
                part.load_state_dict(state[name])
        self.probe = saved["probe"]

    def _differences_at_start(self, saved: dict[str, Any]) -> list[str]:
        """Name what differs from a saved run, as far as that shows without reading any data."""
        found = changed_settings(saved["fixed"], self.fixed)
        same_loss = saved["loss_code"] == self.loss_code or self._repeats(saved["probe"])
        return found if same_loss else [*found, "loss"]

    def _differences_so_far(self, saved: dict[str, Any]) -> list[str]:
        """Name what else differs, once the saved run's steps have been noted again."""
        found = [] if saved["schedule"] == self.schedule else ["schedule"]
        same_batches, same_start = saved["read"] == self.read, self.start.resembles(saved["sketch"])
        if same_batches and same_start:
            return found
        if saved["holdings"] == self.holdings and draws_anew(self.model, self.data):
            return found
        return [*found, "weights" if same_batches else "data"]

    def _repeats(self, probe: list[Tensor]) -> bool:
        """Tell whether the loss, whose code or variables have changed, still gives the saved value."""
        if probe and self.loss:
            output, labels, loss = (tensor.to(device_of(self.model)) for tensor in probe)
            with suppress(Exception), torch.no_grad():
                return torch.allclose(self.loss(output, labels), loss, rtol=1e-5, atol=0)
        return False


def _read_state(path: Path) -> dict[str, Any]:
    with suppress(Exception):  # torch's own message would advise unpickling the file
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format"] == _FORMAT:
            return saved["state"]
    raise ValueError("this version of thinner did not write it")


def write_tensors(state: dict[str, Any], path: Path) -> None:
    """Call `torch.save`, but raise the OSError of a full disk, which torch hides behind its own error."""
    with path.open("wb") as stream:
        try:
            torch.save(state, stream)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block is done."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    pressed: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if pressed:
        signal.raise_signal(signal.SIGINT)
