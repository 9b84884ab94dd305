"""Gates on the channels of convolutions."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from thinner.core.batches import Batch
from thinner.distillation.distiller import HeldOutScore
from thinner.dynamic.builder import KEEP_ZEROS, NoPlaceError, RouterBuilder, next_convolution
from thinner.dynamic.method import AdaptiveMethod, GateHook, RouterTraining
from thinner.graph import Op
from thinner.graph.layers import sole_reader
from thinner.nn.routers import Features, RoutedModule
from thinner.nn.routers.base import PendingCall
from thinner.nn.routers.gates import Boosting, Excitation
from thinner.registry import register
from thinner.training import Terms, TrainingSummary
from thinner.training.labels import label_loss


@register("se", "dynamic", paper="Squeeze-and-Excitation Networks, Hu 2018", needs=("data", "steps"))
class SqueezeExcitation(AdaptiveMethod):
    """Scale each channel by a function of all the channels' means. It adds a little work and skips none.

    x sigmoid(W2 relu(W1 mean x)) follows the last convolution of each residual branch or, without any, every
    convolution. W2 starts at zero, which gives x / 2, so the convolution's weights are doubled. Unlike the
    other methods it also learns from a classifier's labels, if any, as it has nothing to win back.
    """

    reduction: int = Field(default=16, ge=1)

    skips: ClassVar[bool] = False

    def attach(self, builder: RouterBuilder) -> None:
        convs = builder.convolutions
        ends = [name for name, op in convs.items() if (r := sole_reader(op.outputs[0])) and r.name == "add"]
        if not (names := ends or list(convs)):
            raise NoPlaceError(
                "The model has no plain 2-D convolution for a gate to follow.", "Choose 'aig'."
            )
        builder.route(Excitation, [RoutedModule(name) for name in names], reduction=self.reduction)
        for name in names:
            for parameter in builder.model.get_submodule(name).parameters():
                parameter.detach().mul_(2)

    def train(self, training: RouterTraining) -> TrainingSummary:
        loss = label_loss if training.outputs.logits else None
        distiller = training.distiller()
        score = HeldOutScore(distiller, training.sample.held_out, loss)
        return training.trainer.train(training.model, [distiller], loss=loss, score=score)


@register(
    "fbs",
    "dynamic",
    paper="Dynamic Channel Pruning: Feature Boosting and Suppression, Gao 2019",
    needs=("data", "steps"),
)
class FeatureBoosting(AdaptiveMethod):
    """Each convolution computes only the channels that a gate expects most of, and the next reads only those.

    The gains are a = relu(W mean |x| + b), and the k highest scale the normalised outputs, with an L1 penalty
    on those that are kept. k falls during training. Here b starts between 0.5 and 1.5, in the order of the
    channels' importance, and the filters are divided by it. Residual streams are not gated.
    """

    penalty: float = Field(default=1e-4, ge=0)
    """The factor on the mean of the kept gains."""

    def attach(self, builder: RouterBuilder) -> None:
        convs = builder.convolutions
        readers = {name: reader for name, op in convs.items() if (reader := next_convolution(op, KEEP_ZEROS))}
        if not readers:
            raise NoPlaceError(
                "The model has no channels to gate: no plain 2-D convolution feeds just one other "
                "convolution, through an activation.",
                "Choose 'aig'.",
            )
        sources = {reader.module: name for name, reader in readers.items() if reader.module in convs}
        names = [name for name in convs if name in readers or name in sources]
        routed_modules = [
            RoutedModule(
                name,
                reads=Features("map", convs[name].inputs[0].shape[1]) if name in readers else None,
                source=names.index(sources[name]) if name in sources else None,
            )
            for name in names
        ]
        gains = {name: _first_gains(builder, name, reader) for name, reader in readers.items()}
        gates = builder.route(Boosting, routed_modules).gates
        for name, gain in gains.items():
            gates[str(names.index(name))].bias.detach().copy_(gain)
            for parameter in builder.model.get_submodule(name).parameters():
                parameter.detach().div_(gain.view(-1, *[1] * (parameter.ndim - 1)))

    def train(self, training: RouterTraining) -> TrainingSummary:
        return training.distill(BoostingHook(self, training), boldly=True)


class BoostingHook(GateHook):
    """Computes every channel, and masks those that would be skipped."""

    def relaxed(self, index: int, call: PendingCall) -> Tensor:
        y = call()
        if not call.routed.reads:
            return y
        gains, winners = self.router.winners(index, call.x, self.rate(start=1))
        self.seen[index] = gains
        return y * gains.new_zeros(y.shape[:2]).scatter(1, winners, gains)[..., None, None]

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        return terms | {"gains": self.method.penalty * torch.cat(list(self.seen.values()), 1).mean()}


def _first_gains(builder: RouterBuilder, name: str, reader: Op) -> Tensor:
    """Spread the gains from 0.5 to 1.5, by each channel's size times that of the weights reading it."""
    sizes: list[Tensor] = []
    module: Any = builder.model.get_submodule(reader.module)
    weight = builder.model.get_submodule(name).get_parameter("weight")
    if reader.module in builder.convolutions:
        with module.register_forward_pre_hook(lambda _, args: sizes.append(args[0].float().norm(dim=(2, 3)))):
            builder.batch.run(builder.model)
        importance = sizes[0].mean(0) * module.weight.transpose(0, 1).flatten(1).norm(dim=1)
    else:
        importance = weight.flatten(1).norm(dim=1)
    return (0.5 + importance.argsort().argsort() / len(importance)).to(weight)
