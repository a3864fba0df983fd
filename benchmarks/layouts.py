"""Files in every order and container beside a plain .npy, and time and memory at ten times the size."""

import filecmp
import math
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import tilecli
from measure import heading, process, report, run_sections
from tilecli.files import open_array
from tilecli.host import numpy_dtype
from tilecli_kernels.dtypes import BY_NAME

GIB = 1 << 30
# At most 1.5 times a plain file's time.
TARGET = round(1 / 1.5, 2)
SQUARE = (16384, 16384)
SHAPES = [SQUARE, (12001, 22367), (349525, 768), (768, 349525), (4096, 65536), (645,) * 3, (89478485, 3), (3, 89478485)]
WIDTHS = {"e5m2": (32768, 32768), "f16": (23170, 23170), "f64": (11585, 11585), "c128": (8192, 8192)}
NARROW_SHAPES = [(8192, 131072), (1024,) * 3, (18918, 18918, 3), (357913941, 3), (3, 357913941)]
HEADER = 128


def describe(path, shape, name="f32", fortran=False, order="<"):
    """Writes a file's header, so that the same data serves for every layout."""
    dtype = BY_NAME[name]
    descr = dtype.numpy_name if dtype.size == 1 else np.dtype(dtype.numpy_name).newbyteorder(order).str
    with open(path, "r+b") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": fortran, "shape": shape})
        assert file.tell() == HEADER


def write_array(path, shape, name="f32", fortran=False, order="<", every=1):
    """Repeats a random block of a prime length, so that it needs little memory and no two neighbouring rows agree.

    Only one block in `every` is written, and the others are holes.
    """
    block = tilecli.cast(np.random.default_rng(0).standard_normal(4_194_301), dtype=name)
    block = (block.byteswap() if order == ">" else block).view("u1")
    nbytes = math.prod(shape) * BY_NAME[name].size
    with open(path, "wb") as file:
        file.truncate(HEADER + nbytes)
        for start in range(0, nbytes, every * block.size):
            file.seek(HEADER + start)
            file.write(block[: nbytes - start])
    describe(path, shape, name, fortran, order)


def mapped(path):
    """`np.load` does not map fp8 as itself."""
    view = open_array(str(path))
    dtype = numpy_dtype(view.dtype).newbyteorder(">") if view.swapped else numpy_dtype(view.dtype)
    data = np.memmap(path, "u1", "r", view.memory.start)
    return np.ndarray(view.shape, dtype, data, strides=[stride * dtype.itemsize for stride in view.strides])


def timed(folder, *words, output="out.npy", repeats=5):
    Path(folder, output).unlink(missing_ok=True)
    os.sync()
    command = ["tilecli", *words, "-o", output, "--backend", "cpu", "-q"]
    return process(command, folder, repeats, before=lambda: Path(folder, output).unlink(missing_ok=True))


def check(folder, function, *names):
    """Holds a random sample of the result to NumPy's."""
    got, *operands = (mapped(Path(folder, name)) for name in ("out.npy", *names))
    at = tuple(np.random.default_rng(0).integers(0, extent, 10_000) for extent in got.shape)
    assert np.array_equal(got[at], function(at, *operands))


def doubled(at, x):
    return x[at] + x[at]


def row(case, measured, plain, target=TARGET):
    report(case, measured[0], "plain .npy", plain[0], target, f"{measured[1]:.0f} MiB")


def _fortran(cases):
    for name, shape in cases:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            write_array(f"{folder}/x.npy", shape, name)
            plain = timed(folder, "mul", "x.npy", 2)
            describe(f"{folder}/x.npy", shape, name, fortran=True)
            row(f"{name} {'x'.join(map(str, shape))}", timed(folder, "mul", "x.npy", 2), plain)
            check(folder, doubled, "x.npy")


def shapes():
    heading("File to file, whole process: `mul x 2` on 1 GiB in Fortran order, beside C order")
    _fortran(("f32", shape) for shape in SHAPES)


def widths():
    heading("The same in other widths")
    _fortran([*WIDTHS.items(), *(("e5m2", shape) for shape in NARROW_SHAPES)])


def orders():
    heading("File to file, whole process: other layouts of 1 GiB of f32, beside little-endian files in C order")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write_array(f"{folder}/x.npy", SQUARE)
        write_array(f"{folder}/y.npy", SQUARE, order=">")
        plain = timed(folder, "mul", "x.npy", 2)
        row("big-endian", timed(folder, "mul", "y.npy", 2), plain)
        check(folder, doubled, "y.npy")
        write_array(f"{folder}/y.npy", SQUARE)
        both_plain = timed(folder, "add", "x.npy", "y.npy")
        describe(f"{folder}/y.npy", SQUARE, fortran=True)
        row("`add` of both orders", timed(folder, "add", "x.npy", "y.npy"), both_plain)
        check(folder, lambda at, x, y: x[at] + y[at], "x.npy", "y.npy")
        for shape in (SQUARE, (5478274, 7, 7)):
            write_array(f"{folder}/x.npy", shape)
            row(f"`transpose` of {'x'.join(map(str, shape))}", timed(folder, "transpose", "x.npy"), plain)
            check(folder, lambda at, x: x.swapaxes(-1, -2)[at], "x.npy")


def containers():
    heading("File to file, whole process: `mul x 2` on 1 GiB of f32 in each container")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write_array(f"{folder}/x.npy", SQUARE)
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
        pipeline = "cat x.npy | tilecli mul - 2 --backend cpu -q -o - | "
        subprocess.run(pipeline + "cmp - plain.npy", shell=True, check=True, cwd=folder)
        piped = process(["sh", "-c", pipeline + "cat > /dev/null"], folder)
        row("from a pipe to a pipe", piped, plain, None)
        report("the same", piped[0], "`cat`", process(["sh", "-c", "cat x.npy | cat | cat > /dev/null"], folder)[0])


def scaling():
    """The larger size is 10 GiB, or less on a small machine: a result that Linux must write back times the disk.

    For that reason too, the input is mostly holes, which are cached like data once they have been read.
    """
    small = min(GIB, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 80)
    heading(f"File to file: `mul x 2` on {10 * small / GIB:.1f} GiB of f32 and on a tenth of it, less the start-up")
    measured = {False: [], True: []}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        # 10 GiB is timed once in each order, after one run that caches it.
        for nbytes, counts in ((1024, (3, 3)), (small, (3, 3)), (10 * small, (1, 0) if small == GIB else (5, 5))):
            shape = (math.isqrt(nbytes // 4),) * 2
            write_array(f"{folder}/x.npy", shape, every=16)
            for (fortran, samples), repeats in zip(measured.items(), counts, strict=True):
                describe(f"{folder}/x.npy", shape, fortran=fortran)
                samples.append(timed(folder, "mul", "x.npy", 2, repeats=repeats))
                check(folder, doubled, "x.npy")
    for fortran, ((start_up, _), (tenth, low), (whole, high)) in measured.items():
        case, note = "Fortran order" if fortran else "C order", f"{low:.0f} MiB, then {high:.0f} MiB"
        report(case, whole - start_up, "ten times a tenth", 10 * (tenth - start_up), 0.8, note)


if __name__ == "__main__":
    run_sections(__doc__, shapes=shapes, widths=widths, orders=orders, containers=containers, scaling=scaling)
