"""One figure for many tasks."""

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
    shares = [e / (2 * baseline[task]) if baseline[task] else 0.5 + bool(e) for task, e in errors.items()]
    return sum(1000 * max(1 - share, 0) ** 2 for share in shares)
