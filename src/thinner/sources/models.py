"""Build a model from its name on the command line."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from thinner.core.errors import ThinnerError, brief
from thinner.core.state import seeded
from thinner.sources.checkpoints import load_weights
from thinner.sources.factory import call_factory
from thinner.sources.huggingface import open_hf
from thinner.sources.loaded import LoadedModel
from thinner.sources.options import DataOptions
from thinner.sources.vision import open_timm, open_torchvision

HUBS = {"hf": open_hf, "timm": open_timm, "torchvision": open_torchvision}


def open_model(spec: str, options: DataOptions, weights: Path | None = None) -> LoadedModel:
    """Open `timm:NAME`, `hf:NAME_OR_DIR`, `torchvision:NAME` or `file.py:factory`, in eval mode.

    With `weights`, a hub gives only the architecture and its preprocessing.
    """
    loaded = build(spec, options, {}, pretrained=weights is None)
    if weights:
        load_weights(loaded.model, weights)
    return loaded


def build(spec: str, options: DataOptions, config: dict[str, Any], *, pretrained: bool) -> LoadedModel:
    """Ask the source for its model. `config` is that of an earlier `LoadedModel` from its hub, or empty."""
    hub, _, name = spec.partition(":")
    with seeded(0):
        if hub in HUBS:
            loaded = _from_hub(hub, name, options, config, pretrained)
        elif spec.rpartition(":")[0].endswith(".py"):
            loaded = LoadedModel(call_factory(spec), options)
        else:
            raise ThinnerError(f"{spec!r} is not a model source. {_advice(spec)}")
    loaded.model.eval()
    return replace(loaded, spec=spec)


def _from_hub(
    hub: str, name: str, options: DataOptions, config: dict[str, Any], pretrained: bool
) -> LoadedModel:
    try:
        return HUBS[hub](name, options, config, pretrained)
    except ThinnerError:
        raise
    except Exception as error:
        raise ThinnerError(
            f"{hub}:{name} cannot be loaded ({brief(error)}). Check the name and the connection, "
            "or pass the weights from a file with --weights."
        ) from error


def _advice(spec: str) -> str:
    path = Path(spec)
    if path.suffix == ".py":
        return f"Add the function that builds the model: {spec}:FUNCTION."
    if (path / "config.json").is_file():
        return f"For a transformers model, write hf:{spec}."
    if results := sorted(str(file.parent) for file in path.glob("*/plan.json")):
        return f"Name one of the results in it: {', '.join(results)}."
    if path.is_file():
        return f"A checkpoint needs its architecture: file.py:factory --weights {spec}."
    return (
        "Write timm:NAME, hf:NAME_OR_DIR, torchvision:NAME, file.py:factory, "
        "or the folder that `thinner compress` wrote."
    )
