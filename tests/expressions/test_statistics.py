"""Reductions over any axes, variances, norms and the places of extremes, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import tilecli
from tilecli.errors import InputError
from tilecli.reference.verdicts import VerdictError

NUMPY = {
    **{kind: getattr(np, kind) for kind in ("sum", "prod", "mean", "min", "max", "var", "std")},
    "absmax": lambda x, axis: abs(x).max(axis),
    "norm": lambda x, axis: np.sqrt((abs(x) ** 2).sum(axis)),
}


def normal(shape, dtype="f4"):
    rng = np.random.default_rng(0)
    return (
        rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else 0)
    ).astype(dtype)


@pytest.mark.parametrize("axis", [0, -1, (0, 2), (), None], ids=str)
@pytest.mark.parametrize("kind", NUMPY)
def test_any_axes(backend, kind, axis):
    x = 1 + normal((37, 5, 33)) / 64
    got = tilecli.reduce(kind, x, axis=axis, backend=backend, check=True)
    np.testing.assert_allclose(got, NUMPY[kind](x.astype("f8"), axis).astype("f4"), rtol=2e-5, strict=True)


@pytest.mark.parametrize("dtype", ["f8", "c8", "c16", "u2", "i4", "?", ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", ["std", "norm"])
def test_any_type(backend, kind, dtype):
    x = (
        (abs(normal((700, 19)) * 9) + 40000 if dtype in ("u2", "i4") else normal((700, 19)) > 0)
        if dtype in ("u2", "i4", "?")
        else normal((700, 19), dtype)
    )
    x = x.astype(dtype)
    got, is_wide = tilecli.reduce(kind, x, axis=0, backend=backend, check=True), dtype not in ("c8", ml_dtypes.bfloat16)
    assert got.dtype == ("f8" if is_wide else "f4")
    np.testing.assert_allclose(got, NUMPY[kind](x.astype(np.clongdouble), 0).real, rtol=2e-15 if is_wide else 2e-7)


@pytest.mark.parametrize(("dtype", "mean"), [("f4", 1e6), ("f8", 1e13)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_far_from_zero_with_an_outlier_first(backend, dtype, mean, axis):
    x = (normal((5000, 3), "f8") + mean).astype(dtype)
    x[0, 0] = 0
    want = (x.astype(np.longdouble) - mean).var(0, ddof=1)
    got = tilecli.reduce("var", np.ascontiguousarray(x.T) if axis else x, axis=axis, ddof=1, backend=backend)
    np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_a_norm_has_the_whole_range(backend, dtype):
    info = np.finfo(dtype)
    scales = np.array([info.max / 8, np.sqrt(info.max), 1, np.sqrt(info.tiny) / 99, info.smallest_subnormal, 0])
    x = np.concatenate([np.outer(scales, [3, 4j if dtype == "c16" else 4]), [[np.inf, 1], [np.nan, 1]]]).astype(dtype)
    got = tilecli.reduce("norm", x, axis=1, backend=backend, check=True)
    np.testing.assert_allclose(got, [*(5 * scales), np.inf, np.nan], rtol=2 * info.eps)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_variance_of_what_is_not_finite(dtype):
    x = np.array([[1, np.inf], [np.inf, 1], [np.nan, 1], [np.finfo(dtype).max / 3, 1]], dtype)
    np.testing.assert_array_equal(tilecli.reduce("var", x, axis=1), [np.nan, np.nan, np.nan, np.inf])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i8", "?", ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", ["argmin", "argmax"])
def test_the_first_of_equals_wins_and_nan_before_it(backend, kind, dtype):
    x = np.round(normal((1100, 41)))
    if dtype not in ("i2", "i8", "?"):
        x[[700, 900], 3], x[:, 4], x[:, 5], x[:, 6], x[5:, 6] = np.nan, np.inf, -np.inf, -0.0, 0.0
    x = x.astype(dtype)
    for axis in (0, 1, None):
        got = tilecli.reduce(kind, x, axis=axis, backend=backend, check=True)
        np.testing.assert_array_equal(got, getattr(np, kind)(x.astype("f8"), axis), strict=True)


def test_an_index_over_several_axes_counts_in_c_order(backend):
    x = np.asfortranarray(normal((7, 5, 9)))
    got = tilecli.evaluate("argmax(exp(x), axis=(2, 0), keepdims=True)", x=x, backend=backend, check=True)
    np.testing.assert_array_equal(got, x.transpose(1, 0, 2).reshape(5, -1).argmax(1).reshape(1, 5, 1), strict=True)


def test_empty_axes():
    x = np.zeros((0, 3), "f4")
    for kind, want in {"sum": 0, "prod": 1, "norm": 0, "mean": np.nan, "var": np.nan}.items():
        np.testing.assert_array_equal(tilecli.reduce(kind, x, axis=0, check=True), np.full(3, want, "f4"), strict=True)
    for kind in ("var", "argmax", "max"):
        assert tilecli.reduce(kind, x, axis=1).shape == (0,)
    with pytest.raises(InputError, match="no values"):
        tilecli.reduce("argmin", x, axis=0)
    assert np.isnan(tilecli.reduce("std", np.ones(1), ddof=1))
    assert tilecli.evaluate("softmax(x, axis=0)", x=x).shape == (0, 3)


def test_statistics_broadcast_back_without_widening(backend):
    x = normal((30, 70), ml_dtypes.bfloat16)
    got = tilecli.evaluate("(x - mean(x, axis=0)) / std(x, dim=1)[:, None]", x=x, backend=backend, check=True)
    wide = x.astype("f8")
    assert got.dtype == x.dtype
    np.testing.assert_allclose(got.astype("f8"), (wide - wide.mean(0)) / wide.std(1)[:, None], rtol=2**-7)


@pytest.mark.parametrize("axis", [0, 1, (0, 2)], ids=str)
def test_softmax_along_any_axis(backend, axis):
    x = normal((9, 20, 33)) * 30
    powers = np.exp(x.astype("f8") - x.max(axis, keepdims=True))
    got = tilecli.evaluate(f"softmax(x, axis={axis})", x=x, backend=backend, check=True)
    np.testing.assert_allclose(got, powers / powers.sum(axis, keepdims=True), rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("kind", ["var", "norm", "argmax"])
def test_files_stream_in_little_memory(tmp_path, kind):
    np.save(tmp_path / "x.npy", x := normal((300, 20, 50)) + 100)
    got = tilecli.reduce(kind, tmp_path / "x.npy", axis=0, memory="128K")
    np.testing.assert_allclose(got, {**NUMPY, "argmax": np.argmax}[kind](x.astype("f8"), 0), rtol=2e-7)


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("var(x, axis=0)", lambda x: x.var(0), lambda x: (x * x).mean(0) - x.mean(0) ** 2),
        ("norm(x, axis=0)", lambda x: np.linalg.norm(x, axis=0), lambda x: np.linalg.norm(x[1:], axis=0)),
        ("argmax(log(x), axis=0)", lambda x: x.argmax(0), lambda x: x.argmax(0) + 1),
        ("concat(x[1:], x[:1]) @ x.T[:, ::9]", lambda x: np.roll(x, -1, 0) @ x[::9].T, lambda x: x @ x[::9].T),
    ],
)
def test_the_judge_tells_right_from_wrong(text, right, wrong):
    x = normal((300, 40)) + 100
    tilecli.evaluate(text, x=x, judge=right(x))
    with pytest.raises(VerdictError):
        tilecli.evaluate(text, x=x, judge=wrong(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 2}, "no axis 2"),
        ({"axis": "0,-2"}, "twice"),
        ({"axis": 0, "by": "row"}, "both"),
        ({"ddof": 1}, "freedom"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        tilecli.reduce("sum", np.ones((2, 3)), **options)


@pytest.mark.parametrize("kind", ["mean", "max", "std", "norm", "argmin"])
@pytest.mark.parametrize("axis", ["0", "1", "-1", "0,2"])
def test_a_statistic_is_one_pass(cli, kind, axis):
    tilecli.save("x.npy", normal((20, 30, 40), ml_dtypes.bfloat16))
    function = f"a{kind}" if kind == "max" else kind
    plan = cli.json("eval", f"{function}(x, axis=({axis},))", "x=x.npy", "--explain")["details"]["plan"]
    assert sum(bool(step["sources"]) for step in plan) == 1


def test_a_repeated_call_takes_new_scalars_before_and_after_a_reduction(backend):
    x = np.round(normal((3000, 5)) * 9)
    for a in (2, 3, 4, 5, 6):
        got = tilecli.evaluate("sum(a * x, axis=0) + b", x=x, a=a, b=a + 7, backend=backend)
        np.testing.assert_array_equal(got, (a * x).sum(0) + a + 7)
