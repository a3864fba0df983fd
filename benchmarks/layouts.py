"""Files in every order and container beside a plain .npy, and time and memory at ten times the size."""

import filecmp
import math
import os
import tempfile
from pathlib import Path

import numpy as np

import tilecli
from measure import heading, process, report, run_sections

GIB = 1 << 30
# At most 1.5 times a plain file's time.
TARGET = round(1 / 1.5, 2)
SHAPES = [(16384, 16384), (12001, 22367), (349525, 768), (768, 349525), (645, 645, 645), (89478485, 3)]


def write_array(path, shape, descr="<f4", fortran=False):
    """Repeats a random block of a prime length, so that it needs little memory and no two neighbouring rows agree."""
    block = np.random.default_rng(0).standard_normal(4_194_301).astype(descr)
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": fortran, "shape": shape})
        for start in range(0, math.prod(shape), block.size):
            file.write(block[: math.prod(shape) - start])


def timed(folder, *words, output="out.npy", repeats=5):
    os.sync()
    command = ["tilecli", *words, "-o", output, "--backend", "cpu", "-q"]
    return process(command, folder, repeats, before=lambda: Path(folder, output).unlink(missing_ok=True))


def check(folder, function, *names):
    """Holds a random sample of the result to NumPy's."""
    got, *operands = (np.load(f"{folder}/{name}", mmap_mode="r") for name in ("out.npy", *names))
    at = tuple(np.random.default_rng(0).integers(0, extent, 10_000) for extent in got.shape)
    assert np.array_equal(got[at], function(at, *operands))


def doubled(at, x):
    return 2 * x[at]


def row(case, measured, plain, target=TARGET):
    report(case, measured[0], "plain .npy", plain[0], target, f"{measured[1]:.0f} MiB")


def orders():
    heading("File to file, whole process: `mul x 2` on 1 GiB, beside a little-endian file in C order")
    for descr, shape in [*(("<f4", shape) for shape in SHAPES), ("<f2", (23170, 23170)), ("<f8", (11585, 11585))]:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            case = f"{np.dtype(descr)} {'x'.join(map(str, shape))}"
            write_array(f"{folder}/x.npy", shape, descr)
            plain = timed(folder, "mul", "x.npy", 2)
            write_array(f"{folder}/y.npy", shape, descr, fortran=True)
            row(f"{case}, Fortran order", timed(folder, "mul", "y.npy", 2), plain)
            check(folder, doubled, "y.npy")
            if shape != SHAPES[0]:
                continue
            row(f"{case}, `transpose`", timed(folder, "transpose", "x.npy"), plain)
            check(folder, lambda at, x: x.T[at], "x.npy")
            mixed = timed(folder, "add", "x.npy", "y.npy")
            check(folder, lambda at, x, y: x[at] + y[at], "x.npy", "y.npy")
            write_array(f"{folder}/y.npy", shape, descr)
            row(f"{case}, `add` of both orders", mixed, timed(folder, "add", "x.npy", "y.npy"))
            write_array(f"{folder}/y.npy", shape, ">f4")
            row(f"{case}, big-endian", timed(folder, "mul", "y.npy", 2), plain)
            check(folder, doubled, "y.npy")


def containers():
    heading("File to file, whole process: `mul x 2` on 1 GiB of f32 in each container")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write_array(f"{folder}/x.npy", SHAPES[0])
        plain = timed(folder, "mul", "x.npy", 2, output="plain.npy")
        x = np.load(f"{folder}/x.npy", mmap_mode="r")
        writers = {
            "x.npz": lambda path: np.savez(path, x),
            "x.safetensors": lambda path: tilecli.save(str(path), x),
            "x.bin@f32:16384x16384": x.tofile,
        }
        for operand, write in writers.items():
            path = Path(folder, operand.partition("@")[0])
            write(path)
            row(f"from {path.suffix}", timed(folder, "mul", operand, 2), plain)
            assert filecmp.cmp(f"{folder}/out.npy", f"{folder}/plain.npy", shallow=False)
            path.unlink()
        for suffix in (".npz", ".safetensors"):
            row(f"to {suffix}", timed(folder, "mul", "x.npy", 2, output=f"out{suffix}"), plain)
            Path(folder, f"out{suffix}").unlink()
        pipeline = ["sh", "-c", "cat x.npy | tilecli mul - 2 --backend cpu -q -o - | cat > /dev/null"]
        row("from a pipe to a pipe", process(pipeline, folder), plain, None)


def scaling():
    """It needs 20 GiB of disk, and as much page cache if it is not to measure the disk."""
    heading("File to file, whole process: `mul x 2` on 10 GiB of f32, beside ten times the time of 1 GiB")
    for fortran in (False, True):
        measured = []
        for nbytes in (GIB, 10 * GIB):
            with tempfile.TemporaryDirectory(dir=".") as folder:
                write_array(f"{folder}/x.npy", (math.isqrt(nbytes // 4),) * 2, fortran=fortran)
                measured.append(timed(folder, "mul", "x.npy", 2, repeats=3))
                check(folder, doubled, "x.npy")
        (small, small_peak), (large, large_peak) = measured
        note = f"{small_peak:.0f} MiB, then {large_peak:.0f} MiB"
        report("Fortran order" if fortran else "C order", large, "10 x 1 GiB", 10 * small, 0.95, note)


if __name__ == "__main__":
    run_sections(__doc__, orders=orders, containers=containers, scaling=scaling)
