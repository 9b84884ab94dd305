"""How a verb's parameters become options of its command.

A parameter of type int, float, str or bool needs nothing here: its flag, type, default and help come from the
verb's signature and docstring. Any other is an option only if `OPTIONS` says how to write it as text.
"""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

import thinner
from thinner.core.errors import BudgetError, ThinnerError
from thinner.sources.options import flag, split_names, split_numbers

OUT_FLAGS = ("--out", "--output", "-o")
_KEYWORD = Parameter.KEYWORD_ONLY
_ARGS_ENTRY = re.compile(r"^    \*{0,2}(\w+): (.+(?:\n        .+)*)", re.MULTILINE)


@dataclass(frozen=True)
class CommandOption:
    """An option of a command."""

    kind: Any
    """The type that typer parses."""
    help: str = ""
    """If empty, the verb's own description of the parameter is shown."""
    read: Callable[[str, Any], Any] | None = None
    """Turns the flag and its parsed value into the verb's argument."""
    panel: str | None = None
    default: Any = None
    flags: tuple[str, ...] = ()

    def parameter(self, name: str) -> Parameter:
        """Describe the option in the way that typer reads."""
        is_switch = self.default is False  # has no --no-NAME
        flags = self.flags or ((flag(name),) if is_switch else ())
        option = typer.Option(*flags, help=self.help, rich_help_panel=self.panel)
        annotation = Annotated[self.kind | None, option]  # type: ignore[name-defined]
        return Parameter(name, _KEYWORD, default=self.default, annotation=annotation)


def _read_budget(flag: str, text: str) -> float | list[float]:
    """Read `2`, `2x` and `1.5,2,3`."""
    try:
        values = [float(word.lower().removesuffix("x")) for word in split_numbers(text)]
    except ValueError as error:
        raise BudgetError(f"{flag} takes numbers, such as 0.5 or 1.5,2; got {text!r}.") from error
    return list(dict.fromkeys(values)) if len(set(values)) > 1 else values[0]


def _read_sizes(flag: str, text: str) -> str | list[str]:
    """Read `92MB` and `80MB,92MB`. Only a comma after a unit separates, so `1,5GB` is no list."""
    sizes = list(dict.fromkeys(re.split(r"(?<=[a-zA-Z])\s*,\s*", text)))
    return sizes if len(sizes) > 1 else sizes[0]


def _read_shares(flag: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, split_numbers(text)))
    except ValueError:
        raise ThinnerError(f"{flag} {text!r} is not a list of shares. Write it as 0.5,0.75,1.") from None


def _read_shape(flag: str, text: str) -> list[int]:
    words = split_numbers(text) if text else []
    if not all(word.isdecimal() and int(word) for word in words):
        raise ThinnerError(f"{flag} {text!r} is not a list of sizes. Write it as 3,32,32.")
    return [int(word) for word in words]


def _read_names(flag: str, values: list[str]) -> list[str]:
    """Read both `--using a --using b` and `--using a,b`."""
    return split_names(",".join(values))


def _read_axes(flag: str, values: list[str]) -> list[int] | dict[str, list[int]]:
    """Read the axes of all inputs (`2,3`), or of each input by name (`x:2,3`)."""
    found: dict[str, list[int]] = {}
    for value in values:
        name, _, axes = value.rpartition(":")
        words = split_numbers(axes)
        if not all(word.removeprefix("-").isdecimal() for word in words):
            raise ThinnerError(f"{flag} {value!r} is not a list of axes. Write it as 2,3 or as x:2,3.")
        found.setdefault(name, []).extend(map(int, words))
    if "" in found and len(found) > 1:
        raise ThinnerError(f"{flag} names an input only in some places. Name one in each, as in x:2,3.")
    return found.get("") or found


def _budget(help: str) -> CommandOption:
    return CommandOption(str, help, _read_budget, "Budget")


_SHAPE = CommandOption(
    str, "The shape of one input or of a batch: 3,32,32, or 8,64 for 64 tokens.", _read_shape
)
_RUNTIMES = (
    "eager (the default), compile, sparse, openvino, onnxruntime or a provider; for compress, also a table, "
    "llama.cpp or compressed-tensors. With no budget, compress picks the fastest that is installed."
)

OPTIONS = {
    "data": CommandOption(Path, "Samples to fit to; labels are optional. Of a folder, the train split."),
    "eval_data": CommandOption(Path),
    "speedup": _budget("How many times as fast as the original to be: 2."),
    "macs": _budget("The share of the multiply-accumulates to keep: 0.5."),
    "params": _budget("The share of the parameters to keep."),
    "energy": _budget("The share of the energy to keep, by an analytic model."),
    "max_drop": _budget("The most points to lose: of the metric on --eval-data, or else as estimated."),
    "max_bytes": CommandOption(str, "The most that the served file may take: 92MB.", _read_sizes, "Budget"),
    "runtime": CommandOption(str, _RUNTIMES, panel="Timing"),
    "precision": CommandOption(
        str,
        "int8 where it pays, bfloat16, a type such as Q4_0, or auto for all that the runtime has.",
        panel="Timing",
    ),
    "processor": CommandOption(
        str, "Where int8 will run: this, or vnni. By default, anywhere.", panel="Timing"
    ),
    "threads": CommandOption(int, "The threads to time with (as many as torch uses).", panel="Timing"),
    "workload": CommandOption(str, "generate: time 32 new tokens, not one pass.", panel="Timing"),
    "method": CommandOption(str, "A method's id, from `thinner methods`."),
    "using": CommandOption(
        list[str],
        "Ways to shrink: channels, rank, blocks, resolution, tokens (the defaults), kernels, crop, "
        "vocabulary. To round, use --precision.",
        _read_names,
    ),
    "ignore": CommandOption(list[str], "Modules to leave unchanged, such as 'layer1.*'. May be repeated."),
    "outputs": CommandOption(list[str], "The model's outputs to preserve, by name.", _read_names),
    "checkpoint": CommandOption(Path, "A file from which interrupted training resumes."),
    "seed": CommandOption(int, "The same seed gives the same result."),
    "shims": CommandOption(bool, "Correct, as the model runs, sizes that are written into its code."),
    "augment": CommandOption(
        bool, "Vary images and signals that come round again in recovery (the default)."
    ),
    "overwrite": CommandOption(bool, "Replace the file."),
    "opset": CommandOption(int, "The ONNX opset."),
    "sparsity": CommandOption(float, "The share of the weights to make zero: 0.9."),
    "distribution": CommandOption(str),
    "score": CommandOption(str),
    "learn_from": CommandOption(str),
    "widths": CommandOption(str, read=_read_shares),
    "times": CommandOption(Path),
    "target": CommandOption(str, "The class to explain, by name or number."),
    "concepts": CommandOption(Path),
    "free_axes": CommandOption(list[str], "Axes that must be free: 2,3, or x:2,3 for one input.", _read_axes),
    "fixed_axes": CommandOption(list[str], "Axes to fix. Both options may be repeated.", _read_axes),
    "input_names": CommandOption(list[str], "Names for the inputs: a,b.", _read_names),
    "output_names": CommandOption(list[str], "Names for the outputs.", _read_names),
}
"""The options, by parameter name, whose type or help on the command line is not the one in Python."""

_PLAIN_TYPES: dict[str, type] = {"bool": bool}
_PLAIN_TYPES |= {kind.__name__ + optional: kind for kind in (int, float, str) for optional in ("", " | None")}


def options_of(verb: str) -> dict[str, CommandOption]:
    """Return the options that the command for `thinner.<verb>` takes, by name."""
    parameters, descriptions = read_signature(verb)
    options = {}
    for name, parameter in parameters.items():
        if name == "example":  # a command makes the example, from the data or from noise
            options["shape"] = _SHAPE
        elif name in OPTIONS or parameter.annotation in _PLAIN_TYPES:
            options[name] = _option_for(parameter, descriptions.get(name, ""))
    return options


def _option_for(parameter: Parameter, description: str) -> CommandOption:
    option = OPTIONS.get(parameter.name, CommandOption(str))
    if parameter.annotation in _PLAIN_TYPES:
        option = replace(option, kind=_PLAIN_TYPES[parameter.annotation], read=None)
    default = parameter.default
    if isinstance(default, tuple):
        default = ",".join(map(str, default)) or None
    described = re.sub(r"`(data|eval_data|metric|steps)`", lambda name: flag(name[1]), description)
    return replace(option, help=option.help or described, default=default)


def read_signature(verb: str) -> tuple[dict[str, Parameter], dict[str, str]]:
    """Read a verb's parameters and its `Args:` from its source, since importing it would load torch.

    Annotations are text. `**training` stands for the options that its description names.
    """
    file = Path(thinner.__file__).parent.joinpath(*thinner._HOMES[verb].split(".")[1:]).with_suffix(".py")
    functions = [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.FunctionDef)]
    *_overloads, function = [node for node in functions if node.name == verb]
    entries = _ARGS_ENTRY.findall(ast.get_docstring(function) or "")
    descriptions = {name: " ".join(text.split()) for name, text in entries}
    signature = function.args
    required = [None] * (len(signature.args) - len(signature.defaults))
    defaults = [*required, *signature.defaults, *signature.kw_defaults]
    parameters = {}
    for arg, default in zip([*signature.args, *signature.kwonlyargs], defaults, strict=True):
        kind = ast.unparse(arg.annotation) if arg.annotation else "Any"
        parameters[arg.arg] = Parameter(arg.arg, _KEYWORD, default=_literal(default), annotation=kind)
    if signature.kwarg:
        for name in re.findall(r"`([a-z_]+)`", descriptions.get(signature.kwarg.arg, "")):
            parameters.setdefault(name, Parameter(name, _KEYWORD, default=None))
    return parameters, descriptions


def _literal(default: ast.expr | None) -> Any:
    if default is None:
        return Parameter.empty
    with suppress(ValueError):
        return ast.literal_eval(default)
    return None
