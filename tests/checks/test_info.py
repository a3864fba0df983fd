import resource
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from rich.console import Console

import tilecli
from support import TYPES
from tilecli.tools.info.display import inventory


def described(cli, *words):
    return cli.json("info", *words)["details"]["arrays"]


@pytest.mark.parametrize("name", ["e4m3", "bf16", "f32", "f64"])
def test_counts_and_range(cli, name):
    x = tilecli.gen((301, 211), dist="edge", dtype=name)
    (found,) = described(cli, x, "--memory", "128K")
    wide = x.astype("f8")
    finite, tiny = wide[np.isfinite(wide)], float(ml_dtypes.finfo(TYPES[name]).smallest_normal)
    assert found == {
        "name": "in1.npy",
        "dtype": name,
        "shape": [301, 211],
        "elements": x.size,
        "bytes": x.nbytes,
        "order": "C",
        "byte_order": "little",
        "min": finite.min(),
        "max": finite.max(),
        "nan": np.isnan(wide).sum(),
        "zero": (wide == 0).sum(),
        "subnormal": ((abs(wide) > 0) & (abs(wide) < tiny)).sum(),
        "positive_infinity": (wide == np.inf).sum(),
        "negative_infinity": (wide == -np.inf).sum(),
    }


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (
            np.array([[1, 2], [0, -4]], ">f4", order="F"),
            {"order": "Fortran", "byte_order": "big", "min": -4, "zero": 1},
        ),
        (np.complex64([0, 3j, complex(np.nan, np.inf), -2 + 1e-40j]), {"min": -2, "max": 3, "nan": 1, "subnormal": 1}),
        (np.uint64([0, 2**64 - 1, 5]), {"min": 0, "max": 2**64 - 1, "zero": 1}),
        (np.int64([-(2**53) - 1, 7]), {"min": -(2**53) - 1, "max": 7}),
        (np.uint64([2**63 + 1, 2**63 + 3]), {"min": 2**63 + 1, "max": 2**63 + 3}),
        (np.array([2**62 + 1, 2**62 - 1], ">i8"), {"min": 2**62 - 1, "max": 2**62 + 1}),
        (np.array([True, False, False]), {"dtype": "bool", "max": 1, "zero": 2}),
        (np.float32([np.nan, np.inf]), {"min": None, "max": None}),
        (np.ones((0, 3), "f4"), {"min": None, "elements": 0}),
        (np.array(2.5, "f4"), {"shape": [], "min": 2.5}),
    ],
)
def test_other_arrays(cli, array, expected):
    np.save("x.npy", array)
    assert described(cli, "x.npy")[0].items() >= expected.items()


def test_it_lists_the_members_of_an_archive(cli):
    np.savez("[b]both.npz", a=np.float32([1, 2]), b=np.zeros((2, 3), "f4"))
    lines = [" ".join(line.split()) for line in cli.run("info", "[b]both.npz").out.splitlines()]
    assert lines[-1] == "f32 2 8 32 B"
    assert lines[2:4] == ["[b]both.npz:a 2 f32 C 8 B 1 2 0 0 0 0 0", "[b]both.npz:b 2x3 f32 C 24 B 0 0 0 0 0 0 6"]


def test_a_member_that_cannot_be_read_hides_no_others(cli):
    np.savez("a.npz", label="run", weights=np.ones(2), objects=np.array([None]))
    details = cli.json("info", "a.npz")["details"]
    assert [each["name"] for each in details["arrays"]] == ["a.npz:weights"]
    assert [each["name"] for each in details["unreadable"]] == ["a.npz:label", "a.npz:objects"]
    assert "a.npz:label: not read" in cli.run("info", "a.npz").out
    cli.run("info", "a.npz:label", code=2)
    Path("b.yaml").write_text("jobs: [{op: info, inputs: [a.npz]}]")
    cli.run("run", "b.yaml")


def test_a_damaged_member_is_an_error_and_hides_no_others(cli):
    np.savez("a.npz", first=np.full(2, 7.0), second=np.ones(2))
    Path("a.npz").write_bytes(Path("a.npz").read_bytes().replace(np.full(2, 7.0).tobytes(), bytes(16)))
    details = cli.json("info", "a.npz", code=2)["details"]
    assert [each["name"] for each in details["arrays"] + details["unreadable"]] == ["a.npz:second", "a.npz:first"]


def test_it_reads_more_members_than_it_may_have_descriptors(cli):
    np.savez_compressed("many.npz", **{f"l{i}": np.ones(4) for i in range(300)})
    subprocess.run(
        [sys.executable, "-m", "tilecli", "info", "many.npz", "-q"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
        check=True,
    )


@pytest.mark.parametrize("words", [[], ["2"], ["gone.npy"]])
def test_refusals(cli, words):
    assert "hint" in cli.run("info", *words, code=2).err


def test_a_narrow_terminal_folds_no_number(cli):
    console = Console(width=60, record=True)
    console.print(inventory(described(cli, np.float32([np.nan, 0, -1.5e30])), [], {}))
    assert console.export_text().splitlines() == [
        "in1.npy: 3 f32, C order, 12 B",
        "  from -1.5e+30 to 0",
        "  1 NaN, 0 +inf, 0 -inf, 0 subnormal, 1 zero",
    ]
