"""The parts that edits share: strict data classes, the description of a new layer, and module surgery."""

import math
from typing import Annotated, Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from torch import Tensor, nn

from thinner.core.torch_private import child_table

Length: TypeAlias = Annotated[int, Field(gt=0, lt=2**31)]
Reach: TypeAlias = Annotated[int, Field(ge=0, le=2**20)]
Stride: TypeAlias = Annotated[int, Field(gt=0, le=2**20)]


class Strict(BaseModel):
    """The base class of saved data, which is immutable and has no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        """Stop at a list's first wrong item, since an error for each of millions would fill the memory."""
        schema = handler(source)
        parts = [schema]
        for part in parts:
            if isinstance(part, dict) and part.get("type") in ("list", "tuple"):
                part["fail_fast"] = True
            if isinstance(part, dict | list):
                parts += part.values() if isinstance(part, dict) else part
        return schema


class Factor(Strict):
    """The description of a new layer: a linear one, or a convolution if it has a kernel."""

    inputs: Length
    outputs: Length
    bias: bool = False
    kernel: list[Stride] = Field(default=[], max_length=3)
    stride: list[Stride] = []
    padding: list[Reach] = []
    dilation: list[Stride] = []
    groups: Length = 1

    @property
    def size(self) -> int:
        return self.outputs * (self.inputs // self.groups * math.prod(self.kernel) + (1 if self.bias else 0))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if {len(self.stride), len(self.padding), len(self.dilation)} != {len(self.kernel)}:
            raise ValueError("kernel, stride, padding and dilation differ in length")
        if self.inputs % self.groups or self.outputs % self.groups or (self.groups > 1 and not self.kernel):
            raise ValueError("groups does not suit the layer")
        return self

    def build(self, **where: Any) -> nn.Module:
        """Make the layer with its weights unset, on the device and in the dtype given in `where`."""
        kind = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(self.kernel)]
        window = (self.kernel, self.stride, self.padding, self.dilation)
        geometry = (*map(tuple, window), self.groups) if self.kernel else ()
        return nn.utils.skip_init(kind, self.inputs, self.outputs, *geometry, bias=self.bias, **where)


def replace_modules(model: nn.Module, new: dict[nn.Module, nn.Module]) -> None:
    """Put each new module at every place where `model` holds the old one."""
    for parent in list(model.modules()):
        for name, child in child_table(parent).items():
            if child in new:
                child_table(parent)[name] = new[child]


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Return the plain attributes that the code around a module may read, such as its kind of attention."""
    return {k: v for k, v in vars(module).items() if isinstance(v, int | float | str) and k[0] != "_"}


def tensor_at(model: nn.Module, name: str) -> Tensor:
    """Return a parameter, a buffer or a plain attribute, by its full name."""
    module, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(module), attribute)
