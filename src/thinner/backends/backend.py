"""The interface of a back end, and of the artifacts that it builds from models."""

import copy
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from thinner.backends.contention import Contention
from thinner.backends.export.verb import Exported, export_with
from thinner.backends.workload import Workload
from thinner.core.batches import Batch
from thinner.core.digests import digest_weights
from thinner.core.errors import ThinnerError
from thinner.core.plugins import Plugins
from thinner.core.state import clone
from thinner.core.timing import Stopwatch, Times, quickest, seconds_of
from thinner.core.weights import device_of, dtype_of
from thinner.graph.costs import Kernel
from thinner.graph.edits import Factor
from thinner.quantization import Precision
from thinner.quantization.study import Calibration, LayerStudy, Study


@dataclass(frozen=True)
class BuildOptions:
    """What a back end is asked to make of a model. The defaults leave the model as it came."""

    precision: Precision | None = None
    floats: Collection[str] = ()
    """The modules to leave out of the quantization."""
    calibration: Calibration | None = None
    """None for a mock."""
    tolerance: float = 0.0
    """The damage that the rounding may do, if that is more than the back end would let pass by itself."""
    optimize: bool = False
    """Whether the back end may replace modules with its own, since the result will be the artifact."""
    protected: Collection[str] = ()
    """The tensors that the caller has asked to keep, whose modules must not be replaced."""
    mock: bool = False
    """Whether the artifact will only be timed, so that its outputs need not be right."""
    plain: bool = False
    """Whether to just round, with no fit to the data and no second attempt, as a stock quantizer does."""
    will_quantize: bool = False
    """Whether this model, which is built in float, is quantized next, so that work may be kept for that."""
    train: Callable[[nn.Module], Any] | None = None
    """Trains a module in place to copy the original, for a back end that can simulate its file as one."""


class Backend:
    """A runtime that models are timed in and built for. Pass one as `runtime=`, or add it to `BACKENDS`.

    Every method has a default, which runs the model in eager PyTorch. A back end with a quantized file format
    sets `name`, `suffix` and `precisions`, and defines `quantize` and `open`.
    """

    name = "custom"
    suffix = ""
    """The ending of its files, such as ".onnx"."""
    other_suffixes: Sequence[str] = ()
    """The other formats that `export_file` converts them to."""
    precisions: Sequence[Precision] = ()
    """What it can quantize to."""
    default_precision: Precision | None = None
    """The one of these in which it runs a float32 file unless it is told not to."""
    workloads: Collection[str] = ()
    """What it can time besides a forward pass: "generate", and "function" for any of the caller's."""
    ways: tuple[str, ...] | None = None
    """The transforms that make a model faster here. None stands for the usual ones."""
    folds_norms = False
    """Whether a model runs faster here if its norms are folded beforehand."""
    ships_float = True
    """Whether a result in float is its artifact. If not, artifacts in float are only timed."""
    trains_quantized = False
    """Whether `quantize` uses `options.train`."""
    takes_any_size = False
    """Whether an artifact can be timed on inputs of other sizes than the example's, at no great cost."""
    has_own_clock = False
    """Whether its times come from elsewhere than this process, so that the load here says nothing of them."""

    # A verb sets these on its own copy of the back end.
    threads = 1
    workload: Workload | None = None
    contention = Contention()

    @property
    def version(self) -> str:
        """The library whose kernels do the work, its release, and whatever else their times depend on."""
        return f"torch {torch.__version__}"

    def device(self, model: nn.Module) -> str:
        """Return the name of the device on which a model would run."""
        return str(device_of(model))

    def check(self, model: nn.Module, options: BuildOptions) -> None:
        """Raise a ThinnerError, before any long work, for a model that cannot be built so."""

    def build(self, model: nn.Module, example: Batch, options: BuildOptions) -> "Artifact":
        """Build a model that is in eval mode, in its own precision."""
        return Artifact(self, model, example)

    def quantize(self, model: nn.Module, example: Batch, options: BuildOptions) -> "Artifact":
        """Build a model in `options.precision`, and leave the model itself as it is.

        A PrecisionError says that the precision ruins this model, and `compress` then goes on in float.
        """
        raise ThinnerError(f"The back end {self.name!r} declares precisions, so it must define quantize.")

    def study(self, model: nn.Module, example: Batch, options: BuildOptions) -> Study:
        """Return what rounding does to a model's layers, so that the allocator can leave some in float."""
        if not (options.precision and options.calibration):
            return Study()
        return LayerStudy(model, example, options.precision, options.calibration)

    def saturates(self) -> bool:
        """Return whether products of whole bytes overflow on this processor, as they do without VNNI."""
        return False

    def advice(self, float_type: str) -> list[str]:
        """Return what a user must do to get the speed and the answers that were measured."""
        return []

    def open(self, content: bytes, model: nn.Module, example: Batch) -> nn.Module:
        """Load a file that was built from `model`, as a module with that model's inputs and outputs."""
        raise ThinnerError(f"The back end {self.name!r} builds files, so it must define open.")

    def check_file(self, content: bytes, path: Path) -> None:
        """Raise a ThinnerError for a file, read from `path`, that is not safe to open."""

    def describe_file(self, content: bytes) -> Exported:
        """Return the inputs and outputs of a file, if its format names them."""
        return Exported()

    def export_file(self, content: bytes, path: Path, *, overwrite: bool = False, **options: Any) -> Exported:
        """Write a file as it is. A back end that converts files, or takes options, overrides this."""
        options.pop("data", None)
        if path.suffix.lower() != self.suffix or any(options.values()):
            raise ThinnerError(
                f"This result exports the very {' or '.join([self.suffix, *self.other_suffixes])} file that "
                "was timed and scored, so it takes no other format, opset, axes or names. For those, export "
                "its float model with thinner.export."
            )

        def write(draft: Path) -> Exported:
            draft.write_bytes(content)
            return self.describe_file(content)

        return export_with(write, path, overwrite)

    def stopwatch(self, model: nn.Module, example: Batch) -> Stopwatch:
        """Return a function that runs an artifact's module once on the example, and gives the seconds."""
        return partial(self._time, model, example, device_of(model))

    def time_kernel(
        self, kernel: Kernel, sizes: Sequence[tuple[int, int]], like: nn.Module, precision: Precision | None
    ) -> list[float]:
        """Return one layer's seconds for each number of inputs and outputs, on the device of `like`.

        These times only weigh the layers against each other, since whole models are timed by `stopwatch`.
        """
        where: dict[str, Any] = {"device": device_of(like), "dtype": dtype_of(like)}
        calls = []
        for inputs, outputs in sizes:
            groups = inputs if kernel.depthwise else 1
            factor = Factor(inputs=inputs, outputs=outputs, groups=groups, **kernel.window._asdict())
            layer = factor.build(**where)
            nn.init.constant_(layer.get_parameter("weight"), 0.01)
            calls.append(partial(layer, torch.ones(kernel.shape(inputs), **where)))
        with self.running():
            return quickest(calls, device_of(like))

    def replace(self, **settings: Any) -> Self:
        """Return a copy with some attributes changed."""
        changed = copy.copy(self)
        vars(changed).update(settings)
        return changed

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run torch without gradients and on this back end's number of threads."""
        threads = torch.get_num_threads()
        try:
            if self.threads != threads:
                torch.set_num_threads(self.threads)
            with torch.no_grad():
                yield
        finally:
            if self.threads != threads:
                torch.set_num_threads(threads)

    def _time(self, model: Any, example: Batch, device: torch.device) -> float:
        inputs = example.map(torch.clone)
        call = partial(self.workload, model, inputs) if self.workload else partial(inputs.feed, model)
        with self.running():
            return seconds_of(call, device)


@dataclass(eq=False, repr=False)
class Artifact:
    """A model as a back end serves it: a file or a module, which gets timed, scored and shipped."""

    backend: Backend
    pytorch_model: nn.Module
    """What becomes `result.model`: the model that the file was made from, or else the artifact itself."""
    example: Batch
    content: bytes | None = None
    """The file."""
    precision: Precision | None = None
    unquantized: Sequence[str] = ()
    """The layers that really run in float, in spite of its precision."""
    repaired: bool = False
    """Whether it leaves more in float than was asked, because a first attempt lost the model's answers."""
    stored: Sequence[str] = field(default=(), kw_only=True)
    """Those of `unquantized` whose weights are still stored in its precision."""
    kernels: dict[str, int] = field(default_factory=dict, kw_only=True)
    """How many kernels of each op and type its runtime says that it runs."""
    simulated_damage: float | None = field(default=None, kw_only=True)
    """The damage of its simulation in PyTorch against the original, on the held-out samples."""
    opened: nn.Module | None = field(default=None, kw_only=True)
    """The module that runs it, if the back end has one at hand."""

    def __post_init__(self) -> None:
        self._weights = None if self.content is None else digest_weights(self.pytorch_model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], backend: Backend, model: nn.Module, example: Batch) -> Self:
        """Read a file that `save` wrote for `model`."""
        content = Path(path).read_bytes()
        backend.check_file(content, Path(path))
        return cls(backend, model, example, content)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> Exported:
        """Write the file."""
        return self.backend.export_file(self.current_content(), Path(path), overwrite=overwrite, **options)

    def current_content(self) -> bytes:
        """Return the file, unless the model that it stands for has been changed since."""
        if self.content is None:
            raise ThinnerError("This artifact is a module and has no file. Save it with thinner.save.")
        if self._weights != digest_weights(self.pytorch_model):
            raise ThinnerError(
                f"result.model has changed since its {self.backend.suffix} file was made. Compress it again, "
                "or save or export result.model itself in float."
            )
        return self.content

    @property
    def model(self) -> nn.Module:
        """The module that runs the artifact. It takes the model's arguments, and gives the served outputs."""
        if self.opened is None and self.content is not None:
            self.opened = self.backend.open(self.content, self.pytorch_model, self.example)
        return self.pytorch_model if self.opened is None else self.opened

    @cached_property
    def stopwatch(self) -> Stopwatch:
        """A function that runs the artifact once on the example, and gives the seconds."""
        return self.stopwatch_on(self.example)

    def stopwatch_on(self, example: Batch) -> Stopwatch:
        """Return such a function for another input."""
        module = self.model
        if module is self.pytorch_model:  # whatever a run leaves behind, it leaves in a copy
            module = clone(module, share_weights=True).eval()
        return self.backend.stopwatch(module, example)

    def report_fields(self, times: Times) -> dict[str, Any]:
        """Return what the report says of the artifact, given the original's times and its own."""
        return {
            "precision": self.precision and self.precision.name,
            "float_type": self.precision.float_type if self.precision else "float32",
            "unquantized": list(self.unquantized),
            "kernels": self.kernels,
            "simulated_damage": self.simulated_damage,
        }

    def notes(self) -> list[str]:
        """Return any remarks on the artifact for the report."""
        if not self.stored:
            return []
        return [
            f"Of the {len(self.unquantized):,} layers that run in float, since {self.precision} is no faster "
            f"there or does too much damage, {len(self.stored):,} have their weights stored in it."
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the runtime's own objects, which can seldom be copied. They are made again when used."""
        return {name: value for name, value in vars(self).items() if name not in ("opened", "stopwatch")}


BACKENDS = Plugins[type[Backend]]("back end", "thinner.backends")
"""The back ends that `runtime=` can name. Each enters itself from its own file or folder in this package."""
