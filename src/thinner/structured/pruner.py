"""The hook that runs a structured pruning method in the user's own training loop."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from thinner.compression.parts import PrunableParts
from thinner.core.batches import Batch, as_example
from thinner.core.errors import BudgetError, ThinnerError, check_count
from thinner.core.state import clone, drop_caches, modes_of, seeded, set_modes
from thinner.core.weights import check_weights
from thinner.graph import Graph
from thinner.graph.costs import Counted
from thinner.graph.edits import freeze_unsafe
from thinner.registry import make_method
from thinner.strategies.context import Frozen
from thinner.strategies.offer import Offer
from thinner.structured.method import PruningHook, Structured
from thinner.training import Hook, Run, Terms


class Pruner(Hook):
    """A hook that trains a model towards a budget, so that `shrink` can remove channels at little loss.

    Args:
        example: An input of the model.
        method: An id from `thinner.methods("structured")`, or a method object.
        macs: The share of the multiply-accumulates to keep.
        params: The share of the parameters to keep, in place of `macs`.
        options: The method's own. The other arguments are those of `compress`.

    >>> from thinner.training import TrainingOptions, fit
    >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    >>> pruner = Pruner(torch.randn(8, 4), macs=0.5, round_to=1)
    >>> _ = fit(model, [(torch.randn(8, 4), torch.randn(8, 1))], TrainingOptions(steps=4), hooks=[pruner])
    >>> pruner.shrink()[0].out_features
    8
    """

    def __init__(
        self,
        example: Any,
        method: str | Structured = "sss",
        *,
        macs: float | None = None,
        params: float | None = None,
        ignore: str | Iterable[str] = (),
        round_to: int | None = None,
        shims: bool = True,
        **options: Any,
    ) -> None:
        share = params if macs is None else macs
        if (macs is None) == (params is None) or not (isinstance(share, int | float) and 0 < share <= 1):
            raise BudgetError("Pass one of macs= and params=, the share to keep, in (0, 1], such as 0.5.")
        check_count("round_to", 1 if round_to is None else round_to, 1)
        self.method = make_method(method, Structured, "structured", options=options)
        self.example, self.share = example, share
        self.ignore, self.round_to, self.shims = ignore, round_to, shims
        self._resource: Any = "params" if macs is None else "macs"
        self._finished = False

    def setup(self, run: Run) -> None:
        with torch.no_grad(), seeded(0):
            model = clone(run.model).eval()
            check_weights(model)
            graph = Graph(model, as_example(model, self.example), ignore=self.ignore)
            freeze_unsafe(graph, shims=self.shims)
        parts = PrunableParts.of(graph, ["channels"], round_to=self.round_to)
        cost = Counted(graph, self._resource)
        # Removing a channel from under a LayerNorm changes the others, which no training here prepares for.
        offer = Offer(parts.with_parts(channels=[group for group in parts["channels"] if group.exact]), cost)
        self.hook: PruningHook = self.method.begin(offer, self.share)
        self.hook.setup(run)
        self.optimizer, self._finished = self.hook.optimizer, False

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        return self.hook.loss(batch, output, terms)

    def after_backward(self) -> None:
        self.hook.after_backward()

    def after_step(self) -> None:
        self.hook.after_step()

    def state_dict(self) -> dict[str, Any]:
        return self.hook.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.hook.load_state_dict(state)

    def finish(self) -> None:
        self.hook.finish()
        self._finished = True

    def __repr__(self) -> str:
        return f"Pruner{(self.method, self._resource, self.share, self.ignore, self.round_to)!r}"

    @torch.no_grad()
    def shrink(self) -> nn.Module:
        """Return, after the run, a copy of the model without the channels. `thinner.save` takes it."""
        if not self._finished:
            raise ThinnerError("The run is not over. Call shrink() after the `with thinner.Run(...)` block.")
        hook, graph = self.hook, self.hook.channels.graph
        try:
            small = hook.proposal(graph.batches[:1]).slice(hook.channels.offer, shims=self.shims).model
        except Frozen as error:
            group = error.args[0]
            raise ThinnerError(
                f"The channels of {group.name!r} cannot be cut to that width ({group.frozen}). Pass the "
                "trained model to compress, or train again with that module in ignore=."
            ) from None
        for name, buffer in hook.model.named_buffers():
            if not buffer.is_floating_point():  # such as counts of steps, which no cut touches
                small.get_buffer(name).data = buffer.clone()
        self.method.prepare(small, graph.protected)
        drop_caches(small)
        set_modes(small, modes_of(hook.model))
        return small
