import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tilecli
from support import assert_same

X = np.arange(40 * 50 * 60, dtype="f4").reshape(40, 50, 60)


def spelt(index):
    def entry(each):
        if isinstance(each, slice):
            return ":".join("" if bound is None else str(bound) for bound in (each.start, each.stop, each.step))
        return "..." if each is ... else str(each)

    return f"[{', '.join(map(entry, index if isinstance(index, tuple) else (index,))) or '()'}]"


@pytest.mark.parametrize(
    "operand", ["c.npy", "fortran.npy", "packed.npz:x", "x.safetensors:x", "dump.bin@f32:40x50x60"]
)
def test_an_index_means_what_it_does_in_numpy(operand):
    np.save("c.npy", X)
    np.save("fortran.npy", np.asfortranarray(X.astype(">f4")))
    np.savez_compressed("packed.npz", x=X, y=X[0])
    tilecli.save("x.safetensors:x", X)
    X.tofile("dump.bin")

    @settings(max_examples=40)
    @given(st.one_of(basic_indices(X.shape, allow_newaxis=True), st.just(np.s_[::-1, ::2, ::-3])))
    def check(index):
        assert_same(tilecli.load(operand + spelt(index)), np.asarray(X[index]))

    check()


@pytest.mark.parametrize("memory", ["4K", "1G"])
def test_commands_take_parts(cli, backend, memory):
    name, options = cli.file(X), ("--backend", backend, "--memory", memory)
    got = cli.result("add", f"{name}[3, ::-1, 1::2]", f"{name}[-1, :, 0, None]", *options, "--check")
    assert_same(got, X[3, ::-1, 1::2] + X[-1, :, 0, None])
    got = cli.result("gemm", f"{name}[0, 3::-1, :5]", f"{name}[:5, 0][:, 2:9:3]", *options)
    assert_same(got, X[0, 3::-1, :5] @ X[:5, 0, 2:9:3])
    cli.run("compare", f"{name}[::-2, 7]", X[::-2, 7])
    assert cli.json("info", f"{name}[..., ::-7]")["details"]["arrays"][0]["min"] == 3


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="it needs Linux's count of the bytes read")
def test_only_the_part_is_read():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    np.lib.format.open_memmap("huge.npy", "w+", "f4", (1 << 16, 1 << 14))
    tilecli.load("huge.npy[0, ::2]")
    before = bytes_read()
    assert tilecli.load("huge.npy[::-8192, ::2]").shape == (8, 1 << 13)
    assert bytes_read() - before < 1 << 20


def test_a_name_that_exists_is_taken_whole():
    np.save("x.npy", X[0])
    tilecli.save("y.npy", X[1])
    os.rename("y.npy", "x.npy[0]")
    np.savez("a.npz", **{"w": X[0], "w[0]": X[2]})
    for spelling, want in {"x.npy[0]": X[1], "x.npy[0][1]": X[1, 1], "a.npz:w[0]": X[2], "a.npz:w[1]": X[0, 1]}.items():
        assert_same(tilecli.load(spelling), want)
    assert_same(tilecli.load("a.npz:w[0][3]"), X[2, 3])
    assert_same(tilecli.load("x.npy[1]@int32"), X[0, 1].view("i4"))


@pytest.mark.parametrize(
    ("index", "said"),
    [("40", "outside axis 0"), ("0,0,0,0", "4 axes"), ("::0", "step"), ("...,...", "one `...`"), ("[0,1]", "basic")],
)
def test_a_bad_index_is_refused(cli, index, said):
    assert said in cli.refuses("mul", f"{cli.file(X)}[{index}]", 2)


def test_a_part_is_never_written(cli):
    name = cli.file(X)
    assert "a part" in cli.run("mul", f"{name}[:2]", 2, "--in-place", code=2).err
    assert "a part" in cli.run("mul", name, 2, "-o", f"{name}[:2]", code=2).err
    assert os.listdir() == [name]
    assert_same(tilecli.load(name), X)
