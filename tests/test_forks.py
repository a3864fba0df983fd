"""A forked child works on the CPU, whatever its parent was doing, and says so where a driver cannot."""

import subprocess
import sys

import pytest

PRELUDE = """
import multiprocessing, os, signal, sys, threading, time
import numpy as np
import tilecli

x = np.ones((200, 200))

def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(30)
    if child.exitcode is None:
        child.kill()
    assert child.exitcode == 0, child.exitcode

def on_the_cpu():
    assert (tilecli.sub(x, 3) == -2).all()
    assert (tilecli.trsm(2 * np.eye(200), x, check=True) == 0.5).all()
"""


def run(script):
    done = subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_a_fork_while_another_thread_imports_compiles_and_multiplies(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run("""
stop = threading.Event()

def busy():
    text = "x"
    while not stop.is_set():
        tilecli.evaluate(text := text + " + x", x=x)
        for _ in range(5):
            tilecli.trsm(np.eye(200), x), tilecli.gemm(x, x)

thread = threading.Thread(target=busy, daemon=True)
thread.start()
for pause in (0.02, 0.03, 0.01, 0.02):
    time.sleep(pause)
    in_child(on_the_cpu)
assert thread.is_alive()
stop.set()
thread.join()
""")


def test_a_child_refuses_its_parents_driver_and_uses_the_cpu(backend):
    if backend == "cpu":
        pytest.skip("it has no driver")
    run(f"""
from tilecli.backend import registry
from tilecli.errors import DeviceError

for _ in range(4):  # a repeated call is replayed, without a look at the registry
    tilecli.add(x, x, backend="{backend}")

def work():
    try:
        tilecli.add(x, x, backend="{backend}")
    except DeviceError as error:
        assert "fork" in error.message and "spawn" in error.hint
    else:
        raise AssertionError("the driver was used")
    assert registry.choose(flops=1e18).device.info.backend != "{backend}"
    on_the_cpu()

in_child(work)
if not (child := os.fork()):
    signal.alarm(30)
    sys.exit()  # unlike multiprocessing's children, this one runs the driver's destructors
assert os.waitpid(child, 0)[1] == 0
assert (tilecli.add(x, x, backend="{backend}") == 2).all()
""")
