"""The pictures of an explanation: choosing images in one pass over the data, then rendering them."""

import base64
import io
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thinner.core.batches import IGNORED, Batch, read_batches
from thinner.core.errors import DataError, ThinnerError, require
from thinner.core.progress import track
from thinner.explanations import Concepts, empirical_rf, fgvis, minimal_image, netdissect
from thinner.explanations.classifier import as_images, choose_classes, log_probabilities
from thinner.explanations.masks import DELETED, Game, has_gradients, shuffled
from thinner.explanations.report import Match, Matches, Picture, Strip
from thinner.explanations.units import enlarged, unit_maps
from thinner.training.labels import class_rows

POOL = 256
"""How many images are searched for those that excite a unit most."""
_TOP_IMAGES, _OCCLUDERS_ACROSS, _CONCEPTS_SHOWN = 4, 11, 6
_LONGEST, _LOSSLESS_UP_TO = 320, 96
_HEAT_COLOURS = torch.tensor([[0.35, 0.05, 0.55], [0.9, 0.2, 0.3], [1.0, 0.65, 0.05], [1.0, 1.0, 0.75]])
_DIM = 0.4


class Selection(NamedTuple):
    """Some of the images, with their places in the data."""

    places: Tensor
    images: Tensor


class _Highest:
    """Keeps the images with the highest keys, in that order. A key of -inf is out."""

    def __init__(self, count: int) -> None:
        self.count, self.held = count, list[Tensor]()

    def offer(self, keys: Tensor, shown: Selection) -> None:
        new = [keys, *shown]
        both = [torch.cat(pair) for pair in zip(self.held, new, strict=True)] if self.held else new
        order = both[0].argsort(descending=True, stable=True)[: self.count]
        self.held = [part[order[both[0][order] > -torch.inf]] for part in both]

    @property
    def shown(self) -> Selection:
        return Selection(*self.held[1:])


@dataclass(frozen=True)
class Predictions:
    """The labels and the answers for all the images, and some of the images, on the CPU."""

    labels: Tensor
    """For each image, its class or IGNORED."""
    answers: Tensor
    """The predicted classes, of shape (models, images)."""
    pool: Selection
    """Images drawn evenly from the data."""
    examples: Selection
    """The first of the pool, or the images that are likeliest to be of the target class."""
    flipped: Selection
    """Where the second model left the first one's answer most firmly, those that were right first."""


def images_of(model: nn.Module, batch: Batch) -> Tensor:
    """Return a batch's images, which must be all that the model needs."""
    return as_images(model, batch.tensors[0] if len(batch.tensors) == 1 else batch.tensors)


def classify(
    models: list[nn.Module], data: Iterable[Any], count: int, target: int | None, seed: int
) -> Predictions:
    """Run a model, or an original and its compressed one, over the data."""
    generator, labels, answers, seen = torch.Generator().manual_seed(seed), [], [], 0
    pool, examples, flipped = _Highest(POOL), _Highest(count), _Highest(count)
    for batch in track(read_batches(models[0], data), "Classifying"):
        images = images_of(models[0], batch).cpu()
        if pool.held and images.shape[1:] != pool.shown.images.shape[1:]:
            raise DataError("The images differ in size. Scale and crop them to one.")
        scores = [log_probabilities(model, as_images(model, images)).cpu() for model in models]
        before, after = scores[0], scores[-1]
        if before.shape != after.shape:
            raise ThinnerError(
                f"The models have {before.shape[1]} and {after.shape[1]} classes. Pass two alike."
            )
        unlabelled = torch.full((len(images),), IGNORED)
        labels.append(unlabelled if batch.labels is None else class_rows(before, batch.labels)[1])
        answer = torch.stack([each.argmax(1) for each in scores])
        answers.append(answer)
        shown = Selection(torch.arange(seen, seen + len(images)), images)
        seen += len(images)
        keys = torch.rand(len(images), generator=generator)
        pool.offer(keys, shown)
        examples.offer(keys if target is None else before[:, target], shown)
        loss = (before.exp() - after.exp()).gather(1, answer[0, :, None])[:, 0]
        loss = torch.where(answer[0] == labels[-1], loss + 2, loss)  # answers that were right come first
        flipped.offer(loss.where(answer[0] != answer[-1], -torch.inf), shown)
    return Predictions(torch.cat(labels), torch.cat(answers, 1), pool.shown, examples.shown, flipped.shown)


class Renderer:
    """Renders inputs. It undoes their normalisation by stretching each colour's range over `images`."""

    def __init__(self, images: Tensor) -> None:
        self.low = images.float().amin((0, 2, 3))[:, None, None]
        self.high = images.float().amax((0, 2, 3))[:, None, None]

    def photo(self, image: Tensor) -> str:
        """Render an input as it would look."""
        return _encoded(self._colours(image))

    def spotlight(self, image: Tensor, where: Tensor) -> str:
        """Render an input dark where a mask of pixels is zero, and fully lit where it is highest."""
        colours = self._colours(image)
        dark, lit = _DIM * colours.mean(0), _DIM / 2 + (1 - _DIM / 2) * colours
        return _encoded(torch.lerp(dark, lit, _strength(where)))

    def heat(self, values: Tensor, image: Tensor | None = None) -> str:
        """Render non-negative values as a heat map, over a dark copy of an image or over black."""
        strength = _strength(values)
        shades = F.interpolate(_HEAT_COLOURS.T[None], 256, mode="linear", align_corners=True)[0]
        ground = torch.zeros(1) if image is None else _DIM * self._colours(image).mean(0)
        return _encoded(torch.lerp(ground, shades[:, (strength * 255).long()], (4 * strength).clamp(max=1)))

    def _colours(self, image: Tensor) -> Tensor:
        colours = ((image.detach().cpu().float() - self.low) / (self.high - self.low + 1e-12)).clamp(0, 1)
        return colours[:3] if len(colours) in (3, 4) else colours.mean(0).expand(3, -1, -1)


def _strength(values: Tensor) -> Tensor:
    """Scale values to the range from 0 to 1, clipping a few outliers."""
    values = values.detach().cpu().float()
    lit = values[values > 0].sort().values
    return (values / lit[int(0.98 * len(lit))]).clamp(max=1) if len(lit) else values


def _encoded(colours: Tensor) -> str:
    """Encode colours (3, height, width) from 0 to 1 as a data URI."""
    picture = require("PIL.Image", "vision").fromarray((255 * colours).round().byte().movedim(0, -1).numpy())
    picture.thumbnail((_LONGEST, _LONGEST))
    kind, file = "png" if max(picture.size) <= _LOSSLESS_UP_TO else "jpeg", io.BytesIO()
    picture.save(file, kind, quality=88, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


@dataclass
class Galleries:
    """Runs the explanation methods on the images that `classify` selected, and makes their pictures."""

    predictions: Predictions
    class_names: Sequence[str]
    image_titles: Sequence[str]
    methods: Collection[str]
    steps: int
    seed: int

    def __post_init__(self) -> None:
        self.renderer = Renderer(self.predictions.pool.images)

    def examples(self, model: nn.Module, target: int | None) -> list[Strip]:
        """Make a strip for each example, with all that explains one class in it."""
        shown = self.predictions.examples
        images = as_images(model, shown.images)
        classes = choose_classes(log_probabilities(model, images), target)
        columns = [self._answers(model, images, classes, "")]
        if "fgvis" in self.methods:
            columns += [
                self._masks(model, images, classes, "Evidence", "deletion"),
                self._masks(model, images, classes, "What is enough", "preservation"),
            ]
        if "minimal-image" in self.methods:
            columns.append(self._minimal(model, images, classes, "Minimal image"))
        return self._strips(shown, columns) if len(columns) > 1 else []

    def flips(self, original: nn.Module, compressed: nn.Module) -> list[Strip]:
        """Make a strip for each flipped image, with both models' explanations of their own answers."""
        shown, columns = self.predictions.flipped, []
        if not len(shown.places):
            return []
        first = as_images(compressed, shown.images)[0]
        has_masks = "fgvis" in self.methods and has_gradients(compressed, first)
        for whose, model in ("Original: ", original), ("Compressed: ", compressed):
            images = as_images(model, shown.images)
            classes = log_probabilities(model, images).argmax(1)
            columns.append(self._answers(model, images, classes, whose))
            if has_masks:
                columns.append(self._masks(model, images, classes, "Its evidence", "deletion"))
            elif {"fgvis", "minimal-image"} & {*self.methods}:
                columns.append(self._minimal(model, images, classes, "Its minimal image"))
        return self._strips(shown, columns)

    def fields(self, model: nn.Module, layer: str, units: int | Sequence[int]) -> list[Strip]:
        """Make a strip for each of some units, or of the strongest few, with its field and top images."""
        places, images = self.predictions.pool.places, as_images(model, self.predictions.pool.images)
        peaks = torch.cat([unit_maps(model, layer, part).amax((2, 3)) for part in images.split(16)])
        strongest, top_rows = peaks.topk(min(_TOP_IMAGES, len(peaks)), dim=0)
        ranked = strongest.mean(0).argsort(descending=True).tolist()
        chosen = ranked[:units] if isinstance(units, int) else units
        stride, strips = -(-max(images.shape[2:]) // (_OCCLUDERS_ACROSS + 1)), []
        for unit in track(chosen, "Occluding"):
            rows = top_rows[:, unit].tolist()
            field = empirical_rf(
                model, images[rows], unit, layer, occluder=2 * stride, stride=stride, seed=self.seed
            )
            caption = f"Covered by {2 * stride} pixels square, {stride} apart."
            pictures = [Picture(title="Field", caption=caption, source=self.renderer.heat(field.drops))]
            for index, peak, located in zip(field.images, field.peaks, field.located, strict=True):
                title = self._title(int(places[rows[index]]))
                source = self.renderer.spotlight(images[rows[index]], located)
                caption = f"Activation {peak:.3g}"
                pictures.append(Picture(title=title, caption=caption, figures={"peak": peak}, source=source))
            strips.append(Strip(title=f"Unit {unit}", pictures=pictures))
        return strips

    def matches(self, model: nn.Module, layer: str, concepts: Concepts) -> Matches:
        """List the detectors, and show for some concepts the image on which the best overlaps them most."""
        found, strips = netdissect(model, concepts, layer), dict[int, Strip]()
        for unit, concept, iou in found.detectors:
            if concept in strips or len(strips) == _CONCEPTS_SHOWN:
                continue
            index, name = int(found.best_images[unit, concept]), concepts.names[concept]
            image = concepts.image(index)
            maps = unit_maps(model, layer, as_images(model, image[None]))[:, unit]
            fires = enlarged(maps, image)[0] >= found.levels[unit]
            sources = {
                concepts.files[index].name: self.renderer.photo(image),
                "The concept's mask": self.renderer.spotlight(image, concepts.masks(index)[concept]),
                "Where the unit fires": self.renderer.spotlight(image, fires),
            }
            pictures = [Picture(title=title, source=source) for title, source in sources.items()]
            strips[concept] = Strip(title=f"{name}: unit {unit}, IoU {iou:.3f}", pictures=pictures)
        detectors = [Match(unit=unit, concept=concepts.names[c], iou=iou) for unit, c, iou in found.detectors]
        units = len(found.levels)
        return Matches(
            units=units, concepts=len(concepts.names), detectors=detectors, examples=[*strips.values()]
        )

    def _answers(self, model: nn.Module, images: Tensor, classes: Tensor, whose: str) -> list[Picture]:
        return [
            Picture(
                title=whose + self.class_names[int(index)],
                caption=f"Probability {p:.1%}",
                figures={"probability": p},
                source=self.renderer.photo(image),
            )
            for image, index, p in zip(images, classes, _probabilities(model, images, classes), strict=True)
        ]

    def _masks(
        self, model: nn.Module, images: Tensor, classes: Tensor, title: str, game: Game
    ) -> list[Picture]:
        masks = fgvis(model, images, classes, game=game, steps=self.steps)
        chance = shuffled(masks, torch.Generator().manual_seed(self.seed))
        scores = (_probabilities(model, images * each, classes) for each in (1, masks, chance))
        pictures = []
        for image, mask, whole, left, check in zip(images, masks, *scores, strict=True):
            if game == "deletion":
                size, source = float(1 - mask.mean()), self.renderer.heat((1 - mask).amax(0), image)
                caption = f"Fading {size:.2%} leaves {left:.1%}; at random, {check:.1%}."
                if left > 2 * DELETED * whole:
                    caption += " The mask missed its aim."
            else:
                size, source = float(mask.mean()), self.renderer.spotlight(image, mask.amax(0))
                caption = f"Keeping {size:.1%} gives {left:.1%}; at random, {check:.1%}."
            figures = {"size": size, "probability": left, "random": check}
            pictures.append(Picture(title=title, caption=caption, figures=figures, source=source))
        return pictures

    def _minimal(self, model: nn.Module, images: Tensor, classes: Tensor, title: str) -> list[Picture]:
        pictures = []
        for image, target in track(list(zip(images, classes.tolist(), strict=True)), "Simplifying"):
            found = minimal_image(model, image, target)
            figures = {"size": float(found.kept.float().mean()), "probability": found.probability}
            caption = "Keeping {size:.1%} gives {probability:.1%}.".format(**figures)
            source = self.renderer.photo(found.image)
            pictures.append(Picture(title=title, caption=caption, figures=figures, source=source))
        return pictures

    def _strips(self, shown: Selection, columns: list[list[Picture]]) -> list[Strip]:
        rows = zip(shown.places.tolist(), zip(*columns, strict=True), strict=True)
        return [Strip(title=self._title(place), pictures=list(pictures)) for place, pictures in rows]

    def _title(self, place: int) -> str:
        label = int(self.predictions.labels[place])
        title = self.image_titles[place]
        return title if label == IGNORED else f"{title}, labelled {self.class_names[label]}"


def _probabilities(model: nn.Module, images: Tensor, classes: Tensor) -> list[float]:
    return log_probabilities(model, as_images(model, images)).gather(1, classes[:, None])[:, 0].exp().tolist()
