"""What every method promises, checked over the registry, and how the staged ones run."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import thinner
from tests.training.tiny import bert, cnn, has_hooks, images, same, sentences, weights
from thinner import Distiller, Run
from thinner.core.batches import read_batches
from thinner.training import TrainingOptions, fit

IDS = [method.id for method in thinner.methods("distillation")]
PAIRS = {
    "cnn": (cnn, lambda: cnn(2, seed=1), images()),
    "bert": (bert, lambda: bert(8, 1, seed=1), sentences()),
}


def test_the_catalogue_is_whole():
    papers = "kd fitnet at sp cc vid rkd pkt ab ft fsp nst dkd logit-standardization data-distill"
    assert sorted(IDS) == sorted(papers.split())


def trained(family, hooks, **options):
    _, student, data = PAIRS[family]
    student = student()
    fit(student, data, TrainingOptions(steps=4, **options), hooks=hooks)
    return student


def distiller(family, method, **options):
    teacher, _, data = PAIRS[family]
    return Distiller(teacher().train(), next(read_batches(teacher(), data)), method, **options)


@pytest.mark.parametrize("family", PAIRS)
@pytest.mark.parametrize("method", IDS)
def test_it_changes_the_student_and_leaves_no_trace(family, method):
    hook = distiller(family, method)
    saved = weights(hook.teacher)
    student = trained(family, [hook])
    muted = trained(family, [distiller(family, method, weight=0)])
    assert not same(student, weights(muted)) and weights(student).keys() == weights(PAIRS[family][1]()).keys()
    assert same(hook.teacher, saved) and hook.teacher.training
    assert all(p.grad is None for p in hook.teacher.parameters())
    assert not has_hooks(student) and not has_hooks(hook.teacher)


@pytest.mark.parametrize("method", ["vid", "ft", "fitnet"])
def test_adapters_and_stages_resume(tmp_path, method):
    class Failing:
        def __iter__(self):
            yield from images()[:3]
            raise KeyboardInterrupt

    options = TrainingOptions(steps=4, checkpoint=tmp_path / "run.pt")
    with pytest.raises(KeyboardInterrupt):
        fit(cnn(2, seed=1), Failing(), options, hooks=[distiller("cnn", method)])
    resumed = trained("cnn", [distiller("cnn", method)], checkpoint=options.checkpoint)
    assert same(resumed, weights(trained("cnn", [distiller("cnn", method)])))


def steps_of(method):
    """For each of four steps in a plain loop: the terms, and the adapters' parameters that moved."""
    student, hook = cnn(2, seed=1), distiller("cnn", method)
    optimizer, log = torch.optim.SGD(student.parameters(), lr=0.01), []
    with Run(student, optimizer, [hook], steps=4) as run:
        for batch in read_batches(student, images()):
            before, output = weights(hook.adapters), batch.feed(student)
            terms = run.terms(batch, output, F.cross_entropy(output, batch.labels))
            sum(terms.values()).backward()
            optimizer.step()
            moved = {name for name, t in weights(hook.adapters).items() if not torch.equal(t, before[name])}
            log.append((set(terms), {name.split(".")[1] for name in moved}))
    return log


@pytest.mark.parametrize(
    ("method", "first", "second"),
    [
        ("fitnet", "FitNet", {"task", "outputs"}),
        ("ab", "ActivationBoundaries", {"task", "outputs"}),
        ("fsp", "FlowOfSolution", {"task"}),
    ],
)
def test_features_initialise_through_a_regressor_that_trains(method, first, second):
    assert steps_of(method) == [({first}, {"weight", "bias"}), *[(second, set())] * 3]


def test_the_paraphraser_is_fitted_first_and_then_frozen():
    first, second, *_ = steps_of("ft")
    assert first == ({"task", "paraphraser"}, {"encoder", "decoder"})
    assert second == ({"task", "FactorTransfer"}, {"translator"})


def loss_of(hook, student, batch, step=3):
    with Run(student, torch.optim.SGD(student.parameters()), [hook], steps=4) as run:
        run.step = step
        student(**batch)
        return run.loss()


@pytest.mark.parametrize("method", ["at", "sp", "cc", "vid", "rkd", "pkt", "nst", "ft"])
def test_what_padded_positions_hold_does_not_count(method):
    batch = sentences()[0]
    other = batch | {"input_ids": batch["input_ids"].where(batch["attention_mask"].bool(), 7)}
    one, two = (
        loss_of(distiller("bert", method, taps="bert.encoder"), bert(8, 1), b) for b in (batch, other)
    )
    assert_close(one, two)


@pytest.mark.parametrize("base", ["kd", "dkd"])
def test_standardization_ignores_the_size_of_the_logits(base):
    student, scaled = bert(8, 1), bert(8, 1)
    scaled.classifier.weight.data *= 5
    hooks = [distiller("bert", "logit-standardization", base=base) for _ in range(2)]
    assert_close(loss_of(hooks[0], student, sentences()[0]), loss_of(hooks[1], scaled, sentences()[0]))


def test_dkd_ramps_up():
    losses = [
        loss_of(distiller("bert", "dkd", ramp=0.5), bert(8, 1), sentences()[0], step) for step in range(4)
    ]
    assert_close(torch.stack(losses) / losses[-1], torch.tensor([0, 0.5, 1, 1]))
