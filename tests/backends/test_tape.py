"""A replay does what the recorded work would do on other buffers, or says that it cannot."""

import weakref

import numpy as np
import pytest

from support import assert_same, normal
from tilecli import host
from tilecli.backend import tape
from tilecli.compiler import graph
from tilecli.declaration import commands
from tilecli.errors import DeviceMemoryError, InputError
from tilecli.runtime.executor import Executor


class Routine:
    def __init__(self, device, name, **options):
        self.executor, self.name, self.options = Executor(device), name, options

    def prepared(self, *arrays):
        """The work, its buffers, and a function that gives its result."""
        executor = self.executor
        views = [executor.fetch(host.from_numpy(array)) for array in arrays]
        operands = [graph.array(index, view.dtype, view.shape) for index, view in enumerate(views)]
        node = commands.find(self.name).function(*operands, **self.options)
        out = executor.device.zeros(node.dtype, node.shape)
        buffers = [view.memory for view in (*views, out)]

        def work():
            node.attribute.run(executor, views, out, saturate=False)

        return work, buffers, lambda: np.array(host.as_numpy(executor.to_host(out)))

    def recorded(self, *arrays):
        work, buffers, _ = self.prepared(*arrays)
        work()  # a first run may upload tables
        return tape.record(buffers, work)


@pytest.mark.parametrize(("name", "dtype"), [("trmm", "bf16"), ("trmm", "f32"), ("trsm", "f32"), ("symm", "f64")])
def test_a_replay_gives_the_bytes_of_a_run(needs, backend, rng, name, dtype):
    routine = Routine(needs(backend), name, uplo="lower", alpha=3)
    order = 2304 if needs(backend).info.is_gpu else 40

    def operands():
        a = normal(rng, (order, order), dtype)
        np.fill_diagonal(a, order)
        return a, normal(rng, (order, order), dtype)

    recording, others = routine.recorded(*operands()), operands()
    (work, _, wanted), (_, buffers, got) = routine.prepared(*others), routine.prepared(*others)
    work()
    assert recording.replay(buffers)
    assert_same(got(), wanted())


def test_a_replay_stops_where_the_data_would_take_another_road(needs, backend):
    routine, lower, b = Routine(needs(backend), "trsm"), np.tril(np.ones((4, 4), "f4")), np.ones((4, 2), "f4")
    recording = routine.recorded(lower, b)
    assert recording.replay(routine.prepared(2 * lower, b)[1])
    assert not recording.replay(routine.prepared(lower.T.copy(), b)[1])
    work, buffers, _ = routine.prepared(np.tril(lower, -1), b)
    assert not recording.replay(buffers)
    with pytest.raises(InputError, match="singular"):
        tape.record(buffers, work)
    assert recording.replay(routine.prepared(lower, b)[1])


@pytest.mark.parametrize(
    ("in_place", "waits", "runs"), [(False, True, True), (True, True, False), (False, False, False)]
)
def test_a_postponed_flag_still_fails_a_replay_and_still_guards_an_input(in_place, waits, runs):
    def work():
        tape.perform(bytes, flag)
        tape.postpone_reading(flag)
        tape.perform(lambda out: out.append(1), out)
        if waits:
            tape.perform(bool)

    flag, out, other = bytearray(1), [], []
    recording = tape.record([flag, out if in_place else [], out], work)
    assert recording.replay([b"\0", [], []])
    assert not recording.replay([b"\1", other, other])
    assert bool(other) == runs


def test_transfers_leave_no_tape(needs, backend):
    device = needs(backend)
    if not device.replays:
        pytest.skip("it does not replay")
    executor, view = Executor(device), host.from_numpy(np.ones(9, "f4"))
    assert device.holds(view.memory) or tape.record([], lambda: executor.fetch(view)) is None


def test_a_replay_frees_large_temporaries_as_it_goes():
    class Large:
        nbytes = 1 << 30

        def __init__(self):
            alive.add(self)
            counts.append(len(alive))

    def work():
        for _ in range(5):
            tape.perform(alive.__contains__, tape.produce(Large))

    alive, counts = weakref.WeakSet(), []
    assert tape.record([], work).replay([])
    assert counts == [1] * 10


def test_a_replay_without_room_says_so():
    room = [1]

    def allocate():
        if not room:
            raise DeviceMemoryError("full")
        return memoryview(bytes(room.pop()))

    assert not tape.record([], lambda: tape.produce(allocate)).replay([])
