"""What the tests share: the types, random arrays, a bit-exact comparison and a driver for the command."""

import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console

import tilecli
from tilecli.cli.main import main
from tilecli.host import numpy_dtype
from tilecli.reports.timing_display import TimingTable
from tilecli_kernels import dtypes

ROOT = Path(__file__).resolve().parent.parent
TYPES = {dtype.name: numpy_dtype(dtype) for dtype in dtypes.FLOATS}
REALS = [dtype.name for dtype in dtypes.REALS]
NARROW = REALS[:4]


def normal(rng, shape, name):
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if name[0] == "c" else values).astype(TYPES[name])


def any_bits(rng, shape, name):
    """Every bit pattern is as likely, so NaNs, infinities and subnormals occur."""
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * TYPES[name].itemsize), TYPES[name]).reshape(shape).copy()


def _bits(array):
    flat = np.ascontiguousarray(array).reshape(-1)
    parts = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
    return parts, parts.view(f"u{parts.itemsize}")


def assert_same(got, want):
    """The same type, shape and bits, with each NaN of `want` as the positive quiet one."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    (got_parts, got_bits), (want_parts, want_bits) = _bits(got), _bits(want)
    if want.dtype.kind not in "biu":
        quiet = np.array(np.nan, np.float32).astype(want_parts.dtype).view(want_bits.dtype)
        want_bits = np.where(np.isnan(want_parts), quiet, want_bits)
    wrong = np.flatnonzero(got_bits != want_bits)
    at = wrong[0] if wrong.size else 0
    assert not wrong.size, f"{wrong.size} differ; at {at}, {got_parts[at]!r} ({got_bits[at]:#x}) for {want_parts[at]!r}"


def table_lines(outcome, columns):
    """Returns the timing table as a terminal of that width shows it."""
    console = Console(file=io.StringIO(), width=columns, color_system=None)
    console.print(TimingTable(outcome), crop=False)
    return console.file.getvalue().splitlines()


class Printed(NamedTuple):
    out: str
    err: str


class Cli:
    """Arrays among the words are saved first, as in1.npy, in2.npy and so on."""

    def __init__(self, capsys):
        self._capsys, self._saved = capsys, 0

    def file(self, array):
        self._saved += 1
        tilecli.save(f"in{self._saved}.npy", array)
        return f"in{self._saved}.npy"

    def run(self, *words, code=0):
        self._capsys.readouterr()
        exited = main([self.file(word) if isinstance(word, np.ndarray) else str(word) for word in words])
        printed = Printed(*self._capsys.readouterr())
        assert exited == code, printed.err
        return printed

    def json(self, *words, code=0):
        return json.loads(self.run(*words, "--json", code=code).out)

    def result(self, *words):
        self.run(*words, "-o", "out.npy", "-q")
        return tilecli.load("out.npy")

    def refuses(self, *words, code=2):
        """The error message, once it is seen that nothing was written."""
        message = self.run(*words, "-o", "refused.npy", code=code).err
        assert not Path("refused.npy").exists()
        return message
