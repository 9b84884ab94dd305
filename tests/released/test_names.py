"""The names that the manual shows exist: those of version 0.1.0, frozen here, and those of the present pages.

Take a name out of these tables only together with an entry in the changelog.
"""

import inspect
import pkgutil
import re
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pytest
import torch

import thinner
from tests.released.models import batches, classifier, image
from tests.released.timing import fake_time

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("examples/*.py")),
]

# Each module, with the names that the manual takes from it, in code, prose or tables.
MODULES = {
    "thinner": """Batch Distiller Generate Hook MeanAveragePrecision PeakSignalNoiseRatio Pruner Run
        Sparsifier Tap Tasks ThinnerError WordErrorRate analyze autogrow compile_sparse compress deepen
        distill evaluate explain export load make_adaptive make_elastic maximize measure morph op_rule
        profile prune recalibrate run save search_front show_progress sparsify train_jointly widen""",
    "thinner.distillation.losses": "ab at cc dkd fitnet fsp ft kd nst pkt rkd sp vid",
    "thinner.elastic": "AutoSlim FGNAS OnceForAll Sharing TAS USNet extract layout_of recalibrate switch",
    "thinner.evolution": """AdaptiveXNES CMAES EDA Evolution NES OpenAIES PEPG ReinforceES SNES ShapedNES
        SimpleES SimpleGA XNES""",
    "thinner.explanations": "Concepts empirical_rf fgvis minimal_image netdissect",
    "thinner.integrations.lightning": "LightningHooks",
    "thinner.integrations.transformers": "TrainerHooks",
    "thinner.kernels.native.ops": "",
    "thinner.morphism": "AutoGrow",
    "thinner.multitask": "DynamicWeightAverage Headed Joint cluster_tasks decathlon",
    "thinner.nn": "Bypass Factorized",
    "thinner.nn.routers": "",
    "thinner.optim": """APG FISTA ISTA NAG group_threshold growl_threshold owl_threshold soft_threshold""",
    "thinner.pruning.criteria": """apoz entropy fisher fpgm l1_norm lasso_channel nisp obd obs oracle random
        skeleton snip taylor_act taylor_weight thinet""",
    "thinner.search": "Lemonade NeuroCell",
    "thinner.stochastic": """KernelPrior WeightPrior gaussian_kl gumbel_max gumbel_softmax log_uniform_kl
        reparam st_gumbel vae_loss""",
    "thinner.strategies": "AMC Evolve Proposal Strategy",
    "thinner.structured": "SSS Tied reinitialise",
    "thinner.training": "NonFiniteError TrainingOptions fit",
}
# Exported by the package or imported by CONTRIBUTING.md's code, and on no page for users.
FOR_CONTRIBUTORS = {"thinner": "Result methods", "thinner.registry": "register"}
NEEDS = {
    "thinner.integrations.lightning": "lightning",
    "thinner.integrations.transformers": "transformers",
    "thinner.kernels.native.ops": "numba",
}

# What a user calls on these classes, or overrides in a subclass.
METHODS = {
    "thinner.Hook": "setup loss after_backward after_step optimizer state_dict load_state_dict finish",
    "thinner.Pruner": "shrink",
    "thinner.Result": "save save_pretrained export",
    "thinner.Run": "loss state_dict load_state_dict progress",
    "thinner.Tasks": "add use save load fuse names half __getitem__",
    "thinner.evolution.Evolution": "ask tell update sample state_dict load_state_dict",
    "thinner.multitask.Joint": "fuse save load __getitem__",
    "thinner.optim.APG": "settle",
    "thinner.optim.FISTA": "settle",
    "thinner.stochastic.KernelPrior": "fit initialise",
    "thinner.strategies.Strategy": "propose",
}

# The attributes of objects whose classes have no documented path. `objects` makes one of each.
ATTRIBUTES = {
    "result": "model report save save_pretrained export",
    "result.report": """verdict before after speedup agreement metric parts frozen precision unquantized curve
        requested predicted versions command training notes to_dict to_json to_html""",
    "result.report.after": "parameters macs bytes latency",
    "result.report.speedup": "median",
    "result.report.training": "steps seconds held_out_before held_out_after",
    "measurement": "parameters macs bytes latency",
    "score": "name value standard_error",
    "best": "x value failures",
    "search": "best_x mean",
    "run": "model optimizer step steps progress",
    "example": "run args kwargs labels",
    "shop": "offer.whole offer.scaled",
    "group": "name width",
    "evidence": "weights activations activity gradients slopes once model batches",
    "flow": "einsum x out axes tie freeze reduces sized costs emit __getitem__",
    "front": "trials load",
    "trial": "number score size.parameters timing.speedup",
    "joint": "design.options",
    "explanation": "save to_json change.classes",
    "simplest": "image",
    "field": "drops",
    "adaptive": "thinner_router",
}

# Every named parameter, in order. Those after the star can be given only by keyword.
SIGNATURES = {
    "Batch": "args kwargs labels",
    "Distiller": "teacher example method * taps outputs",
    "Generate": "tokens",
    "MeanAveragePrecision": "confidence",
    "PeakSignalNoiseRatio": "data_range",
    "Pruner": "example method * macs params ignore round_to shims",
    "Run": "model optimizer hooks * steps",
    "Sparsifier": "example sparsity method * pattern ignore data loss outputs seed",
    "Tap": "module call axis",
    "Tasks": "backbone example * head",
    "WordErrorRate": "tokenizer tokens",
    "analyze": "model example * ignore extra_examples shims",
    "autogrow": "model data * steps eval_data metric higher_is_better loss checkpoint seed",
    "compile_sparse": "model example * method threshold run bits",
    "compress": """model data * speedup macs params energy max_drop runtime precision threads workload meter
        eval_data metric higher_is_better steps checkpoint train_on method loss using portable refit ignore
        round_to outputs example extra_examples shims samples seed""",
    "deepen": "model example",
    "distill": "teacher student data * steps method options taps outputs loss samples",
    "evaluate": "model data metric * outputs original",
    "explain": """model data * compressed methods images classes titles target layer units concepts transform
        steps seed""",
    "export": "model example path * opset input_names output_names overwrite",
    "load": "folder model",
    "make_adaptive": """model data * speedup macs max_drop steps method options example eval_data metric
        higher_is_better runtime threads train_on outputs samples""",
    "make_elastic": """model data * steps widths method eval_data metric higher_is_better loss ignore round_to
        outputs extra_examples samples seed""",
    "maximize": "f x0 sigma * evaluations method bounds vectorized checkpoint seed",
    "measure": "model example * runtime threads",
    "morph": "model example method * at data steps ignore extra_examples outputs samples seed",
    "profile": "model example path * runtime precision threads overwrite",
    "prune": """model example ratio * criterion data loss ranking rounds round_to ignore extra_examples shims
        outputs samples seed""",
    "recalibrate": """model original data * speedup macs max_drop example eval_data metric higher_is_better
        runtime threads outputs samples seed""",
    "run": "path * out overwrite check",
    "save": "model folder * overwrite source files beside",
    "search_front": """model data folder * eval_data trials minutes steps method metric higher_is_better loss
        runtime threads times example extra_examples ignore outputs samples seed save""",
    "sparsify": """model data sparsity * pattern steps method distribution score options ignore learn_from
        loss eval_data metric outputs example samples seed""",
    "train_jointly": "backbone heads data * steps method options losses head hooks",
    "widen": "model example factor",
}

LOOP = """seed learning_rate optimizer schedule accumulate clip_norm precision channels_last validations
    checkpoint checkpoint_seconds"""

# Further keywords that the manual shows on classes and functions.
KEYWORDS = {
    "thinner.Result.save": "overwrite",
    "thinner.Run.loss": "labels",
    "thinner.Tasks.add": "outputs steps method options loss",
    "thinner.Tasks.save": "overwrite",
    "thinner.elastic.USNet": "weight",
    "thinner.elastic.extract": "width data resolution skip kernel",
    "thinner.evolution.SNES": "sigma bounds seed",
    "thinner.explanations.empirical_rf": "unit layer occluder stride",
    "thinner.explanations.fgvis": "game steps reference",
    "thinner.explanations.minimal_image": "segments reference",
    "thinner.explanations.netdissect": "layer",
    "thinner.morphism.AutoGrow": "score every patience tolerance init",
    "thinner.optim.APG": "lr penalty prox",
    "thinner.optim.group_threshold": "dim",
    "thinner.pruning.criteria.entropy": "bins",
    "thinner.pruning.criteria.fisher": "per_mac",
    "thinner.pruning.criteria.oracle": "samples",
    "thinner.registry.register": "paper",
    "thinner.search.Lemonade": "children proposals",
    "thinner.search.NeuroCell": "cell",
    "thinner.stochastic.KernelPrior": "size",
    "thinner.stochastic.KernelPrior.fit": "size steps",
    "thinner.stochastic.WeightPrior": "samples",
    "thinner.strategies.AMC": "episodes",
    "thinner.strategies.Evolve": "method trials start",
    "thinner.structured.SSS": "ramp strength cost_power lift",
    "thinner.training.TrainingOptions": f"steps {LOOP}",
    "thinner.training.fit": "hooks",
}

# The id of every method, with its options.
METHOD_OPTIONS = {
    "ab": "weight temperature soft_weight first_stage margin",
    "adaptation-sampling": "",
    "admm": "distribution refit",
    "aig": "width evenness",
    "amc": "episodes least",
    "aofp": "ramp threshold rounds examples",
    "apg": "",
    "apoz": "",
    "approx-morph": "how share shims",
    "at": "weight temperature soft_weight",
    "autogrow": "",
    "autoslim": "weight between bins least",
    "blockdrop": "width penalty curriculum",
    "bn-ista": "ramp strength lift cost_power",
    "branch": "",
    "c-sgd": "ramp strength",
    "cascade": "stages only",
    "cc": "weight temperature soft_weight gamma order",
    "cma-es": "",
    "cp": "",
    "cross-domain-share": "width strength",
    "cross-stitch": "own",
    "dan": "layers rank start",
    "data-distill": "weight temperature transforms",
    "dcn": "grid margin width",
    "decathlon": "",
    "deep-r": "distribution score start end every curve decay temperature",
    "dkd": "weight temperature target_weight rest_weight ramp",
    "dpf": "distribution score start end every curve initial",
    "dsc": "",
    "dsd": "distribution score start end every curve ends_dense",
    "dsr": "distribution score start end every curve fraction",
    "dwa": "split temperature period",
    "dwp": "",
    "ecc": "learning_rate",
    "ecc-energy": "",
    "eda": "",
    "empirical-rf": "",
    "enc-map": "measured",
    "enc-search": "metric validated",
    "energy-aware": "pace excess",
    "entropy": "",
    "fbs": "penalty",
    "fgnas": "strength",
    "fgvis": "",
    "fisher": "",
    "fista": "",
    "fitness-shaping": "",
    "fitnet": "weight temperature soft_weight first_stage",
    "fpgm": "",
    "fsp": "weight temperature soft_weight first_stage",
    "ft": "weight temperature soft_weight first_stage rate",
    "gradual": "distribution score start end every curve initial",
    "growl": "ramp strength lift cost_power leading extra preference",
    "gumbel-max": "",
    "gumbel-softmax": "",
    "insert-skip": "kernel",
    "ista": "",
    "kd": "weight temperature",
    "l1-norm": "",
    "lasso-channel": "",
    "lemonade": "children proposals mutations largest",
    "log-uniform": "distribution score start end every curve initial weight threshold",
    "logit-standardization": "weight temperature base",
    "magnitude": "distribution score",
    "minimal-image": "",
    "morphnet": "strength",
    "mtan": "stages",
    "mtl-baselines": "split",
    "mtl-structure": "split penalty strength",
    "multi-exit": "exits width temperature frozen",
    "multipool": "weight dilations",
    "nag": "",
    "nes": "",
    "nest": "distribution score start end every curve seed_size peak_size dormant",
    "net2deeper": "kernel separable",
    "net2wider": "factor noise shims",
    "netadapt": "rounds decay",
    "netdissect": "",
    "nettailor": "reach strength imitation threshold remove paths",
    "neuro-cell": "population children tournament cell",
    "nisp": "",
    "nst": "weight temperature soft_weight",
    "obd": "",
    "obs": "",
    "ofa": "weight sampled resolutions least measured generations",
    "openai-es": "",
    "oracle": "",
    "pag": "weight",
    "parallel-adapter": "layers rank",
    "pepg": "",
    "piggyback": "layers norms",
    "pkt": "weight temperature soft_weight",
    "prune-from-scratch": "ramp equal strength learning_rate",
    "random": "",
    "reinforce-es": "",
    "reparam": "",
    "rigl": "distribution score start end every curve fraction",
    "rkd": "weight temperature soft_weight distance_weight angle_weight",
    "scratch": "ramp equal",
    "se": "reduction",
    "separable-morph": "how factor kernel",
    "series-adapter": "layers rank",
    "set": "distribution score start end every curve fraction",
    "simple-es": "",
    "simple-ga": "",
    "skeleton": "",
    "slimmable": "weight",
    "slimming": "ramp strength lift cost_power",
    "snes": "",
    "snip": "",
    "sp": "weight temperature soft_weight",
    "sparse-baselines": "distribution score start end every curve initial kind",
    "sparse-conv": "",
    "sparse-momentum": "distribution score start end every curve fraction momentum",
    "sparsegpt": "distribution damping",
    "ssl": "ramp strength lift cost_power filters",
    "sss": "ramp strength lift cost_power",
    "st-gumbel": "",
    "svd": "",
    "tas": "strength band least pooled",
    "task-cluster": "clusters groups",
    "taylor-act": "",
    "taylor-weight": "",
    "thinet": "",
    "tucker2": "",
    "us-net": "weight between",
    "vae": "",
    "variational": "ramp strength lift cost_power prior_std",
    "vbmf": "",
    "vib": "ramp strength lift cost_power",
    "vid": "weight temperature soft_weight",
    "wanda": "distribution",
    "widen-kernel": "margin",
    "width-mult": "",
    "winograd": "",
    "xnes": "",
}


def resolve(path):
    for module, library in NEEDS.items():
        if path.startswith(module):
            pytest.importorskip(library)
    return pkgutil.resolve_name(path)


def missing(owner, names):
    def has(name):
        try:
            reduce(getattr, name.split("."), owner)
        except AttributeError:
            return False
        return True

    return [name for name in names.split() if not has(name)]


def paths_in(text):
    """Each dotted name that starts with `thinner`, and each name that is imported from the package."""
    paths = set(re.findall(r"(?<![\w./-])thinner(?:\.[A-Za-z_]\w*)+", text))
    for module, names in re.findall(r"from (thinner[\w.]*) import (\([^)]*\)|[\w, ]+)", text):
        names = re.sub(r"#.*", "", names).strip("()").split(",")
        paths |= {f"{module}.{name.split()[0]}" for name in names if name.strip()}
    return paths


@pytest.mark.parametrize(
    ("module", "names"), [*MODULES.items(), *FOR_CONTRIBUTORS.items()], ids=lambda v: v[:34]
)
def test_a_released_module_has_its_names(module, names):
    found = resolve(module)
    assert found.__name__ == module
    assert missing(found, names) == []


@pytest.mark.parametrize("path", sorted(set().union(*(paths_in(page.read_text("utf-8")) for page in PAGES))))
def test_a_path_in_the_present_manual_imports(path):
    assert resolve(path) is not None


def test_paths_are_found_in_prose_and_in_imports():
    text = """Call `thinner.a.b(x)` from thinner. Not out.thinner.c or src/thinner.d.
        from thinner.e import F, G as H  # remark
        from thinner import (
            i,  # remark
            j,
        )"""
    assert paths_in(text) == {f"thinner.{name}" for name in ("a.b", "e", "e.F", "e.G", "i", "j")}


@pytest.mark.parametrize("path", METHODS)
def test_a_released_class_has_its_methods(path):
    assert missing(resolve(path), METHODS[path]) == []


def two_tasks(**loop):
    return thinner.train_jointly(classifier(), {"a": 5, "b": 5}, {"a": batches(), "b": batches()}, **loop)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """One of each object that the manual reads attributes of, got as a user gets it."""
    from thinner.evolution import SNES
    from thinner.explanations import empirical_rf, minimal_image
    from thinner.strategies import Proposal, Strategy

    found, folder = {}, tmp_path_factory.mktemp("objects")
    model, data, x = classifier(), batches(), image()

    class Even(Strategy):
        way = "rank"

        def propose(self, shop, share):
            found["shop"] = shop
            return Proposal(shop.offer.scaled(dict(shop.offer.whole), share))

    def criterion(group, evidence):
        found.update(group=group, evidence=evidence)
        return evidence.weights(group).norm(dim=1)

    def timer(model, example):
        found["example"] = example
        return 1e-3

    @torch.library.custom_op("released::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    @thinner.op_rule("released::double")
    def rule(flow):
        found["flow"] = flow
        flow.einsum("bc__->bc__")

    class Doubled(torch.nn.Conv2d):
        def forward(self, x):
            return double(super().forward(x))

    double.register_fake(torch.empty_like)
    with pytest.MonkeyPatch.context() as patch:
        fake_time(patch, folder)
        thinner.prune(model, x, 0.5, criterion=criterion, data=data)
        thinner.analyze(torch.nn.Sequential(Doubled(3, 4, 1), torch.nn.Conv2d(4, 2, 1)), x)
        found["result"] = result = thinner.compress(model, data, macs=0.5, steps=4, method=Even())
        found["measurement"] = thinner.measure(model, x, runtime=timer)
        found["score"] = thinner.evaluate(model, data)
        found["best"] = thinner.maximize(np.sum, np.zeros(2), evaluations=4, method="xnes")
        found["search"] = SNES(np.zeros(2), sigma=1.0)
        found["front"] = thinner.search_front(
            model, data, folder / "front", eval_data=data, trials=1, steps=1
        )
        found["trial"] = found["front"].trials[0]
        found["joint"] = two_tasks(steps=1)
        found["explanation"] = thinner.explain(
            model, data, compressed=result, methods=["fgvis"], images=1, steps=2
        )
        found["simplest"] = minimal_image(model, x[0], segments=4)
        found["field"] = empirical_rf(model, x, unit=0, layer="stem", occluder=4, stride=4)
        found["adaptive"] = thinner.make_adaptive(model, data, macs=0.9, steps=0, method="cascade").model
    with thinner.Run(model, torch.optim.SGD(model.parameters(), 0.1), [], steps=1) as found["run"]:
        return found


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_a_released_object_has_its_attributes(path, objects):
    name, *inner = path.split(".")
    assert missing(reduce(getattr, inner, objects[name]), ATTRIBUTES[path]) == []


def accepts(function, name):
    """By name, or through `**options`. What goes into those is tried by the tests further down."""
    parameters = inspect.signature(function).parameters
    if name in parameters and parameters[name].kind != inspect.Parameter.POSITIONAL_ONLY:
        return True
    return any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_binds(name):
    function = getattr(thinner, name)
    positional, _, keywords = (part.split() for part in SIGNATURES[name].partition("*"))
    now = [
        p.name for p in inspect.signature(function).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD
    ]
    assert now[: len(positional)] == positional
    assert [keyword for keyword in keywords if not accepts(function, keyword)] == []


@pytest.mark.parametrize("path", KEYWORDS)
def test_a_documented_keyword_is_accepted(path):
    function = resolve(path)
    assert [keyword for keyword in KEYWORDS[path].split() if not accepts(function, keyword)] == []


def test_every_released_method_is_registered_with_its_options():
    now = {method.id: method.implementation for method in thinner.methods()}
    assert METHOD_OPTIONS.keys() - now.keys() == set()
    lost = [
        (method, option)
        for method, options in METHOD_OPTIONS.items()
        for option in options.split()
        if option not in inspect.signature(now[method]).parameters
    ]
    assert lost == []


TRAINERS = {
    "distill": lambda **loop: thinner.distill(classifier(), classifier(8), batches(), **loop),
    "sparsify": lambda **loop: thinner.sparsify(classifier(), batches(), 0.5, **loop),
    "make_elastic": lambda **loop: thinner.make_elastic(classifier(), batches(), widths=(0.5, 1), **loop),
    "make_adaptive": lambda **loop: thinner.make_adaptive(classifier(), batches(), method="se", **loop),
    "train_jointly": two_tasks,
    "Tasks.add": lambda **loop: thinner.Tasks(classifier(), image()).add("a", batches(), outputs=5, **loop),
}


@pytest.mark.parametrize("verb", TRAINERS)
def test_a_verb_passes_the_options_of_the_loop_on(verb, tmp_path, monkeypatch):
    fake_time(monkeypatch, tmp_path)
    scheduled = []
    loop = {
        "seed": 1,
        "learning_rate": 0.01,
        "optimizer": partial(torch.optim.SGD, lr=0.01),
        "schedule": lambda step, steps: scheduled.append(step) or 1.0,
        "accumulate": 2,
        "clip_norm": 1.0,
        "precision": "no",
        "channels_last": False,
        "validations": 1,
        "checkpoint": tmp_path / "run.pt",
        "checkpoint_seconds": 600,
    }
    assert list(loop) == LOOP.split()
    TRAINERS[verb](steps=2, **loop)
    assert scheduled
