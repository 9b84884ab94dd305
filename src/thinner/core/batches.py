"""Reading the many forms in which users pass examples and data into one form, the `Batch`."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from thinner.core.errors import DataError, brief
from thinner.core.nests import tensors_in
from thinner.core.state import observing, seeded, unwrap, without_logged_warnings
from thinner.core.streams import one_pass
from thinner.core.torch_private import tree_leaves, tree_map_only
from thinner.core.weights import device_of, is_finite

MASK = "attention_mask"
"""The keyword under which models take 1 for real positions and 0 for padding."""
IGNORED = -100
"""The label of a position that does not count."""
_START_TOKENS = 8
"""Positions that are left for the tokens with which a decoder starts."""
_KNOWN_LABELS: WeakKeyDictionary[nn.Module, set[tuple[Any, ...]]] = WeakKeyDictionary()
"""For each model, the kinds of second item that have proved to be labels, so that each is tried once."""


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a model, and the labels if there are any.

    Pass one as an example or as a batch of data wherever a tuple or a mapping would be ambiguous.

    Args:
        args: The positional arguments of `forward`.
        kwargs: Its keyword arguments.
        labels: What the model should answer. They are not passed to it.

    >>> batch = Batch((torch.ones(8, 3), torch.ones(8, 5)), labels=torch.zeros(8))
    >>> batch.size, batch.run(nn.Bilinear(3, 5, 2)).shape
    (8, torch.Size([8, 2]))
    """

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    labels: Any = None

    def feed(self, model: Callable[..., Any]) -> Any:
        """Call the model on the batch's own tensors, without copying them."""
        return model(*self.args, **self.kwargs)

    def run(self, model: Callable[..., Any]) -> Any:
        """Call the model on copies of the tensors, since it may write into its input."""
        return self.map(Tensor.clone).feed(model)

    def generate(self, model: Any, tokens: int) -> Any:
        """Generate exactly so many tokens from these inputs as the prompt, with the cache on."""
        return self._greedily(model, min_new_tokens=tokens, max_new_tokens=tokens, use_cache=True)

    def answer(self, model: Any, most: int, **options: Any) -> Tensor:
        """Generate tokens until the model ends, has made `most`, or runs out of positions."""
        positions = getattr(getattr(model, "config", None), "max_target_positions", most + _START_TOKENS)
        rows = self._greedily(model, max_new_tokens=min(most, positions - _START_TOKENS), **options)
        return getattr(rows, "sequences", rows)

    @without_logged_warnings()
    def _greedily(self, model: Any, **options: Any) -> Any:
        skipped = ("decoder_", "labels", "use_cache")
        prompt = {key: value for key, value in self.kwargs.items() if not key.startswith(skipped)}
        return model.generate(*self.args, **prompt, **options, num_beams=1, do_sample=False)

    def attempt(self, model: nn.Module) -> Any:
        """Run the model, and turn any error that it raises into a `DataError`."""
        try:
            return self.run(model)
        except Exception as error:
            raise self.rejected(model, error) from error

    def rejected(self, model: nn.Module, error: Exception) -> DataError:
        """Build the `DataError` for a model that failed on this batch, naming the module that raised."""
        tokens: Any = self.kwargs.get("input_ids", next(iter(self.args), None))
        most = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        is_text = isinstance(tokens, Tensor) and tokens.ndim == 2 and not tokens.is_floating_point()
        if is_text and most and tokens.shape[1] > most:
            return DataError(
                f"A text has {tokens.shape[1]:,} tokens, but the model takes at most {most:,}. Tokenize with "
                "truncation=True, or split running text into windows."
            )
        where = failing_module(model, error)
        inputs = ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in self.tensors)
        return DataError(
            f"The model rejects its input ({inputs}){f' in module {where!r}' if where else ''}: "
            f"{brief(error)}. Pass what its forward takes, with a batch axis, in its shape and dtype. "
            "thinner.Batch(args, kwargs, labels) states a call exactly."
        )

    @property
    def tensors(self) -> list[Tensor]:
        """The input tensors."""
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    @property
    def shapes(self) -> str:
        """The shapes of the input tensors, as text."""
        return ", ".join(str(list(tensor.shape)) for tensor in self.tensors)

    @property
    def mask(self) -> Tensor | None:
        """The padding mask of a batch of sequences: False where both input and output are padding."""
        given, out = _as_mask(self.kwargs.get(MASK)), self.output_mask
        return given | out if given is not None and out is not None and given.shape == out.shape else given

    @property
    def output_mask(self) -> Tensor | None:
        """The padding mask of the output, True at real positions. With a decoder, it is the decoder's."""
        tokens = self.kwargs.get("decoder_input_ids", self.kwargs.get("labels"))
        if not isinstance(tokens, Tensor) or tokens.ndim != 2:
            return _as_mask(self.kwargs.get(MASK))
        return _as_mask(self.kwargs.get(f"decoder_{MASK}", tokens != IGNORED))

    @property
    def images(self) -> list[Tensor]:
        """The batch's only argument if that is a list of images, which may differ in size, or else []."""
        first, *others = (*self.args, *self.kwargs.values()) or (None,)
        return first if not others and isinstance(first, list) and _are_images(first) else []

    @property
    def plain(self) -> "Batch":
        """The batch as an ordinary call of the model, where a subclass changes what the call returns."""
        return self

    @property
    def size(self) -> int:
        """The number of samples: of images in a list, or the first axis that all inputs share, or else 1."""
        if self.images:
            return len(self.images)
        lengths = {len(t) for t in self.tensors if t.ndim}
        listed = any(isinstance(arg, list) for arg in (*self.args, *self.kwargs.values()))
        return lengths.pop() if len(lengths) == 1 and not listed else 1

    def rows(self, index: slice | Tensor | list[int]) -> "Batch":
        """Return a batch of some of the samples."""
        size = self.size
        if self.images:
            chosen = torch.arange(size)[index].tolist()

            def some(items: Any) -> Any:
                return items[chosen] if isinstance(items, Tensor) else items and [items[i] for i in chosen]

            kwargs = {key: some(value) for key, value in self.kwargs.items()}
            return replace(self, args=tuple(map(some, self.args)), kwargs=kwargs, labels=some(self.labels))
        return self.map(lambda t: t[index] if t.ndim and len(t) == size else t)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a batch with `function` applied to every tensor, labels included."""
        args, kwargs, labels = tree_map_only(Tensor, function, (self.args, self.kwargs, self.labels))
        return replace(self, args=args, kwargs=kwargs, labels=labels)

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on another device."""
        return self.map(lambda t: t.to(device))

    def check_finite(self, what: str) -> None:
        """Refuse NaN and infinity, except the -inf of an additive mask passed by keyword."""
        masks = [value for key, value in self.kwargs.items() if key.endswith("mask")]
        if not all(is_finite(t) or any(t is mask for mask in masks) for t in self.tensors):
            raise DataError(f"{what} holds NaN or infinity. Remove or repair those samples.")


def failing_module(model: nn.Module, error: Exception) -> str:
    """Return the name of the innermost module of the model that was running when an error was raised."""
    names = {id(module): name for name, module in model.named_modules()}
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((names[id(owner)] for owner in reversed(owners) if id(owner) in names), "")


def _are_images(items: Any) -> bool:
    """Return whether these are floating-point pictures of one, three or four channels."""
    return (
        isinstance(items, list | tuple)
        and all(isinstance(t, Tensor) and t.ndim == 3 and t.is_floating_point() for t in items)
        and {len(t) for t in items} in ({1}, {3}, {4})
    )


def _as_mask(mask: Any) -> Tensor | None:
    return mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None


def as_example(model: nn.Module, example: Any) -> Batch:
    """Read a tensor, a tuple of arguments or a mapping of keywords as a batch on the model's device."""
    if isinstance(example, Batch):
        batch = example
    elif isinstance(example, Mapping):
        batch = _Signature(model).keywords(example)
    else:
        batch = Batch(example if isinstance(example, tuple) else (example,))
    if not batch.tensors:
        raise DataError(
            f"The example ({type(example).__name__}) holds no tensor. "
            "Pass a tensor, a tuple of arguments or a mapping of keyword arguments."
        )
    batch.check_finite("The example")
    return batch.to(device_of(model))


def as_examples(model: nn.Module, examples: Iterable[Any]) -> list[Batch]:
    """Read a verb's `extra_examples`."""
    if isinstance(examples, Tensor | Mapping | Batch):
        raise DataError("extra_examples is a list of examples. For one, pass [example].")
    return [as_example(model, example) for example in examples]


def read_batches(model: nn.Module, data: Iterable[Any], *, endless: bool = False) -> Iterator[Batch]:
    """Yield each item of `data` as a `Batch`, in one pass. Batches stay on the device that they came on.

    Data that does not end raises an EndlessDataError, unless it is allowed to be `endless`.
    """
    if isinstance(data, Tensor | Mapping | str | Batch) or not isinstance(data, Iterable):
        raise DataError(
            f"data must be an iterable of batches, such as a list or a DataLoader, not a "
            f"{type(data).__name__}. For one batch, pass [batch]; for one big tensor, tensor.split(64)."
        )
    signature, count = _Signature(model), 0
    for item in data if endless else one_pass(data):
        batch = signature.read(item)
        if not (tensors := batch.tensors):
            raise DataError(f"Batch {count} ({type(item).__name__}) holds no tensor. Convert it to tensors.")
        if batch.size:
            count += 1
            yield batch.map(Tensor.detach) if any(t.requires_grad for t in tensors) else batch
    if not count:
        raise DataError("The data is empty. Pass at least one batch; a generator can be read only once.")


class _Signature:
    """The parameters of a model's `forward`, which decide whether a batch's item is an input or labels."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrap(model)
        self.parameters = inspect.signature(self.model.forward).parameters
        positional = [p for p in self.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.accepted = len(positional)
        self.required = sum(p.default is p.empty for p in positional)
        further = [p for p in self.parameters.values() if p.kind <= p.VAR_POSITIONAL][1:]
        self.second = next(iter(further), None)
        self.takes_list = self.required == 1 and (
            positional[0].name == "images" or "list[" in str(positional[0].annotation).lower()
        )

    def read(self, item: Any) -> Batch:
        """Interpret one item of the data, or refuse it if it could be read in two ways."""
        if isinstance(item, Batch):
            return item
        if isinstance(item, Mapping):
            return self.keywords(item)
        if not isinstance(item, tuple | list):
            return Batch((item,))
        if self.takes_list and _are_images(item):
            return Batch((list(item),))
        if len(item) == 1:
            return self.read(item[0]) if isinstance(item[0], Mapping) else Batch(tuple(item))
        if len(item) == 2:
            inputs, labels = item
            if isinstance(inputs, Mapping):
                batch = self.keywords(inputs)
                return Batch(batch.args, batch.kwargs, labels)
            if self.required == 1 and not isinstance(inputs, tuple):
                self._check_are_labels(inputs, labels)
                return Batch((inputs,), {}, labels)
            if self.takes_list and _are_images(inputs):  # from collate_fn=lambda rows: tuple(zip(*rows))
                return Batch((list(inputs),), {}, labels)
            if isinstance(inputs, tuple | list):
                return Batch(tuple(inputs), {}, labels)
        if self.required > 1 and self.required <= len(item) <= self.accepted:
            return Batch(tuple(item))
        first = next(iter(self.parameters), "x")
        raise DataError(
            f"A batch of {len(item)} items is ambiguous: forward requires {self.required} arguments, so the "
            f"last item may or may not be labels. Name the inputs, as in ({{{first!r}: x}}, labels) or "
            f"{{{first!r}: x}}, or pass thinner.Batch(args, kwargs, labels)."
        )

    def _check_are_labels(self, inputs: Any, item: Any) -> None:
        """Refuse a pair whose second item could as well be the optional second argument of `forward`."""
        if self.second is None or item is None:
            return
        if isinstance(self.second.default, bool) and isinstance(item, Tensor):
            return  # a flag takes no tensor
        known = _KNOWN_LABELS.setdefault(self.model, set())
        kind = (type(item), *((tensor.dtype, tensor.ndim) for tensor in tensors_in(item)[:1]))
        if kind not in known and tensors_in(inputs) and _changes_output(self.model, inputs, item):
            first, second = next(iter(self.parameters)), self.second.name
            raise DataError(
                f"A batch of 2 items is ambiguous: the second may be labels, but forward also takes it as "
                f"{second!r}. If it is an input, pass {{{first!r}: x, {second!r}: {second}}}. If it is "
                f"labels, pass ({{{first!r}: x}}, labels). thinner.Batch(args, kwargs, labels) states either."
            )
        known.add(kind)

    def keywords(self, mapping: Mapping[str, Any]) -> Batch:
        """Interpret a mapping as keyword arguments, with any labels taken out."""
        kwargs = dict(mapping)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())
        if self.required == 1 and not takes_any and not kwargs.keys() & self.parameters.keys():
            return Batch((kwargs,))  # forward takes the mapping itself
        key = next((key for key in ("labels", "label") if key in kwargs), None)
        labels = kwargs[key] if key else None
        if key and not self._needs(key, kwargs):
            del kwargs[key]
        return Batch((), kwargs, labels)

    def _needs(self, key: str, kwargs: dict[str, Any]) -> bool:
        """Return whether the model cannot run without its labels, as when they feed a decoder."""
        if key not in self.parameters:
            return False
        feeds_decoder = "decoder_input_ids" in self.parameters and "decoder_input_ids" not in kwargs
        return feeds_decoder or self.parameters[key].default is inspect.Parameter.empty


def _changes_output(model: nn.Module, inputs: Any, item: Any) -> bool:
    """Return whether the model takes `item` as its second argument, and makes more of it than a loss."""

    def outputs(*args: Any) -> list[Tensor] | None:
        with suppress(Exception), observing(model), seeded(0):
            output = Batch(args).to(device_of(model)).run(model)
            return [t.nan_to_num() for t in tensors_in([output, getattr(output, "__dict__", ())]) if t.ndim]
        return None

    if not (paired := outputs(inputs, item)):
        return False
    if not (alone := outputs(inputs)):
        return True
    # This very item may happen to change nothing, as a mask of ones does.
    fills = torch.zeros_like, torch.ones_like
    others = (outputs(inputs, tree_map_only(Tensor, fill, item)) for fill in fills)
    return not all(_are_equal(found, alone) for found in chain([paired], others) if found)


def _are_equal(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and torch.allclose(a, b.to(a.dtype), rtol=1e-4, atol=1e-6)
        for a, b in zip(ours, theirs, strict=True)
    )
