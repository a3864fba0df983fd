import pytest

from tilecli.backend import registry
from tilecli.declaration import commands
from tilecli.errors import DeviceError
from tilecli.tools.smoke import cases
from tilecli_kernels import dtypes


def cannot_start(info):
    raise DeviceError("no driver", "install one")


def test_it_covers_every_operation_and_type():
    operations, types = zip(*cases.sampled(commands.OPERATIONS), strict=True)
    assert set(operations) == set(commands.OPERATIONS) and set(types) == set(dtypes.FLOATS)


def test_it_passes(cli, backend, needs):
    # All of it would take PoCL longer than the rest of the suite.
    chosen = ["axpby"] if backend != "cpu" and not needs(backend).info.is_gpu else []
    jobs = cli.json("smoke", *chosen, "--backend", backend)["jobs"]
    devices = {job["details"]["device_number"] for job in jobs}
    assert len({job["name"] for job in jobs}) == len(jobs) == (2 if chosen else 217) * len(devices)
    assert {job["status"] for job in jobs} == {"ok"}


@pytest.mark.parametrize("name", ["int8", "bool", "e2m1"])
def test_a_type_without_arithmetic_is_refused_with_those_that_have_it(cli, name):
    assert "f64, c64, c128\n" in cli.run("smoke", "--types", name, code=2).err


def test_a_gpus_cases_go_in_waves(cli, needs, monkeypatch):
    device = needs("cpu")
    monkeypatch.setattr(device, "info", device.info._replace(is_gpu=True))
    shown = cli.run("smoke", "cholesky", "add", "--types", "c64,e5m2", "--backend", "cpu").out
    assert [line.split() for line in shown.splitlines() if " ok" in line] == [
        [op, "ok", "ok"] for op in ("add", "cholesky")
    ]


def test_it_names_the_backends_that_do_not_start(cli, plug_in, monkeypatch):
    plug_in(cuda=cannot_start)
    shown = cli.run("smoke", "add", "--types", "f32").out
    assert "not run: backend cuda: no driver (install one)" in shown and "1 of 1 cases passed" in shown


def test_an_nvidia_gpu_without_cuda_is_an_error(cli, plug_in, monkeypatch):
    plug_in(cuda=cannot_start)
    monkeypatch.setattr(registry, "hook", lambda name, attribute: lambda: True)
    jobs = cli.json("smoke", "add", "--types", "f32", code=3)["jobs"]
    assert [(job["backend"], job["status"]) for job in jobs] == [("cpu", "ok"), ("cuda", "error")]
    cli.run("smoke", "add", "--types", "f32", "--backend", "cpu")


@pytest.mark.parametrize(("words", "said"), [(["--backend", "toy"], "no driver"), (["--device", "7"], "nothing ran")])
def test_running_nothing_is_an_error(cli, plug_in, words, said):
    plug_in(toy=cannot_start)
    assert said in cli.run("smoke", *words, code=3).err
