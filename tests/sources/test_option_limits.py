import pytest

from tests.capped import refusal
from thinner.sources.model_source import ModelSource


@pytest.mark.parametrize("option", [{"classes": 10**9}, {"classes": "9" * 5000}, {"size": 10**6}])
def test_an_option_past_its_limit_is_refused_quickly(option):
    assert "limit" in refusal(lambda: ModelSource.parse({"model": "net.py:build"} | option).open())
