"""Reductions of blocks that share a pass with the maps around them."""

import numpy as np
import pytest

import tilecli
from support import assert_same


def spread_maxima(x, rows, columns):
    maxima = np.maximum.reduceat(abs(x), range(0, x.shape[-2], rows), -2)
    maxima = np.maximum.reduceat(maxima, range(0, x.shape[-1], columns), -1)
    return maxima, maxima.repeat(rows, -2).repeat(columns, -1)[..., : x.shape[-2], : x.shape[-1]]


@pytest.mark.parametrize(
    ("shape", "block"), [((64, 256), (1, 16)), ((2, 37, 75), (1, 32)), ((3, 37, 8), (1, 8)), ((257, 385), (128, 128))]
)
def test_a_block_is_scaled_by_its_maximum_in_one_pass(cli, rng, backend, shape, block):
    x, row = rng.standard_normal(shape, np.float32), rng.standard_normal((shape[-2], 1), np.float32)
    np.save("x", x), np.save("r", row)
    words = [
        "eval",
        f"s = block_absmax(x * r, {block[0]}, {block[1]}); x / s",
        "x=x.npy",
        "r=r.npy",
        "--backend",
        backend,
    ]
    record = cli.json(*words, "--save", "s=s.npy", "-o", "z.npy", "--explain")
    maxima, spread = spread_maxima(x * row, *block)
    assert len(record["details"]["plan"]) == 1
    assert_same(np.load("s.npy"), maxima)
    assert_same(np.load("z.npy"), x / spread)


@pytest.mark.parametrize("memory", ["8K", "200K", "1G"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "expression",
    [
        "m = block_mean(x, 16, 24); (x - m) / block_absmax(x - m, 16, 24)",
        "x / (block_absmax(x, 1, 16) / absmax(x)) - col_sum(x)",
        "x / block_absmax(x, 8, 8) + block_sum(x, 1, 16)",
        "transpose(x / block_absmax(x, 8, 16))",
        "y = x @ transpose(x); y / block_absmax(y, 8, 8)",
    ],
)
def test_any_mixture_passes_the_check(cli, rng, expression, order, memory):
    np.save("x", np.asarray(rng.standard_normal((203, 331), np.float32), order=order))
    assert cli.json("eval", expression, "x=x.npy", "-o", "z.npy", "--check", "--memory", memory)["details"]["check"]


@pytest.mark.parametrize(("expression", "index"), [("x * 2 + 0 * s", "(41, 70)"), ("x + f16(s * 2)", "(2, 4)")])
def test_an_overflow_is_found_at_its_place(cli, expression, index):
    x = np.ones((45, 75), "f4")
    x[41, 70] = 6e4
    tilecli.save("x.npy", x)
    words = ["eval", f"s = block_absmax(x, 16, 16); {expression}", "x=x.npy", "--dtype", "f16", "-o", "z.npy"]
    assert index in cli.run(*words, code=2).err
