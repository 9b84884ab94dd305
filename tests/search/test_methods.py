import numpy as np
import pytest
from torch import nn

from benchmarks.cifar_resnet import ResNet
from tests.graph.nets import graph_of
from tests.morphism.models import gap, images, labelled, resnet
from thinner.backends import read_backend
from thinner.backends.harness import LatencyHarness
from thinner.calibration.context import ModelContext
from thinner.calibration.metrics import Score
from thinner.core.state import seeded
from thinner.search import Lemonade, NeuroCell
from thinner.search.generations import TrialRunner
from thinner.search.lemonade import rarity
from thinner.search.neuro_cell import find_cells
from thinner.search.report import _labels
from thinner.search.searcher import Child, SearchTrial, Size, TrialTiming, pareto_front


def trial(number, score, size, speedup=1):
    timing = TrialTiming(milliseconds=1, speedup=speedup, low=speedup, high=speedup)
    score = Score(name="top-1", value=score, higher_is_better=True)
    return SearchTrial(number=number, score=score, size=Size(size, size), timing=timing)


@pytest.mark.parametrize("seed", range(5))
def test_the_front_equals_brute_force(seed):
    rows = np.random.default_rng(seed).integers(1, 9, (40, 3)).tolist()

    def beats(a, b):
        return a != b and a[0] >= b[0] and a[1] <= b[1] and a[2] >= b[2]

    wanted = {rows.index(row) for row in rows if not any(beats(other, row) for other in rows)}
    trials = [*(trial(n, *row) for n, row in enumerate(rows)), SearchTrial(number=40, error="failed")]
    assert sorted(found.number for found in pareto_front(trials)) == sorted(wanted)


def test_lemonade_favours_isolated_parents_and_children():
    trials = [trial(n, size, size) for n, size in enumerate([1000, 990, 980, 970, 300])]
    parents, chosen = [], []

    def sizes(proposals):
        parents.extend(proposal.parent for proposal in proposals)
        sizes.last = proposals
        return [Size(985, 985), Size(985, 985), Size(600, 600), Size(2000, 2000), None]

    for seed in range(100):
        (child,) = Lemonade(children=1, proposals=5).propose(trials, sizes, np.random.default_rng(seed))
        chosen.append(sizes.last.index(child))
    assert 0.4 < parents.count(4) / len(parents) < 0.6  # as much as the four that crowd together
    assert set(chosen) == {0, 1, 2} and chosen.count(2) > 45
    assert np.isfinite(rarity([Size(1, 0), Size(10**9, 10**9)], [Size(5, 5)])).all()


def test_lemonade_grows_as_often_as_growth_has_paid():
    def grown(trials):
        def sizes(proposals):
            sizes.last = proposals
            return [Size(1400, 1400), Size(990, 990)]

        search, generators = Lemonade(children=1, proposals=2), map(np.random.default_rng, range(100))
        return sum(search.propose(trials, sizes, generator)[0] == sizes.last[0] for generator in generators)

    futile = [trial(n, 50, 1100).model_copy(update={"parent": 0}) for n in range(1, 10)]
    flawless = trial(0, 0, 1000).model_copy(
        update={"score": Score(name="damage", value=0, higher_is_better=False)}
    )
    assert grown([trial(0, 50, 1000)]) == 100 and 2 < grown([trial(0, 50, 1000), *futile]) < 20
    assert grown([flawless]) == 0


def test_a_sketch_has_the_architecture_of_the_fitted_child():
    context = ModelContext.of(resnet(), labelled(), 32, 0)
    harness = LatencyHarness(read_backend(), context.original, context.example)
    runner = TrialRunner(Lemonade(), harness, context, [], None, 0, {})
    for seed in range(6):
        sketch, fitted = (runner.build(context.original, seed, sketch=flag) for flag in (True, False))
        assert sketch.changes == fitted.changes and repr(sketch.model) == repr(fitted.model)


def test_labels_that_would_collide_go_below_their_dots_or_are_left_out():
    assert _labels({1: (50, 50), 2: (50.5, 50), 3: (51, 50), 4: (80, 50)}) == {1: -9, 2: 18, 4: -9}


def test_a_tournament_is_won_by_the_best():
    trials, generator = [trial(n, score, 1) for n, score in enumerate([5, 9, 1, 7])], np.random.default_rng(0)
    assert {p.parent for p in NeuroCell(tournament=1).propose(trials, None, generator)} == {1}
    assert {p.parent for p in NeuroCell(children=50).propose(trials, None, generator)} == {0, 1, 3}


def test_an_untrained_child_equals_its_parent_and_its_cells_change_alike():
    model, x = resnet(), images()
    child = Child(model, lambda model: graph_of(model, x), lambda operator, *where: operator.apply(*where))
    with seeded(1):
        for _ in range(4):
            NeuroCell().mutate(child, model)
    assert child.exact and len(child.changes) == 4 and gap(child.model, model) < 1e-12
    assert repr(child.model.one[0]) == repr(child.model.one[1]) != repr(model.one[0])


def test_the_cell_is_the_repeated_block_or_else_a_layer():
    assert find_cells(ResNet(2)) == [f"layer{stage}.{block}" for stage in (1, 2, 3) for block in (0, 1)]
    assert find_cells(ResNet(2), "layer3.*") == ["layer3.0", "layer3.1"]
    assert find_cells(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))) == ["0", "2"]
    headed = nn.Sequential(ResNet(2), nn.Linear(10, 2000), nn.Linear(2000, 2000))
    assert len(find_cells(headed)) == 6
