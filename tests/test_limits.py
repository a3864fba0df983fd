"""Jobs keep to a container's limits and to ulimits. The containers are stand-in folders."""

import math
import os
import resource
import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import tilecli
from tilecli import host
from tilecli.backend import registry
from tilecli.system import cgroups, limits, threads

MIB = 1 << 20
VERSION_2 = "30 20 0:26 / {top} rw - cgroup2 cgroup2 rw"
VERSION_1 = """30 20 0:26 {root} {top}/memory rw - cgroup cgroup rw,memory
31 20 0:27 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset
32 20 0:28 {root} {top}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
33 20 0:29 / {top}/unified rw - cgroup2 cgroup2 rw"""
GROUPS_1 = "4:memory:/docker/x\n3:cpuset:/\n2:cpu,cpuacct:/docker/x\n0::/"


@pytest.fixture
def container(tmp_path, monkeypatch):
    def forget():
        for each in (cgroups.memory_limits, cgroups.cpu_quota, limits.most_threads):
            each.cache_clear()

    def enter(groups, mounts, files, root="/"):
        top = tmp_path / "control groups"
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")
        (tmp_path / "cgroup").write_text(groups + "\n")
        (tmp_path / "mountinfo").write_text(mounts.format(top=str(top).replace(" ", "\\040"), root=root) + "\n")
        monkeypatch.setattr(cgroups, "_PROCESS", str(tmp_path))
        monkeypatch.setattr(limits, "visible_cores", lambda: 64)
        monkeypatch.delenv("TILECLI_THREADS", raising=False)
        forget()

    registry.host_device()  # later tests must not get a device that was started in the stand-in
    yield enter
    forget()


def test_the_tightest_of_nested_groups_counts(container):
    files = {"a/memory.max": 800 * MIB, "a/b/memory.max": "max", "a/b/c/memory.max": 900 * MIB, "z/memory.max": MIB}
    files |= {"a/cpu.max": "max 100000", "a/b/cpu.max": "250000 100000", "a/b/c/cpu.max": "400000 50000"}
    container("0::/a/b/c", VERSION_2, files)
    assert (limits.total_memory(), limits.memory_budget(), threads.core_count()) == (800 * MIB, 400 * MIB, 3)


def test_memory_in_use_is_left_out_of_the_budget_but_cached_files_are_not(container):
    usage = f"anon {200 * MIB}\nactive_file {100 * MIB}\ninactive_file {450 * MIB}"
    files = {"memory.max": "max", "memory.high": 800 * MIB, "memory.current": 750 * MIB, "memory.stat": usage}
    container("0::/", VERSION_2, files)
    assert limits.memory_budget() == 300 * MIB


@pytest.mark.parametrize(("root", "folder"), [("/", "docker/x"), ("/docker", "x"), ("/docker/x", ""), ("/other", "")])
def test_version_1_is_read_wherever_it_is_mounted(container, root, folder):
    files = {f"memory/{folder}/memory.limit_in_bytes": 512 * MIB, f"memory/{folder}/memory.usage_in_bytes": 112 * MIB}
    files |= {f"cpu,cpuacct/{folder}/cpu.cfs_{name}_us": n for name, n in (("quota", 50_000), ("period", 100_000))}
    container(GROUPS_1, VERSION_1, files, root)
    assert (limits.total_memory(), limits.memory_budget(), threads.core_count()) == (512 * MIB, 200 * MIB, 1)


def test_version_1_has_the_limit_of_a_hidden_parent_and_threads_fit_the_memory(container):
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.stat": f"hierarchical_memory_limit {2**28}"}
    container(GROUPS_1, VERSION_1, files, "/docker/x")
    assert (limits.total_memory(), threads.core_count()) == (256 * MIB, 4)


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        ("", "", {}),
        ("0::/gone", VERSION_2, {"memory.max": "max", "cpu.max": "max 100000"}),
        (GROUPS_1, VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100_000}),
    ],
)
def test_without_limits_the_machine_counts(container, groups, mounts, files):
    container(groups, mounts, files)
    assert (cgroups.memory_limits(), cgroups.cpu_quota(), threads.core_count()) == ([], math.inf, 64)


def test_a_container_bounds_the_devices_budget(container):
    container("0::/", VERSION_2, {"memory.max": 128 * MIB})
    assert registry.host_device().capacity() == 64 * MIB


def test_blas_keeps_to_the_quota_and_the_callers_setting_returns(container, monkeypatch):
    def counts():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    container("0::/", VERSION_2, {"cpu.max": "100000 100000"})
    seen, matmul, a = set(), np.matmul, np.ones((199, 199))
    monkeypatch.setattr(np, "matmul", lambda *given: (seen.update(counts()), matmul(*given)))
    with threadpool_limits(2, "blas"):
        assert (tilecli.gemm(a, a, backend="cpu") == 199).all()
        assert (seen, counts()) == ({1}, {2})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(
    ("option", "sizes"), [("-v", (100, 230, 300, 370, 440, 510, 1500)), ("-d", (40, 90, 140, 190, 1000))]
)
@pytest.mark.parametrize("extra", [[], ["--check"]])
def test_under_a_ulimit_a_solve_finishes_or_says_why_not(tmp_path, option, sizes, extra):
    np.save(tmp_path / "a.npy", 2 * np.eye(300))
    np.save(tmp_path / "b.npy", np.ones((300, 300)))
    which = resource.RLIMIT_AS if option == "-v" else resource.RLIMIT_DATA
    words = [sys.executable, "-m", "tilecli", "trsm", "a.npy", "b.npy", "-o", "x.npy", "--backend", "cpu", *extra]
    for size in sizes:
        done = subprocess.run(
            words,
            cwd=tmp_path,
            env=os.environ | {"TILECLI_DEBUG": ""},
            preexec_fn=lambda size=size: resource.setrlimit(which, (size * MIB, size * MIB)),
            capture_output=True,
            text=True,
            timeout=60,
        )
        if done.returncode or size == sizes[0]:
            assert done.returncode == 3 and "ulimit" in done.stderr.partition("hint:")[2], (size, done.stderr)
            assert size != sizes[-1]
        else:
            assert (np.load(tmp_path / "x.npy") == 0.5).all()


def test_under_a_tight_ulimit_auto_loads_no_driver(monkeypatch):
    registry.host_device()
    monkeypatch.setattr(host, "ulimits", lambda: [host.Ulimit(900 * MIB, "-v", 1000 * MIB)])
    choice = registry.choose("auto", flops=1e18)
    assert choice.device is registry.host_device() and "ulimit" in choice.reason
