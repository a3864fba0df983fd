"""The exit code tells what happened to the job, whatever happens to its table, its messages and its reports."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tilecli import files
from tilecli.cli import terminal
from tilecli.errors import DiskError

X = np.ones(2)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def with_broken(streams, how, *words):
    np.save("x.npy", X)
    if how == "pipe":
        reading, broken = os.pipe()
        os.close(reading)
    elif os.path.exists("/dev/full"):
        broken = os.open("/dev/full", os.O_WRONLY)
    else:
        pytest.skip("this system has no /dev/full")
    redirected = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | dict.fromkeys(streams.split(), broken)
    done = subprocess.run([sys.executable, "-m", "tilecli", *words], text=True, **redirected)
    os.close(broken)
    return done


@pytest.mark.parametrize("how", ["pipe", "full"])
@pytest.mark.parametrize(("streams", "options"), [("stdout", []), ("stdout stderr", ["--json"])])
def test_a_job_whose_result_is_in_place_has_succeeded(how, streams, options):
    done = with_broken(streams, how, "mul", "x.npy", "2", "--in-place", *options)
    assert done.returncode == 0 and np.load("x.npy")[0] == 2
    assert ("warning: cannot write to standard output" in (done.stderr or "")) == ((how, streams) == ("full", "stdout"))


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("compare x.npy 1", 0),
        ("compare x.npy 2", 1),
        ("compare x.npy 2 --json", 1),
        ("add x.npy 1 --check", 0),
        ("add gone.npy 1", 2),
        ("add --wrong", 2),
        ("add --help", 0),
    ],
)
def test_a_closed_pipe_changes_no_verdict(line, code):
    assert with_broken("stdout stderr", "pipe", *line.split()).returncode == code


@pytest.mark.parametrize("line", ["info x.npy --json", "--help"])
def test_output_that_was_the_whole_answer_fails_on_a_full_disk(line):
    done = with_broken("stdout", "full", *line.split())
    assert (done.returncode, done.stderr) == (3, "error: cannot write to standard output: No space left on device\n")


def test_an_interruption_after_the_result_is_in_place_is_too_late(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "draw", interrupt)
    cli.run("mul", X, 2, "--in-place")
    assert cli.run("mul", X, 2, code=130).err == "interrupted\n"


def test_each_report_is_written(cli):
    cli.run("add", X, 1, "--report", "r.xml", "--report=r.json", "--report", "r.xml")
    assert "<testcase" in Path("r.xml").read_text() and json.loads(Path("r.json").read_text())["status"] == "ok"
    os.symlink("r.json", "link.md")
    assert "same file" in cli.refuses("add", X, 1, "--report", "r.json", "--report", "link.md")


def test_no_report_replaces_an_operand_when_another_is_refused_first(cli):
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("data")
    Path("jobs.yaml").write_text("jobs: [{op: add, inputs: ['a.csv@uint8:4', 'b.csv@uint8:4']}]")
    cli.run("run", "jobs.yaml", "--report", "b.csv", "--report", "a.csv", code=2)
    assert Path("a.csv").read_text() == Path("b.csv").read_text() == "data"


def test_a_report_that_fails_late_stops_no_other_and_fails_no_finished_update(cli, monkeypatch):
    def write_file(path, data, write=files.write_file):
        if path == "r.xml":
            raise DiskError("cannot write it: No space left on device", place=path)
        write(path, data)

    monkeypatch.setattr(files, "write_file", write_file)
    reports = "--report", "r.xml", "--report", "r.json"
    assert cli.run("mul", X, 2, "--in-place", *reports).err.startswith("warning: r.xml: ")
    assert np.load("in1.npy")[0] == 2 and Path("r.json").exists()
    assert cli.run("compare", X, 1, *reports, code=3).err.startswith("error: r.xml: ")
