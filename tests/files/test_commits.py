"""Several results of one job appear together or not at all, and writers of one file take turns."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from files.disk import assert_same, load, npy_bytes, read, refusal, save
from tilecli.checkpoints.reading import read_checkpoint
from tilecli.errors import DiskError, InputError
from tilecli.files import Destination, Output, create_outputs, in_turn, open_array, validate_outputs
from tilecli.host import element_type

X = np.float32([[0, 1, -2], [0.5, 1.5, 448]])


def outputs_for(arrays):
    return [Output(Destination.parse(name), element_type(x.dtype), x.shape) for name, x in arrays]


def save_together(arrays):
    with create_outputs(outputs_for(arrays.items())) as views:
        for view, array in zip(views, arrays.values(), strict=True):
            view.memory.write(view, memoryview(array.tobytes()))


def everything():
    return {str(path): path.is_file() and (path.read_bytes(), path.stat().st_ino) for path in Path().rglob("*")}


@pytest.fixture(params=["hard links", "no hard links"])
def disk(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_files_and_members_appear_together(disk):
    members = {"odd": np.int8([1, 2, 3]), "none": X[:0], "wide": X.astype("f8"), "x": X}
    arrays = {f"{path}:{name}": x for name, x in members.items() for path in ("a.npz", "new/b.safetensors")}
    for _ in range(2):
        save_together(arrays | {"c.npy": -X})
        assert sorted(everything()) == ["a.npz", "c.npy", "new", "new/b.safetensors"]
    assert_same(np.load("c.npy"), -X)
    with zipfile.ZipFile("a.npz") as archive:
        assert archive.testzip() is None
    for name, x in members.items():
        assert_same(np.load("a.npz")[name], x)
        assert_same(load(f"a.npz:{name}"), x)
        assert_same(safetensors.numpy.load_file("new/b.safetensors")[name], x)
    assert "would lose what it holds: `none`, `wide`" in refusal(save_together, {"a.npz:x": X, "a.npz:odd": X})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("new.npy", "new.npy"),
        ("new.npy", "./sub/../new.npy"),
        ("new.npy", "dangling.npy"),
        ("old.npy", "hard.npy"),
        ("new.npy", "dangling.npz:a"),
        ("a.npz", "a.npz:result"),
        ("/dev/null", "pipe"),
    ],
)
def test_two_results_for_one_place_are_refused(first, second):
    np.save("old.npy", X)
    os.link("old.npy", "hard.npy")
    os.mkfifo("pipe")
    for name in ("dangling.npy", "dangling.npz"):
        os.symlink("new.npy", name)
    assert "two " in refusal(validate_outputs, outputs_for([(first, X), (second, X)]))


@pytest.mark.parametrize("failure", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()], ids=["error", "signal"])
@pytest.mark.parametrize("failing", ["first.npy", "second.npy", "last.npy"])
def test_a_failed_rename_undoes_the_others(disk, monkeypatch, failure, failing):
    for name in ("first.npy", "second.npy", "last.npy"):
        np.save(name, X)
    before, replace, failures = everything(), os.replace, [failure]

    def fail_once(source, path):
        if path.endswith(failing) and failures:
            raise failures.pop()
        replace(source, path)

    monkeypatch.setattr(os, "replace", fail_once)
    with pytest.raises(DiskError if isinstance(failure, OSError) else KeyboardInterrupt):
        save_together(dict.fromkeys(["first.npy", "a/b/new.npy", "a/c.npz", "second.npy", "last.npy"], -X))
    assert everything() == before


def test_a_failed_undo_says_where_the_old_content_is(monkeypatch):
    np.save("a.npy", X)
    np.save("b.npy", X)
    replace, calls = os.replace, []

    def fail_after_one(source, path):
        calls.append(path)
        if len(calls) > 1:
            raise OSError(errno.EIO, "I/O error")
        replace(source, path)

    monkeypatch.setattr(os, "replace", fail_after_one)
    message = refusal(save_together, {"a.npy": -X, "b.npy": -X}, kind=DiskError)
    (backup,) = Path().glob(".tilecli-*")
    assert backup.name in message
    assert backup.read_bytes() == npy_bytes(X)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
def test_a_stream_that_fails_undoes_the_files():
    np.save("old.npy", X)
    before = everything()
    assert "No space" in refusal(save_together, {"/dev/full": X, "old.npy": -X, "new.npy": X}, kind=DiskError)
    assert everything() == before


def test_a_file_cannot_be_the_folder_of_another():
    refusal(save_together, {"a": X, "a/b.npy": X}, kind=DiskError)
    assert not os.listdir()


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_of_the_writers_of_a_new_archive_s_members_just_one_succeeds(suffix):
    def write(path, name, barrier):
        with suppress(InputError), Destination.parse(f"{path}:{name}").create(element_type(X.dtype), ()):
            barrier.wait()
        return [member.place for member in read_checkpoint(path).members.values()]

    with ThreadPoolExecutor(4) as pool:
        for round_ in range(30):
            path, barrier = f"{round_}.{suffix}", threading.Barrier(4)
            seen = list(pool.map(write, [path] * 4, "abcd", [barrier] * 4))
            assert seen == [seen[0]] * 4
    assert len(os.listdir()) == 30


def increment(*spellings):
    """Adds one to each file in one commit, as a job does."""

    def open_request():
        return SimpleNamespace(arrays=[open_array(spelling) for spelling in spellings])

    destinations = [Destination.parse(spelling) for spelling in spellings]
    with in_turn(open_request, lambda request: destinations) as request:
        outputs = [Output(each, x.dtype, x.shape) for each, x in zip(destinations, request.arrays, strict=True)]
        with create_outputs(outputs, request.arrays) as results:
            for x, result in zip(request.arrays, results, strict=True):
                result.memory.write(result, memoryview((read(x) + 1).tobytes()))


def test_updates_of_several_files_in_any_order_all_succeed():
    save("a.npy", np.zeros(2))
    save("b.npz:w", np.zeros(2))
    os.symlink("a.npy", "link.npy")
    jobs = [("a.npy", "b.npz:w"), ("b.npz:w", "link.npy"), ("./a.npy",), ("b.npz:w",)] * 10
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: increment(*job), jobs))
    assert (load("a.npy")[0], load("b.npz:w")[0]) == (30, 30)
    assert sorted(os.listdir()) == ["a.npy", "b.npz", "link.npy"]


HOLDER = """
import os, sys
from types import SimpleNamespace
from tilecli.files import Destination, in_turn, open_array
with in_turn(lambda: SimpleNamespace(arrays=[open_array("x.npy")], destination=Destination("x.npy"))):
    if os.fork() == 0:
        print(flush=True)
    sys.stdin.read()
"""


def test_a_writer_waits_for_an_update_but_not_for_a_killed_one_or_its_child():
    np.save("x.npy", X)
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        writer = threading.Thread(target=save, args=("x.npy", -X), daemon=True)
        writer.start()
        time.sleep(0.1)
        assert_same(load("x.npy"), X)
        holder.kill()
        writer.join(30)
        assert_same(load("x.npy"), -X)
    assert os.listdir() == ["x.npy"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the lock is a flock itself")
def test_a_script_s_own_flock_on_the_file_stops_nothing():
    np.save("x.npy", X)
    with open("x.npy", "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        increment("x.npy")
    assert_same(load("x.npy"), X + 1)


def test_a_disk_without_locks_is_still_written(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    np.save("x.npy", X)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    increment("x.npy")
    assert_same(load("x.npy"), X + 1)
