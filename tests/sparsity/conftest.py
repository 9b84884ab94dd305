import numpy as np
import pytest


@pytest.fixture
def quick(monkeypatch):
    """No time goes into timing, and little into the last digits of a solution."""
    monkeypatch.setattr("thinner.backends.harness.time_in_turn", lambda *_, **__: np.ones((2, 8)))
    monkeypatch.setattr("thinner.transforms.zeros.solver._MOST_ITERATIONS", 21)
