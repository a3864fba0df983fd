import os
import threading

import pytest

from tilecli.system import threads


def three_workers():
    barrier, members = threading.Barrier(3, timeout=20), set()

    def worker(items):
        barrier.wait()
        members.add(threading.get_ident())

    threads.share([], worker, 3)
    return members


def test_threads_are_reused():
    first = three_workers()
    assert len(first) == 3
    assert three_workers() == first


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_threads():
    three_workers()
    if not (child := os.fork()):
        try:
            os._exit(len(three_workers()))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_a_failure_stops_the_other_workers_and_is_raised():
    done = []

    def worker(items):
        done.extend(1 / (item - 5) for item in items)

    with pytest.raises(ZeroDivisionError):
        threads.share(range(10**9), worker, 3)
    assert len(done) < 10**9
