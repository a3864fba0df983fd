"""Any layout and size streams to the same result, within the memory allowed and in long runs."""

import itertools
import math
import resource
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from files.disk import assert_same, read
from tilecli.backend.protocol import Device
from tilecli.errors import DeviceMemoryError
from tilecli.files import FileStorage, open_array, scratch
from tilecli.host import HostBuffer
from tilecli.runtime import chunks, pipeline
from tilecli.runtime.executor import Executor
from tilecli.system import threads
from tilecli.views import View, c_strides
from tilecli_kernels import dtypes


class CardBuffer(HostBuffer):
    pass


class Card(Device):
    """The CPU, dressed as a device with a memory of its own, which it counts and can run out of."""

    workers = 3

    def __init__(self, cpu, limit=math.inf):
        self.info, self._cpu, self._limit = cpu.info, cpu, limit
        self._live = weakref.WeakKeyDictionary()
        self.peak = 0

    def run(self, kernel, views, scalars=()):
        assert all(view.memory is None or view.memory in self._live for view in views)
        self._cpu.run(kernel, views, scalars)

    def holds(self, memory):
        return isinstance(memory, CardBuffer)

    def allocate(self, nbytes):
        used = nbytes + sum(self._live.values())
        if used > self._limit:
            raise DeviceMemoryError("the card is full", "set --memory lower")
        buffer = CardBuffer.allocate(nbytes)
        self._live[buffer], self.peak = nbytes, max(self.peak, used)
        return buffer


def on_disk(name, array):
    np.save(name, array)
    return open_array(f"{name}.npy")


def _sum(x, y):
    return [x + y]


def added(executor, x, y):
    result = scratch(dtypes.F32, x.shape)
    executor.map(_sum, [on_disk("x", x), on_disk("y", y).broadcast(x.shape)], [result])
    return read(result)


@pytest.mark.parametrize(
    "shape", [(301, 333), (37, 50, 61), (70, 300, 3), (3, 40_000), (40_000, 3), (100_001,)], ids=str
)
def test_every_mix_of_orders(cli, rng, backend, shape):
    x, y = rng.random((2, *shape), "f4")
    for first, second in [(x, np.asfortranarray(y).astype(">f4")), (np.asfortranarray(x), y[..., :1])]:
        np.save("a.npy", first)
        np.save("b.npy", second)
        got = cli.result("sub", "a.npy", "b.npy", "--backend", backend, "--memory", "200K")
        assert_same(got, x - second.astype("f4"))


@pytest.mark.parametrize("memory", [1 << 14, 1 << 18, 1 << 21])
@pytest.mark.parametrize("orders", ["CC", "FC", "FF"])
def test_buffers_stay_within_the_memory_given(needs, rng, orders, memory):
    x, y = (np.asarray(rng.random((500, 700), "f4"), order=order) for order in orders)
    card, shares = Card(needs("cpu")), []
    assert_same(added(Executor(card, memory, shares.append), x, y), x + y)
    assert 0 < card.peak <= memory
    assert max(shares) == 1


@pytest.mark.parametrize("order", "CF")
def test_a_device_out_of_memory_gets_smaller_chunks_or_says_so(needs, rng, order):
    x = np.asarray(rng.random((1200, 1100), "f4"), order=order)
    assert_same(added(Executor(Card(needs("cpu"), limit=200_000)), x, x), x + x)
    with pytest.raises(DeviceMemoryError, match="full"):
        added(Executor(Card(needs("cpu"), limit=100)), x, x)


def test_temporaries_go_to_disk_when_memory_runs_short(needs):
    for executor in (Executor(Card(needs("cpu")), 8 << 20), Executor(Card(needs("cpu"), limit=4 << 20))):
        temporaries = [executor.temporary(dtypes.F32, (512, 512)) for _ in range(10)]
        assert executor.holds(temporaries[0])
        assert isinstance(temporaries[-1].memory, FileStorage)
        assert executor.device.peak <= 4 << 20


def test_a_box_of_a_file_is_fetched_and_stored(needs, rng):
    x = rng.random((7, 300, 300))
    executor, box = Executor(Card(needs("cpu")), 1 << 16), np.s_[1:6, 10:290, 5:200]
    copy = scratch(dtypes.F64, x.shape)
    executor.store(executor.fetch(on_disk("x", x)[box]), copy[box])
    assert_same(read(copy)[box], x[box])
    assert np.count_nonzero(read(copy)) == x[box].size


@pytest.mark.parametrize(
    "shape", [(16384, 16384), (52000, 52000), (645, 645, 645), (1 << 26, 3), (768, 350_000)], ids=str
)
def test_a_fortran_input_of_any_size_moves_in_long_runs_and_bounded_memory(needs, shape):
    card = Card(needs("cpu"))
    card.workers = 128
    source, target = (
        View("file", dtypes.F32, shape, c_strides(shape[::-1])[::-1]),
        View.dense("file", dtypes.F32, shape),
    )
    plan = pipeline.Pass(card, [source, target], 1, shape, 1 << 62)
    reads, writes = chunks.Traffic(source, 1), chunks.Traffic(target, 1)
    assert 4 / chunks.overhead([reads], plan._band if plan._banded else plan._chunk) >= 4 << 10
    assert 4 / chunks.overhead([writes], plan._chunk) >= 32 << 10
    assert plan.nbytes <= 300 << 20


@pytest.mark.parametrize("shape", [(32768, 32768), (1024, 1024, 1024), (1 << 26, 16)], ids=str)
def test_the_runs_that_a_kernel_crosses_fall_in_many_sets_of_a_cache(needs, shape):
    source = View("file", dtypes.E4M3, shape, c_strides(shape[::-1])[::-1])
    plan = pipeline.Pass(needs("cpu"), [source, View.dense("file", dtypes.E4M3, shape)], 1, shape, 1 << 62)
    assert math.prod((plan._band if plan._banded else plan._chunk)[:-1]) % 2048


@pytest.mark.parametrize("shape", [(256, 1024, 1024), (500, 1201, 903), (4096, 256, 256), (65536, 4096)], ids=str)
def test_a_reduction_over_the_first_axis_reads_long_runs_in_bounded_memory(needs, shape):
    frames, columns = min(shape[0], 512), math.prod(shape[1:])
    space = (shape[0] // frames, columns, frames)
    source = View("file", dtypes.F32, space, (frames * columns, 1, columns))
    card = Card(needs("cpu"))
    card.workers = 2
    plan = pipeline.Pass(card, [source, View("file", dtypes.F32, space, (columns, 1, 0))], 1, space[:2], 1 << 62)
    assert not plan._banded
    assert 4 * frames / chunks.overhead([chunks.Traffic(source, 1)], plan._chunk) >= 32 << 10
    assert plan.nbytes <= 40 << 20


@settings(max_examples=150)
@given(st.lists(st.integers(1, 9), max_size=4).map(tuple), st.integers(1, 4000), st.data())
def test_boxes_cover_a_shape_once_and_fit(shape, budget, data):
    order = data.draw(st.permutations(range(len(shape))))
    crosswise = View.dense(None, dtypes.F64, tuple(shape[axis] for axis in order)).rearranged(np.argsort(order))
    traffic = [
        chunks.Traffic(crosswise, chunks.READ),
        chunks.Traffic(View.dense(None, dtypes.F16, shape), chunks.WRITE),
    ]
    cut = data.draw(st.sampled_from([chunks.filled, chunks.crossable]))
    extents, seen = cut(shape, traffic, budget), np.zeros(shape, int)
    for box in chunks.boxes(shape, extents):
        seen[box] += 1
    assert (seen == 1).all()
    assert chunks.box_bytes(traffic, extents) <= max(budget, 10)


def test_the_boxes_of_a_huge_shape_take_no_memory():
    assert list(itertools.islice(chunks.boxes((1 << 60, 3), (1, 2)), 2))[1] == (slice(0, 1), slice(2, 3))


def test_work_is_done_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    done = []
    monkeypatch.setattr(threads, "_idle", [])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    threads.share(range(10), done.extend, 4)
    assert done == [*range(10)]


def test_more_than_four_billion_elements_in_one_row_under_a_cap_on_memory():
    """The file is nearly all holes, and a preview writes nothing, so this takes no disk."""
    count = (1 << 32) + 5
    with open("x.bin", "wb") as file:
        file.seek(count - 1)
        file.write(b"\x07")
    command = [
        sys.executable,
        "-m",
        "tilecli",
        "add",
        f"x.bin@uint8:1x{count}",
        "1",
        "--dtype",
        "f16",
        "--backend",
        "cpu",
    ]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2),
    )
    assert ["1", "1", "1", "…", "1", "1", "8"] in [line.split() for line in done.stdout.splitlines()], done
