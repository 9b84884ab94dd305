"""The helper that tries limits fails a test for anything but a quick refusal."""

import time

import pytest

from tests.capped import refusal
from thinner.core.errors import ThinnerError


def refuse(work=lambda: None):
    try:
        work()
    finally:
        raise ThinnerError("too much")


def spin():
    start = time.process_time()
    while time.process_time() - start < 0.2:
        pass


def test_a_refusal_gives_its_message():
    assert refusal(refuse) == "too much"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: None, "not refused"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: refuse(lambda: bytearray(2**31)), "MemoryError"),
        (lambda: refuse(spin), "of CPU time"),
    ],
)
def test_anything_else_fails(call, message):
    with pytest.raises(AssertionError, match=message):
        refusal(call, seconds=0.1)
