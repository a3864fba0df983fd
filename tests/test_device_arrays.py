"""A backend can take and return another library's device arrays, without the core knowing the library."""

import numpy as np
import pytest

import tilecli
from support import assert_same
from tilecli import host
from tilecli.api import interop
from tilecli.backend import registry
from tilecli.backend.arrays import Arrays
from tilecli_cpu.device import CpuDevice


class CardArray:
    """An array on a pretended GPU, whose memory is the host's."""

    def __init__(self, values):
        self.values = values

    dtype, shape, strides, ndim, flags, itemsize = (
        property(lambda self, name=name: getattr(self.values, name))
        for name in ("dtype", "shape", "strides", "ndim", "flags", "itemsize")
    )

    def __dlpack__(self, **options):
        raise BufferError

    def __dlpack_device__(self):
        return 12, 0


class UnknownArray(CardArray):
    def __array__(self, dtype=None, copy=None):
        return self.values


class CardArrays(Arrays):
    def layout(self, array):
        return array.dtype, array.shape, array.strides

    def view_of(self, array):
        return host.from_numpy(array.values)

    def maker(self, dtype, shape):
        return lambda: CardArray(np.empty(shape, host.numpy_dtype(dtype)))


class Card(CpuDevice):
    def arrays_like(self, array):
        return CardArrays() if type(array) is CardArray else None


@pytest.fixture(autouse=True)
def card(monkeypatch):
    own = registry.host_device()
    card = Card(own.info._replace(backend="card", is_gpu=True))
    monkeypatch.setattr(registry, "plugins", lambda: {"cpu": None, "card": None})
    monkeypatch.setattr(registry, "devices", lambda name: [card.info if name == "card" else own.info])
    monkeypatch.setattr(registry, "open_device", lambda info: card if info.is_gpu else own)
    monkeypatch.setattr(interop, "seen", {})


def test_results_are_of_the_operands_library(tmp_path):
    for turn in range(5):  # the later ones take the fast path
        x = CardArray(np.full((3, 4), turn, "f4"))
        assert_same(tilecli.axpby(x, x, alpha=turn + 2.5).values, x.values * (turn + 3.5))
    doubled, sums = tilecli.evaluate("s = row_sum(x); x * 2", x=x, save="s")
    assert_same(sums.values, np.full((3, 1), 16, "f4"))
    tilecli.save(tmp_path / "z.npy", doubled)
    assert_same(np.load(tmp_path / "z.npy"), 2 * x.values)


def test_an_array_that_no_backend_takes_is_left_to_numpy():
    assert_same(tilecli.add(UnknownArray(np.ones(3)), 1), np.full(3, 2.0))
