"""The timing table and the progress bar."""

import time

import numpy as np
import pytest

from support import table_lines
from tilecli.cli.progress import ProgressBar
from tilecli.reports.records import Outcome, Record
from tilecli.reports.text import width
from tilecli.system.clock import STAGES

X = np.ones((2, 3), "f4")


def busy(name, backend="cuda", device="H100"):
    seconds = dict.fromkeys(STAGES, 0.0123) | {"total": 0.0987}
    return Record("trsm", name, "ok", backend, device, flops=5.5e11, seconds=seconds, overlapped=list(STAGES[1:7]))


def test_the_table_says_what_a_check_found(cli):
    assert "matches the reference bit for bit" in cli.run("add", X, 1, "--check").out
    assert "no error exceeds 1% of its allowance" in cli.run("gemm", X, X.T, "--check").out
    doubtful = Outcome([Record("add", details={"check": {"exact": False, "unjudged": 2}})] * 2, seconds=1.0)
    assert table_lines(doubtful, 80)[-1].endswith("; 4 elements could not be judged")


@pytest.mark.parametrize("columns", [40, 80, 120])
@pytest.mark.parametrize("other", ["cuda", "opencl"])
def test_the_table_fits_where_its_figures_can_and_cuts_nothing(other, columns):
    names = ["x", "名前" * 4, "forward[shards/model-00001-of-00032.npy,bf16]"]
    lines = table_lines(Outcome([*map(busy, names), busy("y", other)], seconds=1.0), columns)
    assert max(map(width, lines)) <= max(columns, 80)
    assert all(any(line.startswith(name) for line in lines) for name in names)
    assert sum(line.count("12.3") == len(STAGES) and line.endswith(" 44,715 GFLOP/s") for line in lines) == 4
    assert len({width(line) for line in lines if line.endswith(("GFLOP/s", "rate"))}) == 1


def test_a_long_table_repeats_its_headings_and_ends_with_the_count():
    records = [busy(f"j{n}", device=f"GPU {n % 2}") for n in range(199)] + [Record("add", status="skipped")]
    lines = table_lines(Outcome(records, seconds=2.0), 160)
    assert [line.split()[0] for line in lines if line[1:2].isdigit() and line[0] == "j"] == [
        f"j{n}" for n in range(199)
    ]
    assert any(line.startswith("job") for line in lines[-50:]) and "cuda(b): GPU 1" in lines
    assert lines[-1] == "200 jobs in 2.00 s: 199 ok, 1 skipped"


def test_the_table_says_how_many_elements_overflowed():
    none, some = Record("add", details={"overflows": 0}), Record("mul", "[b]", details={"overflows": 1234})
    assert "overflow" not in "".join(table_lines(Outcome([none]), 80))
    assert table_lines(Outcome([some]), 80)[-1].startswith("1,234 elements overflowed;")
    assert table_lines(Outcome([none, some, some]), 80)[-1].startswith("2,468 elements overflowed in [b], [b];")


def test_routes_are_one_note_weighted_by_each_jobs_arithmetic():
    routes = [{"route": "plain", "share": 0.25, "redone": 0.0}, {"route": "split f16", "share": 0.75, "redone": 0.02}]
    first = Record("gemm", flops=1e9, details={"routes": routes})
    assert table_lines(Outcome([first]), 80)[-1] == "arithmetic: split f16 75% (2% of its tiles redone), plain 25%"
    second = Record("gemm", flops=4e9, details={"routes": [{"route": "plain", "share": 1.0, "redone": 0.0}]})
    assert table_lines(Outcome([first, second]), 80)[-1].startswith("arithmetic: plain 85%, split f16 15% (2% ")


def test_the_progress_bar_shows_only_for_long_work(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    ProgressBar("quick").close()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("tilecli.cli.progress._PATIENCE_SECONDS", 0)
    bar, shown, deadline = ProgressBar("[/]\x07"), "", time.monotonic() + 20
    bar.update(0.25)
    while "25%" not in shown and time.monotonic() < deadline:
        time.sleep(0.02)
        shown += capsys.readouterr().err
    bar.close()
    assert "25%" in shown and "[/]\\x07" in shown
