import errno
import os
import stat
import struct
import threading
from pathlib import Path

import numpy as np
import pytest

from files.disk import assert_same, load, npy_bytes, read, refusal, save
from tilecli.errors import DiskError
from tilecli.files import Destination, atomic, open_array, same_file, write_file
from tilecli.host import numpy_dtype
from tilecli_kernels import dtypes

X = np.float32([[0, 1, -2], [0.5, 1.5, 448]])


@pytest.fixture(params=["nameless", "named"])
def drafts(request, monkeypatch):
    """Not every file system has files without a name."""
    if request.param == "named":
        monkeypatch.setattr(atomic, "_open_nameless", lambda folder, mode: None)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=repr)
def test_numpy_opens_every_result(dtype):
    for values in (abs(X / 4), X[:0], np.array(1)):
        x = values.astype(numpy_dtype(dtype))
        save("result", x)
        got = np.load("result", mmap_mode="r" if x.size else None)
        assert got.dtype == ([(dtype.numpy_name, "V1")] if dtype.is_inexact and dtype.size == 1 else x.dtype.str)
        assert_same(np.asarray(got).view(x.dtype), x)
        assert_same(load("result"), x)
        assert (os.path.getsize("result") - x.nbytes) % 64 == 0


def test_a_result_is_read_back_before_it_appears(drafts):
    with Destination.parse("b/x.npy", "a").create(dtypes.F32, X.shape) as view:
        for row in (1, 0):
            view.memory.write(view[row : row + 1, :], memoryview(X[row]))
        assert_same(read(view), X)
        assert not os.path.exists("a")
    assert os.listdir() == ["a"]
    assert_same(np.load("a/b/x.npy"), X)


@pytest.mark.parametrize("spelling", ["old.npy", "new/x.npy", "x.npz"])
def test_an_interruption_leaves_things_as_they_were(drafts, spelling):
    np.save("old.npy", X)
    with pytest.raises(KeyboardInterrupt), Destination.parse(spelling).create(dtypes.F32, (9,)):
        raise KeyboardInterrupt
    assert os.listdir() == ["old.npy"]
    assert_same(np.load("old.npy"), X)


@pytest.mark.parametrize("call", ["posix_fallocate", "pwrite", "fsync", "replace"])
def test_a_failure_at_any_step_loses_nothing(drafts, monkeypatch, call):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    np.save("x.npy", X)
    monkeypatch.setattr(os, call, fail, raising=False)
    assert "x.npy: cannot write it: No space" in refusal(save, "x.npy", -X, [open_array("x.npy")], kind=DiskError)
    assert os.listdir() == ["x.npy"]
    assert_same(np.load("x.npy"), X)


def test_a_result_larger_than_the_disk_is_refused_before_it_fills_it():
    creation = Destination.parse("x.npy").create(dtypes.F64, (1 << 50,))
    assert "the disk has space for" in refusal(creation.__enter__, kind=DiskError)


@pytest.mark.parametrize("change", ["write", "grow", "replace", "remove"])
def test_no_result_comes_of_an_input_that_changed(change):
    np.save("x.npy", X)
    os.utime("x.npy", (0, 0))
    view = open_array("x.npy")
    read(view)
    if change == "write":
        np.save("x.npy", -X)
    elif change == "grow":
        os.truncate("x.npy", 1000)
    elif change == "replace":
        save("x.npy", X)
    else:
        os.unlink("x.npy")
    assert "x.npy: the file changed" in refusal(save, "y.npy", X, [view], kind=DiskError)
    assert not os.path.exists("y.npy")


def test_of_two_runs_with_one_output_the_last_wins_whole(drafts):
    with Destination.parse("x.npy").create(dtypes.F32, X.shape) as view:
        view.memory.write(view[:1, :], memoryview(X[0]))
        save("x.npy", np.ones(100))
        assert_same(np.load("x.npy"), np.ones(100))
        view.memory.write(view[1:, :], memoryview(X[1]))
    assert os.listdir() == ["x.npy"]
    assert_same(np.load("x.npy"), X)


def test_links_are_followed_and_permissions_kept(drafts):
    os.mkdir("store")
    np.save("store/x.npy", X)
    os.chmod("store/x.npy", 0o640)
    os.symlink("store/x.npy", "link.npy")
    os.symlink("store/new.npy", "dangling.npy")
    if os.geteuid() == 0:
        os.chown("store/x.npy", 1234, 4321)
    before, view = os.stat("link.npy"), open_array("link.npy")
    save(Destination.replacing(view), -X, [view])
    save("dangling.npy", X)
    after = os.stat("link.npy")
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert os.path.islink("link.npy")
    assert_same(np.load("store/x.npy"), -X)
    assert_same(np.load("store/new.npy"), X)


def test_attributes_are_kept_and_a_folder_s_default_list_adds_no_readers(drafts):
    np.save("x.npy", X)
    owner, one_user, group, mask, others = 1, 2, 4, 16, 32
    entries = (struct.pack("<HHI", tag, 6, 1234) for tag in (owner, one_user, group, mask, others))
    try:
        os.setxattr("x.npy", "user.origin", b"lab")
        os.setxattr(".", "system.posix_acl_default", struct.pack("<I", 2) + b"".join(entries))
    except (OSError, AttributeError):
        pytest.skip("this file system has no extended attributes")
    save("x.npy", -X)
    assert os.getxattr("x.npy", "user.origin") == b"lab"
    assert "system.posix_acl_access" not in os.listxattr("x.npy")


def test_a_new_file_follows_the_umask(drafts):
    before = os.umask(0o027)
    try:
        save("x.npy", X)
    finally:
        os.umask(before)
    assert stat.S_IMODE(os.stat("x.npy").st_mode) == 0o640


def test_only_a_result_that_replaces_its_input_is_synced(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    np.save("x.npy", X)
    for _ in range(2):
        save("y.npy", X, [open_array("x.npy")])
    assert not synced
    save("./x.npy", X, [open_array("x.npy")])
    assert len(synced) == 1


def test_what_in_place_may_replace():
    np.save("int.npy", X.view("i4"))
    np.save("half.npy", X.astype("f2"))
    np.save("bytes.npy", np.zeros(3, "V1"))
    X.tofile("dump.bin")
    causes = {
        "half.npy[0]": "a part",
        "int.npy@f32": "int32",
        "half.npy@bf16": "another type",
        "dump.bin@f32:6": "raw dump",
    }
    for spelling, cause in causes.items():
        assert cause in refusal(Destination.replacing, open_array(spelling))
    assert Destination.replacing(open_array("bytes.npy@e4m3")).path == "bytes.npy"


def test_pipes_and_devices_are_written_to():
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_bytes()), daemon=True)
    reader.start()
    save("pipe", np.arange(300_000.0))
    reader.join()
    assert received == [npy_bytes(np.arange(300_000.0))]
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


def test_an_inherited_descriptor_is_written_through():
    with open("log", "ab", buffering=0) as log:
        log.write(b"before")
        save(f"/dev/fd/{log.fileno()}", X)
    assert Path("log").read_bytes() == b"before" + npy_bytes(X)
    assert [atomic.inherited_descriptor(name) for name in ("-", "/dev/stdout", "./-")] == [1, 1, None]


def test_an_operand_is_not_written_through_a_descriptor():
    np.save("x.npy", X)
    with open("x.npy", "r+b") as file:
        name = f"/dev/fd/{file.fileno()}"
        assert "operand's file" in refusal(save, name, -X, [open_array("x.npy")])
        assert "a stream" in refusal(Destination.replacing, open_array(name))
    assert_same(np.load("x.npy"), X)


def test_a_tilde_is_the_home_folder_unless_there_is_a_folder_of_that_name(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save("~/x.npz:a", X)
    assert_same(load("~/x.npz:a", "elsewhere"), X)
    os.mkdir("~")
    save("~/y.npy", X)
    assert (os.listdir("home"), os.listdir("~")) == (["x.npz"], ["y.npy"])


def test_a_terminal_gets_no_binary():
    ends = os.openpty()
    assert "terminal" in refusal(save, f"/dev/fd/{ends[1]}", X)
    for end in ends:
        os.close(end)


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [(".", "folder"), ("new/", "folder"), ("", "name of a file"), ("file/x.npy", "Not a dir"), ("n" * 300, "too long")],
)
def test_paths_that_cannot_be_written(spelling, cause):
    Path("file").touch()
    assert cause in refusal(Destination.parse(spelling).validate, dtypes.F32, (1,))


@pytest.mark.parametrize("name", ["n" * 255, "a b [1]@e4m3=\n.npy", "12:30.npy", "\udcff"], ids=range(4))
def test_a_result_has_exactly_the_name_given(name):
    save(name, X)
    assert os.listdir() == [name]


def test_reports_and_path_identity(drafts):
    write_file("out/r.json", b"{}")
    assert Path("out/r.json").read_bytes() == b"{}"
    os.symlink("out", "link")
    os.link("out/r.json", "hard.json")
    assert same_file("link/r.json", "hard.json")
    assert same_file("link/new.npy", "./out/../out/new.npy")
    assert not same_file("out/new.npy", "new.npy")
