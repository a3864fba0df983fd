import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tilecli
from matrix_support import check_trsm
from support import ROOT, TYPES, any_bits, assert_same
from tilecli.backend import registry
from tilecli_kernels.gpu import unit

EXAMPLE = ROOT / "examples" / "numpy-backend"
MANUAL = ROOT / "docs" / "backends.md"
WORKING = """
from tilecli.backend.protocol import DeviceInfo
from tilecli_cpu import open_device
PROTOCOL_VERSION = 1
def devices():
    return [DeviceInfo("misnamed", 0, "toy", False, 1 << 30)]
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def installed_example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source, site = shutil.copytree(EXAMPLE, folder / "source"), folder / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    return site


@pytest.fixture
def example(installed_example, rediscover, monkeypatch):
    monkeypatch.syspath_prepend(installed_example)


@pytest.fixture
def install(tmp_path, rediscover, monkeypatch):
    def install(text, name="toy"):
        metadata = tmp_path / "site" / "toy-1.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[tilecli.backends]\n{name} = toy_plugin\n")
        (metadata.parent / "toy_plugin.py").write_text(text)
        monkeypatch.syspath_prepend(metadata.parent)

    yield install
    sys.modules.pop("toy_plugin", None)


@pytest.mark.usefixtures("example")
@pytest.mark.parametrize("kind", ["std", "norm", "argmax"])
def test_the_released_primitives_serve_parts_joins_and_statistics(kind):
    x = np.random.default_rng(0).standard_normal((400, 6), "f4")
    got = tilecli.evaluate(f"{kind}(concat(x[::-1], reshape(x.T, -1, 6)), axis=0)", x=x, backend="numpy", check=True)
    joined = np.concatenate([x[::-1], x.T.reshape(-1, 6)]).astype("f8")
    np.testing.assert_allclose(got, getattr(np.linalg if kind == "norm" else np, kind)(joined, axis=0), rtol=2e-7)


def test_an_installed_package_runs_a_command(installed_example, tmp_path):
    np.save(tmp_path / "x.npy", X)
    words = ["axpby", "x.npy", "--alpha", "2", "--backend", "numpy", "--check", "--json", "-o", "z.npy"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(installed_example), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-m", "tilecli", *words], cwd=tmp_path, env=environment)
    assert json.loads(printed)["backend"] == "numpy"
    assert_same(np.load(tmp_path / "z.npy"), 2 * X)


def test_a_backends_environment_is_only_a_default_and_only_for_the_command(install, monkeypatch):
    declared = "import os; COMMAND_ENVIRONMENT = {'TOY_A': '1', 'TOY_B': '1'}"
    install(WORKING.replace('"toy"', "'toy ' + os.getenv('TOY_A', '-') + os.getenv('TOY_B')") + declared)
    monkeypatch.setenv("TOY_B", "2")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert b"toy 12" in subprocess.check_output([sys.executable, "-m", "tilecli", "backends"], env=environment)
    assert registry.choose("toy").device.info.name == "toy -2"


@pytest.mark.parametrize("name", TYPES)
def test_the_example_gives_the_same_bytes(example, rng, name):
    a, b, c = (any_bits(rng, (9, 31), name) for _ in range(3))
    for work in (
        lambda **options: tilecli.fma(a, b, c, **options),
        lambda **options: tilecli.div(a, b[0], **options),
        lambda **options: tilecli.tril(a.T, **options),
    ):
        assert_same(work(backend="numpy"), work(backend="cpu"))


def test_a_plugin_that_folds_one_axis_gets_blocks_right(example, rng):
    x = rng.standard_normal((140, 150), "f4")
    got, want = (tilecli.evaluate("x / block_absmax(x, 8, 8)", x=x, backend=each) for each in ("numpy", "cpu"))
    assert_same(got, want)
    tilecli.quantize(x, scheme="fp8-block", backend="numpy", check=True)


@pytest.mark.parametrize("fault", [lambda rows: np.maximum(rows, 0), np.nan_to_num], ids=["from zero", "without NaN"])
def test_smoke_catches_a_wrong_maximum(example, cli, monkeypatch, fault):
    import tilecli_numpy

    fold = tilecli_numpy.fold
    monkeypatch.setattr(
        tilecli_numpy, "fold", lambda kind, part, args: fold(kind, part, [*map(fault, args)] if kind == "max" else args)
    )
    monkeypatch.setattr("tilecli.tools.smoke.cases.large_trials", lambda *_, **__: [])
    cli.run("smoke", "reduce", "--types", "bf16,f32", "--backend", "numpy", code=1)


def test_the_example_solves_and_reduces(example, rng):
    check_trsm(rng, "c64", 20, 3, backend="numpy")
    assert_same(tilecli.reduce("sum", X, by="row", backend="numpy"), X.sum(-1, keepdims=True))


def test_the_example_needs_no_new_primitive_for_products_or_overflow(example, cli):
    x = np.repeat(np.float32([2.0**100, 2.0**-100]), 5000)
    assert tilecli.reduce("prod", x, backend="numpy") == tilecli.reduce("prod", x + 0j, backend="numpy") == 1
    half = cli.file(np.float16([[1, 300], [0, 1]]))
    for words in (["mul", half, 300], ["eval", "x * row_max(x)", f"x={half}"], ["gemm", half, half, "--alpha", 200]):
        assert cli.json(*words, "--backend", "numpy")["details"]["overflows"] == 1


def test_the_manual_quotes_the_example():
    files = "\n".join(path.read_text() for path in EXAMPLE.iterdir() if path.is_file())
    quoted = re.findall(r"```(?:py|toml)\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert quoted
    assert not [text for text in quoted if text not in files]


def test_the_manual_and_the_example_know_every_primitive(example):
    from tilecli_numpy import PRIMITIVES

    assert {*PRIMITIVES, "bitcast"} == set(unit._PRIMITIVES)
    assert not [op for op in unit._PRIMITIVES if f"`{op}`" not in MANUAL.read_text()]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("import no_such_library", "no_such_library"),
        ("def broken(:", "SyntaxError"),
        ("import sys; sys.exit('no licence')", "no licence"),
        ("", "PROTOCOL_VERSION"),
        (WORKING + "PROTOCOL_VERSION = 99", "protocol 99"),
        (WORKING + "def devices(): return []", "no device"),
        (WORKING + "def devices(): return ['gpu']", "DeviceInfo"),
        (WORKING + "def devices(): raise OSError('bus error')", "bus error"),
        (WORKING + "def open_device(info): pass", "not a Device"),
    ],
)
def test_a_faulty_plugin_breaks_nothing_else(cli, install, text, cause):
    install(text)
    message = cli.refuses("add", X, 1, "--backend", "toy", code=3)
    assert "backend toy" in message and cause in message and "hint:" in message
    assert_same(cli.result("add", X, 1), X + 1)


def test_the_listing_gives_a_faulty_plugins_cause_beside_the_others(cli, install):
    install("import no_such_library")
    listed = {each["name"]: each for each in cli.json("backends")}
    assert listed["cpu"]["available"] and not listed["toy"]["available"]
    assert "no_such_library" in listed["toy"]["problem"] and "toy_plugin" in listed["toy"]["hint"]


def test_a_plugin_is_imported_only_when_chosen(cli, install):
    install(WORKING + "print('hello')")
    cli.run("add", X, 1)
    assert "toy_plugin" not in sys.modules
    assert cli.json("add", X, 1, "--backend", "TOY")["backend"] == "toy"


def test_a_plugin_cannot_take_a_built_in_name(cli, install):
    install("raise RuntimeError", name="cpu")
    assert registry.plugins()["cpu"].value == "tilecli_cpu"
    assert_same(cli.result("add", X, 1), X + 1)


def test_an_unknown_backend_in_the_environment_is_blamed_on_it(cli, monkeypatch):
    monkeypatch.setenv("TILECLI_BACKEND", "nope")
    assert "TILECLI_BACKEND: there is no backend `nope`" in cli.refuses("add", 1, 2)


@pytest.fixture
def no_built_in_gpu(install):
    """Installs a plugin on a machine whose built-in GPU backends are gone."""

    def alone(text):
        install(text)
        del registry.plugins()["cuda"], registry.plugins()["opencl"]

    return alone


def test_auto_takes_a_plugins_gpu_for_heavy_work_only(no_built_in_gpu):
    no_built_in_gpu(WORKING.replace("False", "True"))
    assert registry.choose("auto", flops=1e6).device.info.backend == "cpu"
    assert "toy_plugin" not in sys.modules
    assert registry.choose("auto", flops=1e18).device.info.backend == "toy"


@pytest.mark.parametrize(
    "text",
    [
        WORKING,
        "import sys; sys.exit('no licence')",
        "from tilecli.errors import InputError; raise InputError('bad setting')",
        WORKING.replace("False", "True") + "def open_device(info): raise OSError('bus error')",
    ],
)
@pytest.mark.parametrize("device", [None, "0"])
def test_auto_passes_over_a_plugin_without_a_working_gpu(no_built_in_gpu, text, device):
    no_built_in_gpu(text)
    choice = registry.choose("auto", device, flops=1e18)
    assert choice.device.info.backend == "cpu" and "passed over backend toy" in choice.reason
