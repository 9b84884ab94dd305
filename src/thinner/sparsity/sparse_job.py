"""`compress` for the sparse runtime: allocate zeros against measured time, make them, and compile."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import nn

from thinner.backends import Artifact
from thinner.backends.harness import LatencyHarness
from thinner.backends.sparse import Sparse, SparseArtifact
from thinner.calibration.metrics import Evaluator, Score
from thinner.calibration.sample import Sample
from thinner.compression.budget import Budget
from thinner.compression.resume import SavedDensities
from thinner.compression.solve import add_curve
from thinner.compression.speedup import SpeedupSearch
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError, ThinnerError
from thinner.core.state import clone
from thinner.core.timing import Times, ratio_of
from thinner.graph.layers import find_layers
from thinner.pruning import Evidence
from thinner.report import SHORTFALL, Part, Scores
from thinner.report.result import Result, compare
from thinner.sparsity import FixedMasks, Solver
from thinner.sparsity.densities import DENSITIES, Densities, DensityAllocator, Sketch
from thinner.sparsity.sparsify import recalibrated
from thinner.sparsity.trainer import Trainer
from thinner.sparsity.weights import Counts, size_of
from thinner.training import TrainingOptions, TrainingSummary


def check_sparse(kind: str, **others: Any) -> None:
    """Refuse the options that have no meaning for this runtime."""
    if kind != "speedup":
        raise BudgetError(
            f"runtime='sparse' takes a speedup, not {kind}. "
            "For a share of zeros, use sparsify and then compile_sparse."
        )
    if given := [name for name, value in others.items() if value]:
        raise ThinnerError(
            f"runtime='sparse' makes single weights zero and times them here, so it takes no {given[0]}. "
            "Leave that out, or choose another runtime."
        )


class _Made(NamedTuple):
    design: Densities
    sparse: nn.Module
    artifact: Artifact
    times: Times
    training: TrainingSummary | None = None


@dataclass
class SparseJob:
    """The venue's model is the evidence's."""

    harness: LatencyHarness
    evidence: Evidence
    sample: Sample
    data: Iterable[Any]
    steps: int
    checkpoint: str | Path | None
    refit: bool

    def solve_budgets(
        self, budgets: Sequence[Budget], evaluator: Evaluator | None, command: str
    ) -> list[Result]:
        """A result for each speed-up. The largest is checked before the long work."""
        thinning = self._thinning
        least, whole = thinning.uniform(DENSITIES[-1]), thinning.uniform(1)
        pace = SpeedupSearch(self.harness, thinning.share(least.design))
        pace.time(whole, thinning)
        pace.time(least, thinning)
        pace.refuse_beyond(max(budget.value for budget in budgets))
        before = evaluator.score(self.harness.model) if evaluator else None
        requests = enumerate(budget.value for budget in budgets)
        results = [
            self._result(self._made(pace, value, n), value, evaluator, before) for n, value in requests
        ]
        add_curve(budgets, results)
        for result in results:
            result.report.command = command
        return results

    @cached_property
    def _thinning(self) -> DensityAllocator:
        """Over the layers that the kernels take and speed up, which a model with few weights left shows."""
        model, example = self.harness.model, self.harness.example
        layers = find_layers(self.evidence.graph)
        sketch = Sketch(dict.fromkeys(layers, DENSITIES[-1]), model)
        options = replace(self.harness.options, optimize=False)
        compiled = cast(SparseArtifact, self.harness.backend.build(sketch.mock(), example, options))
        taken = broadcast(set(compiled.outcome.timings))
        layers = [layer for layer in layers if layer.ops and (layer.ops[0].module or "model") in taken]
        if not layers:
            raise BudgetError(
                f"On an input of {example.shapes}, no layer gains from zeros. The kernels take linear "
                "layers and 2-d convolutions that are not ignored. Try a larger example, or another runtime."
            )
        return DensityAllocator(Solver(self.evidence, layers), cast(Sparse, self.harness.backend), model)

    def _made(self, pace: SpeedupSearch, request: float, index: int) -> _Made:
        checkpoint = Path(str(self.checkpoint) + f".{index}" * bool(index)) if self.checkpoint else None
        saved = SavedDensities(checkpoint, request, self.harness) if checkpoint and self.steps else None
        if saved and (design := saved.load(self._thinning.solver.layers)):
            made = self._compiled(design, self._solved(design))
        else:
            made = self._fast_enough(pace, request)
        if not (self.steps and made.design):
            return made
        if saved:
            saved.save(made.design)
        options = TrainingOptions(steps=self.steps, seed=self.evidence.seed, checkpoint=checkpoint)
        trainer = Trainer.of(self.evidence, self.data, self.sample, options, "original")
        training = trainer.polish(made.sparse, FixedMasks(self._counts(made.design)))
        if saved:
            saved.remove()
        return self._compiled(made.design, made.sparse.eval())._replace(training=training)

    def _fast_enough(self, pace: SpeedupSearch, request: float) -> _Made:
        """Mocks are timed in the search, and then the model itself, which is made once more if it is slow."""

        def make(aim: float) -> _Made:
            design = pace.search(aim, self._thinning.best, self._thinning).design
            return self._compiled(design, self._solved(design))

        if (speedup := ratio_of(*(made := make(request)).times)[1]) < (1 + SHORTFALL) / 2 * request:
            with suppress(BudgetError):
                return make(request**2 / speedup)
        return made

    def _result(
        self, made: _Made, request: float, evaluator: Evaluator | None, before: Score | None
    ) -> Result:
        fast, counts = made.artifact.model, self._counts(made.design)
        parts = [
            Part(
                name=layer.name or "model",
                way="weights",
                before=size_of(layer),
                after=counts[layer],
                damage=share,
            )
            for layer, share in self._thinning.damage_of(made.design).items()
        ]
        scores = (
            Scores(before=before, after=evaluator.score(fast), on="eval_data")
            if evaluator and before
            else None
        )
        return compare(
            self.harness,
            fast,
            self.sample,
            self.evidence.outputs,
            times=made.times,
            metric=scores,
            parts=parts,
            sparsity=1 - sum(counts.values()) / sum(map(size_of, counts)) if counts else None,
            artifact=made.artifact,
            training=made.training,
            requested=request,
            notes=[] if counts else ["The kernels alone met the request, so no weight was made zero."],
        )

    def _solved(self, design: Densities) -> nn.Module:
        if not design:
            return clone(self.harness.model)
        sparse = self._thinning.solver.solve(self._counts(design), refitted=self.refit)
        return recalibrated(sparse, self.evidence, self.sample)

    def _counts(self, design: Densities) -> Counts:
        return self._thinning.solver.counts({layer: 1 - density for layer, density in design.items()})

    def _compiled(self, design: Densities, sparse: nn.Module) -> _Made:
        artifact = self.harness.build(sparse)
        return _Made(design, sparse, artifact, self.harness.time_pair(artifact))
