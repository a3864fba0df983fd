import numpy as np
import pytest

import tilecli
from support import TYPES, any_bits, assert_same, normal
from tilecli.errors import InputError

AXES = {"row": -1, "col": -2, None: None}
SOFTMAX = "e = exp(x - row_max(x)); e / row_sum(e)"


def whole_numbers(rng, shape, name="f32"):
    """Their sums are exact in any order."""
    return rng.integers(-4, 5, shape).astype("f4").astype(TYPES[name])


def along(function, x, by):
    return np.asarray(function(x, axis=AXES[by], keepdims=by is not None))


def block_sums(x, rows, columns):
    tops, lefts = np.arange(0, x.shape[-2], rows), np.arange(0, x.shape[-1], columns)
    return np.add.reduceat(np.add.reduceat(x, tops, -2), lefts, -1)


def spread(values, rows, columns, shape):
    return values.repeat(rows, -2).repeat(columns, -1)[..., : shape[-2], : shape[-1]]


@pytest.mark.parametrize("by", AXES)
def test_sums_at_every_edge_of_a_vector_a_tile_and_a_segment(rng, by):
    lengths = [1, 2, 3, 7, 8, 15, 16, 17, 255, 256, 257, 2049, 32768, 32769]
    for shape in [(a, b) for a in lengths for b in lengths if a * b < 600_000] + [(3, 300, 5), (2, 3, 17, 19)]:
        x = whole_numbers(rng, shape)
        for layout in (x, np.asfortranarray(x), x[::-1, ::-1]):
            assert_same(tilecli.reduce("sum", layout, by=by, backend="cpu"), along(np.sum, layout, by) + 0)


@pytest.mark.parametrize(
    ("shape", "name", "by"),
    [
        ((300, 3), "f64", "row"),
        ((2999, 5), "e4m3", "row"),
        ((70, 136), "bf16", "row"),
        ((600, 512), "e4m3", "col"),
        ((5, 5001), "f16", "row"),
        ((3, 24_576), "e4m3", "row"),
        ((2, 700, 1200), "f16", "col"),
        ((3001, 3), "f32", "col"),
        ((200, 201), "f32", None),
    ],
)
def test_sums_on_each_backend(rng, backend, shape, name, by):
    x = whole_numbers(rng, shape, name)
    want = along(np.sum, x.astype("f8" if name == "f64" else "f4"), by) + 0
    assert_same(tilecli.reduce("sum", x, by=by, backend=backend), want)


@pytest.mark.parametrize("by", AXES)
def test_every_kind(rng, by):
    x = rng.choice(np.float16([-2, -1, -0.5, 0.5, 1, 2]), (2, 8, 16))
    wide = x.astype("f4")
    for kind, function, operand in [
        *((kind, getattr(np, kind), wide) for kind in ("sum", "prod", "mean")),
        ("min", np.min, x),
        ("max", np.max, x),
        ("absmax", np.max, abs(x)),
    ]:
        assert_same(tilecli.reduce(kind, x, by=by), along(function, operand, by))


@pytest.mark.parametrize(("shape", "by"), [((2, 250_000), "row"), ((1_000_000, 2), "col"), ((999, 1001), None)])
def test_long_sums_stay_accurate_and_repeat(shape, by):
    x = np.full(shape, 0.1, "f4")
    got = tilecli.reduce("sum", x, by=by)
    np.testing.assert_allclose(got, along(np.sum, x.astype("f8"), by), rtol=4 * 2**-23)
    assert_same(tilecli.reduce("sum", x, by=by), got)


def test_infinities_nan_and_zeros(backend):
    x = np.zeros((5, 5000), "f4")
    x[0, 7], x[1, [3, 4000]], x[2, 4999], x[3, 100], x[4] = np.inf, [np.inf, -np.inf], np.nan, -0.0, 3e38
    want = np.float32(
        [[np.inf, 0, np.inf], [np.nan, -np.inf, np.inf], [np.nan] * 3, [0, -0.0, 0], [np.inf, 3e38, 3e38]]
    )
    text = "where(c == 0, row_sum(x), where(c == 1, row_min(x), row_max(x)))"
    assert_same(tilecli.evaluate(text, x=x, c=np.float32([[0, 1, 2]]), backend=backend), want)


def test_absmax_passes_nan_on_from_any_place():
    x = np.where(np.eye(300, dtype=bool), -np.nan, -np.inf).astype("f4")
    for by in ("row", "col"):
        assert np.isnan(tilecli.reduce("absmax", x, by=by)).all()


def test_complex_sums_and_products(rng, backend):
    z = rng.choice(np.complex64([1 + 1j, 1 - 1j, 0.5 + 0.5j, -1, 1j]), (6, 41))
    got = tilecli.evaluate("row_prod(z) + row_sum(z)", z=z, backend=backend)
    np.testing.assert_array_equal(got, along(np.prod, z, "row") + along(np.sum, z, "row"))


def test_empty_and_single_values():
    assert_same(tilecli.reduce("sum", np.ones((2, 0), "f4"), by="row"), np.zeros((2, 1), "f4"))
    assert_same(tilecli.reduce("prod", np.ones((0, 3), "c8")), np.array(1, "c8"))
    assert_same(tilecli.reduce("mean", np.ones(0)), np.array(np.nan))
    assert_same(tilecli.reduce("max", np.ones((0, 3)), by="row"), np.ones((0, 1)))
    assert_same(tilecli.reduce("max", np.array(-3.0)), np.array(-3.0))
    assert_same(tilecli.evaluate("block_sum(x, 2, 2)", x=np.ones((0, 3))), np.ones((0, 2)))
    with pytest.raises(InputError, match="no values"):
        tilecli.reduce("min", np.ones((0, 3)), by="col")


def test_integers_are_exact_or_refused():
    assert_same(tilecli.reduce("sum", np.full(70_000, 65_535, "u2")), np.array(70_000 * 65_535.0))
    for by in AXES:
        with pytest.raises(InputError, match="too large"):
            tilecli.reduce("max", np.arange(90_000).reshape(300, 300) + 2**53 - 89_998, by=by)


@pytest.mark.parametrize("shape", [(1501, 3), (203, 37), (9, 1000), (5, 4099), (3, 40_001), (2, 250_000)])
def test_a_softmax_with_short_or_long_rows(rng, backend, shape):
    x = normal(rng, shape, "f32")
    e = np.exp(x.astype("f8"))
    np.testing.assert_allclose(tilecli.evaluate(SOFTMAX, x=x, backend=backend), e / along(np.sum, e, "row"), rtol=2e-6)


@pytest.mark.parametrize("name", ["c64", "c128"])
def test_several_folds_over_a_long_row(rng, backend, name):
    z = rng.choice([1, -1, 1j], (3, 30_001)).astype(TYPES[name])
    got = tilecli.evaluate("z * row_prod(z) + row_sum(z)", z=z, backend=backend)
    np.testing.assert_array_equal(got, z * along(np.prod, z, "row") + along(np.sum, z, "row"))


def test_division_by_a_row_value_is_exact(rng, backend):
    """GPUs take a shortcut here, with a guard for the extremes."""
    divisors = np.concatenate([any_bits(rng, (500, 1), "f32"), abs(normal(rng, (500, 1), "f32"))])
    divisors[:6, 0] = [0, np.inf, 1e-40, 3e38, np.nextafter(np.float32(2), 0), -1]
    x = np.concatenate([any_bits(rng, (1000, 128), "f32"), normal(rng, (1000, 128), "f32")], axis=1)
    x[:, -8:] = [0, -0.0] * 4
    got = tilecli.evaluate("x / row_max(d)", x=x, d=np.broadcast_to(divisors, x.shape), backend=backend)
    assert_same(got, x / divisors)


@pytest.mark.parametrize("block", [(1, 1), (1, 8), (4, 1), (5, 6), (4, 9), (100, 100)])
def test_blocks_with_short_edges(rng, block):
    x, sides = whole_numbers(rng, (2, 20, 18)), "{}, {}".format(*block)
    sums, counts = block_sums(x, *block) + 0, block_sums(np.ones_like(x), *block)
    back = spread(sums, *block, x.shape)
    assert_same(tilecli.evaluate(f"block_mean(x, {sides})", x=x), sums / counts)
    assert_same(tilecli.evaluate(f"transpose(x - block_sum(x, {sides}))", x=x), (x - back).swapaxes(1, 2))
    assert_same(tilecli.evaluate(f"col_sum(x + per_block(s, {sides}))", x=x, s=sums), along(np.sum, x + back, "col"))
    assert_same(tilecli.sub(x, per_block=sums[0], block=block), x - back[0])


def test_two_sizes_of_block_together(rng):
    x = whole_numbers(rng, (10, 13))
    want = spread(block_sums(x, 2, 4), 2, 4, x.shape) - spread(block_sums(x, 3, 5), 3, 5, x.shape)
    np.testing.assert_array_equal(tilecli.evaluate("block_sum(x, 2, 4) - block_sum(x, 3, 5)", x=x), want)


def test_blocks_from_files_on_each_backend(cli, rng, backend):
    x = whole_numbers(rng, (64, 200), "bf16")
    got = cli.result("eval", "x - block_sum(x, 32, 128)", f"x={cli.file(x)}", "--backend", backend)
    wide = x.astype("f4")
    assert_same(got, (wide - spread(block_sums(wide, 32, 128), 32, 128, x.shape)).astype(x.dtype))


@pytest.mark.parametrize("shape", [(2, 100_001), (100_001, 2)])
def test_a_row_longer_than_the_memory_allowed(cli, rng, shape):
    x = whole_numbers(rng, shape)
    operand = f"x={cli.file(x)}"
    for text, want in {
        "x - row_sum(x)": x - along(np.sum, x, "row"),
        "x - col_sum(x) + amax(x)": x - along(np.sum, x, "col") + 4,
        "x - block_sum(x, 2, 1000)": x - spread(block_sums(x, 2, 1000), 2, 1000, shape),
    }.items():
        np.testing.assert_array_equal(cli.result("eval", text, operand, "--memory", "128K"), want)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["reduce", "max", np.ones(3, "c8")], "complex numbers have no max"),
        (["reduce", "sum", np.ones(3), "--by", "col"], "no columns to reduce"),
        (["reduce", "average", np.ones(3)], "not one of sum"),
        (["mul", np.ones((4, 5)), "--per-block", np.ones((2, 2)), "--block", "2x2"], "takes shape (2, 3)"),
        (["mul", np.ones((4, 4)), "--per-block", np.ones((3, 2, 2)), "--block", "2"], "leading axes"),
        (["mul", np.ones((4, 4)), "--per-block", np.ones((2, 2))], "go together"),
        (["mul", np.ones((4, 4)), "--per-block", np.ones((2, 2)), "--block", "0x2"], "not a block"),
        (["mul", np.ones((2, 2)), "--per-block", np.ones((1, 1)), "--per-row", np.ones(2)], "one at a time"),
    ],
)
def test_refusals(cli, words, cause):
    assert cause in cli.refuses(*words)


@pytest.mark.parametrize("name", ["bf16", "f64"])
@pytest.mark.parametrize("shape", [(131, 37), (256, 37), (499, 3), (301, 1003)])
def test_columns_whose_rows_are_not_aligned(rng, backend, shape, name):
    exact = rng.integers(-99, 100, shape).astype("f8")
    x = tilecli.cast(exact, dtype=name, backend="cpu")
    np.testing.assert_array_equal(tilecli.reduce("sum", x, axis=0, dtype="f64", backend=backend).ravel(), exact.sum(0))
    np.testing.assert_array_equal(tilecli.reduce("argmax", x, axis=0, backend=backend).ravel(), exact.argmax(0))
    variance = tilecli.reduce("var", x[::-1], axis=0, dtype="f64", backend=backend)
    np.testing.assert_allclose(variance.ravel(), exact.var(0), rtol=1e-6)


@pytest.mark.parametrize("block", [(128, 128), (64, 64), (1, 4096), (1, 14336)])
def test_long_blocks_scaled_to_bytes(rng, backend, block):
    rows, columns = block
    x = normal(rng, (2 * rows, 3 * columns), "bf16")
    blocks = x.astype("f4").reshape(2, rows, 3, columns)
    want = (blocks / (abs(blocks).max((1, 3), keepdims=True) / np.float32(448))).reshape(x.shape)
    got = tilecli.evaluate(f"x / (block_absmax(x, {rows}, {columns}) / 448)", x=x, dtype="e4m3", backend=backend)
    assert_same(got, want.astype(got.dtype))
