"""Values for each row, column and block, and indices, beside arrays of other shapes."""

import numpy as np
import pytest

import tilecli
from support import assert_same, normal
from tilecli.errors import InputError


def test_a_batch_of_values_broadcasts_against_a_batch_of_one(rng):
    x, rows, columns, blocks = (normal(rng, shape, "f32") for shape in ((1, 4, 6), (3, 4), (3, 1, 6), (3, 2, 2)))
    assert_same(tilecli.sub(x, per_row=rows, check=True), x - rows[..., None])
    assert_same(tilecli.evaluate("x / per_col(v)", x=x, v=columns), x / columns)
    assert_same(tilecli.mul(x, per_block=blocks, block=(2, 3), check=True), x * blocks.repeat(2, 1).repeat(3, 2))


def test_a_vector_meets_indices_and_row_values_before_it_meets_the_array(rng):
    x, rows, vector = (normal(rng, shape, "f32") for shape in ((3, 4, 6), (3, 4), (6,)))
    got = tilecli.evaluate("x + where(row < 2, b, 0)", x=x, b=vector, check=True)
    assert_same(got, x + np.where(np.arange(4)[:, None] < 2, vector, 0))
    for b in (vector, vector[None]):
        assert_same(tilecli.evaluate("per_row(a) * b + x", x=x, a=rows, b=b), rows[..., None] * b + x)
    assert_same(tilecli.evaluate("per_row(a) * b + x", x=x, a=rows[0], b=vector), rows[0, :, None] * vector + x)
    with pytest.raises(InputError, match="would broadcast"):
        tilecli.evaluate("(a + row) * b + x", x=x, a=rows[0, :, None], b=vector)
