"""A search that two processes share."""

import sys
from pathlib import Path

import numpy as np

import thinner
from thinner.core import distributed


def search(checkpoint=None):
    seen = []

    def bowl(x):
        seen.append(x)
        return -x @ x

    best = thinner.maximize(bowl, np.ones(4), 0.3, evaluations=81, method="openai-es", checkpoint=checkpoint)
    return {"x": best.x, "history": best.history, "calls": len(seen)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    np.savez(folder / f"rank{distributed.world()[0]}.npz", **search(folder / "trials"))
