"""Overflow is an error in a narrowing and over an input, and is counted elsewhere."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilecli
from support import NARROW, TYPES, assert_same
from tilecli.declaration import commands
from tilecli.errors import InputError
from tilecli.jobs.requests import make_request
from tilecli_kernels import dtypes
from tilecli_kernels.geometry import Geometry
from tilecli_kernels.gpu import dialects
from tilecli_kernels.gpu.frame import Target
from tilecli_kernels.gpu.launches import plan_launch


@pytest.fixture
def refusal(cli, backend):
    return lambda *words: " ".join(cli.refuses(*words, "--backend", backend).split())


@pytest.fixture
def count(cli, backend):
    return lambda *words: cli.json(*words, "-o", "z.npy", "--backend", backend)["details"].get("overflows", 0)


def ones_with(shape, dtype, value, *places):
    x = np.ones(shape, dtype)
    for place in places:
        x[place] = value
    return x


def test_the_error_gives_the_count_the_first_and_the_ways_out(refusal):
    message = refusal("cast", np.float32([[1, np.inf], [500, -1000]]), "--dtype", "e4m3")
    for words in ("2 values overflow e4m3", "500 at index (1, 0)", "--saturate", "--allow-overflow"):
        assert words in message


@pytest.mark.parametrize(("source", "name"), [*((wide, n) for wide in ("f4", "f8") for n in NARROW), ("f8", "f32")])
def test_exactly_the_values_that_round_past_the_largest_are_counted(count, source, name):
    largest = dtypes.BY_NAME[name].largest
    below = float((np.array(largest, TYPES[name]).view(f"u{TYPES[name].itemsize}") - 1).view(TYPES[name]))
    tie = np.array(largest + (largest - below) / 2, source)
    x = np.array([largest, np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf), np.inf, np.nan, 0], source)
    x = np.tile(np.concatenate([x, -x]), 5)
    found = count("cast", x, "--dtype", name, "--allow-overflow")
    assert found == np.sum(np.isfinite(x) & ~np.isfinite(tilecli.load("z.npy"))) == (10 if name == "e4m3" else 20)
    assert count("cast", x[[0, 1, 4, 5]], "--dtype", name) == 0
    assert count("cast", x, "--dtype", name, "--saturate") == 0


def test_overflow_in_the_operands_own_type_is_counted(count):
    assert count("mul", np.float16([1, 500, -1000, np.inf]), 1000) == 2
    assert_same(tilecli.load("z.npy"), np.float16([1000, np.inf, -np.inf, np.inf]))
    assert count("mul", np.float32([1e30]), 1e30) == 0  # it is not finite in the working precision either


def test_each_step_of_a_chain_is_watched(count, refusal):
    x = np.float16([1, 60000, 40000])
    assert count("add", x, x, -60000, 50000) == 2
    assert "120000 at index (1,)" in refusal("add", x.astype("f4"), x, -60000, "--dtype", "f16")
    assert count("min", np.float32([1e9]), 1e8, 3, "--dtype", "f16") == 0


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("f32(f16(x)) * 0", "70000 at index (3, 41)"),
        ("f16(transpose(x))", "70000 at index (7, 20)"),
        ("transpose(f16(x)) + 1", "70000 at index (3, 41)"),
        ("sum(f16(x))", "70000 at index (3, 41)"),
        ("prod(f16(x))", "70000 at index (3, 41)"),
        ("col_max(f16(x))", "70000 at index (3, 41)"),
        ("block_sum(f16(x), 7, 9)", "70000 at index (3, 41)"),
        ("x / row_sum(f16(x))", "70000 at index (3, 41)"),
        ("f16(x) > 0", "70000 at index (3, 41)"),
        ("f16(row_max(x))", "70000 at index (3, 0)"),
        ("x - f16(row_max(x))", "70000 at index (3, 0)"),
        ("x - f16(col_max(x))", "70000 at index (0, 7)"),
        ("f16(x * row_min(x))", "70000 at index (3, 41)"),
        ("row_sum(f16(x * row_min(x)))", "70000 at index (3, 41)"),
        ("f16(x * block_min(x, 7, 9))", "70000 at index (3, 41)"),
        ("f16(x) @ transpose(x)", "70000 at index (3, 41)"),
        ("f16(imag(x * 1j))", "70000 at index (3, 41)"),
    ],
)
def test_a_cast_is_watched_wherever_it_stands(cli, refusal, text, found):
    x = cli.file(ones_with((37, 50), "f4", 70000, (3, 41), (20, 7)))
    for memory in ([], ["--memory", "4K"]):
        message = refusal("eval", text, f"x={x}", *memory)
        assert "2 values" in message
        assert found in message


@pytest.mark.parametrize("shape", [(), (500, 3), (300, 301)])
def test_any_layout_is_watched(refusal, shape):
    last = tuple(extent - 1 for extent in shape)
    x, scales = ones_with(shape, "f4", 1000, last), np.ones(shape[-1:], "f4")
    for order in "CF":
        np.save("x.npy", x.copy(order))
        assert f"1000{f' at index {last}' * bool(shape)} hint" in refusal("mul", "x.npy", scales, "--dtype", "e4m3")


def test_reductions_and_complex_numbers_are_watched(refusal, count):
    assert "90000" in refusal("reduce", "sum", np.full(3, 30000, "f4"), "--dtype", "f16")
    assert count("reduce", "sum", np.full(3, 30000, "f2"), "--dtype", "f16") == 1
    assert "1 value overflows c64" in refusal("cast", np.array([1, 1e300 + 1e300j]), "--dtype", "c64")
    assert "1200000" in refusal("mul", np.uint16([60000]), 20, "--dtype", "f16")


@pytest.mark.parametrize("way", [["--in-place"], ["-o", "in1.npy"], ["-o", "./in1.npy"], ["-o", "new/../in1.npy"]])
def test_an_overflow_never_replaces_a_file(cli, backend, way):
    x = np.float16([1, 500])
    cli.run("mul", x, 1000, *way, "--backend", backend, code=2)
    assert_same(tilecli.load("in1.npy"), x)
    cli.run("mul", "in1.npy", 1000, *way, "--allow-overflow", "--backend", backend)
    assert_same(tilecli.load("in1.npy"), np.float16([1000, np.inf]))


def test_an_overflow_never_replaces_the_file_on_standard_input(cli):
    path = cli.file(x := np.float16([1, 500]))
    with open(path, "rb") as given:
        words = [sys.executable, "-m", "tilecli", "mul", "-", "1000", "-o", path]
        assert b"overflows" in subprocess.run(words, stdin=given, capture_output=True, check=False).stderr
    assert_same(tilecli.load(path), x)


def test_an_overflow_never_replaces_an_array_even_in_a_repeated_call(backend):
    x = np.float16([1, 2**-6])
    for _ in range(5):
        tilecli.mul(x, 8, in_place=True, backend=backend)
    for _ in range(3):
        with pytest.raises(InputError, match="262144"):
            tilecli.mul(x, 8, in_place=True, backend=backend)
        assert_same(x, np.float16([2**15, 2**9]))
    assert tilecli.mul(x, 8, in_place=True, allow_overflow=True, backend=backend).tolist() == [np.inf, 2**12]


def test_a_python_call_refuses_only_if_it_writes(tmp_path, backend):
    x = np.float32([7e4])
    assert_same(tilecli.cast(x, dtype="f16", backend=backend), np.float16([np.inf]))
    with pytest.raises(InputError, match="overflows f16"):
        tilecli.cast(x, dtype="f16", output=tmp_path / "z.npy", backend=backend)
    assert not list(tmp_path.iterdir())


def test_a_repeated_job_still_notices(count):
    assert [count("mul", np.float16([value]), 1000) for value in (1, 2, 3, 4, 500, 600, 700, 5)] == [0] * 4 + [
        1
    ] * 3 + [0]


def test_a_named_result_is_watched(cli):
    jobs = f"- {{name: q, op: cast, inputs: [{cli.file(np.float32([500]))}], dtype: e4m3}}\n"
    Path("b.yaml").write_text(f"jobs:\n{jobs}- {{op: cast, inputs: [$q], dtype: f32, output: z.npy}}\n")
    cli.run("run", "b.yaml", code=2)
    assert not Path("z.npy").exists()


def test_pipes_are_watched_as_they_flow():
    given = io.BytesIO()
    np.save(given, ones_with((3000, 1000), "f4", 1e5, (1700, 3), (2999, 999)))
    words = [sys.executable, "-m", "tilecli", "cast", "-", "--dtype", "f16", "-o", "-", "--backend", "cpu"]
    done = subprocess.run(words, input=given.getvalue(), capture_output=True, check=False)
    assert done.returncode == 2
    assert b"2 values" in done.stderr
    assert b"(1700, 3)" in done.stderr
    assert len(done.stdout) < 128 + 2 * 3000 * 1000


@pytest.mark.parametrize("memory", [[], ["--memory", "64K"]])
def test_matrix_results_are_watched(backend, refusal, count, memory):
    a, b = np.eye(70, dtype="f2") * 256, ones_with((70, 70), "f2", 512, (66, 5))
    assert count("gemm", a, b, *memory) == 1
    assert count("gemm", np.stack([a] * 9), b, *memory) == 9
    assert count("trsm", a / 2**15, b, "--uplo", "lower", *memory) == 1
    assert "131072 at index (66, 5)" in refusal("gemm", a.astype("f4"), b, "--dtype", "f16", *memory)
    assert "at index (66, 5)" in refusal("trmm", a.astype("f8") * 1e34, b, "--dtype", "f32", *memory)
    c = ones_with((70, 70), "f4", 1e5, (2, 69))
    assert "at index (2, 69)" in refusal("syrk", a / 256, c, "--uplo", "lower", "--dtype", "f16", *memory)
    assert count("gemm", a / 256, ones_with((70, 70), "f4", np.inf, (0, 0)), "--dtype", "f16", *memory) == 0


def test_generated_extremes_are_no_overflow(count):
    assert count("gen", 4096, "--dist", "edge", "--dtype", "e4m3") == 0


def kernel_of(name, *operands, **options):
    command = commands.find(name)
    (step,) = make_request(command, command.bind(operands, options), tilecli.host.from_numpy).plan.steps
    return step.fused.kernel


def test_a_job_that_cannot_overflow_has_no_flag():
    half, single = np.ones((4, 4), "f2"), np.ones((4, 4), "f4")
    kernels = [
        kernel_of("add", single, single),
        kernel_of("cast", half, dtype="bf16"),
        kernel_of("cast", np.ones(4, "u1"), dtype="e4m3"),
        kernel_of("max", half, half, 0),
        kernel_of("transpose", half),
        kernel_of("add", half, half, saturate=True),
    ]
    assert [len(kernel.outputs) for kernel in kernels] == [1] * len(kernels)


@pytest.mark.parametrize("text", ["x * 3", "x / row_sum(x * x)", "f16(row_sum(x))", "row_prod(x)"])
def test_watched_kernels_compile_for_hopper(nvrtc, text):
    kernel = kernel_of("eval", text, tilecli.declaration.parameter_types.Named("x", np.ones((64, 128), "f2")))
    result = (128, 1) if text.startswith("x") else (1, 0)
    strides = ((128, 1), result, *[(0, 0)] * (len(kernel.outputs) - 1))
    target = Target(dialects.with_ptx(dialects.CUDA, 90))
    launch = plan_launch(kernel, Geometry((64, 128), strides), (0,) * len(strides), target)
    assert nvrtc(launch.source.text, "90")
