"""Compiled kernels are kept between runs, and nothing in the cache's folder can change a result."""

import ctypes
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from tilecli.system import cache, elf, jit, llvm

JOB = """
import sys
from tilecli.cli.main import main
assert main(["axpby", "x.npy", "x.npy", "--alpha", "2", "--beta", "3", "-o", "z.npy", "-q"]) == 0
print(*sorted({"llvmlite.binding", "importlib.metadata", "numpy"} & set(sys.modules)))
"""
# It has a table of constants, a call within the module and a call of the C library.
TABLE = """
@table = private constant [3 x i64] [i64 -11, i64 -22, i64 -33]
declare i64 @labs(i64) nobuiltin
define i64 @entry(i64 %index) noinline {
  %at = getelementptr i64, ptr @table, i64 %index
  %value = load i64, ptr %at
  ret i64 %value
}
define i64 @size(i64 %index) {
  %value = call i64 @entry(i64 %index)
  %size = call i64 @labs(i64 %value)
  ret i64 %size
}
"""
on_x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="LLVM links here")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "tilecli"


def called(address, argument):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(argument)


@on_x86_linux
def test_a_repeated_job_loads_no_large_library(folder):
    np.save("x.npy", np.arange(99, dtype="f4"))
    for is_first in (True, False):
        loaded = subprocess.check_output([sys.executable, "-c", JOB], text=True).split()
        assert "llvmlite.binding" in loaded if is_first else not loaded
        assert (np.load("z.npy") == 5 * np.arange(99)).all()
        os.remove("z.npy")


@pytest.mark.parametrize("link", [pytest.param(elf.link, marks=on_x86_linux), llvm.link])
def test_both_linkers_resolve_constants_and_calls(link):
    address, _owner = link(llvm.compile_object(TABLE, "", ""), "size")
    assert [called(address, index) for index in range(3)] == [11, 22, 33]


def test_an_object_with_variables_is_left_to_llvm(folder):
    assert called(jit.address_of_function(TABLE.replace("private constant", "global"), "size"), 1) == 22


def test_another_processor_or_llvm_gets_its_own_code(folder, monkeypatch):
    here, counts = jit.host_processor(), []
    for processor, version in [(here, 1), (here, 1), (here._replace(features=""), 1), (here, 2)]:
        monkeypatch.setattr(jit, "_addresses", {})
        monkeypatch.setattr(jit, "host_processor", lambda processor=processor: processor)
        monkeypatch.setattr(jit, "_compiler_version", lambda version=version: version)
        assert called(jit.address_of_function(TABLE, "size"), 2) == 33
        counts.append(len(os.listdir(folder)))
    assert counts == [1, 1, 2, 3]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
        lambda path, other: path.write_bytes(path.read_bytes().replace(b"first", b"worst")),
        lambda path, other: path.write_bytes(other.read_bytes()),
        lambda path, other: path.chmod(0o666),
        lambda path, other: (path.unlink(), path.mkdir()),
        lambda path, other: (path.unlink(), os.mkfifo(path)),
    ],
)
def test_a_damaged_entry_is_built_again(folder, damage):
    cache.cached("key", lambda: b"first")
    (path,) = folder.iterdir()
    cache.cached("other", lambda: b"other")
    assert cache.cached("key", lambda: b"second") == b"first"
    damage(path, *set(folder.iterdir()) - {path})
    assert cache.cached("key", lambda: b"second") == b"second"
    assert len(os.listdir(folder)) == 2


def test_another_users_entry_is_not_trusted(folder, monkeypatch):
    cache.cached("key", lambda: b"theirs")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.cached("key", lambda: b"ours") == b"ours"


def test_a_cache_that_cannot_be_written_is_passed_over(folder):
    folder.parent.write_text("a file")
    assert cache.cached("key", lambda: b"built") == b"built"


def test_the_cache_stays_small_and_spares_other_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 1000)
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("mine" * 1000)
    for key in range(2000):
        cache.cached(key, lambda: b"code")
    assert len(os.listdir(folder)) < 1000 and (folder / "notes.txt").exists()


def test_code_outlives_the_interpreters_modules(folder):
    """A thread of the pool may still be in a kernel while Python exits."""
    script = f"""
import ctypes, gc
from tilecli.system import jit
size = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(jit.address_of_function({TABLE!r}, "size"))
vars(jit).clear(), gc.collect()
assert size(1) == 22
"""
    subprocess.run([sys.executable, "-c", script], check=True)
