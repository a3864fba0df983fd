import os
from collections import Counter
from functools import cache

import hypothesis
import numpy as np
import pytest

import pocl
from matrix_support import skip_on_pocl
from support import Cli
from tilecli.backend import registry
from tilecli.compiler.program import programs
from tilecli.errors import DeviceError
from tilecli.matrix.tiled import TiledEngine
from tilecli.system import clock

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
hypothesis.settings.load_profile("seeded")

BACKENDS = ("cpu", "cuda", "opencl")
os.environ["TILECLI_DEBUG"] = "1"
pocl.hasten()


def pytest_addoption(parser):
    parser.addoption("--require", default="", help="backends that fail the run, rather than skip, if they cannot start")
    parser.addoption("--backends", default=",".join(BACKENDS), help="the backends to test")
    parser.addoption("--exhaustive", action="store_true", help="give PoCL every case of a test, not one in three")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("--backends").split(","), indirect=True)


def pytest_collection_modifyitems(config, items):
    """PoCL is slow to compile, and a test's further cases mostly add kernels rather than logic. A GPU runs them all."""
    counts = Counter()
    for item in [] if config.getoption("--exhaustive") else items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "opencl":
            counts[item.function] += 1
            if counts[item.function] % 3 != 1:
                item.fixturenames = [*item.fixturenames, "_not_on_pocl"]


@pytest.fixture
def _not_on_pocl(backend):
    skip_on_pocl(backend)


@cache
def _problem(name):
    try:
        registry.choose(name)
    except DeviceError as error:
        return str(error)
    return None


@pytest.fixture(scope="session")
def needs(request):
    """`needs("cuda")` gives that backend's device, or skips the test with the reason."""

    def device_of(name):
        problem = _problem(name) if name in registry.plugins() else f"backend {name} is not installed"
        if problem:
            (pytest.fail if name in request.config.getoption("--require").split(",") else pytest.skip)(problem)
        return registry.choose(name).device

    return device_of


@pytest.fixture(scope="session")
def backend(request, needs):
    """The name of each backend in turn."""
    needs(request.param)
    return request.param


@pytest.fixture
def engine(needs):
    """The module that routes matrix work on a Hopper GPU."""
    if needs("cuda").capability != 90:
        pytest.skip("the GPU is not a Hopper")
    from tilecli_cuda.matrix import engine

    return engine


@pytest.fixture
def chained(needs, monkeypatch):
    """OpenCL with the kernels whose work-groups wait for each other. A CPU driver runs them rightly too."""
    device = needs("opencl")

    class Chained(TiledEngine):
        chains, cholesky_panel = True, 128

    monkeypatch.setattr(device, "matrix_engine", lambda: Chained(device))
    monkeypatch.setattr(device, "processors", 100)


@pytest.fixture
def routes():
    """`routes()` gives the matrix routes taken since it was last called, each with the share that was done again."""
    with clock.Clock().running() as job:

        def taken():
            shares = {each["route"]: each["redone"] for each in job.route_shares()}
            job.routes.clear()
            job.redone.clear()
            return shares

        yield taken


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(autouse=True)
def _no_programs():
    """A program from another test would go round whatever this one patches."""
    programs.clear()


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The command, run in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("TILECLI_BACKEND", "TILECLI_DEVICE"):
        monkeypatch.delenv(name, raising=False)
    return Cli(capsys)


@pytest.fixture(scope="session")
def nvrtc(request):
    """`compile_source` of the CUDA backend, which needs CuPy but no GPU. `--require nvrtc` insists on it."""
    if "nvrtc" not in request.config.getoption("--require").split(","):
        pytest.importorskip("cupy", reason="CuPy is not installed")
    from tilecli_cuda.compiler import compile_source

    return compile_source
