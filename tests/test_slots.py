"""One plan serves many scalars, and no scalar's value is left behind in it."""

import math

import numpy as np
import pytest

import tilecli
from expression_support import used_by
from support import assert_same, normal
from tilecli.backend import slots
from tilecli.compiler.program import programs
from tilecli.errors import InputError
from tilecli.jobs import requests

F32_LARGEST = float(np.finfo("f4").max)
# Neighbours that a careless key would confuse follow each other.
REALS = [2.5, 0.3, 2, 3, -2, 1, -1, 0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, 1e-60, 1e60, F32_LARGEST, 7.5]
VALUES = [*REALS, 1j, 2.5j, 1 + 0j, 2 + 0j, 3 + 0j, 0j, complex(-0.0, 0.0), 1.5 + 2j, -0.5 + 3j, 1 + 1e-60j]


def evaluating(text):
    return lambda x, y, s: tilecli.evaluate(text, **used_by(text, {"x": x, "y": y, "s": s, "t": 2}))


CALLS = {
    "alpha": lambda x, y, s: tilecli.axpby(x, y, alpha=s, beta=2),
    "beta": lambda x, y, s: tilecli.axpby(x, y * np.nan, beta=s),
    "beta alone": lambda x, y, s: tilecli.axpby(x, beta=s),
    "operand": lambda x, y, s: tilecli.div(s, x, 2),
    "wide": lambda x, y, s: tilecli.mul(x, s, dtype="c128"),
    "no array": lambda x, y, s: tilecli.fma(s, 2, s),
    "fill": lambda x, y, s: tilecli.tril(x, fill=s),
    "gemm": lambda x, y, s: tilecli.gemm(x, y, y * np.nan, alpha=2, beta=s),
    "trsm": lambda x, y, s: tilecli.trsm(x, y, uplo="lower", alpha=s),
    "herk": lambda x, y, s: tilecli.herk(x, alpha=s),
    **{
        text: evaluating(text)
        for text in (
            "s * x + t * x + 2 * y",
            "-s * x - -(-s)",
            "x ** s",
            "s ** 70 * x",
            "(-s) ** 3 * x",
            "tril(x, s, -s)",
            "where(row - s < col, x, y)",
            "where(s, x, y)",
            "(row * s + col) * x",
            "x - block_max(x, s, t)",
            "x / row_sum(x * s) + sum(y * s)",
            "gemm(x, y, alpha=s) - gemm(x, y, alpha=t) * gemm(x, y, alpha=-s)",
            "gemm(x, y, x, alpha=s / t)",
        )
    },
}


def outcome(call, *arguments):
    try:
        result = call(*arguments)
    except InputError as error:
        return str(error)
    return result.dtype, result.tobytes()


@pytest.mark.parametrize("name", CALLS)
def test_each_value_gives_what_a_plan_made_for_it_would(name, rng, monkeypatch):
    x, y = normal(rng, (2, 4, 4), "f32")
    # The second round is replayed.
    shared = [outcome(CALLS[name], x, y, value) for value in VALUES]
    assert shared == [outcome(CALLS[name], x, y, value) for value in VALUES[::-1]][::-1]
    monkeypatch.setattr(slots, "Slot", type("Value", (), {"__new__": lambda _, index, given, pinned: given[index]}))
    for value, got in zip(VALUES, shared, strict=True):
        programs.clear()
        assert got == outcome(CALLS[name], x, y, value), value


def test_a_new_value_plans_nothing(monkeypatch, rng):
    x, y = normal(rng, (2, 4, 4), "f32")
    names = ["alpha", "operand", "fill", "trsm", "herk", "-s * x - -(-s)", "x / row_sum(x * s) + sum(y * s)"]
    for value in (0.5, -1.25, 1e-3):
        for name in [*names, "gemm(x, y, alpha=s) - gemm(x, y, alpha=t) * gemm(x, y, alpha=-s)"]:
            CALLS[name](x, y, value)
        assert_same(tilecli.axpby(x, alpha=value, check=True), np.float32(value) * x)
        tilecli.gemm(x, y, x, alpha=value, beta=-value, check=True)
        monkeypatch.setattr(requests, "make_plan", None)


def test_plans_that_pin_a_value_are_all_kept(monkeypatch, rng):
    x = normal(rng, (4, 4), "f32")
    for _ in range(2):
        for k in (2, -2, 3):
            assert_same(tilecli.evaluate("tril(x, k)", x=x, k=k), np.tril(x, k))
        monkeypatch.setattr(requests, "make_plan", None)


def test_explain_shows_each_calls_own_value(capsys):
    for value in (2.5, 3.5):
        tilecli.evaluate("gemm(x, x * s, alpha=-s)", x=np.ones((2, 2)), s=value, explain=True)
        shown = capsys.readouterr().out
        assert f", {value})" in shown and f"alpha=-{value}" in shown


@pytest.mark.parametrize("edge", [2.0**-150, 2.0**128 - 2.0**103])
def test_f32_holds_what_it_does_not_round_away(edge):
    for value in (math.nextafter(edge, 0), edge, -edge, math.nextafter(edge, math.inf)):
        assert slots.fits_f32(value) == (0 < abs(np.float32(value)) < math.inf)
