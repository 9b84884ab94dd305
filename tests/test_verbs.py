"""The conventions that every verb keeps: how it opens and finishes, and how it takes its options."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn

import thinner
from tests.dynamic.nets import LOGITS, images, resnet
from thinner import ThinnerError, registry
from thinner.core.digests import digest_weights

X = images(8, size=4)
CLASSES = torch.arange(8) % 3
UNLABELLED, LABELLED = [X], [(X, CLASSES)]


def timer(model, example):
    return 1e-3


CALLS = {
    "compress": {"data": UNLABELLED, "macs": 0.7, "method": "amc", "options": {"episodes": 2}},
    "prune": {"example": X, "ratio": 0.25},
    "sparsify": {"data": UNLABELLED, "sparsity": 0.5, "method": "magnitude"},
    "distill": {"student": resnet(1), "data": UNLABELLED, "steps": 1, "method": "kd"},
    "make_elastic": {"data": UNLABELLED, "steps": 1, "widths": (0.5, 1), "method": "us-net"},
    "make_adaptive": {"data": UNLABELLED, "steps": 1, "method": "se", "runtime": timer, "outputs": LOGITS},
    "morph": {"example": X, "method": "net2wider"},
    "autogrow": {"data": LABELLED, "steps": 2, "eval_data": LABELLED},
    "search_front": {"data": UNLABELLED, "eval_data": UNLABELLED, "trials": 1, "steps": 1, "runtime": timer}
    | {"method": "lemonade", "options": {"proposals": 1, "children": 1}},
    "train_jointly": {"heads": {"a": 3, "b": 3}, "data": [(X, {"a": CLASSES, "b": CLASSES})], "steps": 1}
    | {"method": "mtl-baselines"},
    "explain": {"data": UNLABELLED, "methods": ["fgvis"], "images": 1, "steps": 1},
}
"""The arguments of a short call of each verb, besides the model."""
WITH_METHODS = [name for name, arguments in CALLS.items() if "method" in arguments]
TRAINING = [name for name in CALLS if name not in ("prune", "explain")]


class Untouchable(nn.Module):
    def __getattribute__(self, name):
        raise AssertionError("the verb turned to the model before it had checked its options")


@pytest.fixture
def call(tmp_path):
    def run(name, model=None, **changes):
        if name == "search_front":
            changes["folder"] = tmp_path / str(len(list(tmp_path.iterdir())))
        model = Untouchable.__new__(Untouchable) if model is None else model
        return getattr(thinner, name)(model, **CALLS[name] | changes)

    return run


def random_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("name", CALLS)
def test_it_leaves_the_caller_as_it_was_and_records_its_command(name, call):
    model = resnet(2, nn.BatchNorm2d).train()
    weights, states = digest_weights(model), random_states()
    with torch.inference_mode():
        result = call(name, model, seed=np.int64(3))
        assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
    assert digest_weights(model) == weights and model.training and random_states() == states

    made = getattr(result, "model", result)
    if isinstance(made, nn.Module):
        assert not any(parameter.is_inference() for parameter in made.parameters())
    if not isinstance(result, nn.Module):
        command = getattr(result, "report", result).command
        assert command.startswith(f"thinner.{name}(") and "seed=3" in command


@pytest.mark.parametrize("name", CALLS)
def test_it_refuses_a_bad_count_before_it_touches_the_model(name, call):
    parameters = inspect.signature(getattr(thinner, name)).parameters
    for count in {"seed"} | {"steps", "samples", "round_to"} & set(parameters):
        for bad in (-1, 2.5, True):
            with pytest.raises(ThinnerError, match=f"{count} must be a whole number"):
                call(name, **{count: bad})


@pytest.mark.parametrize("name", WITH_METHODS)
def test_it_takes_a_method_as_an_id_or_an_object_and_its_options_as_a_dict(name, call):
    id = CALLS[name]["method"]
    for method in (id, registry.lookup(id).implementation()):
        with pytest.raises(ThinnerError, match="has no option 'colour'"):
            call(name, method=method, options={"colour": 1})
    with pytest.raises(ThinnerError, match=f"There is no method '{id}x'. Closest: '{id}'"):
        call(name, method=f"{id}x")
    with pytest.raises(ThinnerError, match="'decathlon' is a score method"):
        call(name, method="decathlon")


@pytest.mark.parametrize("name", TRAINING)
def test_further_keywords_are_training_options(name, call):
    with pytest.raises(ThinnerError, match="learning_rate=-1 is not valid"):
        call(name, learning_rate=-1)


def test_a_verb_within_a_verb_hands_the_command_back():
    result = thinner.make_adaptive(resnet(2), UNLABELLED, macs=0.8, steps=0, runtime=timer, outputs=LOGITS)
    assert result.report.command == (
        "thinner.make_adaptive(model, data, macs=0.8, steps=0, runtime=runtime, outputs={'output': 'logits'})"
    )
    again = thinner.recalibrate(result.model, resnet(2), UNLABELLED, macs=0.9, runtime=timer, outputs=LOGITS)
    assert again.report.command.startswith("thinner.recalibrate(model, original, data, macs=0.9,")
