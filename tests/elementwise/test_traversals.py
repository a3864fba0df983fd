"""Every way of walking the operands gives the same elements: ragged, misaligned, broadcast and transposed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilecli
from support import REALS, TYPES, assert_same, normal
from tilecli import host
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes


def difference(a, b):
    wide = np.result_type(a.dtype if a.itemsize > 2 else "f4")
    return (a.astype(wide) - b.astype(wide)).astype(a.dtype)


@pytest.mark.parametrize("name", ["e4m3", "f32", "c128"])
def test_sizes_around_a_vector_and_a_group(backend, rng, name):
    for count in (0, 1, 2, 15, 16, 17, 1023, 1024, 1025, 4095, 4096, 4097, 8193, 40_001):
        a, b = normal(rng, (2, count), name)
        assert_same(tilecli.sub(a, b, backend=backend), difference(a, b))


@pytest.mark.parametrize("shape", [(2, 70, 128), (2, 131, 67), (3, 1700, 3), (1, 3, 350_003)], ids=str)
@pytest.mark.parametrize("name", ["e4m3", "f32"])
def test_rows_and_columns(backend, rng, name, shape):
    x, rows, columns = normal(rng, shape, name), normal(rng, shape[:-1], name), normal(rng, shape[-1], name)
    assert_same(tilecli.sub(x, per_row=rows, backend=backend), difference(x, rows[..., None]))
    assert_same(tilecli.sub(x, per_row=rows[..., None], backend=backend), difference(x, rows[..., None]))
    assert_same(tilecli.sub(x, per_col=columns, backend=backend), difference(x, columns))


@pytest.mark.parametrize("shape", [(2, 144, 208), (2, 397, 301), (40, 19, 21)], ids=str)
@pytest.mark.parametrize("name", ["e5m2", "f16", "f32", "c128"])
def test_transposes_and_triangles(backend, rng, name, shape):
    x = normal(rng, shape, name)
    assert_same(tilecli.transpose(x, backend=backend), x.swapaxes(1, 2))
    assert_same(tilecli.triu(x, k=-3, backend=backend), np.triu(x, -3))
    causal = np.where(np.tri(*shape[1:], 2, dtype=bool), x, x.dtype.type(-np.inf))
    assert_same(tilecli.tril(x, k=2, fill=-np.inf, backend=backend), causal)


CROSSED = {
    "e4m3": [(261, 300), (600, 3), (3, 600), (5, 257), (300, 7, 7), (70, 90, 3), (3, 90, 70), (2,) * 10, (9, 5, 6)],
    "f16": [(130, 257), (513, 2), (258, 21), (3, 100, 3)],
    "f32": [(129, 131), (257, 3), (7, 300), (20, 21, 22)],
    "c128": [(65, 67), (100, 5)],
}


@pytest.mark.parametrize(("name", "shape"), [(name, shape) for name in CROSSED for shape in CROSSED[name]], ids=str)
def test_fortran_order_with_short_and_ragged_axes_on_the_cpu(rng, name, shape):
    x, y = normal(rng, shape[::-1], name).T, normal(rng, shape, name)
    for other in (y, y[(0,) * (y.ndim - 1)]):
        assert_same(tilecli.sub(x, other, backend="cpu"), np.ascontiguousarray(difference(x, other)))


@pytest.mark.parametrize("shape", [(3001, 2, 2), (170, 7, 7), (3, 37, 5, 19)], ids=str)
def test_many_tiny_matrices_transpose(backend, rng, shape):
    x = normal(rng, shape, "f32")
    assert_same(tilecli.transpose(x, backend=backend), x.swapaxes(-1, -2))


@pytest.mark.parametrize("names", [("e4m3", "e4m3"), ("bf16", "f32"), ("f64", "f16")], ids=str)
def test_operands_in_both_orders(backend, rng, names):
    x, y = normal(rng, (300, 402), names[0]), normal(rng, (402, 300), names[1]).T
    assert_same(tilecli.sub(x, y, backend=backend), tilecli.sub(x, y.copy(), backend="cpu"))


def test_a_diagonal_far_outside_the_matrix(rng):
    x = normal(rng, (4, 6), "f32")
    for k in (-(10**20), -5, -4, -3, 5, 6, 7, 10**20):
        near = max(-9, min(k, 9))
        assert_same(tilecli.tril(x, k=k), np.tril(x, near))
        assert_same(tilecli.triu(x, k=k), np.triu(x, near))


def test_views_on_the_device_that_start_and_step_anywhere(backend, needs, rng):
    executor = Executor(needs(backend))
    x = normal(rng, (90, 160), "f16")
    source, target = executor.fetch(host.from_numpy(x)), executor.fetch(host.from_numpy(np.zeros((90, 160), "f4")))
    for box in [np.s_[1:, 3:150], np.s_[2:80, 16:144]]:
        executor.copy(source[box], target[box])
    want = np.zeros((90, 160), "f4")
    want[1:, 3:150] = x[1:, 3:150]
    assert_same(host.as_numpy(executor.to_host(target)), want)


def test_transposing_a_view_that_starts_anywhere(backend, needs, rng):
    executor = Executor(needs(backend))
    x = normal(rng, (301, 403), "e5m2")
    source, result = executor.fetch(host.from_numpy(x))[1:, 5:], executor.device.empty(dtypes.E5M2, (398, 300))
    executor.copy(source.rearranged((1, 0)), result)
    assert_same(host.as_numpy(executor.to_host(result)), x[1:, 5:].T)


def test_offsets_past_32_bits(backend, needs):
    executor = Executor(needs(backend))
    offsets = View(None, dtypes.I64, (67, 131), (1 << 33, 3), 5)
    result = executor.device.empty(dtypes.F64, offsets.shape)
    executor.copy(offsets, result)
    assert_same(host.as_numpy(executor.to_host(result)), 5.0 + np.arange(67)[:, None] * 2.0**33 + np.arange(131) * 3)


@st.composite
def layouts(draw, shape):
    """How to store an operand: which axes are broadcast, their order, and the step along each."""
    extents = [draw(st.sampled_from([extent, extent, 1])) for extent in shape]
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    return extents, draw(st.permutations(range(len(shape)))), steps


@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 16, 17, 40]), max_size=3), st.sampled_from([*REALS, "c64"]))
def test_any_layout(data, shape, name):
    rng, operands = np.random.default_rng(0), []
    for _ in range(2):
        extents, order, steps = data.draw(layouts(shape))
        stored = normal(rng, [extents[axis] * abs(steps[axis]) for axis in order], name)
        operands.append(stored.transpose(np.argsort(order).astype(int))[(*(np.s_[::step] for step in steps), ...)])
    want = np.asarray(difference(*operands), TYPES[name])
    assert_same(tilecli.sub(*operands), want)
    assert_same(tilecli.sub(*operands, memory=4096), want)


def test_a_window_keeps_its_buffer_alive():
    window = host.HostBuffer.allocate(1 << 20).window(5, 100)
    assert bytes(window) == bytes(100)


@pytest.mark.parametrize("name", ["e4m3", "f64"])
def test_positions_in_a_long_batch_of_small_matrices(rng, name):
    x = normal(rng, (2, 301, 7, 5), name)
    assert_same(tilecli.tril(x, k=1, backend="cpu"), np.where(np.tri(7, 5, 1, dtype=bool), x, np.zeros_like(x)))
    assert_same(tilecli.transpose(x, backend="cpu"), x.swapaxes(2, 3))
