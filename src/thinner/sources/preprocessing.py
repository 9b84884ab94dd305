"""Describing a model's preprocessing as plain settings, for the program in a saved folder."""

from typing import Any

from thinner.core.batches import MASK
from thinner.report.serving import Preprocessing
from thinner.sources.huggingface import describe_tokenizer, overrides_of
from thinner.sources.images import MODES, PIXEL_MASK
from thinner.sources.loaded import LoadedModel
from thinner.sources.texts import ROW, SEGMENTS, max_tokens

_TIMM_STEPS = ["Resize", "CenterCrop", "MaybeToTensor", "Normalize"]


def preprocessing_of(loaded: LoadedModel) -> Preprocessing:
    """Describe how data reached a model. What a few lines cannot repeat is left to the user, as arrays."""
    options, labels = loaded.options, [name.partition(",")[0] for name in loaded.classes]
    if options.classes and not (len(options.classes) == 1 and options.classes[0].isdecimal()):
        labels = list(options.classes)
    if loaded.is_regressor or (loaded.task and loaded.task.classes not in (0, len(labels))):
        labels = []
    if loaded.channels and loaded.processor is not None:
        settings: dict[str, Any] = {
            "mode": MODES[loaded.channels],
            "overrides": overrides_of(loaded.processor, options),
        }
        return Preprocessing(
            kind="processor", settings=settings, makes=["pixel_values", PIXEL_MASK], labels=labels
        )
    if loaded.channels and (steps := _image_steps(loaded)):
        return Preprocessing(kind="image", settings={"mode": MODES[loaded.channels], **steps}, labels=labels)
    if describe_tokenizer(loaded.tokenizer) and not loaded.takes_audio:
        settings = {"max_length": max_tokens(loaded, ROW), "prefix": options.prefix or ""}
        return Preprocessing(
            kind="text", settings=settings, makes=["input_ids", MASK, SEGMENTS], labels=labels
        )
    return Preprocessing(labels=labels)


def _image_steps(loaded: LoadedModel) -> dict[str, Any] | None:
    """Read the transform of timm or of torchvision, or else the options. Sizes have the width first."""
    transform: Any = loaded.transform
    if transform is None:
        options = loaded.options
        cover = {"cover": _sides(options.size), "resampling": "BILINEAR"} if options.size else {}
        return cover | _normalisation(options.mean or [0], options.std or [1])
    if hasattr(transform, "crop_size"):
        scaling = _scaling(transform.resize_size, transform.interpolation, transform.crop_size)
        return scaling | _normalisation(transform.mean, transform.std)
    if [type(step).__name__ for step in transform.transforms] != _TIMM_STEPS:
        return None
    resize, crop, _, normalize = transform.transforms
    return _scaling(resize.size, resize.interpolation, crop.size) | _normalisation(
        normalize.mean, normalize.std
    )


def _scaling(size: Any, interpolation: Any, crop: Any) -> dict[str, Any]:
    size = [size] if isinstance(size, int) else size
    resize = {"shorter_side": size[0]} if len(size) == 1 else {"stretch": _sides(size)}
    return {**resize, "resampling": interpolation.name, "crop": _sides(crop)}


def _sides(size: Any) -> list[int]:
    return [size[-1], size[0]]


def _normalisation(mean: Any, std: Any) -> dict[str, Any]:
    return {"mean": list(map(float, mean)), "std": list(map(float, std))}
