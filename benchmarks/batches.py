"""What a batch costs for each job, and how it scales over Dask workers."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import measure
from tilecli.system.threads import core_count

JOBS = 1000
TARGET_SECONDS = 2e-3


def _batch(folder, name, jobs):
    Path(folder, name).write_text("jobs:\n" + "".join(f"  - {json.dumps(job)}\n" for job in jobs))
    return name


def _seconds(folder, batch, *options, repeats=3, keep=False, cores=None):
    def clear():
        for made in ("out", f".{batch}.state"):
            shutil.rmtree(Path(folder, made), ignore_errors=True)

    words = ["env", f"TILECLI_THREADS={cores or core_count()}", "tilecli", "run", batch, *options]
    return measure.process(words, folder, repeats, None if keep else clear)[0]


def _to_files(count):
    return [
        {"op": "axpby", "inputs": ["x.npy", "y.npy"], "alpha": n + 1, "output": f"out/{n}.npy"} for n in range(count)
    ]


def _checked(count):
    return [job | {"check": True} for job in _to_files(count)]


def _in_place(count):
    return [{"op": "axpby", "inputs": ["x.npy", "y.npy"], "beta": -1, "in_place": True}] * count


def _each_file(count):
    return [{"op": "axpby", "each": f"{count}/*.npy", "inputs": ["{file}", "y.npy"], "output": "out/{stem}.npy"}]


def _chained(count):
    inputs = ["x.npy", *(f"$s{n}" for n in range(count - 1))]
    jobs = [{"name": f"s{n}", "op": "axpby", "inputs": [x, "y.npy"], "alpha": 0.5} for n, x in enumerate(inputs)]
    return [*jobs[:-1], jobs[-1] | {"output": "out/last.npy"}]


def _each_job(folder, jobs, *options, few=1, **how):
    """The whole process with all the jobs, less that with a few, which pays the same start-up."""
    many, start_up = (
        _seconds(folder, _batch(folder, f"{n}.yaml", jobs(n)), *options, **how) for n in (JOBS + few, few)
    )
    return (many - start_up) / JOBS


def _small_operands(folder):
    for name in "xy":
        np.save(Path(folder, name), np.random.default_rng(0).standard_normal((64, 64), np.float32))


def jobs(backends=("cpu", "cuda", "opencl")):
    measure.heading(f"{JOBS:,} jobs of axpby on 64 x 64 f32: the time for each, after start-up")
    with tempfile.TemporaryDirectory() as folder:
        _small_operands(folder)
        for count in (1, JOBS + 1):
            Path(folder, str(count)).mkdir()
            for number in range(count):
                shutil.copy(Path(folder, "x.npy"), Path(folder, f"{count}/{number}.npy"))
        cases = {"chained by $name": _chained, "`each` file": _each_file, "a new alpha and file each": _to_files}
        cases |= {"the same, checked": _checked, "in place": _in_place}
        for backend in filter(measure.has_backend, backends):
            for case, made in cases.items():
                each = _each_job(folder, made, "--backend", backend)
                measure.report(f"{case}, {backend}", each, "the limit", TARGET_SECONDS, 1)
        each = _each_job(folder, _to_files, "--resume", keep=True)
        measure.report("--resume, all up to date", each, "the limit", TARGET_SECONDS, 1)


def cluster():
    measure.heading(f"Dask workers on {core_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        _small_operands(folder)
        alone, spread = (_each_job(folder, _to_files, *how, few=16, repeats=1) for how in ((), ("--workers", 2)))
        measure.report("each small job, 2 workers", spread, "one process", alone)
        one = _batch(folder, "one.yaml", _to_files(1))
        alone, spread = (_seconds(folder, one, *how, repeats=1) for how in ((), ("--workers", 2)))
        measure.report("a batch of one job, 2 workers", spread, "one process", alone)


def scaling():
    measure.heading("checked fma on 16 MiB shards, one core to a worker: the time for each, after start-up")
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "shard"), np.random.default_rng(0).standard_normal((2048, 2048), np.float32))
        job = {"op": "fma", "inputs": ["shard.npy", "shard.npy", "{n}"], "check": True, "output": "out/{n}.npy"}

        def each_shard(cores, *options):
            counts = (34 * cores, 2 * cores)
            batches = (_batch(folder, f"{n}.yaml", [job | {"matrix": {"n": list(range(n))}}]) for n in counts)
            many, few = (_seconds(folder, batch, *options, cores=cores, repeats=1) for batch in batches)
            return (many - few) / (counts[0] - counts[1])

        alone = each_shard(1)
        for workers in (2**power for power in range(core_count().bit_length())):
            spread = each_shard(workers, "--workers", workers)
            measure.report(f"--workers {workers}", spread, "one process on one core", alone)


if __name__ == "__main__":
    measure.run_sections(__doc__, jobs=jobs, cluster=cluster, scaling=scaling)
