"""Workshops on tiny models, for looking inside the strategies."""

from thinner.calibration.sample import draw
from thinner.compression.parts import PrunableParts
from thinner.compression.shrinker import Shrinker
from thinner.core.outputs import Outputs
from thinner.graph import Graph
from thinner.graph.cost.budgets import Counted
from thinner.strategies import Strategy, StrategyContext


def workshop(model, data, way="channels", steps=0):
    sample = draw(model, data)
    graph, first = Graph(model, sample.example), sample.fitting[0]
    menu = PrunableParts.of(graph, [way], Strategy.forms)
    shrinker = Shrinker(menu, Counted(graph, "macs"), sample, Outputs.infer(first.run(model), first))
    return StrategyContext(shrinker, data, None, steps)
