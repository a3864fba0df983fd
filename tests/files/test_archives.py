import json
import os
import time
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from files.disk import assert_same, load, npy_bytes, read, refusal, save
from tilecli.checkpoints.reading import read_checkpoint
from tilecli.files import Destination, open_array, verify_unchanged
from tilecli.host import numpy_dtype
from tilecli_kernels import dtypes

X = np.float32([[0, 1, -2], [0.5, 1.5, 448]])


def write_safetensors(path, **arrays):
    safetensors.numpy.save_file(arrays, path)


WRITERS = [("x.npz", np.savez), ("x.npz", np.savez_compressed), ("x.safetensors", write_safetensors)]


@pytest.mark.parametrize(("path", "write"), WRITERS)
def test_members(path, write):
    members = {"h.0.weight": X, "a/b:c": X.astype("i2"), "w@int32": -X, "w": 2 * X, "é": np.array(1.5), "none": X[:0]}
    write(path, **members)
    for name, array in members.items():
        assert_same(load(f"{path}:{name}"), array)
    assert_same(load(f"{path}:w@uint32"), (2 * X).view("u4"))
    assert read_checkpoint(path).members.keys() == members.keys()
    assert "`h.0.weight`" in refusal(load, path)
    assert "did you mean `h.0.weight`" in refusal(load, f"{path}:h.0.wieght")
    assert "shape of its own" in refusal(load, f"{path}:w@f32:6")


@pytest.mark.parametrize(("path", "write"), WRITERS)
def test_a_sole_member_needs_no_name_and_the_suffix_does_not_matter(path, write):
    write(path, only=X)
    os.rename(path, "x.npy")
    assert_same(load("x.npy"), X)
    assert_same(load("x.npy@int32"), X.view("i4"))


@pytest.mark.parametrize(("path", "write"), WRITERS)
def test_every_cut_is_refused(path, write):
    write(path, a=X, b=X)
    whole = Path(path).read_bytes()
    for size in range(0, len(whole), 3):
        Path(path).write_bytes(whole[:size])
        assert path in refusal(load, f"{path}:a")


@pytest.mark.parametrize(("path", "write"), WRITERS)
@pytest.mark.parametrize("pause", [0, 0.03])
def test_an_archive_rewritten_with_the_same_size_and_time_is_read_afresh(path, write, pause):
    for first in (10, 15, 12):
        write("new." + path, **{f"m{index}": np.uint8([index]) for index in range(first, first + 20)})
        Path(path).write_bytes(Path("new." + path).read_bytes())
        os.utime(path, (0, 0))
        time.sleep(pause)
        assert [load(f"{path}:m{index}")[0] for index in (20, 21)] == [20, 21]


def test_shards_read_in_turn_have_their_headers_parsed_once(monkeypatch):
    for shard in range(40):
        write_safetensors(f"{shard}.safetensors", **{f"m{index}": X + shard for index in range(20)})
    time.sleep(0.03)
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **options: parsed.append(text) or loads(text, **options))
    for index in range(3):
        for shard in range(40):
            assert_same(load(f"{shard}.safetensors:m{index}"), X + shard)
    assert len(parsed) == 40


@pytest.mark.parametrize(("path", "write"), WRITERS)
def test_any_number_of_members_take_few_descriptors(path, write):
    write(path, **{f"m{index:03}": X + index for index in range(150)})
    before = len(os.listdir("/dev/fd"))
    views = [member.view() for member in read_checkpoint(path).members.values()]
    for _ in range(2):
        assert [read(view)[0, 0] for view in views] == list(range(150))
        verify_unchanged(views)
        assert len(os.listdir("/dev/fd")) <= before + 34


def test_members_that_cannot_be_read_are_listed_and_stop_no_others():
    np.savez("x.npz", label=np.array(["run"]), pickled=np.array([{}]), table=np.zeros(2, "f4,i4"), x=X)
    with zipfile.ZipFile("x.npz", "a") as archive:
        archive.writestr("notes.pkl", b"?")
    text = f'{{"scales": {member("F8_E3M4", (2,), (0, 2))}, "packed": {member("I4", (4,), (2, 4))}, '
    text += f'"x": {member(shape=(2, 3), offsets=(4, 28))}}}'
    Path("x.safetensors").write_bytes(len(text).to_bytes(8, "little") + text.encode() + bytes(4) + X.tobytes())
    listed = {
        each.place: each for path in ("x.npz", "x.safetensors") for each in read_checkpoint(path).members.values()
    }
    for spelling in ("x.npz:x", "x.safetensors:x"):
        assert_same(read(listed.pop(spelling).view()), X)
    causes = ["text", "objects", "records", "not a .npy", "does not support", "not whole bytes"]
    for each, cause in zip(listed.values(), causes, strict=True):
        assert each.dtype is None and cause in refusal(each.view)
    assert listed["x.safetensors:packed"].shape == (4,)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_archives_zipped_by_hand(method):
    x = np.asfortranarray(X).astype(">f4")
    with zipfile.ZipFile("x.zip", "w", method) as archive:
        archive.mkdir("data")
        archive.writestr("data/x.npy", npy_bytes(x))
        archive.writestr("__MACOSX/data/._x.npy", b"attributes")
    for spelling in ("x.zip", "x.zip:data/x", "x.zip:data/x.npy"):
        assert_same(load(spelling), x)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_that_packs_well_is_unpacked_in_little_memory(method):
    with zipfile.ZipFile("x.npz", "w", method) as archive:
        archive.writestr("x.npy", npy_bytes(np.append(np.zeros(3 << 20), 7)))
    tracemalloc.start()
    try:
        view = open_array("x.npz")
        assert read(view[-2:,]).tolist() == [0, 7]
        view.memory.verify_unchanged()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("boxes", [np.s_[(50, 0), (0, 0)], np.s_[(0, 0), (50, 0)], np.s_[(0,), (0,)]])
def test_the_checksum_is_checked_however_a_member_is_read(write, damaged, boxes):
    write("x.npz", np.random.default_rng(0).random((100, 100)))
    content = bytearray(Path("x.npz").read_bytes())
    content[-1000] ^= damaged
    Path("x.npz").write_bytes(content)

    def read_boxes():
        view = open_array("x.npz")
        parts = [read(view[row : row + 50, col : col + 100]) for row, col in zip(*boxes, strict=True)]
        view.memory.verify_unchanged()
        return parts

    if damaged:
        assert "damaged" in refusal(read_boxes)
    else:
        assert_same(read_boxes()[-1], np.load("x.npz")["arr_0"][:50])


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("names", "spelling", "cause"),
    [([], "", "no arrays"), (["m/data.pkl", "m/data/0"], "", "PyTorch"), (["a.npy", "a.npy"], ":a", "several members")],
)
def test_archives_that_hold_no_such_array(names, spelling, cause):
    with zipfile.ZipFile("x.npz", "w") as archive:
        for name in names:
            archive.writestr(name, npy_bytes(X))
    assert cause in refusal(load, "x.npz" + spelling)


def test_a_refusal_names_the_member():
    np.savez("x.npz", a=X, b=np.array([{}]))
    assert refusal(load, "x.npz:b").startswith("x.npz:b: it holds Python objects")


def member(dtype="F32", shape=(6,), offsets=(0, 24)):
    return json.dumps({"dtype": dtype, "shape": shape, "data_offsets": offsets})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'{{"a": {member(offsets=(0, 48))}}}', "cut short"),
        (f'{{"a": {member(offsets=(-24, 0))}}}', "overlap"),
        (f'{{"a": {member(offsets=(24, 0))}}}', "offsets"),
        (f'{{"a": {member()}, "b": {member()}}}', "overlap"),
        (f'{{"a": {member()}, "a": {member()}}}', "each name once"),
        (f'{{"a": {member(shape=(7,))}}}', "28 bytes"),
        (f'{{"a": {member(shape=None)}}}', "shape"),
        (f'{{"a": {member("I4", (48,))}}}', "`I4`"),
        (f'{{"a": {member("F8_E3M4", (24,))}}}', "@uint8"),
        ('{"a": ' + "[" * 50000, "JSON"),
    ],
    ids=range(10),
)
def test_safetensors_headers_that_lie(text, cause):
    Path("x.safetensors").write_bytes(len(text).to_bytes(8, "little") + text.encode() + X.tobytes())
    assert cause in refusal(load, "x.safetensors:a")


def test_the_limit_of_a_safetensors_header():
    with open("x.safetensors", "wb") as file:
        file.write((100_000_001).to_bytes(8, "little") + b"{")
        file.truncate(200_000_000)
    assert "100 MB" in refusal(load, "x.safetensors")


@pytest.mark.parametrize(
    "dtype", [dtype for dtype in dtypes.ALL if dtype != dtypes.C128 and dtype.code_bits >= 8], ids=repr
)
def test_safetensors_agree_with_the_library(dtype):
    x = abs(X / 4).astype(numpy_dtype(dtype))
    save("ours.safetensors:w", x)
    write_safetensors("theirs.safetensors", w=x)
    ours, theirs = (safetensors.deserialize(Path(f"{who}.safetensors").read_bytes()) for who in ("ours", "theirs"))
    assert ours == theirs
    assert_same(load("theirs.safetensors"), x)


@pytest.mark.parametrize("x", [X, X[:0], np.array(1j), X.astype(ml_dtypes.bfloat16), np.arange(400_000.0)])
def test_numpy_opens_an_npz_result(x):
    save("x.npz", x)
    save("y.NPZ:größe", x)
    assert_same(np.load("x.npz")["result"].view(x.dtype), x)
    assert_same(np.load("y.NPZ")["größe"].view(x.dtype), x)
    assert_same(load("y.NPZ"), x)


@pytest.mark.parametrize("boxes", [np.s_[(1, 0), (0, 0)], np.s_[(0, 1, 0), (0, 0, 0)], np.s_[(0, 0), (0, 1)]])
def test_the_checksum_is_right_however_a_member_is_written(boxes):
    want = np.zeros((2, 3), "f4")
    with Destination.parse("x.npz").create(dtypes.F32, want.shape) as view:
        for value, (row, col) in enumerate(zip(*boxes, strict=True), 1):
            box = np.s_[row : row + 1, col:]
            want[box] = value
            view.memory.write(view[box], memoryview(want[box].tobytes()))
    assert_same(np.load("x.npz")["result"], want)


@pytest.mark.parametrize(("path", "write"), WRITERS)
def test_other_members_are_never_lost(path, write):
    write(path, a=X, b=X)
    before = Path(path).read_bytes()
    os.symlink(path, "link.npy")
    for spelling in (path, f"{path}:a", f"{path}:c", "link.npy"):
        assert "would lose" in refusal(save, spelling, X)
    assert "member of an archive" in refusal(Destination.replacing, open_array(f"{path}:a"))
    assert Path(path).read_bytes() == before
    Path(path).write_bytes(before[:-30])
    assert "may hold other members" in refusal(save, path, X)


@pytest.mark.parametrize(("path", "write"), WRITERS)
def test_a_sole_member_is_replaced_under_its_own_name(path, write):
    write(path, a=X)
    assert f"`{path}:a`" in refusal(save, path, X)
    save(f"{path}:a", -X, [open_array(path)])
    assert_same(load(f"{path}:a"), -X)


def test_an_archive_that_appears_during_the_run_is_kept():
    def write_while_another_does():
        with Destination.parse("x.npz:a").create(dtypes.F32, (1,)):
            save("x.npz:b", X)

    assert "`b`" in refusal(write_while_another_does)
    assert os.listdir() == ["x.npz"]
    assert list(np.load("x.npz")) == ["b"]


def test_safetensors_metadata_is_kept():
    safetensors.numpy.save_file({"w": X}, "x.safetensors", {"format": "pt"})
    save("x.safetensors:w", -X)
    with safetensors.safe_open("x.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}
        assert_same(file.get_tensor("w"), -X)


def test_what_an_archive_cannot_hold():
    assert "complex128" in refusal(Destination.parse("x.safetensors").validate, dtypes.C128, (1,))
    assert "__metadata__" in refusal(save, "x.safetensors:__metadata__", X)
    assert "name of a member" in refusal(save, "x.npz:", X)
    assert "name of a member" in refusal(save, "x.npz:a\0b", X)
    assert "too long" in refusal(save, "x.npz:" + "a" * 70000, X)
    assert not os.listdir()
