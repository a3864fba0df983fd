import os
import threading

import pytest

from tilecli.system import threads


def team_of_three():
    barrier, members = threading.Barrier(3, timeout=20), set()

    def worker(items):
        barrier.wait()
        members.add(threading.get_ident())

    threads.share([], worker, 3)
    return members


def test_threads_are_reused():
    first = team_of_three()
    assert len(first) == 3
    assert team_of_three() == first


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_threads():
    team_of_three()
    if not (child := os.fork()):
        try:
            os._exit(len(team_of_three()))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_a_failure_stops_the_team_and_is_raised():
    done = []

    def worker(items):
        done.extend(1 / (item - 5) for item in items)

    with pytest.raises(ZeroDivisionError):
        threads.share(range(10**9), worker, 3)
    assert len(done) < 10**9
