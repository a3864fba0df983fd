import ctypes
import ctypes.util
import inspect
import platform
from fractions import Fraction

import numpy as np
import pytest

import tilecli
from support import TYPES, any_bits, assert_same, normal
from tilecli.errors import InputError, TileError
from tilecli.jobs import requests


def test_functions_carry_their_declaration():
    assert list(inspect.signature(tilecli.axpby).parameters)[:5] == ["x", "y", "alpha", "beta", "mask"]
    assert "alpha: The factor of X." in tilecli.axpby.__doc__
    assert {"axpby", "evaluate", "load"} <= set(dir(tilecli))
    assert not any(hasattr(tilecli, name) for name in ("eval", "smoke", "nothing"))


def test_a_repeated_call_is_not_planned_again(monkeypatch, rng):
    x, y, z = normal(rng, (3, 50), "f32")
    tilecli.axpby(x, y, alpha=3)
    monkeypatch.setattr(requests, "make_plan", None)
    assert_same(tilecli.axpby(z, x, alpha=3), 3 * z + x)


def test_a_remembered_plan_serves_only_equal_calls(rng):
    x, y = normal(rng, (2, 50), "f32")
    assert_same(tilecli.sub(x, x), x - x)
    assert_same(tilecli.sub(x, y), x - y)
    assert_same(tilecli.sub(x, y.astype(">f4")), x - y)
    for alpha in (
        0.0,
        -0.0,
        np.float32(2),
        np.float32(3),
        np.array(4.0),
        np.array(5.0),
        TYPES["bf16"].type(6),
        TYPES["bf16"].type(7),
    ):
        assert_same(tilecli.axpby(x, alpha=alpha), np.float32(alpha) * x)
    with np.printoptions(precision=1, legacy="1.13"):
        for factor in np.float64([1 + 1e-14, 1 + 2e-14]):
            assert_same(tilecli.mul(x.astype("f8"), factor), x.astype("f8") * factor)


def test_operands_of_every_kind(tmp_path):
    tilecli.save(tmp_path / "x.npy", np.float32([1, 2]))
    assert_same(tilecli.add(tmp_path / "x.npy", np.float64(1)), np.float32([2, 3]))
    assert_same(tilecli.add([1, 2], np.array(1, "f4")), np.float64([2, 3]))
    assert_same(tilecli.fma(a=2, b=3, c=1, dtype=np.float16), np.array(7, "f2"))
    tilecli.save(tmp_path / "x.npy", np.float32([5, 6]))
    assert tilecli.add(tmp_path / "x.npy", 1, output=tmp_path / "y.npy") is None
    assert_same(tilecli.load(tmp_path / "y.npy"), np.float32([6, 7]))


@pytest.mark.parametrize(
    "operand", [np.array(["a"]), np.ma.array([1.0], mask=True), np.zeros(1, "M8[s]"), [[1], [1, 2]], object()]
)
def test_what_is_no_numeric_array_is_refused(operand):
    with pytest.raises(InputError):
        tilecli.add(operand, 1)


def test_explain_prints_the_plan(capsys):
    assert_same(tilecli.evaluate("x + 1", x=np.ones(3), explain=True), np.full(3, 2.0))
    assert "fadd" in capsys.readouterr().out


def test_a_field_of_packed_records_is_an_operand():
    records = np.array([(1, 2.5), (2, 3.5)], "u1,f4")
    assert_same(tilecli.add(records["f1"], 1, in_place=True), np.float32([3.5, 4.5]))
    assert records.tolist() == [(1, 3.5), (2, 4.5)]


def test_errors_name_the_nearest_option():
    with pytest.raises(TileError, match="no option `alpah`") as caught:
        tilecli.axpby(np.ones(2), alpah=2)
    assert caught.value.hint == "did you mean `alpha`?"


def test_in_place_is_safe_where_operands_overlap(backend, rng):
    x = normal(rng, (300, 300), "f32")
    want = x + x.T
    assert tilecli.add(x, x.T, in_place=True, backend=backend) is x
    assert_same(x, want)
    tilecli.transpose(tilecli.mul(x, 2, in_place=True, backend=backend)[:, ::-1], in_place=True, backend=backend)
    assert_same(x[:, ::-1], (2 * want)[:, ::-1].T)


def test_a_failed_in_place_call_changes_nothing():
    x = np.ones(3)
    with pytest.raises(InputError, match="64-bit"):
        tilecli.add(x, np.int64([1, 1, 2**60 + 1]), in_place=True)
    x.flags.writeable = False
    with pytest.raises(InputError, match="read-only"):
        tilecli.add(x, 1, in_place=True)
    assert_same(x, np.ones(3))


@pytest.mark.parametrize("name", TYPES)
def test_save_and_load_keep_every_bit(tmp_path, rng, name):
    x = any_bits(rng, (40, 50), name)[::-1, ::2]
    tilecli.save(tmp_path / "x.npy", x)
    loaded = tilecli.load(tmp_path / "x.npy")
    assert (loaded.dtype, loaded.tobytes()) == (x.dtype, x.tobytes())
    assert_same(tilecli.cast(np.load(tmp_path / "x.npy"), dtype=name), x)


def test_cupy_arrays_stay_on_their_device_and_stream(needs, rng, tmp_path):
    needs("cuda")
    import cupy

    x, y = normal(rng, (2, 300, 200), "f32")
    with cupy.cuda.Stream(non_blocking=True):
        resident = cupy.asarray(x)
        got = tilecli.axpby(resident[1:, ::-1], y[1:], alpha=2)
        assert isinstance(got, cupy.ndarray)
        assert_same(got.get(), 2 * x[1:, ::-1] + y[1:])
        assert tilecli.mul(resident, 3, in_place=True) is resident
        tilecli.save(tmp_path / "x.npy", resident)
    assert_same(tilecli.load(tmp_path / "x.npy"), 3 * x)
    with pytest.raises(InputError, match="GPU that holds them"):
        tilecli.add(resident, 1, backend="cpu")


def test_keywords_follow_pythons_rules():
    x = np.ones((2, 3), "f4")
    assert_same(tilecli.evaluate(expr="x + 1", x=x), x + 1)
    assert_same(tilecli.evaluate("output + check + explain + expr", output=x, check=x, explain=x, expr=x), 4 * x)
    for keywords in ({"a": 1}, {"more": x}):
        with pytest.raises(InputError, match="by position"):
            tilecli.sub(x, **keywords)


def test_a_list_s_whole_numbers_are_not_rounded():
    with pytest.raises(InputError, match="would round"):
        tilecli.cast([1, 2**63 + 1], dtype="uint64")
    assert tilecli.mul([1e300, 2**60], 1).tolist() == [1e300, 2**60]


def test_windows_that_overlap_are_not_replaced():
    windows = np.lib.stride_tricks.sliding_window_view(line := np.arange(8.0), 3, writeable=True)
    with pytest.raises(InputError, match="self-overlapping"):
        tilecli.add(windows, np.ones((6, 3)), in_place=True)
    tilecli.add(windows[::3], 1, in_place=True)
    assert line.tolist() == [1, 2, 3, 4, 5, 6, 6, 7]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it sets x86's control register")
def test_a_thread_that_flushes_subnormals_changes_no_result():
    x, want = (np.full(1 << 21, bits, "u4").view("f4") for bits in (1000, 2000))
    libm, usual = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(usual)
    libm.fesetenv((ctypes.c_uint32 * 8)(*usual[:7], usual[7] | 0x8040))
    try:
        got, verdict, is_flushed = tilecli.add(x, x), tilecli.compare(x, 0), not (x[:1] + x[:1]).view("u4")
    finally:
        libm.fesetenv(usual)
    assert is_flushed and not verdict
    assert_same(got, want)


def test_python_values_as_options():
    x = np.ones(2, "f4")
    assert_same(tilecli.add(x, Fraction(1, 3), dtype=float, check=1), np.full(2, 1 + 1 / 3))
    assert_same(tilecli.cast(x, dtype=complex), np.ones(2, "c16"))
    for beyond in (Fraction(1, 10**400), -(10**400), np.longdouble("1e-400")):
        if beyond:  # a long double may be no wider than a double
            with pytest.raises(InputError, match="even in f64"):
                tilecli.mul(x, beyond)
    with pytest.raises(InputError, match="text"):
        tilecli.add(x, 1, output=x)


@pytest.mark.parametrize("name", ["e4m3", "bf16"])
def test_strided_narrow_cupy_arrays_are_saved_and_replaced(needs, rng, tmp_path, name):
    needs("cuda")
    import cupy

    x = normal(rng, (40, 80), name)
    resident = tilecli.cast(cupy.asarray(x.astype("f4")), dtype=name)[:, ::2]
    tilecli.transpose(resident, in_place=True)
    tilecli.save(tmp_path / "x.npy", resident)
    assert_same(tilecli.load(tmp_path / "x.npy"), x[:, ::2].T)


@pytest.mark.parametrize("stored", [">f2", "V2", [("float8_e5m2", "V1")]], ids=str)
def test_in_place_keeps_the_way_a_type_is_stored(stored):
    name = {">f2": "f16", "V2": "bf16"}.get(str(stored), "e5m2")
    x = np.float32([[1, 2], [3, 4]]).astype(TYPES[name])
    target = x.astype(stored) if name == "f16" else x.copy().view(stored)
    tilecli.transpose(target, in_place=True)
    assert_same(tilecli.cast(target, dtype=name), x.T)


def test_a_check_changes_no_bit_of_a_sum(backend, rng):
    x = rng.standard_normal((1001, 36), "f4")
    for layout in (x[:, ::-1], x[::-1, 1:-2], np.asfortranarray(x)):
        plain, checked = (
            tilecli.evaluate("col_sum(x) + sum(x)", x=layout, backend=backend, check=c) for c in (False, True)
        )
        assert_same(plain, checked)
