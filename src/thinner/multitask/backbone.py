"""The backbone that tasks share: where its head and layers are, and how a task's network is made of it."""

import copy
import re
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch, as_example
from thinner.core.errors import ThinnerError, check_count, suggest
from thinner.core.layout import takes_channels_last
from thinner.core.outputs import outputs_on
from thinner.core.state import clone
from thinner.core.torch_private import AnyBatchNorm, parameter_table
from thinner.core.weights import Ties, check_weights, device_of
from thinner.graph import Call, Graph, Trace, record
from thinner.graph.edits.base import Factor
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import MOST_OUTPUTS, NewHead
from thinner.graph.edits.substitutions import replaceable
from thinner.graph.features import Link, channel_axis, find_links, is_activation
from thinner.graph.layers import VIEWS, Layer, Window, find_layers, read_product
from thinner.multitask.wrappers import Headed, Rewired, allow_handlers
from thinner.nn import Factorized
from thinner.training.optimizer import TUNING_RATE, default_rate

_AFTER_A_HEAD = re.compile(
    r"flatten|(un)?squeeze|permute|transpose|select|slice|index|mean|.*avg_pool.d|upsample.*|.*softmax"
)
Head: TypeAlias = int | nn.Module | None
"""The number of outputs of a new last layer, a module to stand in its place, or None to keep it."""


class Backbone:
    """A private copy of a model, from which each task's network is made. It keeps no graph."""

    def __init__(
        self, model: nn.Module, example: Any, head: str | None = None, *, whole: bool = False
    ) -> None:
        """Copy and analyze the model. With `whole`, or if it has no head, the tasks' heads go after it."""
        model = clone(model).eval()
        check_weights(model)
        batch = replace(as_example(model, example), labels=None)
        head = None if whole else head or find_head(model, record(model, batch))
        self.model, self.head = (model, head) if head else (Headed(model, nn.Identity()), "head")
        self.rate, self.channels_last = _rate(model), takes_channels_last(model, batch)

        graph = Graph(self.model, batch)
        trace, lengths = graph.traces[0], _lengths(self.model, batch)
        reads_tensor = head or lengths.get(self.head, 0) is None
        self.new_head = describe_head(self.model, trace, self.head) if reads_tensor else None
        once = [call for call in trace.calls if trace.call_counts[call.module] == 1]
        self.spans = {call.module: range(call.start, call.stop) for call in once}
        """The ops of each module that runs once."""
        self.first_uses = {name: v.readers[0].index for name, v in trace.tensors.items() if v.readers}
        ties = Ties(self.model)
        layers = [
            layer
            for layer in find_layers(graph)
            if not ties.is_shared(self.model.get_parameter(layer.weight))
        ]
        self.called = {layer.weight for layer in replaceable(graph, layers)}
        """The weights that are used only by calling their module."""
        self.layers = [replace(layer, ops=()) for layer in layers]
        links = [link for link in find_links(trace, lengths) if link.stop <= self.end]
        kinds = Counter(len(link.size) for link in links if 0 < len(link.size) < 4)
        dims = max(kinds, key=lambda n: (kinds[n], n), default=0)  # a transformer's first link may be a map
        self.links = [link for link in links if len(link.size) == dims]

    @property
    def end(self) -> int:
        """How many ops run before the head."""
        return self.spans[self.head].start

    def apart(self) -> "Backbone":
        """Return a copy of the backbone with weights of its own."""
        other = copy.copy(self)
        other.model = clone(self.model)
        return other

    def head_in(self, network: nn.Module) -> nn.Module:
        return (network.model if isinstance(network, Rewired) else network).get_submodule(self.head)

    def choose_layers(self, patterns: Collection[str] | None) -> list[Layer]:
        """List the layers outside the head whose weight or module matches a pattern. None matches all."""
        layers = [layer for layer in self.layers if not layer.weight.startswith(f"{self.head}.")]
        for pattern in patterns or ():
            if not any(_matches(layer, pattern) for layer in layers):
                names = [layer.name for layer in layers]
                raise ThinnerError(f"No layer of the backbone matches {pattern!r}.{suggest(pattern, names)}")
        return [layer for layer in layers if patterns is None or any(_matches(layer, p) for p in patterns)]

    def chain(self, least: int, method: str) -> list[Link]:
        """Return the links before the head, and refuse a backbone with fewer than `least`."""
        if len(self.links) < least:
            raise ThinnerError(
                f"{method} needs at least {least} modules with weights that each run once and hand their "
                f"features on, and the backbone has {len(self.links)}. Choose another method."
            )
        return self.links

    def stages(self, method: str) -> list[list[Link]]:
        """Group consecutive links whose outputs have one shape."""
        return [list(run) for _, run in groupby(self.chain(1, method), lambda link: (link.width, link.size))]

    def view(self, head: Head, own: Collection[str] = ()) -> nn.Module:
        """Build a network with a new head that shares the backbone's parameters, except those in `own`."""
        model = clone(self.model, share_weights=True)
        private = [p for name, p in model.named_parameters() if name in own]
        copies = {p: nn.Parameter(p.detach().clone(), p.requires_grad) for p in private}
        for module in model.modules():
            table = parameter_table(module)
            table.update({name: copies[p] for name, p in table.items() if p in copies})
        if isinstance(head, nn.Module):
            model.set_submodule(self.head, clone(head).to(device_of(model)))
        elif head is not None:
            apply_edits(model, [self.head_edit(head)])
            layer: Any = model.get_submodule(self.head)
            layer.reset_parameters()
        return model

    def branches(self, heads: Collection[Head], split: int, *, finest: bool = False) -> list[nn.Module]:
        """Build a network for each head, sharing all that runs before the op at index `split`.

        The outermost shared modules take handlers or, if `finest`, those that hold no further link.
        """
        split = min(split, self.end)
        own = [name for name, _ in self.model.named_parameters() if self.first_uses.get(name, 0) >= split]
        nets = [self.view(head, own) for head in heads]
        trunk: list[str] = []
        for name, span in self.spans.items():
            holds_link = finest and any(link.name.startswith(f"{name}.") for link in self.links)
            is_inside = any(name.startswith(f"{outer}.") for outer in trunk)
            has_weights = bool(list(self.model.get_submodule(name).parameters()))
            if name and span and span.stop <= split and has_weights and not (holds_link or is_inside):
                trunk.append(name)
        for name in trunk:
            shared = nets[0].get_submodule(name)
            allow_handlers(shared)
            for net in nets[1:]:
                net.set_submodule(name, shared)
        return nets

    def head_edit(self, outputs: int) -> NewHead:
        """Return the edit that gives the backbone a last layer with this many outputs."""
        check_count("The number of a head's outputs", outputs, 1)
        if self.new_head is None:
            raise ThinnerError(
                "The backbone ends in no layer and returns no single tensor of features, so a new last layer "
                "has no place. Pass a model with a classifier, or name the module to replace with head=."
            )
        if outputs > MOST_OUTPUTS:
            raise ThinnerError(f"A head has at most {MOST_OUTPUTS:,} outputs; got {outputs:,}.")
        return NewHead(module=self.head, layer=self.new_head.model_copy(update={"outputs": int(outputs)}))


def _rate(model: nn.Module) -> float:
    """Choose the learning rate. A new task wants a higher one than recovery, if BatchNorm makes that safe."""
    is_normalised = any(isinstance(module, AnyBatchNorm) for module in model.modules())
    return max(default_rate(model), 3 * TUNING_RATE) if is_normalised else default_rate(model)


def _matches(layer: Layer, pattern: str) -> bool:
    return pattern == layer.weight or fnmatchcase(layer.name, pattern)


def _lengths(model: nn.Module, example: Batch) -> dict[str, int | None]:
    """Map each module that returns a tensor to None, and each that returns a tuple to its length."""
    found: dict[str, int | None] = {}

    def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) or (type(output) is tuple and output and isinstance(output[0], Tensor)):
            found[name] = None if isinstance(output, Tensor) else len(output)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # TorchScript takes no hooks
                hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        outputs_on(model, [example])
    return found


def find_head(model: nn.Module, trace: Trace) -> str | None:
    """Name the layer that makes the model's first output or, failing that, the last Identity it passes."""
    value = output = next((value for value in trace.outputs if is_activation(value) and value.ndim), None)
    while value and (op := value.producer):
        call = op.call
        if read_product(op) and _is_layer(model, call):
            is_factor = call.parent and isinstance(model.get_submodule(call.parent.module), Factorized)
            return call.parent.module if call.parent and is_factor and op.name == "linear" else call.module
        value = op.inputs[0] if op.name in VIEWS or _AFTER_A_HEAD.fullmatch(op.name) else None
    slots = [call.module for call in trace.calls if call.inputs == [output] and _is_slot(model, call)]
    return slots[-1] if slots else None


def describe_head(model: nn.Module, trace: Trace, name: str) -> Factor | None:
    """Describe a one-output layer that can replace a module, or return None if that reads no one tensor."""
    calls = [call for call in trace.calls if call.module == name]
    if len(calls) != 1 or not name:
        known = {call.module for call in trace.calls if _is_layer(model, call) or _is_slot(model, call)}
        raise ThinnerError(f"head={name!r} is no module that runs once.{suggest(str(name), known)}")
    (call,) = calls
    if len(call.inputs) != 1 or (x := call.inputs[0]).ndim < 2:
        return None
    product = next(filter(None, map(read_product, trace.ops[call.start : call.stop])), None)
    if product and product.x.shape == x.shape:
        window = product.window
    elif x.ndim > 2 and not product and channel_axis(trace, call) == 1:
        ones = (1,) * (x.ndim - 2)
        window = Window(ones, ones, (0,) * len(ones), ones)
    else:
        window = Window()
    geometry: dict[str, Any] = {key: list(numbers) for key, numbers in window._asdict().items()}
    return Factor(inputs=x.shape[1 if window.kernel else -1], outputs=1, bias=True, **geometry)


def _is_layer(model: nn.Module, call: Call) -> bool:
    module = model.get_submodule(call.module)
    return bool(call.module) and hasattr(module, "weight") and not any(module.children())


def _is_slot(model: nn.Module, call: Call) -> bool:
    return bool(call.module) and type(model.get_submodule(call.module)) is nn.Identity
