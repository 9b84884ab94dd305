"""The edits that slice, replace or remove parts of a model."""

from functools import reduce
from typing import Annotated, Any, Literal, Self, TypeAlias

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from thinner.core.errors import ThinnerError
from thinner.core.torch_private import forward_pre_hooks, pruned_tensor_name, state_dict_hooks
from thinner.core.weights import Ties, device_of, dtype_of
from thinner.graph.edits.base import Factor, Length, Strict, replace_modules, settings_of, tensor_at
from thinner.nn import Bypass, Factorized
from thinner.nn.shim import Rewrite, Shim
from thinner.nn.sparse import Compiled, Program

Size: TypeAlias = int | list[int]
MOST_OUTPUTS, MOST_WEIGHTS = 2**20, 2**30

_COUNTS = ("num_classes", "num_labels")
_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)


class Slice(Strict):
    """Keep some positions along axes of one length. Tied tensors stay tied."""

    edit: Literal["slice"] = "slice"
    axes: list[tuple[str, NonNegativeInt]]
    keep: list[NonNegativeInt]

    def apply(self, model: nn.Module) -> None:
        for name, axis in self.axes:
            tensor = tensor_at(model, name)
            if len(self.keep) > tensor.shape[axis]:
                raise ThinnerError(f"{name} is {list(tensor.shape)}, too small to keep {len(self.keep)} of")
            tensor.data = tensor.data.index_select(axis, torch.tensor(self.keep, device=tensor.device).long())
            tensor.grad = None


class SetSize(Strict):
    """Change an attribute that holds an integer, or a sequence of them."""

    edit: Literal["set"] = "set"
    module: str
    attribute: str
    old: Size
    new: Size

    def apply(self, model: nn.Module) -> None:
        module = model.get_submodule(self.module)
        found = vars(module).get(self.attribute)
        if as_size(found) != self.old:
            raise ThinnerError(f"{self.module}.{self.attribute} is {found!r}, where {self.old} is expected")
        kind: Any = type(found)
        setattr(module, self.attribute, kind(self.new))


class SetShim(Strict):
    """Give a module these rewrites of sizes in its code, in place of any that it had."""

    edit: Literal["shim"] = "shim"
    module: str
    rewrites: list[Rewrite]

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        if not all(0 <= rewrite.position < rewrite.arity for rewrite in self.rewrites):
            raise ValueError("a rewrite's position is not among its integers")
        return self

    def apply(self, model: nn.Module) -> None:
        module = model.get_submodule(self.module)
        if earlier := Shim.find(module):
            earlier.remove()
        if self.rewrites:
            Shim(module, self.rewrites).install()


class Factorize(Strict):
    """Replace a layer, wherever the model holds it, by a row of factors whose weights are yet to be set."""

    edit: Literal["factorize"] = "factorize"
    module: str
    factors: list[Factor] = Field(min_length=2, max_length=16)

    def apply(self, model: nn.Module) -> None:
        old = model.get_submodule(self.module)
        if (weight := next(old.parameters(), None)) is None:
            raise ThinnerError(f"{self.module} has no weights to factorize")
        new = Factorized(*(factor.build(device=weight.device, dtype=weight.dtype) for factor in self.factors))
        replace_modules(model, {old: new.requires_grad_(weight.requires_grad).train(old.training)})


class FactorizeTable(Strict):
    """Shorten the rows of an embedding or a linear layer, tied or not. The weights are yet to be set.

    A linear layer widens what is looked up, and another narrows what is scored.
    """

    edit: Literal["table"] = "table"
    weight: str
    rank: Length

    def apply(self, model: nn.Module) -> None:
        old = model.get_parameter(self.weight)
        holders = Ties(model).holders(old).values()
        if self.rank > old.shape[-1] or not all(isinstance(m, nn.Embedding | nn.Linear) for m in holders):
            raise ThinnerError(f"{self.weight} is no table with rows of at least {self.rank}")
        widen, narrow = (
            Factor(inputs=n, outputs=m).build(device=old.device, dtype=old.dtype)
            for n, m in ((self.rank, old.shape[1]), (old.shape[1], self.rank))
        )
        rows, new = nn.Parameter(old.new_empty(len(old), self.rank), old.requires_grad), {}
        for module in holders:
            looks_up = isinstance(module, nn.Embedding)
            module.weight = rows
            setattr(module, "embedding_dim" if looks_up else "in_features", self.rank)
            linear = (widen if looks_up else narrow).requires_grad_(old.requires_grad)
            factors = (module, linear) if looks_up else (linear, module)
            new[module] = Factorized(*factors).train(module.training)
        replace_modules(model, dict(new))


class Drop(Strict):
    """Replace a block by a `Bypass` or, if it is `simple` and only ever takes one tensor, by an Identity."""

    edit: Literal["drop"] = "drop"
    module: str
    passes: bool
    length: Annotated[int, Field(gt=0, le=64)] | None = None
    simple: bool = False
    echoes: list[NonNegativeInt | str | None] = Field(default=[], max_length=63)

    def stand_in(self, model: nn.Module) -> nn.Module:
        """Return a module to put in the block's place."""
        old = model.get_submodule(self.module)
        new = nn.Identity() if self.simple else Bypass(self.passes, self.length, self.echoes)
        vars(new).update(settings_of(old) | vars(new))
        return new.train(old.training)

    def apply(self, model: nn.Module) -> None:
        replace_modules(model, {model.get_submodule(self.module): self.stand_in(model)})


class AddBias(Strict):
    """Give a layer a bias of zeros, unless it has one."""

    edit: Literal["bias"] = "bias"
    layer: str

    def apply(self, model: nn.Module) -> None:
        layer, weight = model.get_submodule(self.layer), model.get_parameter(f"{self.layer}.weight")
        if layer.bias is None:
            layer.bias = nn.Parameter(weight.new_zeros(len(weight)), weight.requires_grad)


class Fold(Strict):
    """Give a layer a bias, and leave of the BatchNorm after it only its children, such as an activation."""

    edit: Literal["fold"] = "fold"
    layer: str
    norm: str

    def apply(self, model: nn.Module) -> None:
        norm = model.get_submodule(self.norm)
        AddBias(layer=self.layer).apply(model)
        rest = [child for child in norm.children() if type(child) is not nn.Identity] or [nn.Identity()]
        new = nn.Sequential(*rest) if len(rest) > 1 else rest[0]
        replace_modules(model, {norm: new.train(norm.training)})


class Delete(Strict):
    """Take items out of a list of modules. The rest move up, and with them each `layer_idx` into a cache."""

    edit: Literal["delete"] = "delete"
    module: str
    items: list[NonNegativeInt]

    def apply(self, model: nn.Module) -> None:
        holder = model.get_submodule(self.module)
        if not isinstance(holder, nn.ModuleList | nn.Sequential):
            raise ThinnerError(f"{self.module} is no list of modules")
        for index, item in enumerate(holder):
            for module in item.modules():
                if vars(module).get("layer_idx") == index:
                    vars(module)["layer_idx"] -= sum(gone < index for gone in self.items)
        for index in sorted(set(self.items), reverse=True):
            del holder[index]


class Configure(Strict):
    """Change sizes that the model's config already has, by their paths in it."""

    edit: Literal["configure"] = "configure"
    values: dict[Annotated[str, Field(pattern=r"^[a-z]\w*(\.[a-z]\w*)*$")], int | list[int] | list[str]]

    def apply(self, model: nn.Module) -> None:
        for path, value in self.values.items():
            *scopes, key = path.split(".")
            holder = reduce(lambda config, scope: vars(config)[scope], scopes, model.config)
            if key not in vars(holder) or not isinstance(vars(holder)[key], type(value) | None):
                raise ThinnerError(f"the config has no size {path!r}")
            vars(holder)[key] = value


def as_size(value: Any) -> Size | None:
    """Return an attribute's value as an integer or a list of integers, if it is one."""
    if type(value) in (list, tuple, torch.Size) and value and all(type(item) is int for item in value):
        return list(value)
    return value if type(value) is int else None


class NewHead(Strict):
    """Put a layer, whose weights are yet to be set, in a module's place. Counts of classes follow it."""

    edit: Literal["head"] = "head"
    module: str
    layer: Factor

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.layer.outputs > MOST_OUTPUTS or self.layer.size > MOST_WEIGHTS:
            raise ValueError(f"a head has at most {MOST_OUTPUTS:,} outputs and {MOST_WEIGHTS:,} weights")
        return self

    def apply(self, model: nn.Module) -> None:
        old, path = model.get_submodule(self.module), self.module.split(".")
        before = next((len(p) for p in reversed(list(old.parameters()))), 0)
        around = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        for holder in (*around, *(vars(module).get("config") for module in around)):
            for name in _COUNTS:
                if getattr(holder, name, None) == before:
                    setattr(holder, name, self.layer.outputs)
                    self._forget_classes(holder)
        new = self.layer.build(device=device_of(model), dtype=dtype_of(model))
        model.set_submodule(self.module, new.train(old.training))

    def _forget_classes(self, holder: Any) -> None:
        """Reset the names of the old classes in a configuration, and the loss that suited them."""
        if hasattr(holder, "id2label"):
            holder.id2label = {index: f"LABEL_{index}" for index in range(self.layer.outputs)}
            holder.label2id = {name: index for index, name in holder.id2label.items()}
            holder.problem_type = None


class Compile(Strict):
    """Replace a module, or the model itself, by a program whose weights are yet to be set."""

    edit: Literal["compile"] = "compile"
    module: str
    program: Program

    @property
    def size(self) -> int:
        """The number of its weights, with the zeros."""
        return sum(step.size for step in self.program.steps)

    def apply(self, model: nn.Module) -> None:
        old = model.get_submodule(self.module)
        new = Compiled(self.program).train(old.training)
        vars(new).update({key: value for key, value in settings_of(old).items() if not hasattr(new, key)})
        if old is model:
            ours = {key: value for key, value in vars(model).items() if key.startswith("_thinner_")}
            model.__class__, model.__dict__ = Compiled, vars(new) | ours
        else:
            replace_modules(model, {old: new})


class Unparametrize(Strict):
    """Replace each tensor that a module computes from its parameters by a parameter of its value."""

    edit: Literal["unparametrize"] = "unparametrize"
    module: str

    @torch.no_grad()
    def apply(self, model: nn.Module) -> None:
        module = model.get_submodule(self.module)
        if not computes_weights(module):
            raise ThinnerError(f"{self.module} has no weight_norm or other parametrization")
        trainable = any(parameter.requires_grad for parameter in module.parameters())
        for name in (*_remove_hooks(module), *_remove_parametrizations(module)):
            module.get_parameter(name).requires_grad_(trainable)
        # torch leaves behind hooks that would look for the old tensors in a state dict.
        for hooks in state_dict_hooks(module):
            for key, hook in list(hooks.items()):
                if getattr(hook, "hook", hook).__module__.startswith("torch.nn.utils."):
                    del hooks[key]


def computes_weights(module: nn.Module) -> bool:
    """Return whether the module has a parametrization, or one of the hooks that torch used before those."""
    hooks = forward_pre_hooks(module).values()
    return parametrize.is_parametrized(module) or any(isinstance(hook, _HOOKS) for hook in hooks)


def _remove_hooks(module: nn.Module) -> list[str]:
    names = []
    for key, hook in list(forward_pre_hooks(module).items()):
        if isinstance(hook, _HOOKS):
            hook.remove(module)
            del forward_pre_hooks(module)[key]
            names.append(pruned_tensor_name(hook) if isinstance(hook, BasePruningMethod) else hook.name)
    return names


def _remove_parametrizations(module: Any) -> list[str]:
    """Remove them without `remove_parametrizations`, which changes a class that copies share."""
    if not parametrize.is_parametrized(module):
        return []
    values = {name: compute.eval()().clone() for name, compute in module.parametrizations.items()}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        setattr(module, name, nn.Parameter(value.contiguous()))
    return list(values)


Resizing = Slice | SetSize | SetShim | Delete | Configure
Replacing = Factorize | FactorizeTable | Drop | NewHead | AddBias | Fold | Unparametrize | Compile
