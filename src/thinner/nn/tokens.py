"""Running a transformer block on merged tokens, without knowing its code.

The block's torch calls are intercepted. Attention weighs each token by its size, as in ToMe (Bolya et al.,
2023), and the residual sum after it is merged. A mask, a bias or a rotation that was made for all positions
is narrowed to the tokens' places. The block still takes and returns a token for every position.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from thinner.core.errors import ThinnerError
from thinner.core.forward import SizeOverride
from thinner.core.torch_private import version_of
from thinner.nn.merging import Quota, Tokens

_SUMS = frozenset({"add", "add_"})
_ELEMENTWISE = _SUMS | {"sub", "sub_", "mul", "mul_", "masked_fill", "masked_fill_", "where"}
_MASKED = -1e3
"""A score from this down stands for a key that is masked out."""
_handovers = WeakIdKeyDictionary()


class TokenMode(TorchFunctionMode):
    """Follows one call of a block, and merges after each attention by the next of `quotas`."""

    def __init__(self, tokens: Tokens, quotas: Sequence[Quota]) -> None:
        super().__init__()
        self.tokens, self.quotas = tokens, list(quotas)
        self.due: Quota | None = None
        self.attention: Tensor | None = None
        self.has_gradients = torch.is_grad_enabled()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if function is F.multi_head_attention_forward:
            return function(*args, **kwargs | self._padding_mask(args[0], kwargs))
        if name == "softmax" and args[0].ndim > 2 and _same(args[0].shape[-2:], [self._count()] * 2):
            return self._softmax(function, *args, **kwargs)
        if name in _ELEMENTWISE and self.tokens.slots is not None:
            args = self._aligned(args)
        result = function(*args, **kwargs)
        if self.due and name in _SUMS and len(args) == 2 and all(map(self._is_stream, args)):
            quota, self.due = self.due, None
            return self.merge(result, quota)
        return result

    def merge(self, x: Tensor, quota: Quota) -> Tensor:
        """Return the residual stream with fewer tokens."""
        self.tokens = self.tokens._replace(x=x).merged(quota, self.attention)
        return self.tokens.x

    def begin_attention(self, mask: Tensor | None, is_causal: bool = False) -> None:
        """Take the next quota. Before the first merge, the keys that no query sees are the padding."""
        if self.has_gradients and not torch.is_grad_enabled():
            raise ThinnerError("A block that merges tokens can be checkpointed only whole, not from inside.")
        quota = self.quotas.pop(0) if self.quotas else None
        self.due = quota if quota and quota.keep / quota.length < self.tokens.share else None
        self.attention = None
        if self.due and mask is not None and self.tokens.slots is None:
            self.tokens = Tokens.of(self.tokens.x, self.visible(mask).any(1))

    def visible(self, mask: Tensor) -> Tensor:
        """Return which keys each query sees, as (batch, queries, keys), from a mask or from masked scores."""
        if mask.ndim == 3 and not _same(mask.shape[:1], [1]):  # the heads of all samples, in a row
            mask = mask.unflatten(0, (self.tokens.x.shape[0], -1))
        mask = mask[(None,) * (4 - mask.ndim)][:, 0]
        return mask if mask.dtype == torch.bool else mask > _MASKED

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        self.begin_attention(attn_mask, is_causal)
        mask = attn_mask
        if mask is not None and self.tokens.slots is not None:
            mask = self._narrowed(mask, (-2, -1), query)
        if self.tokens.slots is not None:
            mask = _masked(self._log_sizes(query), mask)
        if self.due and self.due.guided and _same(query.shape[:-2], key.shape[:-2]):
            scale = options.get("scale") or query.shape[-1] ** -0.5
            scores = torch.einsum("...qd,...kd->...qk", query[..., :1, :] * scale, key)
            self._note_attention(_masked(scores, None if mask is None else mask[..., :1, :]).softmax(-1))
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, **options)

    def _softmax(self, softmax: Callable[..., Tensor], scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.begin_attention(scores)
        weights = softmax(
            scores if self.tokens.slots is None else scores + self._log_sizes(scores), *args, **kwargs
        )
        if self.due and self.due.guided:
            self._note_attention(weights)
        return weights

    def _padding_mask(self, query: Tensor, given: dict[str, Any]) -> dict[str, Any]:
        """Return the masks for `nn.MultiheadAttention`, which makes them additive before this call."""
        padding, mask = given.get("key_padding_mask"), given.get("attn_mask")
        if mask is not None:
            raise NotImplementedError("with merged tokens, MultiheadAttention takes only a key_padding_mask")
        self.begin_attention(None if padding is None else padding[:, None, None])
        if self.tokens.slots is None:
            return {}
        return {"key_padding_mask": self._log_sizes(self.tokens.sizes).to(query.dtype)}

    def _note_attention(self, weights: Tensor) -> None:
        self.attention = weights[..., 0, :].reshape(self.tokens.x.shape[0], -1, self._count()).mean(1)

    def _count(self) -> int:  # no property, since torch.compile cannot read one of a mode
        return self.tokens.x.shape[1]

    def _is_stream(self, item: Any) -> bool:
        return isinstance(item, Tensor) and _same(item.shape, self.tokens.x.shape)

    def _log_sizes(self, like: Tensor) -> Tensor:
        return _along(self.tokens.sizes.clamp(min=1e-30).log(), -1, like).to(like.dtype)

    def _aligned(self, args: Sequence[Any]) -> list[Any]:
        """Narrow the operands that have an entry for each position, where another has one for each token."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        axes = sorted({i for t in tensors for i in range(-t.ndim, 0) if _same([t.shape[i]], [self._count()])})
        like = max(tensors, key=lambda t: (t.ndim, not _same(t.shape[:1], [1])))
        return [self._narrowed(arg, axes, like) if isinstance(arg, Tensor) else arg for arg in args]

    def _narrowed(self, x: Tensor, axes: Iterable[int], like: Tensor) -> Tensor:
        length = [self.tokens.length]
        for axis in () if _same(length, [self._count()]) else axes:
            if x.ndim >= -axis and _same([x.shape[axis]], length):
                places = _along(self.tokens.places, axis, like)
                x = x[(None,) * (like.ndim - x.ndim)].expand(places.shape[0], *[-1] * (like.ndim - 1))
                shape = list(x.shape)
                shape[axis] = self._count()
                x = x.gather(axis, places.expand(shape))
        return x


class MergingBlock(SizeOverride):
    """Runs a block on the tokens that the block before it left, with a quota for each of its attentions."""

    settings, does = ("quotas",), "merges tokens"

    def __init__(self, module: nn.Module, quotas: Iterable[Quota]) -> None:
        super().__init__(module)
        self.quotas = tuple(quotas)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.refuse_tracing()
        x = _first_tensor(args, kwargs)
        run = partial(self._run, _Handover.to(x), **kwargs)
        if self.module.training and torch.is_grad_enabled() and (checkpoint := _own_checkpoint(self.module)):
            return checkpoint(partial(self._without_own_checkpoint, run), *args)
        return run(*args)

    def _run(self, handover: "_Handover | None", /, *args: Any, **kwargs: Any) -> Any:
        x = _first_tensor(args, kwargs)
        mode = TokenMode(handover.tokens_in(x) if handover else Tokens.of(x), self.quotas)
        output = attending_to(mode, self._replaced, x, args, kwargs)
        if mode.tokens.slots is None:
            return output
        tokens = mode.tokens._replace(x=output if isinstance(output, Tensor) else output[0])
        y = tokens.restored()
        _Handover.leave(y, tokens)
        return y if isinstance(output, Tensor) else (y, *output[1:])

    def _replaced(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    def _without_own_checkpoint(self, run: Callable[..., Any], *args: Any) -> Any:
        """A checkpoint inside the block would be replayed outside the mode, so it is made around it."""
        vars(self.module)["gradient_checkpointing"] = False
        try:
            return run(*args)
        finally:
            vars(self.module)["gradient_checkpointing"] = True


class _Handover(NamedTuple):
    """The tokens that a block's output was restored from, with which the next block goes on.

    It is kept by the output's memory, since a checkpoint replays a block on a detached input.
    """

    tokens: Tokens
    layout: Any
    version: int | None

    @staticmethod
    def leave(y: Tensor, tokens: Tokens) -> None:
        key, layout = _memory_of(y)
        _handovers[key] = _Handover(tokens, layout, None if key is y else version_of(y))

    @staticmethod
    def to(x: Tensor) -> "_Handover | None":
        key, layout = _memory_of(x)
        found = _handovers.get(key)
        return found if found and found.layout == layout else None

    def tokens_in(self, x: Tensor) -> Tokens:
        """Read the tokens from x again if gradients must pass through it, or if a hook has written to it."""
        if torch.compiler.is_exporting():
            return self.tokens
        is_stale = torch.compiler.is_compiling() or self.version is None or self.version != version_of(x)
        return self.tokens.read_from(x) if is_stale or x.requires_grad else self.tokens


def _memory_of(x: Tensor) -> tuple[Any, Any]:
    """Return a tensor's storage and its layout there or, for one that is traced or wrapped, itself."""
    if type(x) is Tensor and not torch.compiler.is_compiling():
        with suppress(NotImplementedError):
            return x.untyped_storage(), (x.shape, x.stride(), x.storage_offset(), x.dtype)
    return x, None


def _first_tensor(args: Any, kwargs: Any) -> Tensor:
    return next(item for item in (*args, *kwargs.values()) if isinstance(item, Tensor))


def _own_checkpoint(block: nn.Module) -> Callable[..., Any] | None:
    """Return the function by which a layer of transformers checkpoints itself, if it does."""
    own = vars(block)
    return own.get("_gradient_checkpointing_func") if own.get("gradient_checkpointing") else None


def attending_to(mode: TokenMode, forward: Callable[..., Any], x: Tensor, args: Any, kwargs: Any) -> Any:
    """Call a block's `forward` in a mode, with the mode's tokens in the place of its input x."""
    fewer = mode.tokens.x
    with mode:
        return forward(
            *(fewer if item is x else item for item in args),
            **{key: fewer if item is x else item for key, item in kwargs.items()},
        )


def unnest(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Keep an `nn.TransformerEncoder` from handing its padded batches to these blocks as nested tensors."""
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and not set(blocks).isdisjoint(encoder.layers):
            encoder.use_nested_tensor = False


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether sizes are equal. Symbols must be so for any input, so that an export stays general."""
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def _along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """Lay a value for each token along an axis of `like`, whose first axis may count samples times heads."""
    if not _same(like.shape[:1], values.shape[:1]):
        values = values.repeat_interleave(like.shape[0] // values.shape[0], 0)
    return values[(slice(None), *[None] * (like.ndim - 2))].movedim(-1, axis)


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    return torch.where(mask, scores, 10 * _MASKED) if mask.dtype == torch.bool else scores + mask
