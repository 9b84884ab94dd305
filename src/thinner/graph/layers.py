"""The layers of a graph whose weights can be fitted to data: products, convolutions and tables of tokens."""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from thinner.graph.channels import Graph
from thinner.graph.coupling import owner
from thinner.graph.labels import Axis
from thinner.graph.trace import TRANSPARENT, Op, Value

WIDEST = 16_384
"""A wider layer is not fitted, since its covariance would take over a gigabyte."""

VIEWS = TRANSPARENT | {"view", "reshape"}
_OPERANDS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d"), ("input", "weight", "bias")),
    "addmm": ("mat1", "mat2", "self"),
    "matmul": ("self", "other", ""),
}
_NARROWEST = 32


class Window(NamedTuple):
    """The geometry of a convolution: which inputs it reads for one output. A linear layer's is empty."""

    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()


class Product(NamedTuple):
    """The operands and geometry of an op that applies a weight to data."""

    x: Value
    weight: Value
    bias: Value | None
    window: Window
    groups: int


@dataclass(frozen=True, eq=False)
class Layer:
    """An affine map y = W x + b, where x is a row of features or an unfolded patch.

    It holds its tensors by name, so one `Layer` serves a model and all of its copies.
    """

    weight: str
    bias: str | None
    transposed: bool
    """Whether the weight is stored as (inputs, outputs)."""
    window: Window
    inputs: Axis
    outputs: Axis
    ops: tuple[Op, ...]
    """The ops in which it ran on the example."""
    mean: str | None
    """The name of the running mean of a BatchNorm that alone reads the output."""

    @property
    def name(self) -> str:
        """The name of the module that holds the weight."""
        return owner(self.weight)

    @property
    def area(self) -> int:
        """The number of positions in the kernel."""
        return prod(self.window.kernel)

    @property
    def fan_in(self) -> int:
        """The number of columns of W: one for each input at each position of the kernel."""
        return len(self.inputs) * self.area

    @property
    def shiftable(self) -> bool:
        """Whether a constant can be added to the output."""
        return bool(self.bias or self.mean)

    @property
    def reads(self) -> tuple[Value, ...]:
        """The layer's input in each of its `ops`."""
        return tuple(op.args[_OPERANDS[op.name][0]] for op in self.ops)

    def matrix(self, model: nn.Module) -> Tensor:
        """Return a model's W, detached, in the shape (outputs, inputs x area)."""
        weight = model.get_parameter(self.weight).detach()
        return weight.T if self.transposed else weight.flatten(1)

    def set_matrix(self, model: nn.Module, matrix: Tensor) -> None:
        """Overwrite a model's W, given in the shape of `matrix`."""
        weight = model.get_parameter(self.weight).detach()
        weight.copy_(matrix.T if self.transposed else matrix.reshape(weight.shape))

    def shift(self, model: nn.Module, amount: Tensor) -> None:
        """Add a constant to the output, through the bias or else the mean of the BatchNorm that follows."""
        if self.bias:
            model.get_parameter(self.bias).detach().add_(amount)
        elif self.mean:
            model.get_buffer(self.mean).sub_(amount)


_found: WeakKeyDictionary[Graph, dict[bool, list[Layer]]] = WeakKeyDictionary()


def find_layers(graph: Graph, *, grouped: bool = False) -> list[Layer]:
    """Return the layers in the order in which they run. A weight or bias with any other use is left out.

    Convolutions with groups, whose `inputs` are those of one group, are listed only on request. Every call
    gives the same objects, so they can serve as keys.
    """
    known = _found.setdefault(graph, {})
    if grouped in known:
        return list(known[grouped])
    uses: dict[str, list[Op]] = defaultdict(list)
    for trace in graph.traces:
        for name, value in trace.tensors.items():
            uses[name] += value.readers
    first = graph.traces[0]
    layers = []
    for name, weight in first.tensors.items():
        forms = {_form(op, name, grouped) for op in uses[name]}
        form = forms.pop() if len(forms) == 1 else None
        if not form or weight.source != "parameter" or name in graph.protected:
            continue
        bias, transposed, window = form
        outputs, inputs = graph.tensors[name][1::-1] if transposed else graph.tensors[name][:2]
        width = max(len(outputs), len(inputs) * prod(window.kernel))
        if width > WIDEST or not weight.dtype.is_floating_point:
            continue
        if bias and (len(uses[bias]) != len(uses[name]) or bias in graph.protected):
            bias = None
        ops = tuple(weight.readers)
        layers.append(Layer(name, bias, transposed, window, inputs, outputs, ops, _running_mean(graph, ops)))
    known[grouped] = layers
    return list(layers)


def _running_mean(graph: Graph, ops: tuple[Op, ...]) -> str | None:
    output = ops[0].outputs[0]
    norm = sole_reader(output)
    if len(ops) > 1 or not norm or norm.name != "batch_norm" or not (mean := norm.args["running_mean"]):
        return None
    on_channels = graph.axes[norm.inputs[0]][1] is graph.axes[output][1 if "conv" in ops[0].name else -1]
    private = mean.name and len(mean.readers) == 1 and mean.name not in graph.protected
    return mean.name if on_channels and private else None


def sole_reader(value: Value) -> Op | None:
    """Return the one op that reads a value, looking through views and dropout."""
    while len(value.readers) == 1 and not value.returned:
        op = value.readers[0]
        if op.name not in VIEWS:
            return op
        value = op.outputs[0]
    return None


def read_product(op: Op) -> Product | None:
    """Return the operands and geometry of a linear or convolution op, or None for any other op."""
    if op.name not in _OPERANDS or (op.args.get("alpha", 1), op.args.get("beta", 1)) != (1, 1):
        return None
    x, w, bias = (op.args.get(key) for key in _OPERANDS[op.name])
    if not (x and w and x.from_input and not w.from_input):
        return None
    if not op.name.startswith("conv"):
        return Product(x, w, bias, Window(), 1) if w.ndim == 2 else None
    kernel = w.shape[2:]
    stride, dilation = (_each(op.args[key], len(kernel)) for key in ("stride", "dilation"))
    padding = op.args["padding"]
    if isinstance(padding, str):
        spans = [d * (k - 1) if padding == "same" else 0 for k, d in zip(kernel, dilation, strict=True)]
        if any(span % 2 for span in spans):
            return None
        padding = [span // 2 for span in spans]
    window = Window(kernel, stride, _each(padding, len(kernel)), dilation)
    return Product(x, w, bias, window, op.args["groups"]) if x.ndim == w.ndim else None


def _form(op: Op, weight: str, grouped: bool) -> tuple[str | None, bool, Window] | None:
    """Return the bias, layout and window with which `op` uses a weight, or None if not as a layer does."""
    product = read_product(op)
    if not product or product.weight.name != weight or (product.groups != 1 and not grouped):
        return None
    bias = product.bias
    bias_name = bias.name if bias and bias.source == "parameter" and bias.ndim == 1 else None
    return bias_name, op.name in ("addmm", "matmul"), product.window


def _each(numbers: int | list[int], count: int) -> tuple[int, ...]:
    return tuple(([numbers] if isinstance(numbers, int) else numbers) * count)[:count]


@dataclass(frozen=True, eq=False)
class Table(Layer):
    """A weight with a row for each token: an embedding, a vocabulary's output layer, or one tied as both.

    Its `outputs` are the tokens and its `inputs` their features, whichever way an op uses it.
    """

    @property
    def reads(self) -> tuple[Value, ...]:
        """The features in each run: those that are scored, or those that were looked up."""
        return tuple(op.outputs[0] if op.name == "embedding" else op.args["input"] for op in self.ops)

    @property
    def is_looked_up(self) -> bool:
        """Whether it serves as an embedding."""
        return any(op.name == "embedding" for op in self.ops)

    @property
    def uses(self) -> list["Table"]:
        """The table as its lookups see it and as its products do, as far as it has either."""
        kinds = (tuple(op for op in self.ops if op.name == name) for name in ("embedding", "linear"))
        return [replace(self, ops=ops) for ops in kinds if ops]


def find_tables(graph: Graph) -> list[Table]:
    """Return the tall weights that are looked up, or that score more tokens than a plain layer may have."""
    tables = []
    for name, weight in graph.traces[0].tensors.items():
        if weight.source != "parameter" or weight.ndim != 2 or name in graph.protected:
            continue
        tokens, features = graph.tensors[name]
        table = Table(name, None, False, Window(), features, tokens, tuple(weight.readers), None)
        if (
            all(op.name in ("embedding", "linear") and op.args["weight"] is weight for op in table.ops)
            and not any(op.args.get("max_norm") for op in table.ops)
            and (table.is_looked_up or len(tokens) > WIDEST)
            and _NARROWEST <= len(features) <= min(len(tokens), WIDEST)
            and all(group.frozen for group in graph.groups_on(tokens))
        ):
            tables.append(table)
    return tables
