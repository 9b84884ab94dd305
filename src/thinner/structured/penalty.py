"""The base of the methods that penalise each unit's scale, and steer that penalty to meet the budget."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from thinner.calibration.taps import consumers
from thinner.graph.coupling import owner
from thinner.graph.layers import find_layers
from thinner.optim import ISTA
from thinner.structured.channels import CandidateUnits, reduced
from thinner.structured.method import PruningHook, Structured
from thinner.structured.scales import Factors, Scales
from thinner.training import Run

_TRAVEL, _SLOWEST, _FASTEST = 6.0, 1e-3, 0.05
"""The scales' learning rate is _TRAVEL / steps, within the two bounds, so they can reach zero in any run."""
_BETA = 0.9
_GRADIENT_CLIP = 4.0
"""A gradient counts as at most so many times its usual size."""
_LOW = 0.2
"""The penalty does not push a group's strongest unit under this, so that no layer is emptied."""
_STEERING = ("start", "mean_square", "pull", "square", "last")
"""The attributes that hold the state of the steering."""


class Penalty(Structured):
    """A method that adds a penalty on each unit's scale, and removes those under one threshold."""

    strength: float | None = Field(default=None, ge=0)
    """The weight of the penalty. By default it is steered, so that the ramp ends at the budget."""
    lift: float = Field(default=0.4, gt=0)
    """A steered penalty is lifted from the units that would stay, largest first, over this share of the ramp.

    In a short run the weights cannot make up for it, and it would crush every unit before enough had died.
    """
    cost_power: float = Field(default=0.5, ge=0, le=2)
    """A unit's penalty is weighted by its cost to this power. With 0, as in the papers, all weigh alike."""


class PenaltyHook(PruningHook):
    """Trains the scales by an optimizer of its own, under a penalty that is lifted when the ramp ends.

    To steer, it draws a line from the threshold that meets the budget at the start down to `floor` times
    that at the end of the ramp. Each unit would follow the line under some strength: what balances the
    loss's pull on it, and closes its gap. The least strength under which enough units do so is taken.
    """

    saved: ClassVar[tuple[str, ...]] = (*PruningHook.saved, "values", "sizes", "weights", *_STEERING)
    floor: ClassVar[float] = 0.0
    per_example: ClassVar[bool] = False
    """Whether the gates differ from one example to the next."""
    momentum: ClassVar[float] = 0.0
    """The optimizer's momentum. It lengthens the steps, so the rate is lowered to make up for it."""

    method: Penalty
    optimizer: Optimizer
    _final: Tensor | None = None

    def setup(self, run: Run) -> None:
        super().setup(run)
        self.scales = self.find_scales()
        self.values, self.units, self.sizes = self.scales.values, self.scales.units, self.scales.sizes
        self._owners = self.channels.owners[self.units]
        self.optimizer, self.weights = self.build_optimizer(), self.weigh()
        with torch.no_grad():
            self.start = max(self.channels.margin(self.scores()), 0)
            self.mean_square, self.last = self._mean_square(), self.values.clone()
        self.pull, self.square = torch.zeros_like(self.last), torch.zeros_like(self.last)
        self._norms = _norms_after(self.channels, self.model)
        self.attached.enter_context(self.scales.attach(self.draw, per_example=self.per_example))

    def find_scales(self) -> Scales:
        """Find what the penalty acts on."""
        return Factors(self.channels, self.model)

    def build_optimizer(self) -> Optimizer:
        """Build the optimizer of the scales. Its rate is set at each step."""
        return adam(self.values)

    def apply_penalty(self, gradient: Tensor, penalties: Tensor, gradient_size: Tensor) -> None:
        """Prepare the step, given the penalty's weight on each value and the usual size of its gradient."""
        raise NotImplementedError

    def weigh(self) -> Tensor:
        """Compute each value's weight in the penalty."""
        unit_costs = self.channels.unit_costs / self.units.bincount()
        return (unit_costs / unit_costs.median())[self.units] ** self.method.cost_power

    def draw(self, at: Tensor, examples: int) -> Tensor:
        """Return the gates for one call of a layer, given the places of their values."""
        return self.values[at][None]

    def magnitudes(self) -> Tensor:
        """Return what the penalty drives towards zero, for each value."""
        return self.values.abs()

    def slopes(self) -> Tensor | float:
        """Return the size of the penalty's derivative at each value."""
        return 1.0

    def pool(self, gradient_size: Tensor) -> Tensor:
        """Return the gradient sizes by which each value's step is divided."""
        return gradient_size

    @torch.no_grad()
    def scores(self) -> Tensor:
        return self._by_unit(self.magnitudes())

    @torch.no_grad()
    def after_backward(self) -> None:
        run, gradient = self.run, self.scales.read().nan_to_num_(0, 0, 0)
        seen = 1 - _BETA ** (run.step + 1)
        gradient_size = (self.square.lerp_(gradient.square(), 1 - _BETA) / seen).sqrt()
        gradient_size = self.pool(gradient_size + 0.05 * gradient_size.mean() + 1e-12)
        rate = min(max(_TRAVEL / run.steps, _SLOWEST), _FASTEST)
        rate *= min(max(run.steps - run.step, 0) / (run.steps - self.ramp_steps + 1), 1)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * (1 - self.momentum)
        self._step_sizes, self._before = rate / gradient_size, self.magnitudes()
        penalties = self._spare_strongest(self._strengths() * self.weights)
        self._push = penalties * self.slopes()
        self.apply_penalty(gradient, penalties, gradient_size)

    @torch.no_grad()
    def after_step(self) -> None:
        if self.removed is None:
            self._renormalise()
            self.pull.lerp_(self._push + (self.magnitudes() - self._before) / self._step_sizes, 1 - _BETA)
            self.last = self.values.clone()
        if self.run.step >= self.ramp_steps:
            left = max(self.faded_step - self.run.step, 0) / (self.faded_step - self.ramp_steps + 1)
            self.values.copy_(torch.where(self.choose()[self.units], left * self.last, self.values))
        self.scales.write()

    @torch.no_grad()
    def finish(self) -> None:
        super().finish()
        self._final = self.scores()
        self.scales.fold()

    def choose(self) -> Tensor:
        if self.removed is None and self._final is not None:  # the run ended early, and the gates are folded
            self.removed = self.channels.choose(self._final)
        return super().choose()

    def _strengths(self) -> Tensor | float:
        if self.removed is not None:
            return 0.0
        if self.method.strength is not None:
            return self.method.strength
        scores = self._by_unit(self._before)
        above = scores > self.channels.margin(scores)
        lifted = above.sum() * min(self.run.step / (self.method.lift * self.ramp_steps), 1)
        spared = scores.argsort(descending=True, stable=True).argsort() < lifted
        return self._steered(spared) * (~spared[self.units]).float()

    def _steered(self, spared: Tensor) -> float:
        ahead, sizes = max(self.ramp_steps / 10, 1), self._before
        line = self.start * (1 - (1 - self.floor) * (self.run.step + ahead) / self.ramp_steps)
        push = self.pull + (sizes - line) / (ahead * self._step_sizes)
        needed = push / (self.weights * self.slopes() + 1e-12)
        needed = self._by_unit(needed.where(sizes > 0, 0))
        return max(self.channels.margin(needed.masked_fill(spared, needed.max())), 0)

    def _spare_strongest(self, penalties: Tensor) -> Tensor:
        after = self._before - penalties * self._step_sizes
        best = self.channels.by_group(self._by_unit(after), "amax")[self.units]
        return penalties.masked_fill((after == best) & (best < _LOW), 0)

    def _renormalise(self) -> None:
        """Undo any shrinking of a whole group, which costs no loss before BatchNorms in train mode."""
        free = [bool(norms) and all(norm.training for norm in norms) for norms in self._norms]
        if any(free):
            factors = (self.mean_square / self._mean_square().clamp(min=1e-12)).sqrt()
            self.values.mul_(factors.where(torch.tensor(free, device=factors.device), 1)[self._owners])

    def _mean_square(self) -> Tensor:
        return reduced(self.values.square(), self._owners, len(self.channels.groups), "mean")

    def _by_unit(self, values: Tensor) -> Tensor:
        return reduced(values, self.units, self.channels.count, "amax")


class ProximalHook(PenaltyHook):
    """Applies the penalty by a proximal step. Each value has its own step size, which moves no minimum."""

    def build_optimizer(self) -> Optimizer:
        return ISTA([self.values], 0)

    def apply_penalty(self, gradient: Tensor, penalties: Tensor, gradient_size: Tensor) -> None:
        gradient.div_(gradient_size).clamp_(-_GRADIENT_CLIP, _GRADIENT_CLIP)
        self.optimizer.param_groups[0]["penalty"] = penalties / gradient_size


def adam(*parameters: nn.Parameter) -> Optimizer:
    """Build the optimizer for a penalty that is added to the gradient. Low betas let steering act soon."""
    return torch.optim.Adam(parameters, betas=(0.5, _BETA), eps=1e-12)


def _norms_after(channels: CandidateUnits, model: nn.Module) -> list[list[nn.Module]]:
    """Find for each group the BatchNorms after the layers that read it, if all of them have one."""
    reading = consumers(channels.graph, find_layers(channels.graph))
    means = ([layer.mean or "" for layer, _ in reading.get(group, ())] for group in channels.groups)
    return [[model.get_submodule(owner(mean)) for mean in row] if all(row) else [] for row in means]
