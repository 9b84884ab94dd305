"""Build a model from its name on the command line: a hub's model, or the user's own `file.py:factory`.

Each hub's function downloads the trained weights if `pretrained` is set. Otherwise it builds the bare
architecture, from the `config` of an earlier call if there was one.
"""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from thinner.core.errors import ThinnerError, brief, require, suggest
from thinner.core.state import seeded, unwrap
from thinner.sources.checkpoints import load_weights
from thinner.sources.huggingface import open_hf
from thinner.sources.loaded import LoadedModel
from thinner.sources.options import DataOptions

_TORCHVISION_SETTINGS = ("aux_logits", "image_size", "transform_input")
"""Arguments that torchvision's builders change when they load trained weights."""


def open_model(
    spec: str, options: DataOptions, weights: Path | None = None, *, as_stored: bool = False
) -> LoadedModel:
    """Open `timm:NAME`, `hf:NAME_OR_DIR`, `torchvision:NAME` or `file.py:factory`, in eval mode.

    With `weights`, a hub gives only the architecture and its preprocessing.
    """
    loaded = build(spec, options, {}, pretrained=weights is None, as_stored=as_stored)
    if weights:
        load_weights(loaded.model, weights)
    return loaded


def build(
    spec: str, options: DataOptions, config: dict[str, Any], *, pretrained: bool, as_stored: bool = False
) -> LoadedModel:
    """Ask the source for its model. `config` is that of an earlier `LoadedModel` from its hub, or empty."""
    hub, _, name = spec.partition(":")
    with seeded(0):
        if hub in HUBS:
            try:
                opener = partial(open_hf, as_stored=True) if as_stored and hub == "hf" else HUBS[hub]
                loaded = opener(name, options, config, pretrained)
            except ThinnerError:
                raise
            except Exception as error:
                raise ThinnerError(
                    f"{spec} cannot be loaded ({brief(error)}). Check the name and the connection, "
                    "or pass the weights from a file with --weights."
                ) from error
        elif spec.rpartition(":")[0].endswith(".py"):
            loaded = LoadedModel(call_factory(spec), options)
        else:
            raise ThinnerError(f"{spec!r} is not a model source. {_advice(spec)}")
    loaded.model.eval()
    return replace(loaded, spec=spec)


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


def open_timm(name: str, options: DataOptions, config: dict[str, Any], pretrained: bool) -> LoadedModel:
    """Open a model of timm's registry, such as `resnet18.a1_in1k`."""
    timm = require("timm", "vision")
    name = name.removeprefix("timm/")
    known = [*timm.list_models(), *timm.list_pretrained()]
    if name not in known:
        raise ThinnerError(f"timm has no model {name!r}.{suggest(name, known)}")
    model = timm.create_model(name, pretrained=pretrained, **_head(options, config, pretrained))
    settings = timm.data.resolve_model_data_config(model)
    if options.size:
        settings["input_size"] = (settings["input_size"][0], options.size[0], options.size[-1])
    transform = timm.data.create_transform(**settings | _normalisation(options))
    subset = timm.data.infer_imagenet_subset(model)
    classes = timm.data.ImageNetInfo(subset).label_descriptions(detailed=False) if subset else ()
    return LoadedModel(model, options, {"num_classes": model.num_classes}, transform, classes=classes)


def open_torchvision(
    name: str, options: DataOptions, config: dict[str, Any], pretrained: bool
) -> LoadedModel:
    """Open a classifier of torchvision, such as `resnet50` or `resnet50.IMAGENET1K_V1`."""
    models = require("torchvision.models", "vision")
    name, _, tag = name.partition(".")
    known = models.list_models(models)
    if name not in known:
        raise ThinnerError(
            f"torchvision has no classifier {name!r}.{suggest(name, known)} "
            "For its other models, write a factory and pass file.py:factory."
        )
    choices = models.get_model_weights(name).__members__
    weights = choices.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise ThinnerError(f"torchvision's {name} has no weights {tag!r}.{suggest(tag, choices)}")
    head = _head(options, config, pretrained)
    settings = {key: config[key] for key in _TORCHVISION_SETTINGS if key in config}
    model = models.get_model(name, weights=weights if pretrained else None, **head, **settings)
    config = head | {key: getattr(model, key) for key in _TORCHVISION_SETTINGS if hasattr(model, key)}
    preprocessing = _normalisation(options)
    if options.size:
        if len(set(options.size)) > 1:
            raise ThinnerError("torchvision's preprocessing makes square images. Give --size one number.")
        preprocessing |= {"crop_size": options.size[0], "resize_size": options.size[0]}
    classes = weights.meta["categories"]
    classes = classes if head.get("num_classes", len(classes)) == len(classes) else ()
    return LoadedModel(model, options, config, weights.transforms(**preprocessing), classes=classes)


def _head(options: DataOptions, config: dict[str, Any], pretrained: bool) -> dict[str, int]:
    """Size the head for the user's own checkpoint, whose classes may not be the published ones."""
    if "num_classes" in config:
        return {"num_classes": int(config["num_classes"])}
    return {"num_classes": len(options.classes)} if options.classes and not pretrained else {}


def _normalisation(options: DataOptions) -> dict[str, Any]:
    return options.model_dump(include={"mean", "std"}, exclude_none=True)


def call_factory(spec: str) -> nn.Module:
    """Run the file and call the function or class that it defines, without arguments."""
    factory = find_function(spec)
    with _locating_errors(spec, "The factory must take no arguments."):
        model = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    if not isinstance(model, nn.Module):
        raise ThinnerError(f"{spec} gives a {type(model).__name__}. Make it return a torch.nn.Module.")
    return unwrap(model)


def find_function(spec: str) -> Any:
    """Run the file of `file.py:name`, and return what it defines under that name."""
    location, _, name = spec.rpartition(":")
    file = Path(location).expanduser()
    if not file.is_file():
        raise ThinnerError(f"There is no file {file}. A function is written as path/to/file.py:function.")
    with _locating_errors(spec, "The file must import cleanly."):
        module = _import_file(file)
    found = getattr(module, name, None)
    if found is None:
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise ThinnerError(f"{file} defines no {name!r}.{suggest(name, public)}")
    return found


@contextmanager
def _locating_errors(spec: str, advice: str) -> Iterator[None]:
    """Name the line of the user's file at which it failed."""
    try:
        yield
    except (Exception, SystemExit) as error:
        file = str(Path(spec.rpartition(":")[0]).expanduser().resolve())
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f" at line {frame.lineno}" for frame in reversed(frames) if frame.filename == file), "")
        raise ThinnerError(f"{spec} failed{line} ({brief(error)}). {advice}") from error


def _import_file(file: Path) -> ModuleType:
    """Import a file as Python would run it, with its neighbours importable, but not as `__main__`."""
    file = file.resolve()
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    spec = importlib.util.spec_from_file_location(f"thinner_factory_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


HUBS = {"hf": open_hf, "timm": open_timm, "torchvision": open_torchvision}
