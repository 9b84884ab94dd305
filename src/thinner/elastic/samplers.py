"""How an elastic model trains: which subnets each step visits, and what they learn."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field

from thinner.compression.shrinker import Shrinker
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs
from thinner.elastic.subnets import switch_of
from thinner.elastic.supernet import Choices, Supernet
from thinner.nn.switch import Subnet, Switch
from thinner.registry import make_method, register
from thinner.strategies.context import least_damage_first
from thinner.training import Hook, Run, Terms
from thinner.training.labels import Loss, Task, label_loss
from thinner.training.options import Options


class SubnetSampler(Options):
    """A way to train a model's subnets together. The fields are the method's options."""

    weight: float = Field(default=1.0, gt=0)
    """What a subnet's loss counts for, beside the whole model's."""

    private: ClassVar[bool] = False
    """Whether each listed width has BatchNorm layers of its own."""
    uses_labels: ClassVar[bool] = False
    """Whether the subnets learn from labels too, where there are any."""
    ways: ClassVar[tuple[str, ...]] = ("channels",)

    def supernet(self, shrinker: Shrinker, choices: Choices, listed: Sequence[float]) -> Supernet:
        """Build the untrained elastic model, with its channels sorted by importance."""
        scores = least_damage_first(shrinker)
        return Supernet.of(shrinker.graph, choices, scores, listed=listed, private=self.private)

    def subnets(self, switch: Switch, progress: float) -> list[Subnet]:
        """Return the subnets that one step trains besides the whole model."""
        raise NotImplementedError


@register("slimmable", "elastic", paper="Slimmable Neural Networks, Yu 2019", needs=("data", "steps"))
class Slimmable(SubnetSampler):
    """Each listed width uses the leading channels and its own BatchNorm. A step sums all their gradients.

    The paper trains from scratch on labels. Here the channels of a trained model are sorted first, and the
    widths also learn the whole model's output, so labels are optional.
    """

    private, uses_labels = True, True

    def subnets(self, switch: Switch, progress: float) -> list[Subnet]:
        return switch.listed


@register(
    "us-net",
    "elastic",
    paper="Universally Slimmable Networks and Improved Training Techniques, Yu 2019",
    needs=("data", "steps"),
)
class USNet(SubnetSampler):
    """Any width in a range. Each step trains the largest, the smallest and some random ones between.

    The largest learns the labels and the original's output, and the rest learn its detached output.
    BatchNorm's statistics are taken afterwards, for each width that is used.
    """

    between: int = Field(default=2, ge=0)
    """The random subnets in a step."""

    def subnets(self, switch: Switch, progress: float) -> list[Subnet]:
        return [switch.uniform(0), *(self.drawn(switch) for _ in range(self.between))]

    def drawn(self, switch: Switch) -> Subnet:
        """Draw a random subnet."""
        return switch.uniform(random.uniform(min(switch.layout.listed), 1))


def make_sampler(method: str | SubnetSampler, options: Mapping[str, Any] | None = None) -> SubnetSampler:
    """Return the sampler that `method` names. "autoslim" and "ofa" are registered as strategies."""
    return make_method(method, SubnetSampler, "elastic", "strategy", options=options)


class Sharing(Hook):
    """A training hook that adds the losses of an elastic model's subnets to that of the whole model.

    Args:
        method: Chooses the subnets of each step: an id as for `make_elastic`, or a sampler.
        outputs: The outputs in which a subnet copies the whole model. By default they are inferred.
        loss: `loss(output, labels)`, for the methods whose subnets learn from labels.
        batch_statistics: Whether BatchNorm uses each batch's statistics even in eval mode, and keeps none.
    """

    def __init__(
        self,
        method: str | SubnetSampler = "us-net",
        outputs: Outputs | None = None,
        loss: Loss | None = label_loss,
        *,
        batch_statistics: bool = False,
    ) -> None:
        self.sampler, self.outputs, self._loss = make_sampler(method), outputs, loss
        self.batch_statistics, self.listed = batch_statistics, list[float]()

    def setup(self, run: Run) -> None:
        self.run, self.switch = run, switch_of(run.model)
        self.listed = self.switch.layout.listed
        self.task = Task(run.model, self._loss if self.sampler.uses_labels else None)
        self.switch.active, self.switch.calibrated = self.switch.whole, {}
        self.switch.batch_statistics = self.batch_statistics

    def finish(self) -> None:
        self.switch.batch_statistics = False

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        self.outputs = outputs = self.outputs or Outputs.infer(output, batch)
        want = {name: tensor.detach() for name, tensor in outputs.select(output, batch).items()}
        terms = dict(terms)
        for index, subnet in enumerate(self.sampler.subnets(self.switch, self.run.progress)):
            with self.switch.at(subnet):
                got, on_labels = self.task(batch)
            damage = outputs.damage(outputs.select(got, batch), want)
            error = damage if on_labels is None else damage + on_labels
            terms[f"subnet {index + 1}"] = self.sampler.weight * error
        return terms

    def __repr__(self) -> str:
        return f"Sharing({self.sampler!r}, {self.listed})"
