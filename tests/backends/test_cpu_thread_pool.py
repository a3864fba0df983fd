"""Threads that share a launch do each unit once, whoever else is launching."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilecli_cpu.jit import Jit
from tilecli_cpu.thread_pool import ThreadPool

KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


@pytest.fixture(scope="module")
def thread_pool():
    return ThreadPool(Jit(), 3)


def covers(thread_pool, units, nbytes, words=b"words", each_piece=lambda: None):
    pieces = []

    @KERNEL
    def kernel(given, begin, end):
        each_piece()
        pieces.append((begin, end, given))

    thread_pool.sharing(kernel, units, nbytes)(words, 0, units)
    begins, ends, given = zip(*sorted(pieces), strict=True)
    return (*begins, units) == (0, *ends) and set(given) == {words}


def three_take_part(thread_pool):
    barrier, members = threading.Barrier(3, timeout=20), set()

    def meet():
        if threading.get_ident() not in members:
            members.add(threading.get_ident())
            barrier.wait()

    return covers(thread_pool, 12, 1 << 24, each_piece=meet) and len(members) == 3


@pytest.mark.parametrize("nbytes", [1, 1 << 20, 1 << 24, 1 << 32])
def test_each_unit_is_done_once(thread_pool, nbytes):
    for units in (1, 2, 11, 12, 13, 1025, 100_003, 2**33 + 1):
        assert covers(thread_pool, units, nbytes)


def test_launches_from_several_threads_do_not_mix(thread_pool):
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda n: covers(thread_pool, 50 + n, 1 << 24, b"%d" % n), range(200)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_its_own_helpers(thread_pool):
    assert covers(thread_pool, 12, 1 << 24)
    if not (child := os.fork()):
        try:
            os._exit(int(three_take_part(thread_pool)))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
