"""How the words of a command, and the values of a batch or of Python, become arguments."""

from typing import Annotated

import jsonschema
import numpy as np
import pytest

import tilecli
from tilecli.declaration.command import Command, Takes
from tilecli.declaration.parameter_types import FLAG, INTEGER, PATH, repeatable, several
from tilecli.declaration.splitting import split
from tilecli.errors import InputError


def _declared(
    *,
    keep: Annotated[tuple, Takes(repeatable(PATH), "")] = (),
    sizes: Annotated[tuple, Takes(several(INTEGER), "")] = (),
    output: Annotated[str, Takes(PATH, "", "-o")] = "",
    fast: Annotated[bool, Takes(FLAG, "")] = False,
): ...


COMMAND = Command("sample", _declared, is_operation=False)


def parsed(line):
    return COMMAND.bind(*split("sample", line.split(), COMMAND.parameters.values()))


def test_a_repeatable_option_keeps_every_value_in_order():
    assert parsed("--keep b,c --fast --keep=a --fast") == {"keep": ("b,c", "a"), "fast": True}
    for given, want in (("a", ("a",)), (["b", "a"], ("b", "a"))):
        assert COMMAND.bind([], {"keep": given}) == {"keep": want}
        jsonschema.validate(given, COMMAND.parameters["keep"].type.schema)


@pytest.mark.parametrize(("line", "hint"), [("-o a --output=b", "`a` or `b`"), ("--sizes 1 --sizes 2", "--sizes 1,2")])
def test_any_other_option_is_refused_when_repeated(line, hint):
    with pytest.raises(InputError, match="given twice") as caught:
        parsed(line)
    assert hint in caught.value.hint


@pytest.mark.parametrize("number", [2**53 + 1, -(2**60) - 1, 2**64 - 1, 10**30])
def test_a_whole_number_that_f64_would_round_is_refused_with_a_spelling_that_works(cli, number):
    x = np.zeros(1)
    near = cli.refuses("add", x, number).split()[-1]
    assert cli.result("add", x, near)[0] == float(number)
    assert "would become" in cli.refuses("axpby", x, x, "--alpha", f"{number}+1j")
    assert "would become" in cli.refuses("eval", f"x + {number}", f"x={cli.file(x)}")
    with pytest.raises(InputError, match="would become"):
        tilecli.add(np.zeros(7), number)


@pytest.mark.parametrize("text", ["9007199254740993.0", "9.007199254740993e15", "90071992547409930e-1"])
def test_no_other_spelling_lets_such_a_number_round(cli, text):
    assert f"{2**53 + 1} would become {2**53}" in cli.refuses("add", np.zeros(1), text)


@pytest.mark.parametrize("text", ["1e30", "1.152921504606847e18", "3.40282346638528859812e38", "9007199254740993.5"])
def test_a_large_float_is_not_taken_for_a_whole_number(cli, text):
    assert cli.result("add", np.zeros(1), text)[0] == float(text)


def test_a_whole_number_that_f64_holds_is_taken(cli):
    for number in (2**53, -(2**53) - 2, 2**200):
        assert int(cli.result("add", np.zeros(1), number)[0]) == number
    assert np.signbit(cli.result("mul", np.ones(1), "-0")[0])
