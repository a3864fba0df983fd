"""Loops, which are unrolled."""

import numpy as np
import pytest

import tilecli
from tilecli.errors import InputError

X = np.array([1.0, 2.0])


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("for _ in range(3):\n    x = x * 2\nx + 1", X * 8 + 1),
        ("for _ in range(3): x *= 2", X * 8),
        ("for _ in range(0):\n\tx = x * 2\nx", X),
        ("for i in range(4):\n  for _ in range(i):\n    x += 1\n  x += 10 * i\nx", X + 66),
        (
            "\n    y = x\n    for _ in range(2):  # (twice\n\n        y = (y +\n  x)\n# go on\n        y *= 2\n    y",
            X * 10,
        ),
    ],
)
def test_a_loop_means_what_it_does_in_python(text, want):
    np.testing.assert_array_equal(tilecli.evaluate(text, x=X), want)


def test_an_operand_may_give_the_count():
    for n in (2, 3, 2, 5):
        np.testing.assert_array_equal(tilecli.evaluate("for _ in range(n):\n x *= 2\nx", x=X, n=n), X * 2**n)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("for _ in range(1000000000):\n x += 1\nx", "2,000 nodes"),
        ("for _ in range(99):\n for _ in range(99):\n  x += 1\nx", "2,000 nodes"),
        ("for _ in range(1.5):\n x += 1\nx", "whole number"),
        ("for _ in x:\n x += 1\nx", "this loop is not"),
        ("for _ in range(2):\nx += 1\nx", "indented"),
        ("for _ in range(0): x", "never runs"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        tilecli.evaluate(text, x=X)
