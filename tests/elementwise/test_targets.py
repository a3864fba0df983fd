"""Code for processors that are not here: CUDA kernels compile, and baseline CPU code gives the same bytes."""

import numpy as np
import pytest

import tilecli
from support import NARROW, any_bits, assert_same, normal
from tilecli.backend import registry
from tilecli.backend.gpu import GpuDevice
from tilecli.backend.protocol import Device
from tilecli_cpu.device import CpuDevice
from tilecli_cpu.jit import Jit
from tilecli_kernels.gpu import dialects
from tilecli_kernels.gpu.frame import Target


def use(monkeypatch, device):
    monkeypatch.setattr(registry, "choose", lambda *_: registry.Choice(device))


def sample_calls(rng):
    """One call for each skeleton, access pattern and replaced routine."""
    e4m3, e5m2, f16, bf16 = (any_bits(rng, (64, 96), name) for name in NARROW)
    wide = normal(rng, (64, 96), "c128")
    return [
        lambda: tilecli.fma(e4m3, e5m2, bf16, dtype="f16"),
        lambda: tilecli.min(f16, bf16, dtype="e4m3", saturate=True),
        lambda: tilecli.max(e5m2[:, :67].copy(), per_row=e5m2[:, 0].copy()),
        lambda: tilecli.axpby(wide.real, bf16, mask=np.arange(96), dtype="bf16"),
        lambda: tilecli.div(wide.astype(">c16"), np.arange(96), 1j),
        lambda: tilecli.tril(f16.T),
        lambda: tilecli.fma(wide.real, wide.imag, f16),
        lambda: tilecli.evaluate("e = tanh(x - row_max(x)); e / row_sum(e)", x=f16.reshape(-1)[:6003].reshape(3, -1)),
        lambda: tilecli.evaluate("x - row_max(x)", x=bf16[:, :7].copy()),
        lambda: tilecli.evaluate("x - row_max(x)", x=np.tile(wide.real, 400)[:2]),
        lambda: tilecli.reduce("absmax", e4m3, by="col"),
        lambda: tilecli.reduce("prod", wide),
        lambda: tilecli.reduce("argmax", e4m3, axis=0),
        lambda: tilecli.reduce("argmin", bf16, axis=1),
        lambda: tilecli.reduce("std", np.tile(e5m2, (20, 1)), axis=0),
        lambda: tilecli.reduce("norm", wide),
        lambda: tilecli.reduce("argmax", np.tile(bf16, (5, 1))[:, 1:], axis=0),
        lambda: tilecli.evaluate("x / block_absmax(x, 64, 64)", x=np.tile(bf16, (2, 2)), dtype="e4m3"),
        lambda: tilecli.evaluate("concat(reshape(x.T, 64, 96)[::-1], x)", x=wide),
        lambda: tilecli.evaluate("e2m1(sin(x)) + e8m0(x) % e4m3fnuz(erf(x))", x=bf16, dtype="uint64", saturate=True),
        lambda: tilecli.evaluate("cos(x - row_max(x))", x=bf16),
        lambda: tilecli.cast(wide.real.view("u8"), dtype="int16", saturate=True),
    ]


class Recorder(GpuDevice):
    """Collects the sources that a GPU would be given."""

    def __init__(self, capability):
        self.info = registry.devices("cpu")[0]
        self.target, self.sources = Target(dialects.with_ptx(dialects.CUDA, capability)), []

    def build(self, source, *_):
        self.sources.append(source)

    def launcher(self, source, *_):
        self.build(source)
        return lambda *_: None


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_cuda_kernels_compile(monkeypatch, rng, nvrtc, capability):
    device = Recorder(capability)
    use(monkeypatch, device)
    for call in sample_calls(rng):
        call()
    assert {source.name for source in device.sources} == {"flat_map", "tiled_map", "rows"}
    for source in device.sources:
        assert nvrtc(source.text, str(capability)).startswith(b"\x7fELF")


@pytest.mark.usefixtures("nvrtc")
def test_the_cuda_device_imports():
    from tilecli_cuda.device import CudaDevice

    assert issubclass(CudaDevice, Device)
    assert not CudaDevice.__abstractmethods__


def test_a_cpu_without_f16c_or_fma_gives_the_same_bytes(monkeypatch, rng):
    every_f16, floats = np.arange(1 << 16, dtype="u2").view("f2"), any_bits(rng, 100_000, "f32")
    ties = ((every_f16[:-1].astype("f8") + every_f16[1:]) / 2).astype("f4")
    calls = [
        *sample_calls(rng),
        lambda: tilecli.cast(every_f16, dtype="f32"),
        lambda: tilecli.cast(
            np.concatenate([floats, ties, np.nextafter(ties, 0), np.float32([65520, 65519.99])]), dtype="f16"
        ),
    ]
    wanted = [call() for call in calls]
    use(monkeypatch, CpuDevice(registry.devices("cpu")[0], Jit(baseline=True)))
    for call, want in zip(calls, wanted, strict=True):
        assert_same(call(), want)


def test_a_new_shape_or_scalar_compiles_nothing(monkeypatch):
    device = Recorder(90)
    use(monkeypatch, device)
    for count, alpha, beta in [(100, 2, 2), (4099, -0.5, 1), (70_000, 1, 3)]:
        tilecli.axpby(np.ones(count), np.ones(count), alpha=alpha, beta=beta)
    assert len(device.sources) == 3
    assert len(set(device.sources)) == 1
