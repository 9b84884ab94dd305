"""A model as the user named it. This module loads without torch, since `--help` reads it."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from thinner.core.errors import ThinnerError, brief
from thinner.sources.options import DataOptions

if TYPE_CHECKING:
    from thinner.sources.loaded import LoadedModel


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from. Its fields and its `options` are flags of commands and keys of recipes."""

    model: Annotated[
        str, "timm:NAME, hf:NAME_OR_DIR, torchvision:NAME, file.py:factory, or a saved result's folder."
    ]
    weights: Annotated[Path | None, "A checkpoint: .safetensors, .pt, .pth, or a folder of shards."] = None
    architecture: Annotated[str | None, "The file.py:factory that a saved result was made from."] = None
    tokenizer: Annotated[str | None, "A hub name or folder, for a model without its own."] = None
    device: Annotated[str, "Where the model runs: cpu or cuda."] = "cpu"
    options: DataOptions = field(default_factory=DataOptions)

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Make a source from one mapping that holds both its own fields and the data options."""
        options = {name: value for name, value in values.items() if name in DataOptions.model_fields}
        own = {name: value for name, value in values.items() if name not in options}
        return cls(**own, options=DataOptions.parse(**options))

    @property
    def stated(self) -> dict[str, Any]:
        """The values that differ from their defaults, in the form that `parse` takes."""
        own = {f.name: getattr(self, f.name) for f in fields(self)[:-1] if getattr(self, f.name) != f.default}
        return own | self.options.stated

    def open(self, *, as_stored: bool = False) -> "LoadedModel":
        """Load the model. `as_stored` keeps that of transformers in its files' type, and mapped from them."""
        from thinner.graph.saving.manifest import is_saved
        from thinner.sources.huggingface import open_tokenizer
        from thinner.sources.labels import with_class_list
        from thinner.sources.models import open_model
        from thinner.sources.saved import open_saved

        device, options = _device(self.device), with_class_list(self.options)
        if is_saved(self.model):
            if self.weights:
                raise ThinnerError(f"{self.model} holds its own weights. Leave out --weights.")
            loaded = open_saved(Path(self.model), options, self.architecture)
        elif self.architecture:
            raise ThinnerError(f"--model goes with a saved result, but {self.model} holds no plan.json.")
        else:
            loaded = open_model(self.model, options, self.weights, as_stored=as_stored)
        if self.tokenizer:
            loaded.tokenizer = open_tokenizer(self.tokenizer)
        loaded.model.to(device)
        return loaded


def _device(name: str) -> Any:
    import torch

    from thinner.core import distributed
    from thinner.core.weights import check_device

    check_device(name)
    distributed.world()  # under torchrun, this gives each process its own GPU
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ThinnerError(f"--device {name} cannot be used ({brief(error)}). Try --device cpu.") from error
