"""Read a verb's parameters from its source file. Importing it would load torch, which `--help` must not."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any

import thinner

_ARGS_ENTRY = re.compile(r"^    (\w+): (.+(?:\n        .+)*)", re.MULTILINE)


@dataclass(frozen=True)
class VerbParameter:
    """One parameter of a verb, as its signature and the `Args:` of its docstring state it."""

    name: str
    annotation: str
    default: Any
    """`Parameter.empty` if the parameter is required, and None if its default is not a literal."""
    description: str


def read_parameters(verb: str) -> list[VerbParameter]:
    """Return the parameters of `thinner.<verb>`. `**training` stands for those that its text names."""
    file = Path(thinner.__file__).parent.joinpath(*thinner._HOMES[verb].split(".")[1:]).with_suffix(".py")
    functions = [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.FunctionDef)]
    *_overloads, function = [node for node in functions if node.name == verb]
    entries = _ARGS_ENTRY.findall(ast.get_docstring(function) or "")
    descriptions = {name: " ".join(text.split()) for name, text in entries}
    signature = function.args
    required = [None] * (len(signature.args) - len(signature.defaults))
    defaults = [*required, *signature.defaults, *signature.kw_defaults]
    parameters = [
        VerbParameter(arg.arg, ast.unparse(arg.annotation), _value(default), descriptions.get(arg.arg, ""))
        for arg, default in zip([*signature.args, *signature.kwonlyargs], defaults, strict=True)
        if arg.annotation
    ]
    if signature.kwarg:
        named = re.findall(r"`(\w+)`", descriptions.get(signature.kwarg.arg, ""))
        parameters += [VerbParameter(name, "Any", None, "") for name in named]
    return parameters


def _value(default: ast.expr | None) -> Any:
    if default is None:
        return Parameter.empty
    with suppress(ValueError):
        return ast.literal_eval(default)
    return None
