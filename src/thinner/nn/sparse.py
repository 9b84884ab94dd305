"""The module that runs a part of a model on the sparse kernels, and its program, which any CPU can run."""

import math
from typing import Annotated, Any, Literal, Self, TypeAlias

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator
from torch import Tensor, nn

from thinner.core.errors import ThinnerError, require

Activation: TypeAlias = Literal[
    "identity",
    "relu",
    "relu6",
    "leaky_relu",
    "gelu",
    "gelu_tanh",
    "silu",
    "sigmoid",
    "hardsigmoid",
    "hardswish",
]
KernelName: TypeAlias = Literal["sparse-conv", "sparse-panel", "winograd", "dsc", "dense", "dense-onednn"]
_Count: TypeAlias = Annotated[int, Field(gt=0, le=2**24)]
_Side: TypeAlias = Annotated[int, Field(gt=0, le=128)]
_Margin: TypeAlias = Annotated[int, Field(ge=0, le=1024)]
_OPS = "thinner.kernels.native.ops"
"""Importing it registers the op."""


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Choice(_Data):
    """The kernel that runs a step. Any choice gives the same outputs, on any CPU."""

    kernel: KernelName = "sparse-conv"
    run: Literal[1, 2, 4] = 1
    """How many neighbouring output channels share each load of the input."""
    threshold: Annotated[float, Field(ge=0, le=1)] = 4 / 9
    """For "dsc", the density up to which a kernel is sparse."""

    def __str__(self) -> str:
        name = f"dsc {self.threshold:.2f}" if self.kernel == "dsc" else self.kernel
        return f"{name} x{self.run}" if self.run > 1 else name


class Step(_Data):
    """activation(convolution(source) + bias + residual), or the maximum of each window if it `pools`.

    A linear layer is a 1x1 convolution. Operands are numbered: the program's inputs, then each step's result.
    """

    layer: str = ""
    """The name of the module whose weight it applies, if any."""
    source: NonNegativeInt = 0
    residual: NonNegativeInt | None = None
    inputs: _Count
    outputs: _Count
    groups: _Count = 1
    kernel: tuple[_Side, _Side] = (1, 1)
    stride: tuple[_Side, _Side] = (1, 1)
    dilation: tuple[_Side, _Side] = (1, 1)
    padding: tuple[tuple[_Margin, _Margin], tuple[_Margin, _Margin]] = ((0, 0), (0, 0))
    """Before and after, along each axis."""
    border: Literal["constant", "reflect", "replicate", "circular"] = "constant"
    pools: bool = False
    activation: Activation = "identity"
    slope: float = 0.0
    nonzeros: NonNegativeInt = 0
    choice: Choice = Choice()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.inputs % self.groups or self.outputs % self.groups or self.nonzeros > self.size:
            raise ValueError("groups or nonzeros does not suit the layer")
        return self

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.outputs, self.inputs // self.groups, *self.kernel

    @property
    def size(self) -> int:
        """The number of its weights, with the zeros."""
        return math.prod(self.shape)


class Program(_Data):
    """Steps that do what a module did. The last one's result is returned."""

    arity: Annotated[int, Field(gt=0, le=16)] = 1
    spatial: bool
    """Whether its tensors are images. If not, their channels come last."""
    steps: tuple[Step, ...] = Field(min_length=1)
    layout: Literal["kept", "plain", "channels_last"] = "plain"
    """The strides of the result: as the kernels leave them, for another program, or as the module's were."""
    int8: bool = False

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if any(max(s.source, s.residual or 0) >= self.arity + n for n, s in enumerate(self.steps)):
            raise ValueError("a step reads a result that comes after it")
        return self

    @property
    def ends_channels_last(self) -> bool:
        """Whether the result leaves the kernels' layout for one with the channels of each place together."""
        return self.layout == "channels_last" or (self.layout == "plain" and not self.spatial)


class Compiled(nn.Module):
    """A module that runs a program on the sparse kernels, for inference.

    `mask` has a bit for each weight, and `values` those that are not zero. `affine` has each output
    channel's bias and, for 8-bit values, its scale.
    """

    mask: Tensor

    def __init__(self, program: Program) -> None:
        super().__init__()
        require(_OPS, "sparse")
        self.text, steps = program.model_dump_json(), program.steps
        dtype, rows = (torch.int8, 2) if program.int8 else (torch.float32, 1)
        values = torch.zeros(sum(s.nonzeros for s in steps), dtype=dtype)
        self.values = nn.Parameter(values, requires_grad=False)
        self.affine = nn.Parameter(torch.zeros(rows, sum(s.outputs for s in steps), dtype=torch.float32))
        self.register_buffer("mask", torch.zeros(sum((s.size + 7) // 8 for s in steps), dtype=torch.uint8))

    @property
    def program(self) -> Program:
        return Program.model_validate_json(self.text)

    def forward(self, input: Tensor, *others: Tensor) -> Any:
        if self.training:
            raise ThinnerError(
                "A compiled model only does inference. Call its eval(), or train the original."
            )
        tensors = self.mask, self.values, self.affine
        return torch.ops.thinner.run_program(
            [input, *others], *tensors, self.text, torch.compiler.is_compiling()
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        require(_OPS, "sparse")
        super().__setstate__(state)

    def extra_repr(self) -> str:
        return "\n".join(f"{step.layer}: {step.choice}" for step in self.program.steps if step.layer)


def is_compiled(model: nn.Module) -> bool:
    """Return whether any part of a model runs on the sparse kernels."""
    return any(isinstance(module, Compiled) for module in model.modules())
