"""The interface of a method that fits a frozen backbone to one task, and the two baselines."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from thinner.core.errors import ThinnerError
from thinner.core.state import clone
from thinner.core.torch_private import AnyRunningNorm
from thinner.core.weights import named_tensors
from thinner.graph.edits.plan import apply_edits
from thinner.graph.layers import Layer
from thinner.multitask.backbone import Backbone
from thinner.multitask.staged_training import StagedTraining
from thinner.multitask.wrappers import AddedPart
from thinner.registry import id_of, make_method
from thinner.training.options import Options


class Adaptation(Options):
    """What a task adds to the backbone besides its head. The fields are the method's options."""

    rate: ClassVar[float | None] = None
    """The learning rate. None takes the one that suits the backbone's own weights."""

    @property
    def owns_norms(self) -> bool:
        """Whether the task has its own normalisation layers and biases."""
        return True

    def owns(self, parameter: Tensor) -> bool:
        """Tell whether the task has its own copy of one of the backbone's parameters."""
        return self.owns_norms and parameter.ndim < 2

    def resolved(self, backbone: Backbone) -> Self:
        """Return a copy with the options that depend on the backbone spelled out, for a task's file."""
        return self

    def attach(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        """Add the method's parts to a task's view of the backbone."""
        return model

    def build(self, backbone: Backbone, outputs: int | None) -> nn.Module:
        """Build a task's untrained network, in which only its own parameters require gradients."""
        own = [name for name, p in backbone.model.named_parameters() if self.owns(p)]
        model = self.attach(backbone.view(outputs, own), backbone)
        shared = set(backbone.model.parameters())
        for parameter in model.parameters():
            parameter.requires_grad_(parameter not in shared and parameter.is_floating_point())
        return model

    def train(self, model: nn.Module, outputs: int | None, staged: StagedTraining) -> Self:
        """Train the network in place, and return the method that builds what it has become."""
        self.run(model, outputs, staged)
        return self

    def run(self, model: nn.Module, outputs: int | None, staged: StagedTraining, **stage: Any) -> None:
        """Run one stage of training, with the keywords of `StagedTraining.run`."""
        if not any(p.requires_grad for p in model.parameters()):
            raise ThinnerError("The task has nothing to train. Give it outputs=, or choose another method.")
        new_heads = [] if outputs is None else [staged.backbone.head_in(model)]
        staged.run(model, new_heads, rate=self.rate, train_mode=self.owns_norms, **stage)

    def own_tensors(self, model: nn.Module, backbone: Backbone) -> dict[str, Tensor]:
        """Return the tensors that a task's file holds, in the order of their names."""
        shared = set(backbone.model.parameters())
        kinds = (AddedPart, AnyRunningNorm) if self.owns_norms else AddedPart
        buffers = {b for m in model.modules() if isinstance(m, kinds) for b in m.buffers()}
        return {
            name: tensor
            for name, tensor in sorted(named_tensors(model).items())
            if (tensor not in shared if isinstance(tensor, nn.Parameter) else tensor in buffers)
            and (tensor.is_floating_point() or tensor.dtype == torch.bool)
        }

    @torch.no_grad()
    def fine_tune_first(self, model: nn.Module, outputs: int | None, staged: StagedTraining) -> nn.Module:
        """Spend the first third of the steps on a fine-tuned copy, whose head and norms `model` takes."""
        tuned = FineTune().build(staged.backbone, outputs)
        FineTune().run(tuned, outputs, staged, during=(0, 1 / 3))
        theirs = named_tensors(tuned)
        for name, tensor in self.own_tensors(model, staged.backbone).items():
            tensor.copy_(theirs.get(name, tensor))
        return tuned

    @torch.no_grad()
    def fuse(self, model: nn.Module, backbone: Backbone, outputs: int | None) -> nn.Module:
        """Return a model of the backbone's own class, with the weights that the task's network computes."""
        plain = clone(backbone.model)
        apply_edits(plain, [] if outputs is None else [backbone.head_edit(outputs)])
        for name, tensor in named_tensors(plain).items():
            if (value := attrgetter(name)(model)).shape == tensor.shape:  # a cache may have grown
                tensor.copy_(value)
        for parameter in plain.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        return plain


class LayerAdaptation(Adaptation):
    """An adaptation that adds a part to each of the backbone's layers."""

    layers: tuple[str, ...] | None = None
    """Patterns such as "layer3.*". By default, every linear layer and dense convolution."""

    def suits(self, layer: Layer, backbone: Backbone) -> bool:
        """Tell whether the layer can take the part."""
        return True

    def adapt(self, model: nn.Module, layer: Layer) -> None:
        """Add the part to one layer."""
        raise NotImplementedError

    def chosen(self, backbone: Backbone) -> list[Layer]:
        """List the layers that get a part."""
        layers = [layer for layer in backbone.choose_layers(self.layers) if self.suits(layer, backbone)]
        if not layers:
            raise ThinnerError(f"The backbone has no layer for {type(self).__name__}. Choose another method.")
        return layers

    def resolved(self, backbone: Backbone) -> Self:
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


def make_adaptation(method: str | Adaptation, options: Mapping[str, Any] | None) -> Adaptation:
    """Return the method that `method` names. The baselines are not in the catalogue."""
    if isinstance(method, str) and method in BASELINES:
        method = BASELINES[method]()
    return make_method(method, Adaptation, "adaptation", options=options)


def adaptation_id(adaptation: Adaptation) -> str:
    """Return the id from which `make_adaptation` builds a method of this class."""
    return next((id for id, baseline in BASELINES.items() if type(adaptation) is baseline), id_of(adaptation))
