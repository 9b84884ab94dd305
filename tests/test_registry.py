"""From an id or an object to a method."""

import pytest

from thinner import ThinnerError
from thinner.elastic import SubnetSampler, USNet
from thinner.registry import entry_of, id_of, make_method


def test_options_override_those_of_a_ready_method_in_a_copy():
    ready = USNet(weight=2, between=5)
    assert make_method(ready, SubnetSampler) is ready
    assert make_method(ready, SubnetSampler, options={"between": 1}) == USNet(weight=2, between=1)
    assert make_method("us-net", SubnetSampler, "elastic", options={"between": 1}) == USNet(between=1)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("amc", None, "'amc' cannot be used here. Choose from: .*us-net"),
        (USNet, None, "method is an id from thinner.methods"),
        ("us-net", "between=1", "options is a dict"),
    ],
)
def test_what_makes_no_method_is_refused(method, options, message):
    with pytest.raises(ThinnerError, match=message):
        make_method(method, SubnetSampler, "elastic", "strategy", options=options)


def test_a_subclass_has_its_own_name_and_the_needs_of_its_base():
    class Mine(USNet):
        pass

    assert (id_of(USNet()), id_of(Mine()), entry_of(Mine()).id) == ("us-net", "Mine", "us-net")
