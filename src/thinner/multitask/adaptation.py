"""The shape of a method that fits a frozen backbone to one task, and the two baselines."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from thinner.core.errors import ThinnerError
from thinner.core.state import clone, named_tensors
from thinner.core.torch_private import AnyRunningNorm
from thinner.graph.edits.plan import apply_edits
from thinner.graph.layers import Layer
from thinner.multitask.backbone import Backbone
from thinner.multitask.trainer import Trainer
from thinner.multitask.wrappers import Added, Around
from thinner.registry import lookup
from thinner.training.options import Options


class Adaptation(Options):
    """What a task adds to the backbone besides its head. Its fields are its options."""

    rate: ClassVar[float | None] = None
    """Its learning rate, if not that for the backbone's own weights."""

    @property
    def owns_norms(self) -> bool:
        """Whether the task has its own normalisation layers and biases."""
        return True

    def owns(self, parameter: Tensor) -> bool:
        """Whether the task has its own copy of one of the backbone's parameters."""
        return self.owns_norms and parameter.ndim < 2

    def settled(self, backbone: Backbone) -> Self:
        """With the options that depend on the backbone spelled out, as a task's file holds them."""
        return self

    def attach(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        """Add the method's parts to a task's view of the backbone."""
        return model

    def build(self, backbone: Backbone, outputs: int | None) -> nn.Module:
        """A task's untrained network. Only its own parameters ask for gradients."""
        own = [name for name, p in backbone.model.named_parameters() if self.owns(p)]
        model = self.attach(backbone.view(outputs, own), backbone)
        shared = set(backbone.model.parameters())
        for parameter in model.parameters():
            parameter.requires_grad_(parameter not in shared and parameter.is_floating_point())
        return model

    def train(self, model: nn.Module, outputs: int | None, trainer: Trainer) -> Self:
        """Train the network in place, and return the method that builds what it has become."""
        self.run(model, outputs, trainer)
        return self

    def run(self, model: nn.Module, outputs: int | None, trainer: Trainer, **stage: Any) -> None:
        """One stage of training."""
        backbone = trainer.backbone
        if not any(p.requires_grad for p in model.parameters()):
            raise ThinnerError("The task has nothing to train. Give it outputs=, or choose another method.")
        head = (model.model if isinstance(model, Around) else model).get_submodule(backbone.head)
        trainer.run(
            model, [] if outputs is None else [head], rate=self.rate, train_mode=self.owns_norms, **stage
        )

    def own_tensors(self, model: nn.Module, backbone: Backbone) -> dict[str, Tensor]:
        """All that a task's file holds, in the order of the names."""
        shared = set(backbone.model.parameters())
        kinds = (Added, AnyRunningNorm) if self.owns_norms else Added
        buffers = {b for m in model.modules() if isinstance(m, kinds) for b in m.buffers()}
        return {
            name: tensor
            for name, tensor in sorted(named_tensors(model).items())
            if (tensor not in shared if isinstance(tensor, nn.Parameter) else tensor in buffers)
            and (tensor.is_floating_point() or tensor.dtype == torch.bool)
        }

    @torch.no_grad()
    def fine_tune_first(self, model: nn.Module, outputs: int | None, trainer: Trainer) -> nn.Module:
        """Spend the first third of the steps on a fine-tuned copy, whose head and norms `model` takes."""
        tuned = FineTune().build(trainer.backbone, outputs)
        FineTune().run(tuned, outputs, trainer, during=(0, 1 / 3))
        theirs = named_tensors(tuned)
        for name, tensor in self.own_tensors(model, trainer.backbone).items():
            tensor.copy_(theirs.get(name, tensor))
        return tuned

    @torch.no_grad()
    def fuse(self, model: nn.Module, backbone: Backbone, outputs: int | None) -> nn.Module:
        """The backbone's own class, with the weights that the task's network computes."""
        plain = clone(backbone.model)
        apply_edits(plain, [] if outputs is None else [backbone.head_edit(outputs)])
        for name, tensor in named_tensors(plain).items():
            if (value := attrgetter(name)(model)).shape == tensor.shape:  # a cache may have grown
                tensor.copy_(value)
        for parameter in plain.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        return plain


class LayerAdaptation(Adaptation):
    """Adds a part to each of the graph's layers."""

    layers: tuple[str, ...] | None = None
    """Patterns such as "layer3.*". By default, every linear layer and dense convolution."""

    def suits(self, layer: Layer, backbone: Backbone) -> bool:
        """Whether the layer can take the part."""
        return True

    def adapt(self, model: nn.Module, layer: Layer) -> None:
        """Add the part to one layer."""
        raise NotImplementedError

    def chosen(self, backbone: Backbone) -> list[Layer]:
        """The layers that get a part."""
        layers = [layer for layer in backbone.choose_layers(self.layers) if self.suits(layer, backbone)]
        if not layers:
            raise ThinnerError(f"The backbone has no layer for {type(self).__name__}. Choose another method.")
        return layers

    def settled(self, backbone: Backbone) -> Self:
        return self.model_copy(update={"layers": tuple(layer.weight for layer in self.chosen(backbone))})

    def attach(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        for layer in self.chosen(backbone):
            self.adapt(model, layer)
        return model


class HeadOnly(Adaptation):
    """A new head on the backbone's features as they are."""

    @property
    def owns_norms(self) -> bool:
        return False


class FineTune(Adaptation):
    """A copy of every weight."""

    def owns(self, parameter: Tensor) -> bool:
        return True


BASELINES: dict[str, type[Adaptation]] = {"head": HeadOnly, "fine-tune": FineTune}


def make_adaptation(method: str, options: Mapping[str, Any] | None) -> Adaptation:
    """A baseline, or the registered method of that id."""
    return (BASELINES.get(method) or lookup(method, "adaptation").implementation)(**options or {})
