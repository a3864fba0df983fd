"""The hint for shapes that do not fit leads to the product or the solution that was meant."""

import re

import numpy as np
import pytest

import tilecli
from tilecli.errors import InputError


def hint_of(name, *operands, **options):
    with pytest.raises(InputError) as caught:
        getattr(tilecli, name)(*operands, **options)
    return caught.value.hint


@pytest.mark.parametrize("name", ["trsm", "trmm"])
@pytest.mark.parametrize("trans", "ntc")
@pytest.mark.parametrize("batch", [(), (5,)])
def test_a_batch_of_vectors_beside_a_triangle(rng, name, trans, batch):
    a = np.tril(rng.random((*batch, 3, 3)) + 1j * rng.random((*batch, 3, 3))) + 3 * np.eye(3)
    b = rng.random((5, 3))
    applied = {"n": a, "t": a.swapaxes(-1, -2), "c": a.swapaxes(-1, -2).conj()}[trans]
    want = (np.linalg.solve if name == "trsm" else np.matmul)(applied, b[..., None])[..., 0]
    hint = hint_of(name, a, b, trans=trans)
    if options := dict(re.findall(r"--(side|trans) (\w+)", hint)):
        got = getattr(tilecli, name)(a, b, **options)
    else:
        assert "`B[..., None]`" in hint
        got = getattr(tilecli, name)(a, b[..., None], trans=trans)[..., 0]
    np.testing.assert_allclose(got, want)


@pytest.mark.parametrize("name", ["gemm", "symm", "hemm"])
def test_a_vector_for_each_matrix_is_not_told_to_change_an_option(name):
    hint = hint_of(name, np.ones((5, 3, 3)), np.ones((5, 3)))
    assert "`B[..., None]`" in hint and "--" not in hint


def test_a_transpose_is_suggested_only_if_it_fits():
    assert "transpose" in hint_of("syr2k", np.ones((4, 3)), np.ones((3, 4)))
    assert "transpose" not in hint_of("syr2k", np.ones((4, 3)), np.ones((4, 4)))
