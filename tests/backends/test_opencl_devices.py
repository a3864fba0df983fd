"""Drivers and devices that this machine lacks are played by its real one, with some answers changed."""

import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import tilecli
from matrix_support import check_gemm, check_trsm
from support import assert_same, normal
from tilecli.backend import registry
from tilecli.errors import DeviceMemoryError
from tilecli_kernels.gpu import dialects
from tilecli_opencl import compiler, discovery, probes
from tilecli_opencl import device as device_module

X = np.arange(12, dtype=np.float32).reshape(3, 4)
EXACT = cl.device_fp_config
PLENTY_OF_FLOPS = 1e18


def opencl_error(code):
    def fail(*_, **__):
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="planted", code=code, routine="clPlanted"))

    return fail


@pytest.fixture
def real(needs, request, monkeypatch):
    """The only device of the only platform. There is no CUDA beside it."""
    device = needs("opencl").queue.device
    request.getfixturevalue("rediscover")
    monkeypatch.setattr(cl, "get_platforms", lambda: [SimpleNamespace(name="Real", get_devices=lambda: [device])])
    registry.plugins().pop("cuda")
    return device


@pytest.fixture
def claim(real, monkeypatch):
    def claim(**answers):
        for name, answer in answers.items():
            monkeypatch.setattr(cl.Device, name, answer)

    return claim


def assert_refused_and_passed_over(cli, cause):
    message = cli.refuses("add", X, 1, "--backend", "opencl", code=3)
    assert cause in message and "hint:" in message
    choice = registry.choose("auto", flops=PLENTY_OF_FLOPS)
    assert choice.device.info.backend == "cpu"
    assert "passed over backend opencl" in choice.reason and cause in choice.reason
    (listed,) = (each for each in cli.json("backends") if each["name"] == "opencl")
    assert not listed["available"] and cause in str(listed)


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"extensions": "cl_khr_fp16"}, "no f64"),
        ({"single_fp_config": 0xFF & ~EXACT.DENORM}, "subnormals"),
        ({"single_fp_config": 0xFF & ~EXACT.CORRECTLY_ROUNDED_DIVIDE_SQRT}, "division"),
        ({"compiler_available": False}, "no compiler"),
        ({"endian_little": False}, "big-endian"),
    ],
)
def test_a_device_that_lacks_something_is_not_used(cli, claim, answers, cause):
    claim(type=cl.device_type.GPU, **answers)
    assert_refused_and_passed_over(cli, cause)


def test_a_driver_that_cannot_compile_is_not_used(cli, claim, monkeypatch):
    claim(type=cl.device_type.GPU)
    monkeypatch.setattr(compiler, "_OPTIONS", ["-Df32=no_such_type*[", "-w"])
    assert_refused_and_passed_over(cli, "cannot compile")


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("x[0] * x[1]", "0.0f", "subnormals"),
        ("x[2] * x[2] + x[3]", "fma(x[2], x[2], x[3])", "fuses"),
        ("fma(x[2], x[2], x[3])", "x[2] * x[2] + x[3]", "rounds twice"),
        ("x[4] / x[5]", "x[4] * (1.0f / x[5])", "division"),
    ],
)
def test_a_driver_that_computes_other_than_it_claims_is_not_used(cli, claim, monkeypatch, right, wrong, cause):
    claim(type=cl.device_type.GPU)
    program = compiler._program
    monkeypatch.setattr(compiler, "_program", lambda context, text: program(context, text.replace(right, wrong)))
    assert_refused_and_passed_over(cli, cause)


@pytest.mark.parametrize(
    ("platforms", "cause"),
    [
        (opencl_error(cl.status_code.PLATFORM_NOT_FOUND_KHR), "no OpenCL driver was found"),
        (lambda: [SimpleNamespace(name="Absent", get_devices=list)], "drivers: Absent"),
    ],
)
def test_without_a_driver_the_hint_says_how_to_get_one(cli, rediscover, monkeypatch, platforms, cause):
    registry.plugins().pop("cuda")
    monkeypatch.setattr(cl, "get_platforms", platforms)
    assert_refused_and_passed_over(cli, cause)
    assert "pocl-opencl-icd" in cli.refuses("add", X, 1, "--backend", "opencl", code=3)


@pytest.fixture
def several(real, monkeypatch):
    """A processor, a platform that fails, and a platform with a GPU without f64 and a sound one."""

    def device(name, platform, **answers):
        asked = "global_mem_size available compiler_available endian_little extensions single_fp_config"
        same = {question: getattr(real, question) for question in asked.split()} | {"type": cl.device_type.GPU}
        return SimpleNamespace(name=name, platform=SimpleNamespace(name=platform), **same | answers)

    cards = [device("Lite", "Acme", extensions=""), device("Pro 9000", "Acme")]
    platforms = [
        SimpleNamespace(get_devices=lambda: [device("Cores", "Soft", type=cl.device_type.CPU)]),
        SimpleNamespace(get_devices=opencl_error(cl.status_code.OUT_OF_HOST_MEMORY)),
        SimpleNamespace(get_devices=lambda: cards),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    start = device_module.OpenClDevice

    def start_on_real(info, listed):
        assert info.name.startswith(listed.name)
        return start(info, real)

    monkeypatch.setattr(device_module, "OpenClDevice", start_on_real)


def test_every_platforms_devices_are_listed(cli, several):
    (listed,) = (each["devices"] for each in cli.json("backends") if each["name"] == "opencl")
    found = [(each["number"], each["name"], each["available"]) for each in listed]
    assert found == [(0, "Cores (Soft)", True), (1, "Lite (Acme)", False), (2, "Pro 9000 (Acme)", True)]


def test_a_driver_that_is_registered_twice_is_listed_once(real, monkeypatch):
    def nvidia(handle):
        cards = [SimpleNamespace(handle=handle + n, platform=SimpleNamespace(name="NVIDIA CUDA")) for n in range(2)]
        return SimpleNamespace(get_devices=lambda: cards)

    platforms = [*[SimpleNamespace(get_devices=lambda: [real])] * 2, nvidia(10), nvidia(20)]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert discovery.all_devices() == [real, *platforms[2].get_devices()]


def test_a_device_is_chosen_by_number_name_or_platform(cli, several, monkeypatch):
    for wanted, name in [("0", "Cores"), ("2", "Pro"), ("9000", "Pro"), ("soft", "Cores"), ("ACME", "Pro")]:
        assert cli.json("add", X, 1, "--backend", "opencl", "--device", wanted)["device"].startswith(name)
    assert "no f64" in cli.refuses("add", X, 1, "--backend", "opencl", "--device", "1", code=3)
    assert "2 (Pro 9000 (Acme))" in cli.refuses("add", X, 1, "--backend", "opencl", "--device", "3", code=3)
    monkeypatch.setenv("TILECLI_DEVICE", "cores")
    assert cli.json("add", X, 1)["device"] == "Cores (Soft)"


@pytest.mark.parametrize("backend_name", ["auto", "opencl"])
def test_the_first_sound_gpu_is_taken_and_the_one_passed_over_is_named(cli, several, backend_name):
    choice = registry.choose(backend_name, flops=PLENTY_OF_FLOPS)
    assert choice.device.info.name == "Pro 9000 (Acme)"
    assert "passed over backend opencl: Lite (Acme) cannot be used: it has no f64" in choice.reason


def test_auto_does_not_take_a_processor_through_opencl(cli, claim):
    claim(type=cl.device_type.CPU)
    choice = registry.choose("auto", flops=PLENTY_OF_FLOPS)
    assert choice.device.info.backend == "cpu" and "it has no GPU" in choice.reason


@pytest.mark.parametrize(("threads", "local"), [(100, 32 << 10), (32, 32 << 10), (8, 1 << 10)])
def test_kernels_keep_to_the_work_group_size_and_local_memory(claim, real, rng, threads, local):
    claim(max_work_group_size=threads, local_mem_size=local)
    x = normal(rng, (70, 300), "f32")
    assert_same(tilecli.transpose(x, backend="opencl"), x.T)
    assert_same(tilecli.reduce("max", x, by="row", backend="opencl"), x.max(-1, keepdims=True))
    check_trsm(rng, "f32", 19, 5, backend="opencl")
    for source, kernel in registry.choose("opencl").device._kernels.items():
        assert source.threads <= threads
        assert kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, real) <= local


def test_work_is_cut_to_the_largest_buffer(claim, rng):
    claim(max_mem_alloc_size=1 << 16)
    x = normal(rng, (150, 300), "f32")
    assert_same(tilecli.add(x, x, backend="opencl"), x + x)
    check_gemm(rng, "f32", 150, 140, 130, backend="opencl")
    with pytest.raises(DeviceMemoryError, match="in one buffer"):
        registry.choose("opencl").device.allocate(1 << 16)


@pytest.mark.parametrize(
    ("code", "cause"),
    [(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, "out of memory"), (cl.status_code.OUT_OF_RESOURCES, "failed")],
)
def test_a_fault_in_mid_job_is_a_clear_error(cli, needs, monkeypatch, code, cause):
    needs("opencl")
    monkeypatch.setattr(cl.Kernel, "__call__", opencl_error(code))
    assert cause in cli.refuses("add", X, 1, "--backend", "opencl", code=3)


def test_freed_buffers_are_used_again_but_do_not_pile_up(claim):
    claim(global_mem_size=16 << 20, host_unified_memory=True)
    device = registry.choose("opencl").device
    room, address = device.capacity(), device.allocate(1 << 20).handle.int_ptr
    kept = device.allocate(1 << 20)
    assert kept.handle.int_ptr == address and device.capacity() == room - (1 << 20)
    for nbytes in range(1 << 19, 1 << 20, 1 << 15):
        device.allocate(nbytes)
    assert device._memory._pool.managed_bytes < 5 << 20


def test_a_device_with_memory_of_its_own_is_fed_from_pinned_buffers(claim, rng):
    claim(host_unified_memory=False)
    x = normal(rng, (1 << 19,), "f32")
    assert_same(tilecli.add(x, x, backend="opencl"), x + x)
    assert isinstance(registry.choose("opencl").device.staging(x.nbytes).owner.base, cl.MemoryMap)


def test_a_driver_that_refuses_ptx_gets_plain_c(real, monkeypatch):
    monkeypatch.setattr(device_module, "nv_compute_capability", lambda _: (9, 0))
    source = probes.instructions_source(dialects.with_ptx(dialects.OPENCL, 90))
    assert "cvt.rn.satfinite.e4m3x2" in source.text and "fma.rm.f32" in source.text
    refused = source._replace(text=source.text + "#error refused")
    monkeypatch.setattr(probes, "instructions_source", lambda _: refused)
    assert registry.choose("opencl").device.target.dialect is dialects.OPENCL


def test_binaries_are_kept_for_a_driver_without_a_cache(real, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "has_src_build_cache", lambda _: False)
    info, program, made_from = discovery.describe(0, real), cl.Program, []
    monkeypatch.setattr(cl, "Program", lambda *args: made_from.append(type(args[-1])) or program(*args))
    device_module.OpenClDevice(info, real)
    assert str in made_from
    made_from.clear()
    device_module.OpenClDevice(info, real)
    assert set(made_from) == {list}
    monkeypatch.setattr(compiler, "cached", lambda *_: b"no binary")
    device_module.OpenClDevice(info, real)
    assert made_from[-1] is str


def test_it_starts_where_the_home_folder_cannot_be_written(needs, tmp_path):
    needs("opencl")
    nowhere = os.path.join(os.devnull, "home")
    environment = os.environ | {"HOME": nowhere, "XDG_CACHE_HOME": nowhere, "POCL_CACHE_DIR": str(tmp_path)}
    words = [sys.executable, "-c", "from tilecli.backend import registry; registry.choose('opencl')"]
    finished = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_threads_take_turns_at_the_queue(cli, needs, monkeypatch):
    needs("opencl")
    monkeypatch.setenv("TILECLI_THREADS", "4")
    inside, alone, enqueue_copy = threading.Lock(), [], cl.enqueue_copy

    def watched(*given, **options):
        alone.append(not inside.locked())
        with inside:
            time.sleep(0.001)
            return enqueue_copy(*given, **options)

    monkeypatch.setattr(cl, "enqueue_copy", watched)
    cli.run("smoke", "add", "mul", "--types", "f32,f64", "--backend", "opencl")
    assert len(alone) >= 4
    assert all(alone)
