import numpy as np
import pytest

from support import TYPES, normal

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
        (f32(0.1, np.inf), np.array([0.1, 1e300]), "--ulp 0", 0),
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
        (np.int64([2**53 + 1]), np.array([2.0**53]), "", 2),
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
