"""Reports with made-up figures, of the shapes that the verbs return."""

import random

from thinner.backends.measure import Latency, Measurement, Speedup
from thinner.calibration.agreement import Agreement
from thinner.calibration.metrics import Score
from thinner.graph import Reason
from thinner.report import GroupInfo, Part, Point, Report, Scores
from thinner.training import TrainingSummary

HOSTILE = "\"'></title></style></pre><blink id=planted>[/bold]{{ 7 * 7 }}&amp;$x$" + "W" * 90
WAYS = ["channels", "rank", "split", "separable", "block"]


def measurement(parameters, macs, ms, runtime="onnxruntime"):
    latency = Latency(median_ms=ms, spread_ms=ms / 30, runs=50, threads=1, device="cpu", runtime=runtime)
    return Measurement(parameters=parameters, macs=macs, bytes=4 * parameters, latency=latency)


def speedup(median, spread=0.04):
    return Speedup(median=median, low=median * (1 - spread), high=median * (1 + spread))


def score(value, name="top-1"):
    return Score(name=name, value=value, standard_error=0.65, higher_is_better=True)


def agreement(top1=91.4):
    return Agreement(damage=0.0832, top1=top1, samples=512)


def parts(count, name="layer{}.{}.conv", ways=WAYS, width=256):
    draw = random.Random(0)
    weights = [draw.random() ** 4 for _ in range(count)]
    made = []
    for i, weight in enumerate(weights):
        way = ways[int(len(ways) * (i / count) ** 1.5)]
        before, after = (1, 0) if way == "block" else (width, draw.randrange(width // 4, width, 8))
        share = weight / sum(weights)
        made.append(Part(name=name.format(*divmod(i, 4)), way=way, before=before, after=after, damage=share))
    return made


def frozen(name, why, op="", module=""):
    reason = Reason(why, op, module)
    return GroupInfo(name=name, width=64, step=1, members=[], macs=0.1, params=0.1, exact=True, frozen=reason)


def point(asked, value, name="top-1"):
    return Point(
        budget=f"speedup={asked}",
        speedup=speedup(asked * 1.02),
        macs=0.9 / asked,
        agreement=agreement(value + 16),
        metric=name and score(value, name),
    )


def bare(**fields):
    """With no parts and no metric, as from `distill`."""
    return Report(
        **{
            "before": measurement(11_689_512, 1_814_073_344, 31.2),
            "after": measurement(6_120_344, 816_402_112, 15.3),
            "speedup": speedup(2.04),
            "agreement": agreement(),
        }
        | fields
    )


def resnet(**fields):
    return bare(
        **{
            "metric": Scores(before=score(79.0), after=score(74.2), on="eval_data"),
            "parts": parts(40),
            "frozen": [frozen("fc", "it is the model's output"), frozen("conv1", "no rule", "roll", "stem")],
            "notes": ["Of the data, 1,024 samples were drawn for fitting and 512 were held out."],
            "requested": 2,
            "versions": {"thinner": "0.1.0", "torch": "2.11.0", "onnxruntime": "1.23.0", "python": "3.11.7"},
            "command": "thinner compress timm:resnet18 --data photos/ --speedup 2 --runtime onnxruntime",
        }
        | fields
    )


def curve(metric="top-1"):
    points = [point(1.5, 77.4, metric), point(2, 74.2, metric), point(3, 63.9, metric)]
    return resnet(curve=points, parts=parts(14))


def transformer():
    name = "model.vision_model.encoder.layers.{}.self_attention.output_projection_{}"
    return resnet(
        before=measurement(1_235_814_400, 632_736_972_800, 2140),
        after=measurement(803_279_360, 411_279_032_320, 1050),
        parts=parts(24, name, WAYS[:2], width=11008),
        frozen=[frozen(name.format(i, 0), "a size is fixed", "view", name.format(i, 1)) for i in range(12)],
        precision="int8",
        float_type="bfloat16",
        unquantized=["model.embed", *(name.format(i, j) for i in range(24) for j in (1, 2)), "lm_head"],
        kernels={
            "Reshape bfloat16": 72,
            "FullyConnected int8": 120,
            "FullyConnected bfloat16": 49,
            "MVN bfloat16": 49,
            "Subgraph bfloat16": 48,
            "Softmax bfloat16": 24,
            "Gather int8": 1,
            "Convert float32": 1,
        },
    )


def student():
    training = TrainingSummary(steps=400, seconds=9, held_out_before=2.3, held_out_after=0.21, kept_step=400)
    values = Agreement(damage=0.02, r2=0.98, cosine=0.9893, samples=512)
    return bare(agreement=values, training=training, speedup=speedup(0.97))


def hostile():
    """With the same awkward name wherever a user's text can go."""
    return resnet(
        after=measurement(1, 1, 1, runtime=HOSTILE),
        metric=Scores(before=score(79, HOSTILE), after=score(70, HOSTILE), on="eval_data"),
        parts=[Part(name=HOSTILE, way=HOSTILE, before=8, after=4, damage=0.05)] * 20,
        frozen=[frozen(HOSTILE, HOSTILE, HOSTILE, HOSTILE)] * 2,
        curve=[point(2, 70, HOSTILE).model_copy(update={"budget": HOSTILE})],
        unquantized=[HOSTILE],
        notes=[HOSTILE],
        versions={HOSTILE: HOSTILE},
        command=HOSTILE,
    )


SAMPLES = {
    "resnet": resnet(),
    "curve": curve(),
    "transformer": transformer(),
    "deep": resnet(parts=parts(400), speedup=speedup(1.71)),
    "student": student(),
    "hostile": hostile(),
}
