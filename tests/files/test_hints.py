"""A hint that is followed leads to the right result."""

import gzip
import json
import lzma
import os
import pathlib
import pickle
import re
import subprocess
import tarfile
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import tilecli
from files.disk import load, npy_bytes, refusal
from tilecli.errors import InputError

X = np.array([[0, 1, -2], [0.5, 1.5, 448]])
MODULES = {"numpy": np, "scipy": scipy, "json": json, "pickle": pickle, "pathlib": pathlib, "tilecli": tilecli}


def hint_of(action, *arguments, **options):
    with pytest.raises(InputError) as caught:
        action(*arguments, **options)
    return caught.value.hint


def quoted(hint):
    return re.findall("`([^`]*)`", hint)


def text(content, encoding="utf-8"):
    return lambda file: file.write(content.encode(encoding))


CONVERTIBLE = {
    "commas": text("0,1,-2\n0.5,1.5,448\n"),
    "spaces": text("# a comment, with a comma\n 0 1 -2\n .5 1.5 448"),
    "headings": text('Run two\r\na,b,c\r\n"0","1","-2"\r\n0.5,1.5,448\r\n', "utf-8-sig"),
    "decimal commas": text("a;b;c\n0;1;-2\n0,5;1,5;448\n"),
    "tabs and decimal commas": text("0\t1\t-2\n0,5\t1,5\t448\n"),
    "an index": text(",a,b,c\n0,0,1,-2\n1,0.5,1.5,448\n"),
    "utf-16": text("0\t1\t-2\r\n0.5\t1.5\t448\r\n", "utf-16"),
    "json": text(json.dumps(X.tolist())),
    "pickle": lambda file: pickle.dump(X, file),
    "old pickle": lambda file: pickle.dump(X, file, 2),
    "matlab": lambda file: scipy.io.savemat(file, {"x": X}),
    "dense market": lambda file: scipy.io.mmwrite(file, X),
    "sparse market": lambda file: scipy.io.mmwrite(file, scipy.sparse.coo_array(X)),
    "sparse": lambda file: scipy.sparse.save_npz(file, scipy.sparse.csr_array(X)),
}


@pytest.mark.parametrize("cell", ["", "NA", "+inf", "Infinity", "\u22121"])
def test_no_hint_skips_a_row_of_data(cell):
    Path("t.csv").write_text(f"{cell},2,3\n4,5,6\n")
    assert "skiprows" not in hint_of(tilecli.load, "t.csv")


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", CONVERTIBLE)
def test_the_code_in_a_hint_converts_a_foreign_file_and_replaces_nothing(kind):
    with open("it's {x}.npy", "wb") as file:
        CONVERTIBLE[kind](file)
    before = Path(file.name).read_bytes()
    exec(quoted(hint_of(load, file.name))[0], MODULES | {"NAME": "x"})
    np.testing.assert_array_equal(load("it's {x}-2.npy"), X)
    assert Path(file.name).read_bytes() == before


def test_the_command_in_a_hint_unpacks_a_file():
    Path("a b.npy.gz").write_bytes(gzip.compress(npy_bytes(X)))
    subprocess.run(quoted(hint_of(load, "a b.npy.gz"))[0], shell=True, check=True)
    np.testing.assert_array_equal(load("a b.npy"), X)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (bytes(512) + b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"MATLAB 7.3 MAT-file".ljust(512) + b"\x89HDF\r\n\x1a\n", "MATLAB 7.3"),
        (b"SIMPLE  =                    T".ljust(2880), "FITS"),
        (b"II*\0\x08\0\0\0", "TIFF"),
        (b"MM\0+\0\x08\0\0", "TIFF"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2) + bytes(9), "PyTorch"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b'{\n "metadata": {"total_size": 8},\n "weight_map": {}}', "sharded checkpoint"),
        (b"\x89PNG\r\n\x1a\n", "PNG"),
        (b"PAR1\x15\x04", "Parquet"),
        (b"CDF\x01\0\0\0\0", "NetCDF"),
        (lzma.compress(b"x"), "xz"),
        (tarfile.TarInfo("x.npy").tobuf(), "tar"),
        (b"\x80\x03\x80\x3f" * 4, "raw dump"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named(content, name):
    Path("x.npy").write_bytes(content)
    assert name in refusal(load, "x.npy")


def test_a_pytorch_zip_is_named_by_commands_that_list_members(cli):
    with zipfile.ZipFile("m.pt", "w") as archive:
        for name in ("m/data.pkl", "m/data/0", "m/version"):
            archive.writestr(name, b"123")
    assert "PyTorch" in cli.run("info", "m.pt", code=2).err


def test_a_hint_spells_an_operand_as_its_batch_file_must():
    os.mkdir("project")
    np.savez("project/x.npz", a=X.astype(ml_dtypes.float8_e4m3fn), b=X)
    member = quoted(hint_of(load, "x.npz", "project"))[0]
    typed = quoted(hint_of(load, member, "project"))[0]
    np.testing.assert_array_equal(load(typed, "project").astype(float), X)


@pytest.mark.parametrize("name", ["m.csv", "m.TXT", "m.h5", "m.h5:w", "m.tif", "m.mat", "m.pt", "m.npy.gz", "m.csv "])
def test_another_format_s_suffix_is_refused_in_every_door(cli, name):
    x = cli.file(X)
    assert "`m.npy`" in cli.run("add", x, 1, "-o", name, code=2).err
    assert "`m.npy`" in hint_of(tilecli.save, name, X)
    assert "`m.npy`" in hint_of(tilecli.add, X, 1, output=name)
    jobs = [{"op": "add", "inputs": [x, 1], "output": output} for output in ("first.npy", name)]
    Path("b.yaml").write_text(json.dumps({"jobs": jobs}))
    assert "`m.npy`" in cli.run("run", "b.yaml", code=2).err
    assert sorted(os.listdir()) == ["b.yaml", x]


@pytest.mark.parametrize("name", ["m", "m.0.5", "m.out", "m.csv.npy", "a.csv/m", "m.npz:a.csv"])
def test_a_name_that_promises_no_other_format_is_written(name):
    tilecli.save(name, X)
    np.testing.assert_array_equal(load(name), X)


def test_an_array_under_another_format_s_suffix_is_still_updated_in_place(cli):
    Path("x.csv").write_bytes(npy_bytes(X))
    cli.run("add", "x.csv", 1, "--in-place")
    np.testing.assert_array_equal(load("x.csv"), X + 1)


READERS = {
    "csv": lambda path: np.loadtxt(path, delimiter=","),
    "txt": np.loadtxt,
    "json": lambda path: json.loads(Path(path).read_text()),
    "mat": lambda path: scipy.io.loadmat(path)["result"],
}


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("x", [np.array(0.1), X[0], X.astype(ml_dtypes.bfloat16), np.stack([X, X / 3])], ids=range(4))
def test_the_hint_for_another_format_s_suffix_gives_that_format(suffix, x):
    np.save("m.npy", -X)
    name, code = quoted(hint_of(tilecli.save, f"m.{suffix}", x))[:2]
    tilecli.save(name, x)
    exec(code, dict(MODULES))
    np.testing.assert_array_equal(np.ravel(READERS[suffix](f"m.{suffix}")), x.astype(float).ravel())
    np.testing.assert_array_equal(load("m.npy"), -X)
