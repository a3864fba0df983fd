import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

import tilecli
from tilecli.reference import arrays, products
from tilecli.system.blas_threads import serial_blas
from tilecli_cpu import libraries


def counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def spy(monkeypatch, owner, name):
    seen, function = set(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: seen.update(counts()) or function(*given, **named))
    return seen


def test_overlapping_blocks_restore_the_setting_once_all_have_ended():
    with threadpool_limits(2, "blas"):
        first, second = serial_blas(), serial_blas()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert counts() == {1}
        second.__exit__(None, None, None)
        assert counts() == {2}


def test_a_check_in_several_blocks_has_a_serial_blas(monkeypatch):
    seen, a = spy(monkeypatch, products.BlockSum, "add_product"), np.ones((70, 70), "f4")
    monkeypatch.setattr(arrays, "_ELEMENTS_IN_A_BLOCK", 1024)
    with threadpool_limits(2, "blas"):
        tilecli.gemm(a, a, check=True, backend="cpu")
    assert seen == {1}


def test_a_streamed_batch_has_a_serial_blas(cli, monkeypatch):
    seen = spy(monkeypatch, libraries, "call")
    np.save("a.npy", np.ones((8, 170, 170), "f4"))
    with threadpool_limits(2, "blas"):
        cli.run("gemm", "a.npy", "a.npy", "-o", "c.npy", "--backend", "cpu", "--memory", "64M")
    assert seen == {1} and (np.load("c.npy") == 170).all()
