"""The Visual Decathlon score, which sums up the error rates of many tasks."""

from collections.abc import Mapping

from thinner.core.errors import ThinnerError
from thinner.registry import register


@register("decathlon", "score", paper="Learning Multiple Visual Domains with Residual Adapters, Rebuffi 2017")
def decathlon(errors: Mapping[str, float], baseline: Mapping[str, float]) -> float:
    """The sum over tasks of 1000 [1 - error / (2 baseline error)]+^2. The baseline itself earns 250 a task.

    Where the baseline makes no error, none earns 250 and any earns nothing.
    """
    if errors.keys() != baseline.keys():
        raise ThinnerError(f"The errors are of {sorted(errors)} and the baseline's of {sorted(baseline)}.")
    if not all(error >= 0 for error in (*errors.values(), *baseline.values())):
        raise ThinnerError("An error rate is a number of at least 0.")
    return sum(_points(error, baseline[task]) for task, error in errors.items())


def _points(error: float, baseline: float) -> float:
    if not baseline:
        return 0.0 if error else 250.0
    return 1000 * max(1 - error / (2 * baseline), 0) ** 2
