"""A repeated `quantize` of arrays is replayed, and gives what a file of the same values gives."""

import numpy as np
import pytest

import tilecli
from checkpoint_support import read
from support import TYPES
from tilecli.api import quantization
from tilecli.errors import InputError
from tilecli.operations.schemes import SCHEMES

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


@pytest.fixture
def quantize(backend):
    """Returns the bytes of each member, computed on arrays that the backend holds."""

    def call(weight, scheme):
        if backend == "cuda":
            import cupy

            weight = cupy.asarray(weight.view(f"u{weight.itemsize}")).view(weight.dtype)
        members = tilecli.quantize(weight, scheme=scheme, backend=backend)
        return {name: array.view("u1").tobytes() for name, array in members.items()}

    return call


def through_a_file(weight, scheme, folder):
    tilecli.save(folder / "w.npy", weight)
    tilecli.quantize(folder / "w.npy", scheme=scheme, output=str(folder / "q.safetensors"), backend="cpu")
    return {name: array.tobytes() for name, array in read(folder / "q.safetensors").items()}


@each_scheme
def test_each_call_has_its_own_scales(quantize, rng, tmp_path, scheme):
    for size in (1, 1e3, 7e37, 1e-36, 1e-39, 0, 3):
        weight = (size * rng.uniform(-1, 1, (5, 96))).astype(TYPES["bf16"])
        assert quantize(weight, scheme) == through_a_file(weight, scheme, tmp_path)


@each_scheme
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_replay_refuses_a_value_that_is_not_finite(quantize, rng, scheme, bad):
    weight = rng.standard_normal((6, 96)).astype(TYPES["bf16"])
    first, *_ = (quantize(weight, scheme) for _ in range(8))
    spoilt = weight.copy()
    spoilt[5, 95] = bad
    for _ in range(2):
        with pytest.raises(InputError, match="NaN"):
            quantize(spoilt, scheme)
    assert quantize(weight, scheme) == first


@each_scheme
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_third_call_is_not_planned_and_gives_new_arrays(rng, monkeypatch, scheme, dtype):
    weight = rng.standard_normal((7, 64)).astype(dtype)
    first, _ = (tilecli.quantize(weight, scheme=scheme, backend="cpu") for _ in range(2))
    monkeypatch.delattr(quantization, "on_arrays")
    third, other = (tilecli.quantize(each, scheme=scheme, backend="cpu") for each in (weight, -3 * weight))
    assert third.block == other.block == first.block
    assert {name: each.tobytes() for name, each in third.items()} == {name: a.tobytes() for name, a in first.items()}
