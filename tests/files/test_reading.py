import gzip
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from files.disk import assert_same, load, npy_bytes, read, refusal, with_header
from tilecli.errors import DiskError
from tilecli.files import Destination, open_array, operand_path, readahead, runs, scratch
from tilecli_kernels import dtypes

X = np.float32([[0, 1, -2], [0.5, 1.5, 448]])
CODES = ["f2", "f4", "f8", "c8", "c16", "b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


@pytest.mark.parametrize("code", CODES)
def test_what_numpy_writes(code):
    for shape in [(), (0,), (3, 0, 2), (5,), (1, 4), (2, 3, 4)]:
        values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        for byte_order, order, version in zip("<><>", "CCFF", [(1, 0), (2, 0), (3, 0), (1, 0)], strict=True):
            array = (values * (1 + 2j) if code[0] == "c" else values).astype(byte_order + code)
            Path("x.npy").write_bytes(npy_bytes(np.array(array, byte_order + code, order=order), version))
            assert_same(load("x.npy"), np.asarray(array))


@pytest.mark.parametrize(
    "text",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }\n",
        "{u'descr': u'<f4', u'fortran_order': False, u'shape': (2, 3)}",
        '{"shape":(2,3,),"fortran_order":False,"descr":"=f4"}\r\n',
        " {'descr': 'float32', 'fortran_order': False, 'shape': [2, 3]}\0\0\0",
        "{'descr': '<f4', 'fortran_order': np.False_, 'shape': (np.int64(2), numpy.uint32(3)), }",
        "{'descr': dtype('<f4'), 'fortran_order': 0, 'shape': torch.Size([2, 3])}",
        "{'descr': [('', '<f4')], 'fortran_order': false, 'shape': array([2, 3], dtype=int32)}",
        "{'descr': '<f', 'fortran_order': False, 'shape': (2, 3, )}  \n",
    ],
)
def test_headers_in_other_styles_with_unaligned_data(text):
    Path("x.npy").write_bytes(with_header(text, X.tobytes()))
    assert_same(load("x.npy"), X)


@pytest.mark.parametrize(
    ("descr", "suffix", "name"),
    [
        *[(descr, "", "bfloat16") for descr in ("<V2", "|V2", "bfloat16", [("bfloat16", "<u2")])],
        *[(descr, "", "float8_e5m2") for descr in ("<f1", "float8_e5m2", [("float8_e5m2", "|V1")])],
        *[(descr, "", "float8_e4m3fn") for descr in ("float8_e4m3fn", [("float8_e4m3fn", "|V1")])],
        ("<V1", "@e4m3", "float8_e4m3fn"),
        ("|u1", "@float8_e5m2", "float8_e5m2"),
        ("<i2", "@BF16", "bfloat16"),
        ("<V2", "@fp16", "float16"),
        ("|V4", "@f32", "float32"),
    ],
)
def test_spellings_of_narrow_types(descr, suffix, name):
    want = X.astype(name)
    Path("x.npy").write_bytes(
        with_header(str({"descr": descr, "fortran_order": False, "shape": (2, 3)}), want.tobytes())
    )
    assert_same(load("x.npy" + suffix), want)


def test_another_type_keeps_the_byte_order():
    np.save("x.npy", X.astype(ml_dtypes.bfloat16).view("u2").astype(">u2"))
    assert_same(load("x.npy@bf16"), X.astype(ml_dtypes.bfloat16))


def test_types_that_are_ambiguous_or_do_not_fit():
    np.save("x.npy", X.astype(ml_dtypes.float8_e4m3fn))
    assert "x.npy@e4m3" in refusal(load, "x.npy")
    assert "x.npy@e4m3" in refusal(load, "x.npy@f32")
    np.save("half.npy", X.astype("f2"))
    assert "--dtype" in refusal(load, "half.npy@f32")
    assert "did you mean `e4m3`" in refusal(load, "x.npy@e4m4")
    assert "not a type" in refusal(load, "x.npy@")
    assert "no member `a`" in refusal(load, "x.npy:a")


@pytest.mark.parametrize("descr", ["<g2", ">g2", "binary16"])
def test_an_unknown_type_is_read_only_as_one_of_its_width(descr):
    want = X.astype(">f2" if descr[0] == ">" else "<f2")
    content = with_header(str({"descr": descr, "fortran_order": False, "shape": (2, 3)}), want.tobytes())
    Path("x.npy").write_bytes(content)
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("a.npy", content)
    for spelling in ("x.npy", "x.npz:a"):
        assert_same(load(f"{spelling}@f16"), want)
        assert f"`{spelling}@uint16`" in refusal(load, spelling)
        assert "16 bits" in refusal(load, f"{spelling}@e4m3")
    assert "another type" in refusal(Destination.replacing, open_array("x.npy@f16"))


def test_dates_are_read_as_counts_but_text_and_objects_never():
    np.save("x.npy", np.array([3, 5], "M8[s]"))
    assert "`x.npy@int64`" in refusal(load, "x.npy")
    assert load("x.npy@int64").tolist() == [3, 5]
    for array, cause in [(np.array(["ab"]), "text"), (np.array([{}]), "objects")]:
        np.save("x.npy", array)
        assert cause in refusal(load, "x.npy@int64")


def test_raw_dumps():
    X.tofile("dump.bin")
    for shape in ("2x3", "2X3", "2,3", "(2, 3)"):
        assert_same(load(f"dump.bin@f32:{shape}"), X)
    assert_same(load("dump.bin@uint16:12"), X.reshape(-1).view("u2"))
    Path("none.bin").touch()
    assert load("none.bin@f64:0x3").shape == (0, 3)
    assert "holds 6 elements" in refusal(load, "dump.bin@f32:2x2")
    assert "holds 6 elements" in refusal(load, "dump.bin@f32:2x4")
    assert "not a shape" in refusal(load, "dump.bin@f32:2x-3")
    assert "larger than any file" in refusal(load, f"dump.bin@f32:0x{10**20}")
    assert "@f32:128x256" in refusal(load, "dump.bin@f32")
    np.save("x.npy", X)
    assert "leave the shape out" in refusal(load, "x.npy@f32:2x3")


@pytest.mark.parametrize(
    "name", ["a b [1].npy", "a.npz:x", "x.npy@e4m3", "a=b@c:d", "\x1b[31m\n", "\udcff", "no suffix"]
)
def test_a_path_that_exists_is_taken_whole(name):
    os.mkdir("in:f@lder")
    np.savez("in:f@lder/a.npz", x=np.zeros(1))
    np.save("in:f@lder/x.npy", np.zeros(1, "u1"))
    Path("in:f@lder", name).write_bytes(npy_bytes(X))
    assert_same(load(name, "in:f@lder"), X)
    assert_same(load(f"in:f@lder/{name}@int32"), X.view("i4"))


def test_the_path_of_an_operand_that_is_not_written_yet():
    spellings = ["x.npy", "x.npy@e4m3", "x.npz:a@bf16", "x@f32:2x3", "me@home.npy", "12:30.npy"]
    paths = ["x.npy", "x.npy", "x.npz", "x", "me@home.npy", "12:30.npy"]
    assert [operand_path(spelling, "out") for spelling in spellings] == [f"out/{path}" for path in paths]


def header(descr="'<f4'", order="False", shape="(2, 3)"):
    return with_header(f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}}}", X.tobytes())


BROKEN = [
    (b"", "empty"),
    (b"1,2,3\n4,5,6\n", "CSV"),
    ("\ufeffa;b\r\n1,5;2\r\n".encode(), "CSV"),
    ("1\t2\r\n".encode("utf-16"), "CSV"),
    (pickle.dumps([1.0]), "pickle"),
    (gzip.compress(npy_bytes(X), mtime=0), "compressed"),
    (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    (npy_bytes(X).decode(errors="replace").encode(), "as text"),
    (npy_bytes(X).replace(b"\n", b"\r\n"), "more data"),
    (npy_bytes(X)[:3], "cut short"),
    (npy_bytes(X)[:40], "cut short"),
    (npy_bytes(X)[:-1], "cut short"),
    (npy_bytes(X) * 2, "several arrays"),
    (npy_bytes(np.array([{}])), "pickle"),
    (npy_bytes(np.array(["1"])), "text"),
    (npy_bytes(np.zeros(2, "M8[s]")), "dates"),
    (npy_bytes(np.zeros(2, [("a", "f4")])), "records"),
    (npy_bytes(np.zeros(2, [("float32", "i4")])), "records"),
    (b"\x93NUMPY\4\0" + npy_bytes(X)[8:], "version is 4.0"),
    (b"\x93NUMPY\2\0\xff\xff\xff\xff", "1 MiB"),
    (header(descr="'<f12'", shape="(2,)"), "long doubles"),
    (header(descr="'float8_e3m4'"), "float8_e3m4"),
    (header(descr="None"), "descr"),
    (header(order="'False'"), "fortran_order"),
    (header(shape="(-2, -3)"), "shape"),
    (header(shape="(6.0,)"), "shape"),
    (header(shape="(True, 6)"), "shape"),
    (header(shape=f"({10**15},)"), "cut short"),
    (header(shape=f"({2**62 + 6},)"), "larger than any file"),
    (header(shape=str((1,) * 32 + (6,))), "33 axes"),
    (header(shape="(" * 1000), "header"),
    (header(shape="-" * 1900 + "6"), "header"),
    (header(shape="(" + "1," * 30000 + ")"), "header"),
    (header(descr=str([(f"f{n}", "<f4") for n in range(1000)])), "records"),
    (header(shape="open('ran', 'w')"), "header"),
]


@pytest.mark.parametrize(("content", "cause"), BROKEN, ids=[cause for _, cause in BROKEN])
def test_what_is_no_array_is_refused_by_name(content, cause):
    Path("bad.npy").write_bytes(content)
    message = refusal(open_array, "bad.npy")
    assert message.startswith("bad.npy: ")
    assert cause in message
    assert os.listdir() == ["bad.npy"]


def test_the_longest_header():
    text = b"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}".ljust(1 << 20)
    Path("x.npy").write_bytes(b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text + X.tobytes())
    assert_same(load("x.npy"), X)


def test_missing_files_and_folders():
    np.save("weights.npy", X)
    assert "did you mean `weights.npy`" in refusal(load, "weights")
    assert "did you mean `weights.npy`" in refusal(load, "wieghts.npy")
    np.save("layer_11.npy", X)
    assert "did you mean" not in refusal(load, "layer_12.npy")
    assert "did you mean `weights.npy`" in refusal(load, "weights", os.getcwd())
    assert refusal(load, "gone.npz:a@bf16").startswith("gone.npz: no such file")
    assert "no folder `out`" in refusal(load, "out/x.npy")
    assert "folder" in refusal(load, ".")
    assert "name of a file" in refusal(load, "a\0b")
    os.symlink("gone.npy", "link.npy")
    assert "link to `gone.npy`" in refusal(load, "link.npy")


@pytest.fixture(params=["python", "compiled"])
def loop(request, monkeypatch):
    monkeypatch.setattr(runs, "_COMPILED_AFTER", 0 if request.param == "compiled" else 1 << 62)


@pytest.mark.parametrize("order", "CF")
def test_any_box_is_read_and_written(order, loop):
    rng = np.random.default_rng(0)
    x = np.asarray(rng.random((4, 5, 6, 7)), order=order)
    np.save("x.npy", x)
    view, copy, want = open_array("x.npy"), scratch(dtypes.F64, x.shape), np.zeros(x.shape)
    for _ in range(100):
        box = tuple(
            slice(*sorted(rng.integers(0, n + 1, 2).tolist())) if rng.random() < 0.6 else slice(None) for n in x.shape
        )
        assert_same(read(view[box]), x[box])
        assert_same(read(view[box].transposed), x[box].swapaxes(-1, -2))
        copy.memory.write(copy[box], memoryview(bytearray(x[box].tobytes())))
        want[box] = x[box]
    assert_same(read(copy), want)
    assert_same(read(view.laid_out((4,), (sum(view.strides),))), x[(np.arange(4),) * 4])
    assert_same(read(view[:1, :].broadcast(x.shape)), np.broadcast_to(x[..., :1, :], x.shape))


@pytest.mark.parametrize("cached", [False, True])
def test_a_file_that_is_not_cached_is_brought_in_once_and_in_order(monkeypatch, cached):
    x, positions = np.random.default_rng(0).random((1024, 1024)), []
    np.save("x.npy", x)
    monkeypatch.setattr(readahead, "_is_cached", lambda descriptor, position: cached)
    monkeypatch.setattr(readahead, "read_at", lambda descriptor, into, position: positions.append(position))
    view = open_array("x.npy")
    read(view[:, :1])
    assert not positions
    for box in (np.s_[256:512, :], np.s_[:256, :], np.s_[:, 512:], np.s_[:, :512]):
        assert_same(read(view[box]), x[box])
    assert positions == ([] if cached else [*range(128, 8 << 20, 1 << 20)])


def test_an_input_that_shrinks_is_an_error(loop):
    np.save("x.npy", np.ones((100, 100)))
    view = open_array("x.npy")
    read(view[:1, :])
    os.truncate("x.npy", 30000)
    for part in (view, view[:, :10]):
        assert "x.npy: the file changed" in refusal(read, part, kind=DiskError)


def test_an_input_replaced_after_its_header_was_read_is_not_misread():
    np.save("x.npy", X)
    view = open_array("x.npy")
    np.save("y.npy", X.view("i4"))
    os.replace("y.npy", "x.npy")
    assert "changed" in refusal(read, view, kind=DiskError)


def test_open_arrays_hold_no_descriptors_and_outlast_a_change_of_folder():
    np.save("x.npy", X)
    np.savez_compressed("x.npz", X)
    before = len(os.listdir("/dev/fd"))
    views = [open_array(name) for name in ["x.npy", "x.npz"] * 20]
    assert len(os.listdir("/dev/fd")) <= before
    os.chdir("..")
    assert_same(read(views[0]), X)
    assert_same(read(views[1]), X)


def pipe(content):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=(content,), daemon=True).start()
    return "pipe"


def test_a_pipe_is_read_in_any_order_and_by_two_operands():
    x = np.asfortranarray(np.random.default_rng(0).random((1000, 1000)))
    first, second = open_array(pipe(npy_bytes(x))), open_array("pipe")
    assert_same(read(first[900:, :]), x[900:])
    assert_same(read(second), x)
    first.memory.verify_unchanged()


def test_two_operands_must_agree_on_a_pipe_s_length():
    first = open_array(pipe(bytes(1 << 23)) + f"@uint8:{1 << 23}")
    assert "cut short" in refusal(open_array, f"pipe@f16:{1 << 23}")
    assert not read(first).any()


@pytest.mark.parametrize("count", [10, 1 << 20])
@pytest.mark.parametrize(("change", "cause"), [(-1, "cut short"), (1, "more data")])
def test_a_pipe_of_the_wrong_length(count, change, cause):
    whole = npy_bytes(np.zeros(count))
    assert cause in refusal(load, pipe((whole + b"\0")[: len(whole) + change]))


def test_dumps_and_archives_in_pipes():
    assert_same(load(pipe(X.tobytes()) + "@f32:2x3"), X)
    os.unlink("pipe")
    np.savez_compressed("x.npz", a=X, b=-X)
    assert_same(load(pipe(Path("x.npz").read_bytes()) + ":b"), -X)


def test_endless_streams_are_refused():
    assert "not a .npy" in refusal(load, "/dev/zero")
    assert "more data" in refusal(load, "/dev/zero@f32:4")


def test_a_plain_file_needs_no_heavy_import():
    np.save("x.npy", X)
    script = (
        "import sys; from tilecli.files import *; x = open_array('x.npy')\n"
        "with Destination.parse('y.npy').create(x.dtype, x.shape, [x]): pass\n"
        "print(*{'numpy', 'llvmlite', 'zlib_ng', 'tilecli.files.archives'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""
