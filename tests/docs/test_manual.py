"""The manual builds, and its examples run."""

import re

import pytest

import thinner
from tests.docs import stage
from thinner import registry
from thinner.core.state import seeded
from thinner.graph.flow import RULES

PAGES = [stage.ROOT / "README.md", stage.ROOT / "CONTRIBUTING.md", *sorted(stage.ROOT.glob("docs/**/*.md"))]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder to work in. What an example registers is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    registry.methods()
    monkeypatch.setattr(registry, "_methods", dict(registry._methods))
    rules = dict(RULES)
    with seeded(0):
        stage.write_files(tmp_path)
        yield tmp_path
    for name in RULES.keys() - rules.keys():
        del RULES[name]
    RULES.update(rules)


def shortened(code):
    """Long runs take a few steps."""
    return re.sub(r"\b(steps|episodes)( ?= ?)\d{2,}", r"\1\g<2>8", code)


@pytest.mark.parametrize("page", [page for page in PAGES if any(stage.blocks(page))], ids=lambda p: p.name)
def test_a_pages_python_runs_from_top_to_bottom(page, folder, clock):
    (folder / "recipe.toml").write_text(shortened((folder / "recipe.toml").read_text()))
    names = stage.names()
    for language, code in stage.blocks(page):
        compiled = compile(shortened(code), str(page), "exec")
        if language == "python":
            model = names["model"]
            names |= stage.for_block(code, names)
            exec(compiled, names)
            for file in (
                *folder.glob("*.onnx"),
                *folder.glob("*.xml"),
                *folder.glob("*.bin"),
            ):  # for later blocks
                file.unlink()
            names["model"] = model


def test_the_recipes_pass_the_check(folder):
    pytest.importorskip("onnxruntime")
    for page in PAGES:
        for _, text in stage.blocks(page, "toml"):
            (folder / "recipe.toml").write_text(text)
            assert thinner.run("recipe.toml", check=True) == []


def test_the_manual_builds_with_a_method_that_was_just_registered(folder):
    config = pytest.importorskip("mkdocs.config").load_config(
        str(stage.ROOT / "mkdocs.yml"), site_dir=str(folder / "site")
    )

    @registry.register("brand-new", "criterion", paper="A <paper>")
    def brand_new(group, evidence):
        """Scores a * b * c."""

    pytest.importorskip("mkdocs.commands.build").build(config)
    page = (folder / "site" / "methods.html").read_text(encoding="utf-8")
    assert all(f"<code>{method.id}</code>" in page for method in registry.methods())
    assert "A &lt;paper&gt;" in page and "Scores a * b * c." in page
