import pytest

from tests.capped import refusal
from thinner.sources.opener import Opener


@pytest.mark.parametrize("option", [{"classes": 10**9}, {"classes": "9" * 5000}, {"size": 10**6}])
def test_an_option_past_its_limit_is_refused_quickly(option):
    assert "limit" in refusal(lambda: Opener.parse({"model": "net.py:build"} | option).open())
