"""Weights with a row for each token: embeddings, a vocabulary's output layer, or one tied to be both."""

from dataclasses import dataclass, replace

from thinner.graph.channels import Graph
from thinner.graph.layers import WIDEST, Layer, Window
from thinner.graph.trace import Op, Value

_NARROWEST = 32


@dataclass(frozen=True, eq=False)
class Table(Layer):
    """A weight with a row for each token. Its `outputs` are the tokens and its `inputs` their features."""

    @property
    def reads(self) -> tuple[Value, ...]:
        """The features in each run: those that are scored, or those that were looked up."""
        return tuple(op.outputs[0] if _looks_up(op) else op.args["input"] for op in self.ops)

    @property
    def is_looked_up(self) -> bool:
        """Whether it serves as an embedding."""
        return any(map(_looks_up, self.ops))

    @property
    def uses(self) -> list["Table"]:
        """The table as its lookups see it and as its products do, as far as it has either."""
        kinds = (tuple(op for op in self.ops if _looks_up(op) == kind) for kind in (True, False))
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


def _looks_up(op: Op) -> bool:
    return op.name == "embedding"
