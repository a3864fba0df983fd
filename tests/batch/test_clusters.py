"""Real Dask schedulers and workers, all on loopback."""

import genericpath
import json
import os
import pickle
import posix
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest

import tilecli
from support import assert_same
from tilecli.batch import running
from tilecli.jobs.running import Job, Session, run_job

# They come with the extra `cluster`.
_, dask, distributed, psutil = map(pytest.importorskip, ("cryptography", "dask", "distributed", "psutil"))
cluster, connecting, workers = (import_module(f"tilecli.batch.{name}") for name in ("cluster", "connecting", "workers"))

ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
JOBS = [
    "name: a, op: gen, shape: 3x3, structure: lower",
    "name: old, op: mul, inputs: [x.npy, 3]",
    "name: 'b{seed}', op: gen, shape: 3x4, matrix: {seed: [1, 2, 3, 4]}",
    "op: trmm, inputs: [$a, '$b{n}'], matrix: {n: [1, 2, 3, 4]}, output: 'out/p{n}.npy'",
    "op: add, inputs: [x.npy, out/p1.npy], in_place: true",
    "op: mul, inputs: [x.npy, 2], in_place: true",
    "op: add, inputs: [x.npy, $old, $b1, $b2, $b3, $b4], output: out/sum.npy",
    "op: cast, each: 'out/p*.npy', inputs: ['{file}'], dtype: bf16, output: 'out/h-{stem}.npy', check: true",
    "op: compare, inputs: [$b1, $b1]",
]


class Cluster:
    """`dask scheduler` and `dask worker`, as a user starts them."""

    def __init__(self, folder):
        self._folder, self._processes, self._count = folder, [], 0
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        described = folder / "scheduler.json"
        deadline = time.monotonic() + 60
        while not (described.exists() and described.read_text().endswith("}")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        self.address = json.loads(described.read_text())["address"]
        self.client = distributed.Client(self.address, set_as_default=False)

    def _start(self, *words):
        command = [sys.executable, "-m", "dask", *words, *ON_LOOPBACK]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        # Dask may spend this long on reaching a worker that has died.
        impatient = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
        self._processes.append(subprocess.Popen(command, cwd=self._folder, env=os.environ | impatient, **quiet))
        return self._processes[-1]

    def with_two_workers(self):
        for _ in range(2 - len(self.client.nthreads())):
            self._count += 1
            self._start(
                "worker",
                self.address,
                "--no-nanny",
                "--death-timeout",
                "20",
                "--nthreads",
                "1",
                "--name",
                f"w{self._count}",
            )
        self.client.wait_for_workers(2, timeout=60)
        return self

    def close(self):
        self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("dask"))
    yield started
    started.close()


@pytest.fixture
def two(scheduler):
    return scheduler.with_two_workers()


def arrays():
    return {str(path): path.read_bytes() for path in Path("work").rglob("*") if path.suffix in (".npy", ".tmp")}


def alone(batch):
    """The records and files of a run in this process. The folder is then as it was before."""
    shutil.copytree("work", "before")
    found = batch.run(), arrays()
    shutil.rmtree("work")
    os.rename("before", "work")
    return found


def lasting(records):
    return [[job[key] for key in ("op", "name", "status", "dtype", "shape", "output", "place")] for job in records]


def test_a_scheduler_without_workers(batch, scheduler):
    scheduler.client.retire_workers(list(scheduler.client.nthreads()), close_workers=True)
    with dask.config.set({"distributed.comm.timeouts.connect": "0.5s"}):
        assert "has no workers" in batch.jobs(*JOBS).refusal("--scheduler", scheduler.address, code=3)


def test_a_cluster_gives_what_one_process_gives(batch, two):
    records, files = alone(batch.jobs(*JOBS))
    spread = batch.run("--scheduler", two.address)
    assert (lasting(spread), arrays()) == (lasting(records), files)
    assert len({job["worker"] for job in spread} - {None}) == 2
    assert [job["op"] for job in batch.run("--resume") if job["status"] == "ok"] == ["gen", "compare"]
    os.remove("work/out/h-p2.npy")
    assert batch.statuses("--resume", "--scheduler", two.address).count("ok") == 3 and arrays() == files


def test_a_cluster_finishes_a_second_run_with_its_variables(batch, two):
    batch.text("""
        vars: {k: 2}
        jobs: [{op: compare, inputs: [y.npy, 0.5]}, {op: mul, inputs: [x.npy, "{k}"], in_place: true}]
    """)
    options = ("--scheduler", two.address, "--set", "k=3")
    batch.run(*options)
    batch.save("y.npy", batch.x)
    assert batch.statuses(*options, code=1) == "failed skipped"
    batch.save("y.npy", batch.y)
    assert [batch.statuses(*options, "--resume") for _ in range(2)] == ["ok ok", "ok skipped"]
    assert (batch.load("x.npy") == 9 * batch.x).all()


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_worker_is_killed_as_it_replaces_a_file(batch, two, moment):
    def arm(fuse):
        def replace(source, target, rename=os.replace):
            is_fatal = target.endswith("x.npy") and not os.path.exists(fuse)
            if moment == "after" or not is_fatal:
                rename(source, target)
            if is_fatal:
                os.mkdir(fuse)
                os.kill(os.getpid(), signal.SIGKILL)

        os.replace = replace

    def disarm():
        os.replace = posix.replace

    records, files = alone(batch.jobs(*JOBS))
    two.client.run(arm, os.path.abspath("killed"))
    spread = batch.run("--scheduler", two.address)
    two.client.run(disarm)
    assert os.path.exists("killed") and len(two.client.nthreads()) == 1
    assert lasting(spread) == lasting(records)
    assert {path: data for path, data in arrays().items() if path.endswith(".npy")} == files


def test_small_jobs_go_in_bundles_and_each_has_its_record(batch, two, monkeypatch):
    def counted(run, bundle, submit=cluster._Run._submit):
        sizes.append(len(bundle))
        submit(run, bundle)

    sizes = []
    monkeypatch.setattr(cluster._Run, "_submit", counted)
    batch.save("zero.npy", 0 * batch.x[:, :3])
    sweep = f"op: add, inputs: [x.npy, '{{n}}'], matrix: {{n: {list(range(40))}}}, output: '{{n}}.npy'"
    batch.jobs("op: trsm, inputs: [zero.npy, x.npy], uplo: lower", sweep)
    assert batch.statuses("--scheduler", two.address, "--keep-going", code=2) == "error" + " ok" * 40
    assert max(sizes) > 1 and sum(sizes) == 41
    assert [batch.load(f"{n}.npy")[0, 0] for n in range(40)] == list(range(1, 41))


def test_failures_and_displays_come_back(batch, two):
    batch.jobs(
        "name: c, op: compare, inputs: [x.npy, y.npy]",
        "op: add, inputs: [x.npy, 1], in_place: true",
        JOBS[0] + ", output: a.npy",
    )
    assert batch.statuses("--scheduler", two.address, code=1) == "failed skipped skipped"
    printed = batch.cli.run("run", batch.path, "--scheduler", two.address, "--keep-going", code=1)
    assert "c (work/batch.yaml:2)" in printed.out and "error: work/batch.yaml:2: job `c`" in printed.err
    assert_same(batch.load("x.npy"), batch.x + 1)


def test_large_results_go_by_file_and_none_comes_to_the_client(batch, two, monkeypatch):
    monkeypatch.setattr(cluster, "_LARGEST_MOVED", 40)
    monkeypatch.setattr(workers, "_arrived", lambda *data: pytest.fail("a result came to the client"))
    _, files = alone(batch.jobs(*JOBS))
    batch.run("--scheduler", two.address)
    assert arrays() == files


def test_a_worker_with_another_version(batch, two):
    def set_version(version):
        tilecli.__version__ = version

    worker = list(two.client.nthreads())[:1]
    two.client.run(set_version, "0.0.1", workers=worker)
    try:
        message = batch.jobs(*JOBS).refusal("--scheduler", two.address, code=3)
    finally:
        two.client.run(set_version, tilecli.__version__)
    assert "has tilecli 0.0.1" in message and "worker w" in message


@pytest.mark.parametrize(("hidden", "said"), [("x.npy", "x.npy`"), (".tmp", "work`")])
def test_a_path_that_a_worker_cannot_see(batch, two, hidden, said):
    def hide(suffix):
        os.path.exists = lambda path: not str(path).endswith(suffix) and genericpath.exists(path)

    two.client.run(hide, hidden)
    try:
        message = batch.jobs(*JOBS).cli.run("run", batch.path, "--scheduler", two.address, code=3).err
    finally:
        two.client.run(hide, ())
    assert "cannot see" in message and said in message
    assert sorted(os.listdir("work")) == [".batch.yaml.state", "batch.yaml", "x.npy", "y.npy"]


def test_a_scheduler_that_falls_silent_in_mid_batch(batch, two, monkeypatch):
    def freezing(log, task, outcome, note=running.RunLog.note):
        two.scheduler.send_signal(signal.SIGSTOP)
        note(log, task, outcome)

    _, files = alone(batch.jobs(*JOBS))
    with monkeypatch.context() as patch:
        patch.setattr(running.RunLog, "note", freezing)
        patch.setattr(connecting, "_CLOSING_SECONDS", 0.1)
        try:
            with dask.config.set({"distributed.comm.timeouts.connect": "2s"}):
                assert batch.run("--scheduler", two.address, code=3)[-1]["message"] == "the scheduler stopped answering"
        finally:
            two.scheduler.send_signal(signal.SIGCONT)
    batch.run("--resume")
    assert arrays() == files


@pytest.mark.parametrize("listens", [False, True])
def test_a_scheduler_that_does_not_answer(batch, listens):
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        message = batch.jobs(*JOBS).refusal("--scheduler", address, "--report", "r.json", code=3)
    assert f"{address}: the scheduler does not answer" in message
    assert [job["status"] for job in json.loads(Path("r.json").read_text())["jobs"]][-2:] == ["skipped", "error"]


@pytest.mark.parametrize(
    "words",
    [("--workers", 0), ("--workers", 2, "--scheduler", "127.0.0.1:1"), ("--scheduler", "nonsense://127.0.0.1:1")],
)
def test_bad_cluster_options(batch, words):
    assert "hint" in batch.jobs(*JOBS).refusal(*words)


def test_local_workers_listen_only_on_loopback_with_tls_and_leave_nothing(batch, monkeypatch):
    def family():
        return [psutil.Process(), *psutil.Process().children(recursive=True)]

    def listening():
        return {c.laddr for process in family() for c in process.net_connections() if c.status == "LISTEN"}

    def watched(client, tasks, check=connecting.check_workers):
        seen.update(listening=listening() - before, addresses=[client.scheduler.address, *client.nthreads()])
        check(client, tasks)

    seen, before, environment = {}, listening(), dict(os.environ)
    monkeypatch.setattr(connecting, "check_workers", watched)
    records, files = alone(batch.jobs(*JOBS))
    spread = batch.run("--workers", 2)
    assert (lasting(spread), arrays()) == (lasting(records), files)
    assert {job["worker"] for job in spread} == {"0", "1"}
    assert {address.ip for address in seen["listening"]} == {"127.0.0.1"}
    assert all(address.startswith("tls://127.0.0.1:") for address in seen["addresses"])
    assert listening() == before and os.environ.get("OMP_NUM_THREADS") == environment.get("OMP_NUM_THREADS")


@pytest.mark.parametrize("gpu_backend", ["cuda", "opencl"])
def test_local_workers_compute_on_the_gpu(batch, needs, gpu_backend):
    device = needs("cuda") and needs(gpu_backend)
    records, files = alone(batch.jobs(*JOBS, defaults=f"backend: {gpu_backend}"))
    spread = batch.run("--workers", 2)
    assert (lasting(spread), arrays()) == (lasting(records), files)
    used = {(job["worker"], job["backend"], job["device"]) for job in spread if job["op"] != "compare"}
    assert used == {(worker, gpu_backend, device.info.name) for worker in "01"}


def test_dask_is_not_imported_unless_asked_for(batch):
    script = "import sys, tilecli.cli.main as m; sys.exit(m.main(sys.argv[1:]) or 'distributed' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "run", batch.jobs(JOBS[0]).path, "-q"], check=True)


def test_cores_and_gpus_are_shared_out(monkeypatch):
    monkeypatch.setenv("TILECLI_THREADS", "8")
    shares = connecting.shares(3, {"CUDA_VISIBLE_DEVICES": ["4", "GPU-ab"]})
    assert [share["TILECLI_THREADS"] for share in shares] == ["3", "3", "2"]
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares] == ["4,GPU-ab", "GPU-ab,4", "4,GPU-ab"]
    assert {share["TILECLI_THREADS"] for share in connecting.shares(9, {})} == {"1"}


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_a_result_moves_between_workers(backend, shape):
    made = run_job(Job("gen", {"shape": shape, "backend": backend}), Session(keeps_results=True)).result
    moved = pickle.loads(pickle.dumps(workers.RemoteResult(made))).view
    assert moved.shape == shape
    assert run_job(Job("compare", {"got": moved, "want": made}), Session()).exit_code == 0
