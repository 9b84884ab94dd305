"""The commands take their options from the verbs, and keep every flag that was released."""

import inspect

import pytest
import typer

import thinner
from thinner.cli import app
from thinner.cli.options import OPTIONS, options_of, read_signature
from thinner.training import TrainingOptions

COMMANDS = typer.main.get_command(app).commands
VERBS = {
    "compress": "compress",
    "sparsify": "sparsify",
    "make_adaptive": "make-adaptive",
    "make_elastic": "make-elastic",
    "search_front": "search",
    "explain": "explain",
    "export": "export",
    "profile": "profile",
    "measure": "inspect",
    "analyze": "inspect",
}
NOT_OPTIONS = {
    *("model", "example", "path", "folder", "titles", "transform", "save"),  # the command makes these
    *("loss", "meter", "higher_is_better", "extra_examples", "options"),  # only Python and recipes have these
    *("methods", "units"),  # spelled --method and --unit
}
MAKES = "data out eval-data outputs seed=0 checkpoint overwrite method"
RELEASED = {
    "compress": f"{MAKES} speedup macs params energy max-drop runtime precision processor threads shape "
    "workload "
    "portable steps=0 train-on using ignore refit=True no-refit round-to samples=1024",
    "sparsify": f"{MAKES} sparsity pattern steps=0 distribution score learn-from ignore shape samples=1024",
    "make-adaptive": f"{MAKES} speedup macs max-drop steps=800 shape threads train-on samples",
    "make-elastic": f"{MAKES} steps widths=0.25,0.5,0.75,1.0 method=us-net ignore samples=1024",
    "search": "data eval-data out trials minutes steps=100 method=lemonade runtime threads times shape "
    "ignore samples=1024 outputs seed=0",
    "explain": "data eval-data out compressed method images=4 target layer unit concepts steps=100 seed=0 "
    "overwrite",
    "export": "out output data shape free-axes fixed-axes opset input-names output-names overwrite",
    "profile": "out data shape runtime precision threads overwrite",
    "inspect": "data shape ignore runtime threads",
}


def named_parameters(verb):
    parameters = inspect.signature(getattr(thinner, verb)).parameters
    return {name: p for name, p in parameters.items() if p.kind is not p.VAR_KEYWORD}


@pytest.mark.parametrize("verb", VERBS)
def test_the_signature_that_is_read_from_the_source_is_the_verbs(verb):
    read = {name: p.default for name, p in read_signature(verb)[0].items()}
    real = {name: p.default for name, p in named_parameters(verb).items()}
    assert real.keys() <= read.keys() <= {*real, *TrainingOptions.model_fields}
    assert all(read[name] == real[name] for name in real.keys() - NOT_OPTIONS)


@pytest.mark.parametrize(("verb", "command"), VERBS.items())
def test_every_parameter_of_a_verb_is_an_option_or_is_known_not_to_be(verb, command):
    offered = {parameter.name for parameter in COMMANDS[command].params}
    assert named_parameters(verb).keys() - offered <= NOT_OPTIONS


def test_the_implementation_is_read_and_not_an_overload():
    parameters, descriptions = read_signature("compress")
    assert parameters["speedup"].annotation == "float | Sequence[float] | None"
    assert "learning_rate" in parameters and "TrainingOptions" in descriptions["training"]


def test_augmentation_can_be_turned_off():
    assert any("--no-augment" in parameter.secondary_opts for parameter in COMMANDS["compress"].params)


def test_the_help_names_the_ways_to_shrink():
    assert all(way in OPTIONS["using"].help for way in ("channels", "rank", "blocks", "kernels"))


def test_every_entry_of_the_table_belongs_to_a_verb():
    assert OPTIONS.keys() <= {name for verb in VERBS for name in options_of(verb)}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_has_help(command):
    assert [parameter.name for parameter in COMMANDS[command].params if not parameter.help] == []


@pytest.mark.parametrize("command", RELEASED)
def test_the_released_flags_and_defaults_hold(command):
    defaults = {flag: p.default for p in COMMANDS[command].params for flag in (*p.opts, *p.secondary_opts)}
    for entry in RELEASED[command].split():
        name, _, default = entry.partition("=")
        assert f"--{name}" in defaults
        assert not default or str(defaults[f"--{name}"]) == default, name
