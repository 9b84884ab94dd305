"""Every verb gives the seeded results in results.json, through the names that the manual shows.

Shapes, counts and edits must be equal, and floats close. After a change that is meant to alter a result,

    python -m tests.released.test_results [--write] [CASE ...]

prints the fresh values, and with `--write` pins them. Say in the commit why they moved.
"""

import contextlib
import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import thinner
from tests.released.models import batches, classifier, image, perceptron, rows, tokens, transformer, untrained
from tests.released.timing import fake_sparse_time, fake_time

PINS = Path(__file__).with_name("results.json")
CASES = {}
TOLERANCE = 1e-3
# Another processor's rounding errors grow in int8, in the default optimizer, and in separable layers' fits.
LOOSER = {
    **dict.fromkeys(("compress_int8", "compress_steps", "distill_by_default"), 2e-2),
    **dict.fromkeys(("compress_rank", "compress_speedup", "profile"), 5e-3),
}
# Verbs that take an optimizer get this one, which does not magnify them.
SGD = partial(torch.optim.SGD, lr=0.02)


def case(function):
    CASES[function.__name__] = function
    return function


def values(tensor):
    return torch.as_tensor(tensor).detach().flatten()[:5].tolist()


def shapes(model):
    return " ".join("x".join(map(str, parameter.shape)) for parameter in model.parameters())


def of_model(model, x=None):
    """Its shapes and outputs, and the edits in its saved plan."""
    with tempfile.TemporaryDirectory() as folder:
        thinner.save(model, Path(folder, "saved"))
        plan = json.loads(Path(folder, "saved", "plan.json").read_text())["plan"]
    return {
        "shapes": shapes(model),
        "edits": " ".join(edit["edit"] for edit in plan["edits"]),
        "output": values(model(image() if x is None else x)),
    }


def of_training(training):
    return {"steps": training.steps, "before": training.held_out_before, "after": training.held_out_after}


def of_result(result, x=None):
    report = result.report
    return of_model(result.model, x) | {
        "macs": [report.before.macs, report.after.macs],
        "parameters": [report.before.parameters, report.after.parameters],
        "speedup": report.speedup.median,
        "damage": report.agreement.damage,
        "metric": report.metric and [report.metric.before.value, report.metric.after.value],
        "training": report.training and of_training(report.training),
    }


def of_sizes(result):
    """For a verb that takes no optimizer, where the default one makes the values depend on the processor."""
    found = of_result(result)
    return {key: found[key] for key in ("shapes", "edits", "macs", "parameters")}


def zeros(model):
    return [int((parameter == 0).sum()) for parameter in model.parameters() if parameter.ndim > 1]


def validation():
    return batches(4, seed=3)


def compressed(**options):
    return of_result(thinner.compress(classifier(), batches(), **options))


for name, options in {
    "macs": {"macs": 0.5},
    "params": {"params": 0.4},
    "energy": {"energy": 0.6},
    "max_drop": {"max_drop": 4.0, "eval_data": validation()},
    "speedup": {"speedup": 2},
    "channels": {"macs": 0.5, "using": "channels"},
    "rank": {"macs": 0.5, "using": "rank"},
    "blocks": {"macs": 0.6, "using": "blocks"},
    "without_refit": {"macs": 0.75, "refit": False, "ignore": ["blocks.0"], "round_to": 2},
    "steps": {"macs": 0.3, "steps": 4, "using": "channels", "refit": False},
    "portable": {"params": 0.5, "portable": True},
    "criterion": {"macs": 0.5, "method": "fpgm"},
    "width_mult": {"macs": 0.5, "method": "width-mult"},
    "tucker2": {"macs": 0.5, "method": "tucker2"},
    "enc_map": {"macs": 0.5, "method": "enc-map"},
    "autoslim": {"macs": 0.6, "method": "autoslim", "steps": 2},
}.items():
    CASES[f"compress_{name}"] = partial(compressed, **options)


@case
def compress_slimming():
    return of_sizes(thinner.compress(classifier(), batches(), macs=0.5, method="slimming", steps=4))


@case
def compress_several():
    results = thinner.compress(classifier(), batches(), macs=[0.7, 0.4])
    return {
        "curve": len(results[0].report.curve),
        "first": of_result(results[0]),
        "last": of_result(results[1]),
    }


@case
def compress_transformer():
    return of_result(thinner.compress(transformer(), tokens(), params=0.4), tokens()[0])


@case
def compress_int8():
    onnxruntime = pytest.importorskip("onnxruntime")
    result = thinner.compress(classifier(), batches(), macs=0.6, runtime="onnxruntime", precision="int8")
    result.export("model.onnx")
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": image().numpy()})
    report = result.report
    return of_model(result.model) | {
        "macs": report.after.macs,
        "precision": report.precision,
        "unquantized": report.unquantized,
        "file": values(output),
    }


@case
def compress_sparse():
    pytest.importorskip("numba")
    with pytest.MonkeyPatch.context() as patch:
        fake_sparse_time(patch)
        return of_result(thinner.compress(perceptron(), rows(), speedup=1.5, runtime="sparse"), rows()[0])


@case
def compile_sparse():
    pytest.importorskip("numba")
    sparse = thinner.sparsify(perceptron(), rows(), 0.8, method="magnitude", distribution="uniform").model
    with pytest.MonkeyPatch.context() as patch:
        fake_sparse_time(patch)
        fast = thinner.compile_sparse(sparse, rows()[0], bits=8)
    return of_model(fast, rows()[0]) | {"error": fast.sparse_report.error}


@case
def prune_without_data():
    return of_model(thinner.prune(classifier(), image(), 0.3))


@case
def prune_with_data():
    options = {"criterion": "taylor-weight", "ranking": "global", "rounds": 2}
    return of_model(thinner.prune(classifier(), image(), 0.3, data=batches(), **options))


@case
def prune_transformer():
    return of_model(thinner.prune(transformer(), tokens()[0], 0.25), tokens()[0])


def trained_with(hook, model):
    """Four steps of a loop of the user's own."""
    optimizer = SGD(model.parameters())
    with thinner.Run(model.train(), optimizer, [hook], steps=4) as run:
        for x, y in batches(4):
            optimizer.zero_grad()
            run.loss(torch.nn.functional.cross_entropy(model(x), y), labels=y).backward()
            optimizer.step()
    return model.eval()


@case
def pruner_hook():
    pruner = thinner.Pruner(image(), "sss", macs=0.5)
    trained_with(pruner, classifier())
    return of_model(pruner.shrink().eval())


@case
def sparsifier_hook():
    model = trained_with(thinner.Sparsifier(image(), sparsity=0.6, method="rigl"), classifier())
    return of_model(model) | {"zeros": zeros(model)}


@case
def distiller_hook():
    return of_model(trained_with(thinner.Distiller(classifier(), image(), method="sp"), classifier(8)))


def sparsified(**options):
    result = thinner.sparsify(perceptron(), rows(), **options)
    return of_result(result, rows()[0]) | {"zeros": zeros(result.model)}


CASES["sparsify_one_shot"] = partial(sparsified, sparsity=0.6)
CASES["sparsify_pattern"] = partial(sparsified, pattern="2:4", method="wanda")
CASES["sparsify_recovered"] = partial(
    sparsified, sparsity=0.6, method="magnitude", steps=4, optimizer=partial(SGD, lr=1e-3)
)
CASES["sparsify_gradual"] = partial(sparsified, sparsity=0.6, method="gradual", steps=4, optimizer=SGD)


def distilled(**options):
    return of_result(thinner.distill(classifier(), untrained(), batches(), steps=4, **options))


CASES["distill"] = partial(distilled, optimizer=SGD)
CASES["distill_by_default"] = distilled
CASES["distill_features"] = partial(distilled, method="at", optimizer=SGD, accumulate=2, clip_norm=1.0)


@case
def make_elastic():
    from thinner.elastic import extract, switch

    net = thinner.make_elastic(classifier(), batches(), steps=3, widths=(0.5, 1.0), optimizer=SGD).model
    found = {"whole": of_model(net), "extracted": of_model(extract(net, 0.75, data=batches()))}
    switch(net, 0.5)
    return found | {"half": values(net(image()))}


def adapted(**options):
    return thinner.make_adaptive(classifier(), batches(), eval_data=validation(), **options)


@case
def make_adaptive_gates():
    return of_result(adapted(macs=0.8, steps=4, method="aig", optimizer=SGD))


@case
def make_adaptive_and_recalibrate():
    result = adapted(macs=0.7, steps=0, method="cascade")
    again = thinner.recalibrate(result.model, classifier(), batches(), macs=0.9, eval_data=validation())
    return {"made": of_result(result), "recalibrated": of_result(again)}


@case
def widen():
    wide = thinner.widen(classifier(), image(), factor=1.5)
    return of_model(wide) | {"weights": values(wide.head.weight[0, -5:])}


@case
def deepen():
    return of_model(thinner.deepen(classifier(), image(), at="blocks.0"))


@case
def morph_exactly():
    return of_model(thinner.morph(classifier(), image(), "widen-kernel", at="stem"))


@case
def morph_approximately():
    options = {"how": "prune", "at": "blocks.0", "data": batches()}
    return of_model(thinner.morph(classifier(), image(), "approx-morph", **options))


@case
def autogrow():
    return of_sizes(thinner.autogrow(classifier(8), batches(), steps=4, eval_data=validation(), every=2))


@case
def autogrow_hook():
    from thinner.morphism import AutoGrow

    hook = AutoGrow(image(), score=lambda model: thinner.evaluate(model, validation()).value, every=2)
    return of_model(trained_with(hook, classifier(8)))


@case
def search_front():
    front = thinner.search_front(classifier(8), batches(), "found", eval_data=validation(), trials=2, steps=2)
    return {
        str(trial.number): of_model(front.load(trial))
        | {"score": trial.score.value, "parameters": trial.size.parameters, "speedup": trial.timing.speedup}
        for trial in front.trials
    }


@case
def train_jointly():
    data = [(x, {"kind": y, "size": x.mean((1, 2, 3))[:, None]}) for x, y in batches()]
    joint = thinner.train_jointly(classifier(), {"kind": 5, "size": 1}, data, steps=4, optimizer=SGD)
    return {task: values(output) for task, output in joint(image()).items()} | of_model(joint.fuse("kind"))


@case
def tasks():
    made, loaded = (thinner.Tasks(classifier(), image()) for _ in range(2))
    made.add("odd", [(x, y % 2) for x, y in batches()], outputs=2, steps=4, optimizer=SGD)
    made.save("odd", "odd.safetensors")
    loaded.load("odd.safetensors")
    return of_model(made.fuse("odd")) | {"loaded": values(loaded["odd"](image()))}


@case
def maximize():
    best = thinner.maximize(lambda x: -np.sum((x - 1) ** 2), np.zeros(3), evaluations=60, method="xnes")
    return {"x": values(best.x), "value": best.value}


@case
def explain():
    from thinner.explanations import fgvis

    pytest.importorskip("PIL")
    model = classifier()
    small = thinner.prune(model, image(), 0.3)
    change = thinner.explain(
        model, validation(), compressed=small, images=1, steps=2, methods=["fgvis"]
    ).change
    return {
        "classes": [f"{lost.name}: {lost.before} to {lost.after}" for lost in change.classes],
        "mask": float(fgvis(model, image(), game="deletion", steps=3).mean()),
    }


@case
def analyze():
    found = thinner.analyze(transformer(), tokens()[0])
    return {
        "groups": [f"{group.name}: {group.width}" for group in found.groups],
        "frozen": [f"{group.name}: {group.width}" for group in found.frozen],
        "smallest": found.smallest,
    }


@case
def measure():
    found = thinner.measure(classifier(), image())
    return {"parameters": found.parameters, "macs": found.macs, "bytes": found.bytes}


@case
def profile():
    thinner.profile(classifier(), image(), "board.json")
    result = thinner.compress(classifier(), batches(), speedup=1.5, runtime="board.json")
    return of_result(result) | {"predicted": result.report.predicted}


@case
def evaluate():
    small, unlabelled = thinner.prune(classifier(), image(), 0.3), [x for x, _ in validation()]
    scores = [
        thinner.evaluate(small, validation()),
        thinner.evaluate(small, unlabelled, "top-1", original=classifier()),
    ]
    return {score.name: [score.value, score.standard_error] for score in scores}


@case
def export_pt2():
    exported = thinner.export(thinner.prune(classifier(), image(), 0.3), image(), "model.pt2")
    return {"inputs": exported.inputs, "output": values(torch.export.load("model.pt2").module()(image()))}


@case
def export_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    exported = thinner.export(thinner.prune(perceptron(), rows()[0], 0.3), rows()[0], "model.onnx")
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {"input": rows()[1].numpy()})
    return {"inputs": exported.inputs, "output": values(output)}


@case
def save_and_load():
    thinner.compress(thinner.widen(classifier(), image()), batches(), macs=0.3).save("small")
    files = sorted(path.name for path in Path("small").iterdir())
    return of_model(thinner.load("small", classifier())) | {"files": files}


def fresh(name):
    """A case's values as JSON holds them. It runs in an empty folder, on made-up time."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        pytest.MonkeyPatch.context() as patch,
        torch.random.fork_rng(devices=[]),
    ):
        fake_time(patch, Path(folder))
        torch.manual_seed(0)
        return json.loads(json.dumps(CASES[name]()), parse_float=lambda text: float(f"{float(text):.6g}"))


def close_to(pinned, tolerance):
    """Floats in a list are compared on the scale of the largest."""
    if isinstance(pinned, dict):
        return {key: close_to(value, tolerance) for key, value in pinned.items()}
    if isinstance(pinned, float):
        return pytest.approx(pinned, rel=tolerance, abs=5e-6)
    if isinstance(pinned, list) and pinned and all(isinstance(value, float) for value in pinned):
        return pytest.approx(pinned, abs=tolerance * max(map(abs, pinned)))
    return pinned


@pytest.mark.parametrize("name", CASES)
def test_a_verb_gives_its_pinned_result(name):
    pinned = json.loads(PINS.read_text())[name]
    assert fresh(name) == close_to(pinned, LOOSER.get(name, TOLERANCE))


def test_every_pin_has_its_case():
    assert json.loads(PINS.read_text()).keys() == CASES.keys()


def as_text(pins):
    """JSON with each list on one line."""
    text = json.dumps(pins, indent=2)
    return re.sub(r"\[\n[^\[\]{}]*\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"


if __name__ == "__main__":
    found = {name: fresh(name) for name in [word for word in sys.argv[1:] if word != "--write"] or CASES}
    print(as_text(found), end="")
    if "--write" in sys.argv:
        pins = json.loads(PINS.read_text()) | found
        PINS.write_text(as_text({name: pins[name] for name in CASES if name in pins}))
