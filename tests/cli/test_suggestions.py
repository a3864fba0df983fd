"""A hint offers a name only if what was typed is a plausible slip for it."""

import pytest

from tilecli.declaration import commands
from tilecli.errors import nearest, suggestion

NAMES = [*commands.NAMES, "--alpha", "--output", "row_max", "absmax", "tanh", "cos", "exp", "log1p", "y", "e4m3"]


@pytest.mark.parametrize(
    "pair",
    [
        *("--alpah --alpha", "alpha --alpha", "axpbi axpby", "Axpby axpby", "rowmax row_max", "mni min", "ad add"),
        *("mull mul", "yy y", "e4m4 e4m3", "transpos transpose", "tarnspoze transpose", "--out --output", "egmm gemm"),
    ],
)
def test_a_slip_is_mended(pair):
    typed, meant = pair.split()
    assert suggestion(typed, NAMES) == f"did you mean `{meant}`?"


@pytest.mark.parametrize(
    "typed", ["sin", "sum", "mod", "tan", "atanh", "acos", "cosh", "exp2", "log10", "argmax", "z", "", "--", "x" * 9999]
)
def test_another_word_is_no_slip(typed):
    assert nearest(typed, NAMES) is None
    assert suggestion(typed, NAMES).startswith("choose from add, sub, ")


def test_solve_is_no_slip_for_smoke():
    assert nearest("solve", ["smoke"]) is None


def test_a_long_list_of_names_is_cut():
    assert suggestion("x", [f"layer{n}" for n in range(5000)]).endswith("layer99 and 4,900 more")


def test_the_list_of_operations_agrees_with_the_declarations():
    assert tuple(name for name in commands.NAMES if commands.find(name).is_operation) == commands.OPERATIONS


def test_a_missing_option_lists_its_choices(cli):
    assert "mxfp4, nvfp4" in cli.run("quantize", "w.npy", code=2).err
