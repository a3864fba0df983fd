"""Operands that exceed `--memory` or the device go by batch and by panel."""

import weakref

import numpy as np
import pytest

import tilecli
from matrix_support import (
    assert_close,
    check_gemm,
    check_poisoned_row,
    check_rank_update,
    check_symm,
    check_trmm,
    check_trsm,
    skip_on_pocl,
    triangular,
    wide,
)
from support import normal
from tilecli import host
from tilecli.errors import DeviceMemoryError, InputError
from tilecli.matrix import panels
from tilecli.matrix.problems import Factor, Product
from tilecli.runtime.executor import Executor


def test_panels(rng, backend):
    skip_on_pocl(backend)
    name, call = "c64", {"backend": backend, "memory": "400K"}
    for side, uplo, trans, diag in [
        ("left", "lower", "n", "non-unit"),
        ("right", "lower", "c", "unit"),
        ("left", "upper", "n", "unit"),
    ]:
        check_trmm(rng, name, 170, 100, side, uplo, trans, diag, batch=(2,), **call)
        check_trsm(rng, name, 170, 100, side, uplo, trans, diag, **call)
        check_symm(rng, name, 170, 100, True, side, uplo, **call)
    check_trsm(rng, name, 40, 1000, **call)
    for paired, uplo, beta in [(False, None, 1.5), (True, "upper", 1.5), (True, "lower", None), (False, "lower", 0)]:
        check_rank_update(rng, name, 170, 100, True, paired, uplo, "n", beta, **call)
    check_gemm(rng, name, 100, 170, 300, "c", **call)
    check_poisoned_row(rng, name, 170, 100, "lower", **call)


@pytest.fixture
def ledger(needs, monkeypatch):
    """The bytes of the CPU's buffers that are alive, their peak, and a limit past which allocation fails."""
    device, state = needs("cpu"), {"alive": 0, "peak": 0, "limit": 1 << 60}
    allocate = device.allocate

    class Counted:
        def __init__(self, owner, nbytes):
            self.owner = owner
            weakref.finalize(self, lambda: state.update(alive=state["alive"] - nbytes))

    def counted(nbytes):
        if state["alive"] + nbytes > state["limit"]:
            raise DeviceMemoryError("no room")
        buffer = allocate(nbytes)
        buffer.owner = Counted(buffer.owner, nbytes)
        state["alive"] += nbytes
        state["peak"] = max(state["peak"], state["alive"])
        return buffer

    monkeypatch.setattr(device, "allocate", counted)
    monkeypatch.setattr(device, "staging", counted)
    return state


@pytest.mark.parametrize("shape", [(400, 400), (9, 100, 100), (1500, 12, 12)])
@pytest.mark.parametrize("routine", ["trmm", "trsm", "symm", "syr2k"])
def test_files_stay_within_the_memory_limit(cli, rng, ledger, routine, shape):
    a = triangular(rng, shape, "f16")[1].astype("f2")
    words = [
        routine,
        cli.file(a),
        cli.file(normal(rng, shape, "f16")),
        "--uplo",
        "lower",
        "--dtype",
        "f32",
        "--backend",
        "cpu",
    ]
    whole = cli.result(*words)
    ledger["peak"] = 0
    cli.run(*words, "--memory", "1M", "-o", "limited.npy")
    assert 0 < ledger["peak"] <= 1 << 20
    np.testing.assert_allclose(tilecli.load("limited.npy"), whole, atol=1e-4)


def test_long_work_on_the_cpu_reports_its_progress(rng, needs, monkeypatch):
    monkeypatch.setattr(panels, "_WORK_FOR_A_CORE", 4 * 64**3 // needs("cpu").workers)
    check_trsm(rng, "f32", 150, 100, backend="cpu")
    shares = []
    a, out = host.from_numpy(np.ones((2, 128, 128), "f4")), np.empty((2, 128, 128), "f4")
    product = Product(Factor(a), Factor(a), host.from_numpy(out), a.dtype)
    panels.multiply(Executor(needs("cpu"), progress=shares.append), product)
    assert (out == 128).all()
    assert shares == sorted(shares) and len(set(shares)) > 8 and shares[-1] == 1


def test_a_device_with_less_room_than_it_said_gets_smaller_pieces(cli, rng, ledger):
    a, b = normal(rng, (500, 500), "f16"), normal(rng, (500, 500), "f16")
    words = ["gemm", cli.file(a), cli.file(b), "--backend", "cpu"]
    ledger["limit"] = 1 << 20
    cli.run(*words, "-o", "out.npy")
    ledger["limit"] = 1 << 60
    assert_close(tilecli.load("out.npy"), wide(a) @ wide(b), abs(wide(a)) @ abs(wide(b)), 500, "f16")
    ledger["limit"] = 100
    assert "no room" in cli.refuses(*words, code=3)


@pytest.mark.parametrize("shape", [(300, 300), (2000, 12, 12)])
def test_a_zero_pivot_keeps_its_index_in_the_whole(cli, rng, shape):
    a = triangular(rng, shape, "f32")[0]
    a[(-1,) * len(shape)] = 0
    message = cli.refuses("trsm", a, np.ones(shape, "f4"), "--uplo", "lower", "--memory", "200K")
    assert f"A[{', '.join(str(extent - 1) for extent in shape)}]" in message
    with pytest.raises(InputError, match="singular"):
        tilecli.trsm(a, np.ones(shape, "f4"), uplo="lower", memory="200K")


def test_structure_is_checked_in_files_that_do_not_fit(cli, rng):
    q = normal(rng, (301, 301), "f32")
    a, ones = (q * normal(rng, 301, "f32")) @ q.T, np.ones(301, "f4")
    assert_close(cli.result("symm", a, ones, "--memory", "200K"), wide(a) @ ones, abs(wide(a)) @ ones, 301, "f32")
    a[300, 7] += 1
    assert "not symmetric" in cli.refuses("symm", a, ones, "--memory", "200K")
    assert "not triangular" in cli.refuses("trmm", a, ones, "--memory", "200K")


@pytest.mark.parametrize(("name", "columns", "memory"), [("f32", 37, "1G"), ("bf16", 1, "1G"), ("c64", 5, "8M")])
def test_a_tall_product_streams_by_rows(cli, rng, needs, monkeypatch, name, columns, memory):
    monkeypatch.setattr(panels, "_fetched", None)
    monkeypatch.setattr(needs("cpu"), "chunk_bytes", 3 << 20)
    a, b, c = (normal(rng, shape, name) for shape in [(45_001, 37), (37, columns), (1, columns)])
    a[-1, 0] = np.nan
    for words in ([], [c, "--alpha", 2, "--beta", -3]):
        got = cli.result("gemm", a, b, *words, "--backend", "cpu", "--memory", memory, "--check")
        assert np.isnan(got[-1]).all() and np.isfinite(got[:-1]).all()


@pytest.mark.parametrize("name", ["f16", "f32", "c64"])
def test_long_factors_stream_along_their_sums(cli, rng, needs, monkeypatch, name):
    monkeypatch.setattr(needs("cpu"), "chunk_bytes", 1 << 16)
    a, b, c = normal(rng, (7, 600_011), name), normal(rng, (600_011, 3), name), normal(rng, (7, 3), name)
    for file, array in zip("abc", (a, b, c), strict=True):
        np.save(f"{file}.npy", array)
    a, b, options = wide(a), wide(b), ["--backend", "cpu", "--alpha", "0.0625"]
    cli.run("gemm", "a.npy", "b.npy", "c.npy", "--beta", "2", "-o", "gemm.npy", *options)
    assert_close(np.load("gemm.npy"), a @ b / 16 + 2 * wide(c), abs(a) @ abs(b) / 16 + 2 * abs(wide(c)), 600_011, name)
    gram, size = a @ a.conj().T / 16, abs(a) @ abs(a.T) / 16
    cli.run("herk", "a.npy", "-o", "whole.npy", *options)
    assert_close(np.load("whole.npy"), gram, size, 600_011, name)
    cli.run("herk", "a.npy", "--uplo", "upper", "-o", "upper.npy", *options)
    assert_close(np.load("upper.npy"), np.triu(gram), size, 600_011, name)
