"""Open `timm:NAME` and `torchvision:NAME`, image classifiers with their own preprocessing.

Each function downloads the trained weights if `pretrained` is set. Otherwise it builds the bare
architecture, from the `config` of an earlier call if there was one.
"""

from typing import Any

from thinner.core.errors import ThinnerError, require, suggest
from thinner.sources.loaded import LoadedModel
from thinner.sources.options import DataOptions

_TORCHVISION_SETTINGS = ("aux_logits", "image_size", "transform_input")
"""Arguments that torchvision's builders change when they load trained weights."""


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
