"""Writing the call of a verb as a line of Python, which its report keeps so that the job can be repeated."""

from typing import Any

from thinner.core.verbs import current_call
from thinner.graph.saving.paths import short_path

_MOST_ITEMS = 50
"""A collection of this many items or more is not written out."""


def current_command() -> str:
    """Return the call of the running verb, or "" outside one.

    Defaults are left out. Models, data and functions stand under the names of their parameters.
    """
    call = current_call.get()
    if call is None:
        return ""
    words = []
    for name, value in call.bound.arguments.items():
        parameter = call.bound.signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            words += [_keyword(key, item) for key, item in value.items()]
        elif parameter.default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY:
            words.append(name)
        elif value is not parameter.default and not (_is_literal(value) and value == parameter.default):
            words.append(_keyword(name, value))
    return f"thinner.{call.name}({', '.join(words)})"


def _keyword(name: str, value: Any) -> str:
    if isinstance(value, str):
        return f"{name}={short_path(value)!r}"
    return f"{name}={value!r}" if _is_literal(value) else f"{name}={name}"


def _is_literal(value: Any) -> bool:
    if type(value) is dict:
        value = [*value, *value.values()]
    items = value if type(value) in (list, tuple) else [value]
    return len(items) < _MOST_ITEMS and all(type(item) in (bool, int, float, str) for item in items)
