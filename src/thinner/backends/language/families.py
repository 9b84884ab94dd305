"""The families of language models whose weights can be packed, and where each keeps its parts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from thinner.core.errors import ThinnerError

HEAD = "lm_head"


class Branch(NamedTuple):
    """One of the two residual branches of a block. The layers' names are those in its `body`."""

    kind: Literal["attention", "feed-forward"]
    norm: str
    body: str
    readers: tuple[str, ...]
    """The layers that read the norm's output."""
    writer: str
    """The layer whose output is added to the residual stream."""
    feeder: str | None = None
    """The reader in whose outputs the writer's inputs are linear, if there is one."""

    @property
    def layers(self) -> tuple[str, ...]:
        return *self.readers, self.writer


@dataclass(frozen=True)
class Family:
    """The names of a model's parts, and what llama.cpp calls and expects of such a model."""

    architecture: str
    blocks: str
    table: str
    last_norm: str
    branches: tuple[Branch, Branch]
    settings: dict[str, tuple[Any, ...]]
    """The values that llama.cpp can compute, for each setting that a GGUF file cannot state."""
    cuts_heads: bool = False
    """Whether llama.cpp lets the heads together be narrower than the residual stream."""

    def layers(self, index: int, branch: Branch) -> Iterator[str]:
        """Yield the full names of a branch's layers in one block."""
        return (f"{self.blocks}.{index}.{branch.body}.{layer}" for layer in branch.layers)


_LLAMA = Family(
    "llama",
    "model.layers",
    "model.embed_tokens",
    "model.norm",
    (
        Branch(
            "attention", "input_layernorm", "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj", "v_proj"
        ),
        Branch(
            "feed-forward",
            "post_attention_layernorm",
            "mlp",
            ("gate_proj", "up_proj"),
            "down_proj",
            "up_proj",
        ),
    ),
    {"hidden_act": ("silu", "swish")},
    cuts_heads=True,
)
_GPT2 = Family(
    "gpt2",
    "transformer.h",
    "transformer.wte",
    "transformer.ln_f",
    (
        Branch("attention", "ln_1", "attn", ("c_attn",), "c_proj"),
        Branch("feed-forward", "ln_2", "mlp", ("c_fc",), "c_proj"),
    ),
    {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
)
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": replace(_LLAMA, architecture="qwen2", cuts_heads=False),
    "qwen3": replace(_LLAMA, architecture="qwen3", settings=_LLAMA.settings | {"attention_bias": (False,)}),
    "gpt2": _GPT2,
}
"""By the `model_type` of transformers."""


def family_of(model: Any) -> Family:
    """Return a model's family, or say what would do."""
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if kind not in FAMILIES or not hasattr(model, HEAD):
        raise ThinnerError(
            "This runtime takes a causal language model of transformers, of the types "
            f"{', '.join(FAMILIES)}, and not a {type(model).__name__}. Load one with AutoModelForCausalLM, "
            "or choose another runtime."
        )
    return FAMILIES[kind]


def matrix_of(layer: Any) -> Tensor:
    """Return a layer's weight with a row for each output or token. GPT-2's layers keep it transposed."""
    return layer.weight if isinstance(layer, nn.Linear | nn.Embedding) else layer.weight.T


def is_tied(model: nn.Module) -> bool:
    """Return whether the head multiplies by the embedding's own matrix, packed or not."""
    table, head = (next(model.get_submodule(name).parameters()) for name in (family_of(model).table, HEAD))
    return table is head


def head_width(config: Any) -> int:
    """Return the number of channels in one head."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
