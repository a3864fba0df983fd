"""GPUs and toolkits that this machine lacks are played by changing the driver's and the compiler's answers."""

from types import SimpleNamespace

import numpy as np
import pytest

import tilecli
from tilecli.errors import DeviceError

KERNEL = 'extern "C" __global__ void nothing() {}'


@pytest.mark.parametrize(
    ("name", "ratio", "fast"),
    [
        ("NVIDIA H100 80GB HBM3", 2, True),
        ("NVIDIA H200", 2, True),
        ("NVIDIA H20-3e", 2, False),
        ("NVIDIA H800", 2, False),
        ("NVIDIA L4", 64, False),
    ],
)
def test_f64_is_not_taken_to_be_fast_for_the_capability_alone(nvrtc, monkeypatch, name, ratio, fast):
    from tilecli_cuda import capabilities

    monkeypatch.setattr(capabilities, "runtime", SimpleNamespace(deviceGetAttribute=lambda *_: ratio))
    assert capabilities.has_fast_f64(0, name) == fast


def test_a_gpu_that_nvrtc_does_not_know_gets_ptx_that_it_can_run(nvrtc, monkeypatch):
    from tilecli_cuda import compiler

    monkeypatch.setattr(compiler, "known_capabilities", lambda: [75, 80, 90])
    assert b".target sm_80" in nvrtc(KERNEL, "86")
    assert b".target sm_90" in nvrtc(KERNEL, "130")


def test_a_gpu_older_than_nvrtc_s_oldest_is_listed_with_the_cause(nvrtc, monkeypatch):
    import tilecli_cuda
    from tilecli_cuda import compiler

    gpus = [{"name": b"V100", "major": 7, "minor": 0}, {"name": b"T4", "major": 7, "minor": 5}]
    runtime = SimpleNamespace(getDeviceCount=lambda: 2, getDeviceProperties=lambda n: gpus[n] | {"totalGlobalMem": 1})
    monkeypatch.setattr(tilecli_cuda, "_cupy", lambda: SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    monkeypatch.setattr(compiler, "known_capabilities", lambda: [75, 80, 90])
    old, usable = tilecli_cuda.devices()
    assert "7.0" in old.problem and "older CUDA" in old.problem
    assert usable.problem is None


@pytest.mark.parametrize("major", [98, 99])
def test_a_library_is_of_cupy_s_own_major_version(nvrtc, monkeypatch, tmp_path, major):
    from tilecli_cuda import libraries

    files = {98: tmp_path / "nvidia/cublas/lib/libcublas.so.98", 99: tmp_path / "nvidia/cu99/lib/libcublas.so.99"}
    for file in files.values():
        file.parent.mkdir(parents=True)
        file.touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "toolkit_major", lambda: major)
    with pytest.raises(DeviceError, match=f"libcublas.so.{major}"):  # an empty file is no library
        libraries.toolkit.__wrapped__("cublas")
    monkeypatch.setattr(libraries, "ctypes", SimpleNamespace(CDLL=str))
    assert libraries.toolkit.__wrapped__("cublas") == str(files[major])


def test_long_rows_do_without_clusters_that_do_not_fit(needs, monkeypatch, rng):
    device, x = needs("cuda"), rng.standard_normal((3, 100_003), "f4")
    import cupy

    from tilecli_cuda import capabilities

    monkeypatch.setattr(device, "target", device.target)
    monkeypatch.setattr(capabilities, "resident_clusters", lambda *_: 0)
    got = tilecli.evaluate("3 * (x - row_max(x))", x=cupy.asarray(x)).get()
    assert (got == 3 * (x - np.max(x, 1, keepdims=True))).all()
    assert not device.target.dialect.clusters
