"""Speed and quality for short, typical and long inputs, where the data's sizes vary."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from thinner.backends import Artifact
from thinner.backends.harness import LatencyHarness
from thinner.backends.measure import Speedup
from thinner.calibration.agreement import Agreement
from thinner.core.batches import Batch
from thinner.core.errors import DataError
from thinner.report.findings import Length

_BANDS = 3


def figures_by_length(
    harness: LatencyHarness, artifact: Artifact, batches: Sequence[Batch], agreement: Agreement
) -> list[Length]:
    """Split the samples into bands of size, and time one of each. The agreement is that on these batches."""
    rows = [batch.rows([0]) for batch in batches for _ in range(batch.size)]
    sizes = np.log([max(row.tensors[0].numel(), 1) for row in rows])
    if len(rows) != len(agreement.drops) or not np.ptp(sizes):
        return []
    bands, found = np.minimum((sizes - sizes.min()) / np.ptp(sizes) * _BANDS // 1, _BANDS - 1), []
    for band in np.unique(bands):
        members = sorted(np.flatnonzero(bands == band), key=sizes.__getitem__)
        row = rows[members[len(members) // 2]].plain
        with suppress(DataError):  # the original's file may have fixed axes
            times = harness.time_all(
                [each.stopwatch_on(row) for each in (harness.original, artifact)], precise=False
            )
            found.append(
                Length(
                    shapes=str(list(row.tensors[0].shape)),
                    samples=len(members),
                    speedup=Speedup.of(times, harness.contention.doubt),
                    milliseconds=1000 * np.median(times[1]),
                    damage=np.take(agreement.damages, members).mean(),
                    drop=np.take(agreement.drops, members).mean(),
                )
            )
    return found
