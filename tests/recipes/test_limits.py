"""A recipe past a limit is refused quickly, in little memory."""

import pytest

import thinner
from tests.capped import refusal

PRUNE = "prune; ratio = 0.25"


@pytest.mark.parametrize(
    "top",
    [
        "size = " + "[" * 100 + "]" * 100,
        "size = " + "[" * 50_000 + "]" * 50_000,
        "size = " + "{a = " * 20_000 + "1" + "}" * 20_000,
        "a." * 100_000 + "a = 1",
        "[" + '"a" . ' * 30_000 + "a]",
        "#" * 20_000_000,
        "shape = [1000000, 1000000]",
    ],
    ids=["lists", "deeper lists", "tables", "dotted key", "header", "length", "shape"],
)
def test_at_the_top(recipe, top):
    file = recipe(PRUNE, top=top)
    assert "limit" in refusal(lambda: thinner.run(file))


@pytest.mark.parametrize(
    "steps",
    [[PRUNE] * 3000, [f"compress; macs = {[index / 10_000 for index in range(1, 10_000)]}"]],
    ids=["steps", "budgets"],
)
def test_in_the_steps(recipe, steps):
    file = recipe(*steps)
    assert "limit" in refusal(lambda: thinner.run(file))


def test_a_mistake_in_the_longest_recipe_is_found_quickly(recipe):
    file = recipe(*[PRUNE] * 99, "prune; " + "ratio" * 40_000 + " = 0.5")
    assert "step 100-prune: There is no key" in refusal(lambda: thinner.run(file))


def test_a_number_of_too_many_digits(recipe):
    file = recipe(PRUNE, top="size = " + "9" * 100_000)
    assert "not TOML" in refusal(lambda: thinner.run(file))
