"""What the verbs make of their arguments."""

import inspect
from collections.abc import Callable
from typing import Any

from thinner.calibration.metrics import Evaluator, MetricSpec
from thinner.core.errors import ThinnerError
from thinner.core.streams import repeatable
from thinner.core.verbs import training_device as training_device
from thinner.graph.saving.paths import short_path


def command_of(verb: Callable[..., Any], arguments: dict[str, Any]) -> str:
    """The call as text, from its `locals()`. Data and functions stand under the names of their parameters."""
    words, stated = [], dict[str, Any]()
    for name, parameter in inspect.signature(verb).parameters.items():
        value, default = arguments[name], parameter.default
        if parameter.kind is parameter.VAR_KEYWORD:
            stated |= value
        elif default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY:
            words.append(name)
        elif value is not default and not (_is_literal(value) and value == default):
            stated[name] = value
    words += [_argument(name, value) for name, value in stated.items()]
    return f"thinner.{verb.__name__}({', '.join(words)})"


def _argument(name: str, value: Any) -> str:
    if isinstance(value, str):
        return f"{name}={short_path(value)!r}"
    return f"{name}={value!r}" if _is_literal(value) else f"{name}={name}"


def _is_literal(value: Any) -> bool:
    items = (
        [*value, *value.values()]
        if type(value) is dict
        else value
        if type(value) in (list, tuple)
        else [value]
    )
    return len(items) < 50 and all(type(item) in (bool, int, float, str) for item in items)


def evaluator_for(
    kind: str, eval_data: Any, metric: MetricSpec, higher_is_better: bool | None
) -> Evaluator | None:
    """The judge for a budget of this kind, if there is data to score on."""
    if kind == "max_drop":
        return directed_evaluator(kind, eval_data, metric, higher_is_better)
    if eval_data is None and metric is None:
        return None
    return _evaluator("metric", eval_data, metric, higher_is_better)


def directed_evaluator(
    asker: str, eval_data: Any, metric: MetricSpec, higher_is_better: bool | None
) -> Evaluator:
    """A judge whose scores say which way is better, for an option or a verb that chooses among models."""
    evaluator = _evaluator(asker, eval_data, metric, higher_is_better)
    if callable(metric) and higher_is_better is None:
        raise ThinnerError(
            f"{asker} needs the direction of your metric. Pass higher_is_better=True or False."
        )
    return evaluator


def _evaluator(asker: str, eval_data: Any, metric: MetricSpec, higher_is_better: bool | None) -> Evaluator:
    if eval_data is None:
        raise ThinnerError(
            f"{asker} needs data to score on. Pass eval_data, which the model was not trained on."
        )
    return Evaluator(repeatable(eval_data), metric, higher_is_better)
