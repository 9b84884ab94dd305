"""Strategy contexts on tiny models, for looking inside the strategies."""

from thinner.calibration.sample import draw
from thinner.compression.parts import PrunableParts
from thinner.compression.shrinker import Shrinker
from thinner.core.outputs import Outputs
from thinner.graph import Graph
from thinner.graph.costs import Counted
from thinner.strategies import Strategy, StrategyContext
from thinner.transforms.lowrank import LowRankFactorization


def context_for(model, data, way="channels", steps=0):
    sample = draw(model, data)
    graph, first = Graph(model, sample.example), sample.fitting[0]
    parts = PrunableParts.of(graph, [LowRankFactorization(Strategy.forms) if way == "rank" else way])
    shrinker = Shrinker(parts, Counted(graph, "macs"), sample, Outputs.infer(first.run(model), first))
    return StrategyContext(shrinker, data, None, steps)
