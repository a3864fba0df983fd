import hashlib
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from scipy import stats

import tilecli
from support import TYPES
from tilecli.host import from_numpy
from tilecli.operations.generate import Generator
from tilecli.reference.generated import expected, threefry
from tilecli.runtime.executor import Executor
from tilecli.views import View
from tilecli_kernels import dtypes, ir, randomness


def wide(array):
    return array.astype("c16" if array.dtype.kind == "c" else "f8")


def test_the_generator_is_threefry():
    """These are Random123's known answers; --check holds the kernels to this implementation."""
    for key, counter, words in [
        (0, 0, [0x9D1C5EC6, 0x8BD50731]),
        (2**64 - 1, 2**64 - 1, [0xFD36D048, 0x2D17272C]),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, [0xBA3E4725, 0xF27D669E]),
    ]:
        assert np.concatenate(threefry(key, np.array([counter], "u8"))).tolist() == words


def test_threads_that_upload_nothing_can_compute(backend):
    """In a new process, where a launch is each thread's first use of the device."""
    script = f"import tilecli as t; x, y = (t.gen((4096, 4096), backend=b) for b in ({backend!r}, 'cpu'))"
    subprocess.run([sys.executable, "-c", f"{script}; assert (x == y).all()"], check=True)


def test_a_seed_gives_the_same_bytes_everywhere(cli, backend):
    for memory in ("64K", "1G"):
        result = cli.result("gen", "3x131x257", "--seed", 7, "--backend", backend, "--memory", memory, "--check")
        assert result.dtype == "f4" and hashlib.sha256(result).hexdigest()[:16] == "14e2e5c5b37d4172"
    assert (tilecli.gen((3, 131, 257), seed=8) != result).all()


def test_elements_past_two_to_the_32_are_new(needs):
    first, values = 2**32 - 20, np.empty(40, "f4")
    offsets, element = View(None, dtypes.I64, (40,), (1,), first), randomness.dense_element(dtypes.F32, "uniform")
    Executor(needs("cpu")).map(element, [offsets], [from_numpy(values)], [(ir.I64, 0)])
    (want,) = expected(Generator("uniform", None, 0), dtypes.F32, (2**33,), (slice(first, first + 40),))
    assert (values == want.low).all() and (values[20:] != tilecli.gen(20, dist="uniform")).all()


@pytest.mark.parametrize(("dist", "law"), [("normal", stats.norm), ("uniform", stats.uniform)])
def test_distributions(dist, law):
    z = tilecli.gen(200_000, dist=dist, dtype="c128")
    assert min(stats.kstest(part, law.cdf).pvalue for part in (z.real, z.imag)) > 0.01
    assert abs(np.corrcoef([z.real[1:], z.real[:-1], z.imag[1:]]) - np.eye(3)).max() < 0.01


def test_uniform_stays_below_one_when_rounded():
    assert wide(tilecli.gen(1000, dist="uniform", dtype="e5m2")).max() == 0.875


@pytest.mark.parametrize(("name", "step"), [("e4m3", 2**-5), ("f32", 2**-5), ("f64", 2**-30)])
def test_grid(name, step):
    x = wide(tilecli.gen(20_000, dist="grid", dtype=name))
    assert (x % step == 0).all() and (x % (2 * step) != 0).any() and 7.99 < abs(x).max() <= 8


@pytest.mark.parametrize("name", ["e4m3", "f16", "f64"])
def test_edge(name):
    x, limits = wide(tilecli.gen(20_000, dist="edge", dtype=name)), ml_dtypes.finfo(TYPES[name])
    landmarks = [0, limits.smallest_subnormal, limits.smallest_normal, limits.max, *[np.inf] * (name != "e4m3")]
    assert np.isnan(x).any() and np.signbit(x[x == 0]).any() and np.isfinite(x).mean() > 0.9
    assert all(sign * float(value) in x for value in landmarks for sign in (1, -1))


@pytest.mark.parametrize(("dist", "name"), [("normal", "e4m3"), ("uniform", "c64"), ("grid", "f32"), ("edge", "bf16")])
def test_structures_are_well_conditioned(dist, name):
    lower, upper, spd = (
        wide(tilecli.gen((2, 150, 150), dist=dist, dtype=name, structure=structure, check=True))
        for structure in ("lower", "upper", "spd")
    )
    assert not np.triu(lower, 1).any() and not np.tril(upper, -1).any() and np.tril(lower, -1).any()
    assert (spd == spd.conj().mT).all() and np.linalg.eigvalsh(spd).min() > 2
    assert np.linalg.cond([lower, upper, spd]).max() < 4
    assert dist != "grid" or (lower * 32 % 1 == 0).all()


def test_a_large_grid_matrix_thins_out_and_stays_dominant():
    below = np.tril(tilecli.gen((2000, 2000), dist="grid", structure="lower"), -1)
    assert 0 < np.linalg.norm(below, axis=1).max() < 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["5", "--structure", "lower"], "needs a matrix"),
        (["5x6", "--structure", "spd"], "needs a square matrix"),
        (["5", "--seed", "-1"], "from 0 to"),
        (["9999999999x9999999999"], "larger than any file"),
    ],
)
def test_refusals(cli, words, said):
    assert said in cli.refuses("gen", *words)


def test_empty_and_single(cli):
    assert cli.result("gen", "0x3", "--structure", "upper", "--check").shape == (0, 3)
    assert tilecli.gen((), check=True) == tilecli.gen(5)[0]
