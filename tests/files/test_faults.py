"""Faults that strike the real command. The destination is always the old file or the whole new one."""

import ctypes
import io
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from files.disk import assert_same, npy_bytes
from tilecli.errors import DeviceMemoryError, as_tile_error

# More than the command reads of a pipe before it starts to write.
X = np.arange(3 << 20, dtype="f4")
OLD = npy_bytes(np.ones(3))
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


def start(*words, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))  # a shell's `&` ignores it
    environment = {name: value for name, value in os.environ.items() if name != "TILECLI_DEBUG"}
    command = [sys.executable, "-m", "tilecli", *words, "--backend", "cpu"]
    return subprocess.Popen(command, env=environment | {"TILECLI_THREADS": "3"}, **pipes | options)


def finish(process, code, given=None):
    out, err = process.communicate(given, timeout=60)
    assert b"Traceback" not in err and b"Exception" not in err
    assert process.returncode == code, err
    return out if code == 0 else err.decode()


def stalled_in_mid_write(*words):
    """A command that has had most of its standard input, and the rest of that."""
    process, content = start(*words), npy_bytes(X)
    process.stdin.write(content[:-1000])
    process.stdin.flush()
    return process, content[-1000:]


@pytest.fixture
def old():
    """A destination that must come through unharmed, with no file left beside it."""
    Path("out.npy").write_bytes(OLD)
    yield "out.npy"
    assert Path("out.npy").read_bytes() == OLD
    assert set(os.listdir()) <= {"out.npy", "x.npy"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_an_interruption_in_mid_write(old, number):
    process, _ = stalled_in_mid_write("mul", "-", "2", "-o", old)
    process.send_signal(number)
    process.wait(60)  # with its input still open, so that threads are waiting on it
    finish(process, 130)


def test_a_signal_that_is_sent_again_and_again(old):
    process, _ = stalled_in_mid_write("mul", "-", "2", "-o", old)
    while process.poll() is None:
        process.terminate()
        time.sleep(0.0005)
    finish(process, 130)


@pytest.mark.parametrize("words", [["../x.npy", "2"], ["1", "2", "-o", "z.npy"], ["1", "2", "--report", "z.json"]])
def test_a_current_folder_that_was_removed(words):
    np.save("x.npy", np.ones(3))
    os.mkdir("gone")
    process = start("mul", *words, cwd="gone", preexec_fn=lambda: os.rmdir("../gone"))
    assert "the current folder has been removed" in finish(process, 2)


def test_a_header_too_large_for_the_memory_allowed():
    header = b'{"a":[' + b"{}," * 4_000_000 + b"{}]}"
    Path("x.st").write_bytes(len(header).to_bytes(8, "little") + header)
    process = start("mul", "x.st", "2", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (120 << 20,) * 2))
    complaint = finish(process, 2)
    assert "x.st: its header of" in complaint and "hint: raise the limit on memory" in complaint


@pytest.mark.parametrize(
    "words", ["<function f> returned NULL without setting an exception", "error return without exception set"]
)
def test_a_memory_error_that_the_interpreter_dropped(words, monkeypatch):
    monkeypatch.delenv("TILECLI_DEBUG")
    assert isinstance(as_tile_error(SystemError(words)), DeviceMemoryError)
    assert "unexpected SystemError" in str(as_tile_error(SystemError("bad argument to internal function")))


@pytest.mark.skipif(sys.platform != "linux", reason="it signals one thread by its number")
def test_a_signal_that_reaches_a_worker_while_the_main_thread_waits(old):
    process, _ = stalled_in_mid_write("mul", "-", "2", "-o", old)
    time.sleep(0.2)
    os.kill(max(map(int, os.listdir(f"/proc/{process.pid}/task"))), signal.SIGTERM)
    process.wait(60)
    finish(process, 130)


def test_a_kill_in_mid_write(old):
    process, _ = stalled_in_mid_write("mul", "-", "2", "-o", old)
    process.kill()
    finish(process, -signal.SIGKILL)
    for temporary in Path().glob(".tilecli-*.tmp"):
        temporary.unlink()


def test_an_input_pipe_that_closes_early(old):
    process, _ = stalled_in_mid_write("mul", "-", "2", "-o", old)
    assert "standard input: it is cut short" in finish(process, 2)


@pytest.mark.parametrize("size", [1000, None], ids=["shrinks", "changes"])
def test_an_input_that_changes_during_the_run(old, size):
    np.save("x.npy", X)
    process, rest = stalled_in_mid_write("add", "-", "x.npy", "-o", old)
    with open("x.npy", "r+b") as file:
        file.truncate(size) if size else file.write(npy_bytes(-X))
    assert "x.npy: the file changed" in finish(process, 3, rest)


def test_two_runs_with_one_output():
    runs = {factor: stalled_in_mid_write("mul", "-", str(factor), "-o", "new/out.npy") for factor in (2, 3)}
    for factor, (process, rest) in runs.items():
        finish(process, 0, rest)
        assert_same(np.load("new/out.npy"), factor * X)
    assert os.listdir("new") == ["out.npy"]


@pytest.mark.parametrize("operand", ["x.npy", "-"])
def test_no_room_for_the_result_or_for_a_copy_of_a_pipe(old, operand):
    np.save("x.npy", X)
    process = start(
        "mul", operand, "2", "-o", old, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)
    )
    assert "File too large" in finish(process, 3, npy_bytes(X))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
def test_a_full_device(cli):
    assert "No space left" in cli.run("mul", np.ones(3), 2, "-o", "/dev/full", code=3).err
    cli.run("mul", "in1.npy", 2, "-o", os.devnull)
    assert Path("/dev/full").is_char_device() and Path(os.devnull).is_char_device()


@pytest.mark.parametrize("words", [["-o", "-"], []], ids=["result", "preview"])
def test_a_closed_pipe(words):
    np.save("x.npy", X)
    reading, writing = os.pipe()
    os.close(reading)
    process = start("mul", "x.npy", "2", *words, stdout=writing)
    os.close(writing)
    assert "standard output" in finish(process, 3)


@pytest.mark.parametrize("locked", [".", "out.npy"])
def test_a_read_only_folder_or_file(old, locked):
    def obey_permissions():
        if os.geteuid() == 0:
            ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)

    os.chmod(locked, 0o555)
    assert "read-only" in finish(start("mul", old, "2", "--in-place", preexec_fn=obey_permissions), 3)
    os.chmod(locked, 0o755)


def test_a_pipeline_carries_only_the_array():
    out = finish(start("add", "-", "-", "-o", "-"), 0, npy_bytes(X))
    assert out == npy_bytes(X + X)


SQUARE = X[: 1500 * 1500].reshape(1500, 1500)


def without_scratch_space():
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 << 20,) * 2)


@pytest.mark.parametrize(
    ("expression", "want", "flows"),
    [
        ("x + row", lambda: SQUARE + np.arange(1500, dtype="f4")[:, None], True),
        ("x - row_max(x)", lambda: SQUARE - SQUARE.max(1, keepdims=True), True),
        ("x - col_max(x)", lambda: SQUARE - SQUARE.max(0), False),
        ("x - transpose(x)", lambda: SQUARE - SQUARE.T, False),
        ("transpose(x)", lambda: SQUARE.T, False),
    ],
)
def test_a_pipeline_needs_scratch_space_only_to_go_back(expression, want, flows):
    process = start("eval", expression, "x=-", "-o", "-", preexec_fn=without_scratch_space if flows else None)
    assert finish(process, 0, npy_bytes(SQUARE)) == npy_bytes(np.ascontiguousarray(want()))


def test_a_pipe_that_is_broadcast_or_checked_is_kept():
    np.save("two.npy", np.float32([[1], [2]]))
    assert finish(start("mul", "-", "two.npy", "-o", "-"), 0, npy_bytes(X[None])) == npy_bytes(np.stack([X, 2 * X]))
    assert finish(start("mul", "-", "2", "--check", "-o", "-"), 0, npy_bytes(X)) == npy_bytes(2 * X)


@pytest.mark.parametrize("fault", ["cut short", "more data", "too large"])
def test_a_pipeline_that_fails_late_sends_no_whole_result(fault):
    x = np.arange(1 << 20)
    x[-1] = (1 << 60) + 1 if fault == "too large" else 0
    content = npy_bytes(x)
    process = start("mul", "-", "2", "-o", "-")
    out, err = process.communicate({"cut short": content[:-1], "more data": content + b"!"}.get(fault, content), 60)
    assert (process.returncode, fault in err.decode()) == (2, True)
    with pytest.raises(ValueError, match="EOF"):
        np.load(io.BytesIO(out))


@pytest.mark.parametrize(("stop", "code"), [(subprocess.Popen.terminate, 130), (lambda run: run.stdout.close(), 3)])
def test_a_reader_that_stalls_in_mid_result(stop, code):
    np.save("x.npy", X)
    process = start("mul", "x.npy", "2", "-o", "-")
    process.stdout.read(2 << 20)
    stop(process)
    process.wait(60)
    process.stdout.close()
    finish(process, code)


def test_redirected_files_serve_as_pipes():
    np.save("x.npy", X)
    with open("x.npy", "rb") as source, open("y.npy", "wb") as sink:
        finish(start("mul", "-", "2", "-o", "/dev/stdout", stdin=source, stdout=sink), 0)
    assert_same(np.load(io.BytesIO(Path("y.npy").read_bytes())), 2 * X)


@pytest.mark.parametrize("spelling", ["x.npy", "./new/../x.npy", "link.npy"])
def test_an_output_that_is_an_input(cli, rng, spelling):
    x = rng.random((300, 300))
    np.save("x.npy", x)
    os.symlink("x.npy", "link.npy")
    os.link("x.npy", "backup.npy")
    cli.run("transpose", "x.npy", "-o", spelling, "--memory", "64K")
    assert_same(np.load("x.npy"), x.T)
    assert_same(np.load("backup.npy"), x)


@pytest.mark.parametrize("words", [["mul", "x.npz", 2], ["info", "x.npz"], ["compare", "x.npz", "x.npz"]], ids=str)
def test_a_damaged_member_is_noticed_by_commands_that_write_nothing(cli, rng, words):
    np.savez("x.npz", rng.random((600, 600)).T)
    content = bytearray(Path("x.npz").read_bytes())
    content[5000] ^= 1
    Path("x.npz").write_bytes(content)
    assert "checksum" in cli.run(*words, "--memory", "256K", code=2).err


def test_a_signal_that_arrives_in_a_finalizer_still_ends_the_job():
    script = """
import signal, time, weakref
from tilecli.cli import main, running

def run(job):
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
    time.sleep(30)

running.run = run
main.console()
"""
    process = subprocess.Popen([sys.executable, "-c", script, "add", "1", "2"], stderr=subprocess.PIPE)
    assert finish(process, 130) == "interrupted\n"
