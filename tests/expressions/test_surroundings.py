"""Values that do not depend on where they stand, or on the order of their terms."""

import math

import numpy as np
import pytest

import tilecli
from support import assert_same
from tilecli.errors import InputError

X = np.float32([0.1, 0.7, 3, 1e-30, 1e30, 0.3, 0.2, 7])


@pytest.mark.parametrize(
    "condition",
    ["x == 0.1", "x > 0.1", "x * 0.1 == 0.3", "isfinite(x * x)", "x * x", "~(x * x)", "x / 3 * 3 == x",
     "x * x == amin(x * x)", "x + f16(0.7) * 0 > 0.1", "(x > 0) & (col * 0.1 <= 0.3)", "(x > 0) & (i * 0.1 == 0.3)"],
)  # fmt: skip
def test_a_condition_has_one_value_wherever_it_stands(backend, condition):
    def value(text, **more):
        more |= {"i": np.arange(8, dtype="u1")} if "i *" in condition else {}
        return tilecli.evaluate(f"c = {condition}; {text}", x=X, backend=backend, check=True, **more)

    mask = value("~~c")
    assert value("sum(where(c, 1, 0))") == mask.sum()
    assert_same(value("where(c, y, 0)", y=np.ones(8)), mask.astype("f8"))
    assert_same(value("where(c, 1, 0)", dtype="f64"), mask.astype("f8"))
    assert_same(value("where(c, 1, 0)", dtype="f32"), mask.astype("f4"))


def test_a_count_agrees_with_its_mask(backend):
    assert tilecli.evaluate("sum(x == 0.1)", x=X, backend=backend) == 1


def test_a_condition_does_not_widen_what_it_chooses(backend):
    y = np.ones(8)
    got = tilecli.evaluate("where(y > 0, x * x / x, 0)", x=X, y=y, backend=backend, check=True)
    assert_same(got, X * X / X)


def test_a_value_may_serve_a_condition_and_a_wider_result(backend):
    got = tilecli.evaluate("t = x * 0.1; where(t == 0.3, t, y)", x=X, y=np.zeros(8), backend=backend, check=True)
    assert_same(got, np.where(X * np.float32(0.1) == np.float32(0.3), X.astype("f8") * 0.1, 0))


def test_a_condition_on_numbers_alone_is_exact_in_f64():
    assert not tilecli.evaluate("where(a == 0.1, x, 0)", x=X, a=0.1000000001).any()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("half", [40, 3000])
def test_a_product_is_right_in_any_order(backend, dtype, half):
    big = 2.0 ** (np.finfo(dtype).maxexp - 2) * (1j if dtype[0] == "c" else 1)
    sorted_row = np.repeat([big, 1 / big], half)
    x = np.stack([sorted_row, sorted_row[::-1], np.tile([big, 1 / big], half)]).astype(dtype)
    x[1, -1] *= -1.5
    options = {"backend": backend, "check": True}
    assert tilecli.reduce("prod", x, by="row", **options).tolist() == [[1], [-1.5], [1]]
    assert tilecli.reduce("prod", x.T.copy(), by="col", **options).tolist() == [[1, -1.5, 1]]
    assert tilecli.reduce("prod", x, memory="16K", **options) == -1.5
    assert tilecli.evaluate(f"block_prod(x, 2, {2 * half})", x=x, **options).tolist() == [[-1.5], [1]]


def test_exponents_add_exactly_in_a_long_product(backend):
    x = np.repeat(np.float32([2.0**127, 2.0**-127]), 300_001)
    assert tilecli.reduce("prod", x, backend=backend) == 1


@pytest.mark.parametrize(
    ("values", "want"),
    [(range(60), 0), ([], 1), ([1e30] * 200, math.inf), ([-1e-30] * 201, -0.0), ([0, math.inf], math.nan),
     ([1e-30] * 200 + [-math.inf], -math.inf), ([2.0**-149, 2.0**100, 3], 3 * 2.0**-49), ([2.0**-149, 1.5], 2.0**-148),
     ([2.0**127, 2 - 2.0**-23], np.finfo("f4").max), ([math.nan] + [1e30] * 300, math.nan)],
)  # fmt: skip
def test_a_product_at_the_ends_of_the_range(backend, values, want):
    got = tilecli.reduce("prod", np.array(values, "f4"), backend=backend, check=True)
    assert_same(got, np.array(want, "f4"))


@pytest.mark.parametrize("factor", [1.414, 0.7072, 1.18 + 1.18j, 1.2, 1.4 + 1.4j])
def test_significands_do_not_drift_out_of_range(backend, factor):
    x = np.repeat([factor, 1 / factor], 1000).astype("c8" if factor.imag else "f4")
    got = tilecli.reduce("prod", x, backend=backend, check=True)
    assert got == pytest.approx((complex(x[0]) * complex(x[-1])) ** 1000, rel=2e-4)


@pytest.mark.parametrize("text", ["i | i", "~i", "(x > 0) & i", "~(i + 1)", "i & 1", "transpose(i) | x", "~uint8(x)"])
def test_bit_operators_refuse_integers(text):
    with pytest.raises(InputError, match="bits of integers") as refusal:
        tilecli.evaluate(text, i=np.ones((2, 2), "u1"), x=np.ones((2, 2)))
    assert "!= 0" in refusal.value.hint


@pytest.mark.parametrize("text", ["2 * y", "t = w; 2 * y", "w = y; w", "y + col"])
def test_an_unused_operand_is_refused(text):
    w = np.full(2, 7.0)
    with pytest.raises(InputError, match="does not use `w`"):
        tilecli.evaluate(text, w=w, y=np.ones(2), in_place=True)
    assert w.tolist() == [7, 7]


def test_an_operand_may_give_only_its_shape():
    assert tilecli.evaluate("row == col", x=np.zeros((2, 2))).tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("keyword", "value", "option"),
    [("saturated", True, "saturate"), ("dtpye", "f16", "dtype"), ("ouput", "z.npy", "output"),
     ("inplace", True, "in_place"), ("dtypes", np.float16, "dtype")],
)  # fmt: skip
def test_a_misspelt_option_is_named(keyword, value, option):
    with pytest.raises(InputError, match=f"looks like the option `{option}`"):
        tilecli.evaluate("2 * x", x=X, **{keyword: value})


def test_a_whole_number_is_never_rounded_unasked():
    x = np.zeros(2)
    for value in range(3, 8):
        tilecli.add(x, value)
    for call in (
        lambda: tilecli.add(x, 2**53 + 1),
        lambda: tilecli.add(x, np.int64(2**53 + 1)),
        lambda: tilecli.evaluate(f"x + {2**53 + 1}", x=x),
        lambda: tilecli.evaluate(f"x + {2**70 + 1:#x}", x=x),
    ):
        with pytest.raises(InputError):
            call()
    assert tilecli.evaluate(f"x + {2**70:#x}", x=x)[0] == 2**70
