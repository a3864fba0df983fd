"""--print, a 0-d result's value, and the tools' records in Python."""

import json
from pathlib import Path

import numpy as np
import pytest

import tilecli
from tilecli import host
from tilecli.cli.main import main
from tilecli.errors import InputError
from tilecli_kernels import dtypes


@pytest.fixture
def run(cli, capsys):
    """Runs a command line, and returns its standard output and standard error."""

    def run(line, code=0, **arrays):
        for name, array in arrays.items():
            tilecli.save(f"{name}.npy", array)
        assert main(line.split()) == code
        return capsys.readouterr()

    return run


def digits(word):
    return len(word.partition("e")[0].replace(".", "").strip("-0"))


@pytest.mark.parametrize("dtype", [t for t in dtypes.RESULTS if t.is_narrow], ids=str)
def test_every_narrow_value_reads_back(run, dtype):
    x = np.arange(1 << dtype.code_bits).astype(f"u{dtype.size}").view(host.numpy_dtype(dtype))
    words = run(f"cast x.npy --dtype {dtype} --print", x=x).out.split()
    back = np.array(words, "f8").astype(x.dtype)
    np.testing.assert_array_equal(back.astype("f8"), x.astype("f8"))
    if dtype == dtypes.F16:
        assert [*map(digits, words)] == [digits(str(value)) for value in x]


@pytest.mark.parametrize("count", [2000, 20_000])
def test_f32_has_numpys_digits(run, rng, count):
    bits = np.concatenate([rng.integers(0, 1 << 32, count), np.arange(255) << 23, [1, 0x7F7FFFFF]])
    x = bits.astype("u4").view("f4")
    assert run("cast x.npy --dtype f32 --print", x=x).out.split() == [repr(float(str(value))) for value in x]


@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 4), (0, 3), (3, 0), (2, 70_000), (30_000, 3), (2, 300, 300)])
def test_each_row_is_a_line(run, shape):
    x = np.arange(np.prod(shape), dtype="i8").reshape(shape)
    rows = x.reshape(-1, (1, *shape)[-1]).tolist() if x.size else []
    assert run("cast x.npy --dtype int64 --print", x=x) == ("".join(" ".join(map(str, row)) + "\n" for row in rows), "")


def test_values_are_exact_on_each_backend(run, backend):
    printed = run(f"mul x.npy 1 --print --backend {backend}", x=np.complex64([0.1 - 2j, complex(-0.5, 1e-20)]))
    assert printed.out == "0.1-2.0j -0.5+1e-20j\n"
    record = run(f"reduce sum x.npy --json --backend {backend} -o s.npy", x=np.array([0.1, 0.2])).out
    assert json.loads(record)["details"]["value"] == np.load("s.npy") == 0.1 + 0.2


def test_print_goes_with_other_options(run):
    x = np.asfortranarray(np.arange(4, dtype=">f4").reshape(2, 2))
    np.save("x.npy", x)
    out, err = run("mul x.npy 2 --print -o y.npy --json")
    assert out == "0.0 2.0\n4.0 6.0\n" and json.loads(err)["output"] == "y.npy" and (np.load("y.npy") == 2 * x).all()
    assert run("mul x.npy 2 --print --in-place -q").out == run("mul y.npy 1 --print -o z.npz").out == out
    assert "standard output" in run("mul x.npy 2 --print -o /dev/stdout", 2).err
    assert run("mul x.npy 1e5 --dtype f16 --print", 2).out == ""


def test_people_see_a_0d_value(run):
    assert "0.30000000000000004" in run("reduce sum x.npy -o s.npy", x=np.array([0.1, 0.2])).out
    Path("b.yaml").write_text("jobs: [{name: total, op: reduce, inputs: [sum, x.npy], output: s.npy}]")
    assert "total = 0.30000000000000004" in run("run b.yaml").out


def test_a_batch_prints_only_values(run):
    jobs = [{"op": "reduce", "kind": kind, "x": "x.npy", "print": True} for kind in ("sum", "max")]
    Path("b.yaml").write_text(json.dumps({"jobs": jobs}))
    out, err = run("run b.yaml", x=np.array([1.5, 2]))
    assert out == "3.5\n2.0\n" and "reduce" in err


def test_python_prints_every_time(capsys):
    assert [tilecli.mul(np.ones(1), 3, print=True)[0] for _ in range(4)] == [3] * 4
    assert capsys.readouterr().out == "3.0\n" * 4


def test_tools_return_their_records(cli):
    x = np.arange(6.0)
    np.save("x.npy", x)
    assert tilecli.compare(x, Path("x.npy"))["status"] == "ok" and tilecli.compare(x, x + 1e-9, atol=1e-6)
    differs = tilecli.compare(x, x + 1)
    assert not differs and (differs["status"], differs["exit_code"]) == ("failed", 1)
    assert [each["shape"] for each in tilecli.info("x.npy", [[1, 2]])["details"]["arrays"]] == [[6], [1, 2]]
    Path("b.yaml").write_text('vars: {n: 4}\njobs: [{op: gen, shape: "{n}x{n}", output: a.npy}]')
    assert tilecli.run(Path("b.yaml"), set={"n": 7})["jobs"][0]["shape"] == [7, 7] == list(np.load("a.npy").shape)
    for call in (lambda: tilecli.info("missing.npy"), lambda: tilecli.run("b.yaml", set={"m": 1})):
        with pytest.raises(InputError):
            call()
