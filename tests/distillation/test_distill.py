from functools import cache

import pytest
import torch
from torch import nn

import thinner
from tests.training.tiny import accuracy, cnn, has_hooks, images, mlp, same, sentences, weights
from thinner import ThinnerError
from thinner.core.state import seeded
from thinner.training import TrainingOptions, fit

DATA = images(8)
INPUTS = [x for x, _ in DATA]


@cache
def teacher():
    model = cnn(8)
    fit(model, DATA, TrainingOptions(steps=50))
    return model


@pytest.mark.parametrize(
    ("method", "data"),
    [(None, DATA), (None, INPUTS), ("fitnet", DATA), ("rkd", INPUTS), ("data-distill", INPUTS)],
)
def test_the_student_learns_and_the_arguments_are_untouched(method, data):
    student, saved, random_state = cnn(6, seed=1), weights(teacher()), torch.get_rng_state()
    result = thinner.distill(teacher(), student, data, steps=40, method=method)
    assert accuracy(result.model, images(seed=1)) > 0.8
    assert result.report.training.kept and result.report.after.parameters < result.report.before.parameters
    assert same(teacher(), saved) and same(student, weights(cnn(6, seed=1)))
    assert torch.equal(random_state, torch.get_rng_state()) and not has_hooks(result.model)


def test_a_student_that_training_harms_comes_back_as_it_was():
    result = thinner.distill(teacher(), teacher(), INPUTS, steps=2)
    assert same(result.model, weights(teacher())) and "undone" in str(result.report)


def test_a_cnn_teaches_a_transformer_that_returns_another_container():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    with seeded(0):
        student = ViTForImageClassification(ViTConfig(image_size=4, patch_size=2, num_labels=4, **sizes))
    assert thinner.distill(
        teacher(), student, [thinner.Batch((x,), {}, y) for x, y in DATA], steps=12, method="vid"
    ).report.training.kept


@pytest.mark.parametrize("method", [None, "dkd", "data-distill"])
def test_language_models_with_padding(method):
    from transformers import LlamaConfig, LlamaForCausalLM

    def llama(width):
        sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
        with seeded(width):
            return LlamaForCausalLM(LlamaConfig(vocab_size=30, num_attention_heads=2, **sizes))

    repeats = [batch | {"input_ids": batch["input_ids"] % 2} for batch in sentences(6)]
    data = [b | {"labels": b["input_ids"].where(b["attention_mask"].bool(), -100)} for b in repeats]
    assert thinner.distill(llama(16), llama(8), data, steps=6, method=method).report.training.kept


def test_a_model_that_writes_into_its_input_leaves_the_data_alone():
    model, data = nn.Sequential(nn.ReLU(inplace=True), mlp()), images(2)
    thinner.distill(model, nn.Sequential(nn.ReLU(inplace=True), mlp(1)), data, steps=2)
    assert torch.equal(data[0][0], images(2)[0][0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "attention"}, "no method 'attention'"),
        ({"method": "at", "options": {"wieght": 1}}, "Closest: 'weight'"),
        ({"method": "at", "taps": ["erly"]}, "matches no module"),
        ({"method": "kd", "taps": ["early"]}, "reads no features"),
        ({"method": "fsp", "taps": ["early"]}, "two or more"),
        ({"method": "at", "student": mlp()}, "compares positions"),
        ({"method": "rkd", "data": images(8, size=1)}, "batches of two or more"),
        ({"method": "dkd", "data": INPUTS}, "needs labels"),
        ({"student": cnn(classes=5)}, r"cannot be paired.*\[\d+, 4\].*\[\d+, 5\]"),
        ({"student": nn.Linear(9, 4)}, "rejects its input"),
        ({"data": [*DATA, (INPUTS[0] + 1, torch.full((16,), 4))]}, "label 4 is out of range"),
        ({"data": iter(DATA)}, "only once"),
        ({"steps": 0}, "steps=0"),
    ],
)
def test_bad_input_is_refused_before_the_first_update(changes, message):
    class Untouched(torch.optim.SGD):
        def step(self):
            pytest.fail("training began")

    call = {"teacher": teacher(), "student": cnn(2), "data": DATA, "steps": 5, "optimizer": Untouched}
    with pytest.raises(ThinnerError, match=message):
        thinner.distill(**call | changes)


def test_a_hook_refuses_a_student_that_shares_the_teachers_weights():
    student = nn.Sequential(teacher())
    with pytest.raises(ThinnerError, match="would change the teacher"):
        thinner.Run(
            student, torch.optim.SGD(student.parameters()), [thinner.Distiller(teacher(), INPUTS[0])], steps=1
        )


@pytest.mark.parametrize(("data", "method"), [(DATA, "logit-standardization"), (INPUTS, "kd")])
def test_the_default_for_an_untrained_classifier(data, method):
    def trained(**options):
        student, wide = cnn(6, seed=1, classes=6), cnn(8, classes=6)
        outputs = {"output": "logits"}
        return thinner.distill(wide, student, data, steps=8, outputs=outputs, **options).report.training

    assert trained().held_out_after == trained(method=method).held_out_after
    other = "kd" if method != "kd" else "logit-standardization"
    assert trained().held_out_after != trained(method=other).held_out_after


class Sure(nn.Module):
    """A classifier whose logits are many times larger once it is trained, as under a high temperature."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("factor", torch.tensor(1.0))

    def forward(self, x):
        if torch.is_grad_enabled():
            self.factor.fill_(100)
            return self.model(x)
        return self.factor * self.model(x)


@pytest.mark.parametrize(
    ("method", "data", "options"),
    [
        ("kd", INPUTS, {"outputs": {"output": "logits"}}),
        ("fitnet", DATA, {"outputs": {"output": "logits"}}),
        ("logit-standardization", INPUTS, {}),
        ("data-distill", DATA, {"loss": nn.functional.cross_entropy}),
    ],
)
def test_a_student_that_grows_too_sure_is_kept_for_its_answers(method, data, options):
    student = cnn(6, seed=1)
    fit(student, DATA, TrainingOptions(steps=2))
    result = thinner.distill(teacher(), Sure(student), data, steps=30, method=method, **options)
    summary = result.report.training
    assert summary.kept and summary.held_out_after < summary.held_out_before
    assert accuracy(result.model, images(seed=1)) > 0.75


def test_the_score_of_a_classifier_does_not_depend_on_the_size_of_its_logits():
    def score(factor):
        student = Sure(cnn(6, seed=1))
        fit(student.model, DATA, TrainingOptions(steps=6))
        student.factor.fill_(factor)
        return thinner.distill(teacher(), student, DATA, steps=1).report.training.held_out_before

    assert score(30) == pytest.approx(score(1), rel=1e-3)


def test_an_untrained_student_never_comes_back():
    student = nn.Sequential(nn.Flatten(), cnn(24, seed=1, classes=32).head, cnn(16).head)
    result = thinner.distill(teacher(), student, INPUTS, steps=1, learning_rate=1e-30)
    assert result.report.training.kept_step == 1


def test_labels_in_another_order_than_the_teachers_classes_are_refused():
    with pytest.raises(ThinnerError, match="another order"):
        thinner.distill(
            teacher(), cnn(2), [(x, (y + 1) % 4) for x, y in DATA], steps=1, outputs={"output": "logits"}
        )


def test_a_regressor_is_taught_a_small_column_beside_a_large_one():
    class Units(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * torch.tensor([1000, 1, 1, 0.1]) + 290

    wanted = Units(*mlp())
    taught = thinner.distill(
        wanted, Units(*mlp(1)), INPUTS, steps=100, learning_rate=0.1, outputs={"output": "values"}
    ).model
    got, want = taught(INPUTS[0]), wanted(INPUTS[0])
    assert ((got - want).square().mean(0) < 0.4 * want.var(0)).all()
