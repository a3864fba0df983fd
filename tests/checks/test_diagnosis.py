"""A failure names the pattern and the cause that it has, and no other."""

import numpy as np
import pytest

import tilecli
from suspects import WRONG
from suspects.suspect import DATA
from tilecli.errors import CheckError
from tilecli.reference.locating import Locator
from tilecli.reference.workspace import clipped_boxes

ROWS, COLUMNS = np.indices((100, 120))
PATTERNS = [
    ((ROWS // 32 == 1) & (COLUMNS // 16 == 3), "one tile, of 32x16"),
    (ROWS >= 96, "the last 4 rows"),
    (COLUMNS == 119, "the last column"),
    (ROWS == 17, "row 17"),
    ((ROWS >= 96) | (COLUMNS >= 112), "the last rows and columns"),
    (ROWS < COLUMNS, "the upper triangle"),
    (ROWS >= COLUMNS, "the lower triangle"),
    (ROWS == COLUMNS, "the diagonal"),
    (ROWS % 8 == 3, "every 8th row, from row 3"),
    (COLUMNS % 2 == 1, "every 2nd column, from column 1"),
    (np.arange(3)[:, None, None] + 0 * ROWS == 1, "one matrix of the batch, [1]"),
    (np.arange(1003) >= 1000, "the last 3 elements"),
    (np.random.default_rng(0).random(ROWS.shape) < 0.05, None),
    (np.random.default_rng(0).random(ROWS.shape) < 0.0005, None),
    (ROWS >= 0, None),
]


@pytest.mark.parametrize(("wrong", "pattern"), PATTERNS, ids=[str(name) for _, name in PATTERNS])
def test_patterns(wrong, pattern):
    locator = Locator(wrong.shape)
    for box in clipped_boxes(wrong.shape, (2, 37, 50)[-wrong.ndim :]):
        locator.add(box, wrong[box])
    found = locator.summary()
    assert found["pattern"] == pattern and found["wrong"] == wrong.sum() == np.sum(found["map"]["wrong"])
    assert found["region"] == [[axis.min(), axis.max() + 1] for axis in wrong.nonzero()]


CAUSES = {
    "product: TF32": "rounded to TF32",
    "product: truncated TF32": "truncated to TF32",
    "product: f16 sums": "sums were kept in f16",
    "product: bf16 split-K": "split-K were kept in bf16",
    "product: last term dropped": "last term of each sum",
    "product: tail of K dropped": "last 8 terms",
    "product: truncating cast": "truncates",
    "product: rounded twice": "rounding twice",
    "product: transposed tile": "transposed",
    "product: last row unwritten": "zeros",
    "product: last columns NaN": "NaN",
    "product: scaled by 1.001": "constant factor of 1.001",
    "softmax: truncating cast": "truncates",
    "norm: n - 1": "constant factor of 0.9995",
    "activation: GELU, rounded twice": "rounding twice",
    # None of the causes that the judge knows is theirs.
    **dict.fromkeys(("product: a middle term dropped", "product: conjugated", "solve: transposed"), ""),
    **dict.fromkeys(("softmax: bf16 exponentials", "activation: tanh for erf", "attention: bf16 weights"), ""),
}


@pytest.mark.parametrize("kernel", [each for each in WRONG if each.name in CAUSES], ids=lambda each: each.name)
def test_causes(kernel):
    for data in DATA[:2]:
        cause = kernel.verdict(data, 1, backend="cpu")[1]["cause"]
        assert CAUSES[kernel.name] in cause if CAUSES[kernel.name] else cause is None


@pytest.mark.parametrize("missing", [2, 3, 5, 7, 11])
def test_a_dropped_tail_is_not_named_a_single_term(rng, missing):
    a, b = rng.standard_normal((64, 4000), np.float32), rng.standard_normal((4000, 64), np.float32)
    with pytest.raises(CheckError) as failure:
        tilecli.gemm(a, b, judge=a[:, :-missing] @ b[:-missing], backend="cpu")
    assert "last term" not in str(failure.value)
    assert missing > 8 or f"last {missing} terms" in str(failure.value)
