import re
from html import unescape
from html.parser import HTMLParser

import pytest

from tests.report.samples import HOSTILE, SAMPLES, agreement, bare, curve, point, resnet, score, speedup
from thinner.report import Part, Report, Scores
from thinner.report.page import Axis, Chart


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        if data.strip() and self.lasttag not in ("style", "title"):
            self.texts.append(data.strip())


@pytest.mark.parametrize("name", SAMPLES)
def test_the_page_leads_with_the_verdict_and_needs_nothing_else(name):
    report = SAMPLES[name]
    html = report.to_html()
    page = Page(html)
    assert page.texts[1] == report.verdict
    assert not page.tags & {"script", "link", "img", "iframe", "object"}
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"url\(|@import|://", html)
    assert {part.name for part in report.parts} | {*report.notes, *report.unquantized} <= set(page.texts)
    assert Report.model_validate_json(report.to_json()).to_html() == html


@pytest.mark.parametrize("render", [Report.to_html, Report._repr_html_])
def test_names_stay_text(render):
    page = Page(render(SAMPLES["hostile"]))
    assert "blink" not in page.tags and "id" not in page.attributes
    assert HOSTILE in page.texts


def test_names_stay_text_in_the_terminal():
    assert "[/bold]" in str(SAMPLES["hostile"])


def test_empty_sections_are_left_out():
    assert re.findall("<h2>(.*)</h2>", bare().to_html()) == ["Before and after"]


def test_a_notebook_gets_the_same_summary_as_a_fragment():
    report = SAMPLES["curve"]
    fragment = Page(report._repr_html_())
    assert not fragment.tags & {"html", "head", "body", "meta"}
    assert set(Page(report.to_html()).texts) <= set(fragment.texts)


def test_bars_show_the_share_kept_and_the_damage_against_the_worst():
    parts = [
        Part(name="a", way="channels", before=64, after=16, damage=0.2),
        Part(name="b", way="block", before=1, after=0, damage=0.8),
    ]
    table = bare(parts=parts).to_html().partition('<table class="parts">')[2]
    assert re.findall(r"width: ([\d.]+)%", table) == ["25.0", "25.0", "0.0", "100.0"]
    assert "16 of 64" in table and "removed" in table


@pytest.mark.parametrize(
    ("fields", "lead", "bad"),
    [
        ({"requested": 2}, "The measured speed is 2.04x", False),
        ({"requested": 3}, "The request of 3x was missed", True),
        ({"requested": 3, "predicted": 3.1}, "The table predicts 3.10x", False),
        ({"requested": 3, "predicted": 2.1}, "The table predicts 2.10x", True),
        ({"speedup": speedup(1.01)}, "Fewer MACs bought no time", True),
        ({"speedup": speedup(1.2, spread=0.3)}, "The timing was too noisy", True),
    ],
)
def test_bad_news_is_marked(fields, lead, bad):
    report = bare(**fields)
    assert report.verdict.startswith(lead)
    assert ('<header class="bad">' in report.to_html()) == bad


def test_the_terminal_and_the_page_show_the_curve_and_the_damage():
    report = SAMPLES["curve"]
    for text in str(report), unescape(report.to_html()):
        assert all(f in text for p in report.curve for f in (p.budget, str(p.speedup), p.metric.figure))
        assert all(f"{part.damage:.1%}" in text for part in report.parts)


def test_unknown_damage_has_no_column():
    report = bare(parts=[Part(name="a", way="rank", before=8, after=4)])
    assert "damage" not in str(report) and "damage" not in " ".join(Page(report.to_html()).texts).lower()


def test_the_curve_starts_at_the_original_and_runs_by_speed():
    slower = Chart(resnet(curve=[point(0.8, 70), point(2, 60)]))
    assert [(start.number, end.number) for start, end in slower.trend] == [(1, 2)]
    chart = Chart(resnet(curve=[point(3, 60), point(2, 70)]))
    assert [(start.number, end.number) for start, end in chart.trend] == [(0, 2), (2, 1)]
    assert [(dot.number, dot.value) for dot in chart.dots] == [(0, 79), (2, 70), (1, 60)]
    assert 0 < chart.x.place(1) < chart.x.place(chart.dots[-1].speedup.high) < 100


def test_without_a_metric_the_curve_shows_agreement():
    chart = Chart(curve(metric=None))
    assert chart.name == "same answers"
    assert [dot.value for dot in chart.dots] == pytest.approx([100, 93.4, 90.2, 79.9])


@pytest.mark.parametrize(("top1", "dots"), [(100, 2), (float("nan"), 1)])
def test_a_flat_or_broken_curve_is_drawn(top1, dots):
    only = point(2, 0, name=None).model_copy(update={"agreement": agreement(top1)})
    assert bare(curve=[only]).to_html().count("<circle") == dots


def test_ticks_are_round():
    assert Axis(0.88, 3.3).ticks() == [1, 1.5, 2, 2.5, 3]
    assert Axis(-13, 24).ticks() == [-10, 0, 10, 20]


@pytest.mark.parametrize(
    ("after", "quality"), [(77, "kept"), (65, "much lost"), (20, "mostly gone"), (90, "kept")]
)
def test_the_labels_decide_on_the_quality_and_a_loss_comes_before_a_missed_speed(after, quality):
    before, after = (score(value).model_copy(update={"chance": 10, "perfect": 100}) for value in (79, after))
    report = bare(metric=Scores(before=before, after=after, on="eval_data"), requested=3)
    assert report.quality == quality and "The request of 3x was missed" in report.verdict
    assert report.verdict.startswith("The request") == (quality == "kept")
    assert ('class="tiles slow lossy"' in report.to_html()) == (quality != "kept")


def test_a_metric_does_not_hide_a_ruined_head_or_a_noisy_image():
    same = score(90).model_copy(update={"chance": 10, "perfect": 100})
    head = agreement(12).model_copy(update={"output": "b_logits", "kept": 0.3})
    assert (
        bare(metric=Scores(before=same, after=same, on="eval_data"), agreement=head).quality == "mostly gone"
    )
    psnr = Scores(before=score(33.9, "psnr"), after=score(25.7, "psnr"), on="eval_data")
    assert bare(metric=psnr).quality == "mostly gone"


def test_a_rise_in_the_callers_own_metric_does_not_excuse_a_ruined_model():
    flipped = Scores(before=score(0, "accuracy"), after=score(48, "accuracy"), on="eval_data")
    ruined = agreement(52).model_copy(update={"kept": 0.04})
    assert bare(metric=flipped, agreement=ruined).quality == "mostly gone"


def test_kernels_and_many_layers_in_float_are_told_briefly():
    names = ["stem", *(f"blocks.{i}.fc" for i in range(40)), *(f"head_{c}" for c in "abcdefghij")]
    report = SAMPLES["transformer"].model_copy(update={"unquantized": names})
    printed, page = " ".join(str(report).split()), report.to_html()
    assert "with int8 and bfloat16" in report.verdict
    assert "In int8: 120 FullyConnected, 1 Gather. In bfloat16: 72 Reshape," in printed
    assert "Left in float: stem, blocks.*.fc (40), head_a," in printed and "head_f and 4 more." in printed
    assert all(f"<li>{name}</li>" in page for name in (*names, "blocks.*.fc (40)", "24 Softmax"))
