"""Runs that update one file at once all succeed, and none is lost, whichever door each came in by."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilecli

REPEATS = 25
UPDATES = {
    "x.npy": {"in_place": True},
    "./x.npy": {"output": "x.npy"},
    "x.npz:w": {"output": "x.npz:w"},
    "x.safetensors:w": {"output": "x.safetensors:w"},
}
DOORS = [
    "assert not main(['add', 'x.npy', '1', '--in-place', '-q', '--backend', 'cpu'])",
    "assert not main(['add', 'x.npy', '1', '-o', 'x.npy', '-q', '--backend', 'cpu'])",
    "assert not main(['run', 'batch/b.yaml', '-q', '--backend', 'cpu'])",
    "tilecli.add('x.npy', 1, in_place=True, backend='cpu')",
]


@pytest.mark.parametrize("spelling", UPDATES)
def test_threads(spelling):
    tilecli.save(spelling, np.zeros(4))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: tilecli.add(spelling, 1, backend="cpu", **UPDATES[spelling]), range(REPEATS)))
    assert tilecli.load(spelling).tolist() == [REPEATS] * 4
    assert len(os.listdir()) == 1


def test_processes_at_every_door():
    np.save("x.npy", np.zeros(4))
    os.mkdir("batch")
    Path("batch/b.yaml").write_text("jobs: [{op: add, inputs: [../x.npy, 1], in_place: true}]")
    start = "import sys, tilecli; from tilecli.cli.main import main\n"
    scripts = [
        f"{start}{door}\nprint(flush=True); sys.stdin.read()\nfor _ in range({REPEATS}): {door}" for door in DOORS
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runs = [subprocess.Popen([sys.executable, "-c", script], **pipes) for script in scripts]
    for run in runs:  # each has made its imports, so the loops overlap
        run.stdout.readline()
        run.stdout.close()
    for run in runs:
        run.stdin.close()
    assert [run.wait(60) for run in runs] == [0] * len(DOORS)
    assert np.load("x.npy").tolist() == [len(DOORS) * (REPEATS + 1)] * 4
    assert sorted(os.listdir()) == ["batch", "x.npy"]
