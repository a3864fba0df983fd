"""The verdict of `--judge` as an assertion, for pytest and the like."""

from typing import Any

import tilecli
from tilecli.errors import CheckError


def assert_matches(got: Any, expression: str, /, **operands_and_options: Any) -> None:
    """Asserts that a right kernel could have given `got` as the value of the expression.

    The keywords are those of `tilecli.evaluate`: the expression's operands, and options such as `intermediates="bf16"`
    and `plot="map.png"`. A failure's message says where the errors are and, if they show it, why.
    """
    __tracebackhide__ = True
    if got is None:
        raise AssertionError("there is no result to judge: `got` is None")
    try:
        tilecli.evaluate(expression, judge=got, **operands_and_options)
    except CheckError as error:
        hint = [f"hint: {error.hint}"] if error.hint else []
        raise AssertionError("\n".join([error.message, *getattr(error, "drawing", ()), *hint])) from None
