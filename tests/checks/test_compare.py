from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import tilecli
from support import NARROW, TYPES, normal

F32_MAX = float(np.finfo("f4").max)


def f32(*values):
    return np.float32(values)


def steps(array, count):
    return (array.view(f"i{array.itemsize}") + np.array(count, f"i{array.itemsize}")).view(array.dtype)


@pytest.mark.parametrize(
    ("got", "want", "options", "code"),
    [
        (f32(np.nan, np.inf, -0.0, 1), f32(-np.nan, np.inf, 0, 1), "", 0),
        (f32(1e-45), f32(0), "", 1),
        (f32(np.nan), f32(1), "--atol inf", 1),
        (f32(1), f32(np.inf), "--rtol 1", 1),
        (f32(-np.inf), f32(np.inf), "--norm 1", 1),
        (f32(F32_MAX), f32(np.inf), "--ulp 5", 1),
        (f32(1e-45), f32(-1e-45), "--ulp 2", 0),
        (f32(1e-45), f32(-1e-45), "--ulp 1", 1),
        (f32(F32_MAX), f32(-F32_MAX), f"--ulp {2 * 0x7F7FFFFF}", 0),
        (f32(F32_MAX), f32(-F32_MAX), f"--ulp {2 * 0x7F7FFFFF - 1}", 1),
        (f32(F32_MAX), f32(-F32_MAX), "--rtol 2", 0),
        (f32(0.1), np.array([0.1]), "", 1),
        (f32(0.1, np.inf), np.array([0.1, 1e300]), "--ulp 0", 1),
        (f32(0.1, np.inf), np.array([0.1, 1e300]), "--ulp 0 --allow-overflow", 0),
        (f32(-np.inf), np.array([1e300]), "--ulp 0 --allow-overflow", 1),
        (f32(np.nan), np.array([1e300]), "--ulp 0 --allow-overflow", 1),
        (f32(np.inf), np.array([1e38]), "--ulp 0 --allow-overflow", 1),
        (f32(F32_MAX), np.array([1e300]), "--ulp 1000", 1),
        (f32(F32_MAX), np.array([1e300]), "--ulp 1000 --allow-overflow", 1),
        (np.complex64([complex(1, np.inf)]), np.array([1 + 1e300j]), "--ulp 0", 1),
        (np.complex64([complex(1, np.inf)]), np.array([1 + 1e300j]), "--ulp 0 --allow-overflow", 0),
        (f32(1.5, 0.25), f32(1, 0), "--atol 0.25 --rtol 0.25", 0),
        (f32(1.5), f32(1), "--atol 0.49999999999", 1),
        (f32(1), f32(2), "--rtol 0.5", 0),
        (f32(2), f32(1), "--rtol 0.5", 1),
        (f32(1e-30), f32(0), "--rtol 1e30", 1),
        (f32(1e-30), f32(0), "--norm 1e30", 1),
        (f32(3e-30, 5e-30), f32(3e-30, 4e-30), "--norm 0.21", 0),
        (f32(3e30, 5e30), f32(3e30, 4e30), "--norm 0.19", 1),
        (np.array([3e300, 5e300]), np.array([3e300, 4e300]), "--norm 0.21", 0),
        (np.array([3e-300, 5e-300]), np.array([3e-300, 4e-300]), "--norm 0.19", 1),
        (np.array([1.7e308]), np.array([-1.7e308]), "--rtol 1.9", 1),
        (np.array([1.7e308]), np.array([-1.7e308]), "--rtol 1 --atol 1.7e308", 0),
        (np.array([1.7e308]), np.array([-1.7e308]), "--rtol 1 --atol 1.6e308", 1),
        (np.array([1.7e308]), np.array([-1.7e308]), "--norm 2.1", 0),
        (np.array([1.7e308]), np.array([-1.7e308]), "--norm 1.9", 1),
        (np.array([0j]), np.array([1.5e308 + 1.5e308j]), "--rtol 0.9", 1),
        (np.array([1.7e308 + 5e-324j]), np.array([1.7e308]), "", 1),
        (f32(1 + 2**-23), f32(1), "--preset blas3", 1),
        (f32(1 + 2**-23, 1), f32(1, 1), "--preset BLAS3", 0),
        (np.array([1 + 2e-15]), np.ones(1), "--preset blas3", 1),
        (np.array([1 + 2e-15j]), np.ones(1), "--preset blas3", 0),
        (np.complex64([3 + 4j]), np.complex64([0]), "--atol 4.9", 1),
        (
            np.complex64([complex(np.nan, 1), complex(np.inf, 1)]),
            np.complex64([complex(2, np.nan), np.inf]),
            "--atol 1",
            0,
        ),
        (np.int64([3, -4]), f32(3, -4), "", 0),
        (np.int64([2**53 + 1]), np.array([2.0**53]), "", 1),
        (np.array([2.0**53]), np.int64([2**53 + 1]), "--ulp 0", 0),
        (np.int64([-1]), np.uint64([2**64 - 1]), "", 1),
        (np.int64([2**63 - 1]), np.array([2.0**63]), "--atol 0.5", 1),
        (np.int64([2**63 - 1]), np.array([2.0**63]), "--ulp 1", 0),
        (np.int64([2**60 + 1]), np.array([2.0**60 + 0j]), "--norm 0", 1),
        (np.int64([2**60 + 1]), np.array([np.nan]), "--atol inf", 1),
        (f32(2**60 + 2**37), np.int64([2**60 + 2**36 + 1]), "--ulp 0", 0),
        (f32(-(2**60) - 2**37), np.int64([-(2**60) - 3 * 2**36 + 1]), "--ulp 0", 0),
        (np.int64([2**53]), 2**53 + 1, "", 1),
        (np.int64([2**53]), f"{2**53 + 1}.0", "", 1),
        (np.int64([2**53]), "9.007199254740993e15", "", 1),
        (np.array([2.0**53]), "90071992547409930E-1", "", 1),
        (np.int64([-(2**53) - 1]), "-.9007199254740993e+16", "", 0),
        (np.int64([2**53]), "9.007199254740993e15+0j", "", 2),
        (np.int64([2**60]), repr(2.0**60), "", 1),
        (np.int64([2**60 + 24]), repr(2.0**60), "", 0),
        (np.array([2.0**60]), repr(2.0**60), "", 0),
        (np.array([2.0**70]), f"{2**70 + 1}e0", "", 2),
        (np.int64([1 - 2**63] * 2), 1 - 2**63, "", 0),
        (2**64 - 1, np.uint64([2**64 - 1]), "", 0),
        (np.array([2.0**70]), 2**70, "", 0),
        (np.array([2.0**70]), 2**70 + 1, "", 2),
        (np.array([1e30]), "1e30", "", 0),
        (np.ones((2, 1), "f4"), f32(1, 1), "", 1),
        (np.ones((0, 3), "f4"), np.ones((0, 3), "f4"), "--norm 0", 0),
        (np.array(2, "f4"), "2", "", 0),
        (f32(1, 1.5), "1", "--atol 0.4", 1),
        (f32(1), f32(1), "--ulp 1 --rtol 1", 2),
        (f32(1), f32(1), "--atol -1", 2),
        (f32(1), f32(1), "--norm nan", 2),
    ],
)
def test_rules(cli, got, want, options, code):
    assert cli.json("compare", got, want, *options.split(), code=code)["exit_code"] == code


@pytest.mark.parametrize("name", ["e4m3", "bf16", "f64"])
def test_ulps_are_counted_across_binades(cli, name):
    want = np.array([1, -2, 0.5], TYPES[name])
    details = cli.json("compare", steps(want, [0, -3, 2]), want, "--ulp", 2, code=1)["details"]
    assert (details["failures"], details["max_ulps"]) == (1, 3)
    assert [(each["index"], each["ulps"]) for each in details["worst"]] == [([1], 3), ([2], 2)]


@pytest.mark.parametrize("orders", ["CC", "FC", "CF"])
def test_every_figure_in_any_order_and_chunk_size(cli, rng, orders):
    want = normal(rng, (3, 150, 211), "f32")
    apart = rng.integers(0, 2, want.shape) * (2 ** rng.uniform(0, 17, want.shape)).astype("i4")
    apart[0] = 0
    got = steps(want, apart)
    for name, array, order in zip(("got", "want"), (got, want), orders, strict=True):
        np.save(name, np.array(array, order=order))
    details = cli.json("compare", "got.npy", "want.npy", "--ulp", 99, "--memory", "256K", code=1)["details"]
    error = abs(got.astype("f8") - want)
    assert details["failures"] == (apart > 99).sum() and details["max_error"] == error.max()
    assert details["frobenius"] == pytest.approx(np.linalg.norm(error) / np.linalg.norm(want.astype("f8")))
    assert details["max_relative"] == pytest.approx((error / abs(want)).max())
    for each in details["histogram"]:
        assert (
            each["count"] == ((apart >= each["from"]) & (apart <= (np.inf if each["to"] is None else each["to"]))).sum()
        )
    worst = np.transpose(np.unravel_index(np.argsort(-apart, None, kind="stable")[:5], want.shape))
    assert [each["index"] for each in details["worst"]] == worst.tolist()


RULES = ["", "--ulp 3", "--rtol 1e30", "--atol inf", "--norm 1e30", "--preset blas3"]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["e4m3", "f16"])
def test_what_is_not_finite_matches_a_finite_value_only_if_overflow_is_allowed(cli, name, rule):
    want = f32(1, 1e30, -1e30)
    words = ["compare", want.astype(TYPES[name]), want, *rule.split()]
    assert cli.json(*words, code=1)["details"]["nonfinite_mismatches"] == 2
    cli.run(*words, "--allow-overflow")


def test_each_figure_is_the_same_under_every_rule(cli, rng):
    want = normal(rng, 500, "f64")
    got = steps(want.astype(TYPES["f16"]), rng.integers(0, 2, 500))
    got[:2], want[:2] = [np.inf, 65504], [1e6, 1e5]
    names = "frobenius", "max_error", "max_relative", "max_ulps", "nonfinite_mismatches", "histogram"
    found = [cli.json("compare", got, want, *rule.split(), code=1)["details"] for rule in RULES]
    assert all(each[name] == found[0][name] for each in found for name in names)
    assert found[0]["frobenius"] == pytest.approx(np.linalg.norm((got - want)[1:]) / np.linalg.norm(want[1:]))


@pytest.mark.parametrize("name", NARROW)
def test_the_preset_passes_only_the_correctly_rounded_result(cli, rng, name):
    a, b = (rng.integers(-64, 65, (200, 200)) / 32 for _ in range(2))
    want = a @ b
    got = want.astype(TYPES[name])
    details = cli.json("compare", got, want, "--preset", "blas3")["details"]
    assert details["frobenius"] > 1e-4 and details["frobenius_rounded"] == 0
    truncated = steps(got, -(abs(got.astype("f8")) > abs(want)).astype("i1"))
    cli.run("compare", truncated, want, "--preset", "blas3", code=1)
    got[7, 9:10] = steps(got[7, 9:10], 1)
    details = cli.json("compare", got, want, "--preset", "blas3", code=1)["details"]
    assert [each["index"] for each in details["worst"]] == [[7, 9]]


@pytest.mark.parametrize("types", [("i8", "i8"), ("u8", ">u8"), ("i8", "u8"), ("i8", "f8"), ("f4", "u8")])
def test_long_integers_are_taken_exactly(cli, rng, types):
    base = rng.integers(2**12, 2**22, 300) << rng.integers(30, 41, 300)
    got, want = ((base + rng.integers(-3, 4, 300)).astype(name) for name in types)
    errors = [abs(Fraction(g) - Fraction(w)) for g, w in zip(got.tolist(), want.tolist(), strict=True)]
    for options, allowed in (([], 0), (["--atol", 2], 2)):
        details = cli.json("compare", got, want, *options, code=1)["details"]
        assert (details["failures"], details["max_error"]) == (sum(error > allowed for error in errors), max(errors))


def test_a_batch_takes_a_whole_number_exactly(cli):
    name = cli.file(np.int64([2**53]))
    Path("b.yaml").write_text(f"jobs: [{{op: compare, inputs: [{name}, {2**53}]}}]")
    cli.run("run", "b.yaml")
    Path("b.yaml").write_text(f"jobs: [{{op: compare, inputs: [{name}, {2**53 + 1}]}}]")
    assert f"is {2**53} for {2**53 + 1}" in cli.run("run", "b.yaml", "--resume", code=1).err


def test_the_display(cli):
    want = np.ones((2, 3), TYPES["bf16"])
    got = steps(want, [[0, 0, 1], [0, 3, 0]])
    got[0, 0] = np.nan
    shown, error = cli.run("compare", got, want, "--ulp", 2, code=1)
    lines = {" ".join(line.split()) for line in shown.splitlines()}
    assert {"[1, 1] 1.0234375 0x3f83 1.0 0x3f80 0.0234 3", "3 to 4 1 16.67% #####", "inf or NaN 1 16.67% #####"} < lines
    assert "2 of 6 elements are not within 2 ULP; the worst, at [0, 0], is nan for 1.0" in error


def test_values_that_differ_look_different(cli):
    assert "is 0.10000000149011612 for 0.1" in cli.run("compare", f32(0.1), np.array([0.1]), code=1).err
    assert "is 0.1+0.0j for 0.10000000149011612" in cli.run("compare", np.array([0.1 + 0j]), f32(0.1), code=1).err


@pytest.mark.parametrize("spelling", ["9.007199254740993e15", "9007199254740993.0"])
def test_a_batch_takes_a_whole_number_exactly_in_any_spelling(cli, spelling):
    Path("b.yaml").write_text(f"jobs: [{{op: compare, inputs: [{cli.file(np.int64([2**53]))}, {spelling}]}}]")
    assert f"is {2**53} for {2**53 + 1}" in cli.run("run", "b.yaml", code=1).err


@pytest.mark.parametrize("kind", [int, np.int64, Decimal, Fraction])
def test_python_takes_a_whole_number_exactly_in_any_type(kind):
    assert tilecli.compare(np.int64([2**53 + 1]), kind(2**53 + 1))["exit_code"] == 0
