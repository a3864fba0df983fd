"""Whatever the bytes or the spelling, the answer is the right array or a refusal with a hint."""

import io
import random
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from files.disk import assert_same, load, npy_bytes
from tilecli.errors import InputError
from tilecli.files import Destination
from tilecli_kernels import dtypes

ROUNDS = 600
X = np.arange(24, dtype="f4").reshape(2, 3, 4)
WORDS = [b"(", b")", b"[", b"]", b"{", b"}", b",", b":", b"'", b'"', b"\\", b"-", b"0", b"1e9", b"9" * 20, b"L", b"\0"]
WORDS += [
    b"True",
    b"null",
    b"None",
    b">",
    b"V1",
    b"O",
    b"\xff" * 4,
    b"\xff" * 8,
    b"\n",
    b"#",
    b"1j",
    b"()",
    b"[]",
    b"if",
]


def npz_bytes(method):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in {"a.npy": X, "b.npy": X.T}.items():
            archive.writestr(zipfile.ZipInfo(name), npy_bytes(array), method)
    return stream.getvalue()


FORMATS = {
    "npy": (npy_bytes(X), "", np.load),
    "npy3": (npy_bytes(X.T.astype(">f8"), (3, 0)), "", np.load),
    "npz": (npz_bytes(zipfile.ZIP_STORED), ":a", lambda path: X),  # the checksum lets no other values through
    "deflated": (npz_bytes(zipfile.ZIP_DEFLATED), ":b", lambda path: X.T),
    "bzip2": (npz_bytes(zipfile.ZIP_BZIP2), ":a", lambda path: X),
    "lzma": (npz_bytes(zipfile.ZIP_LZMA), ":a", lambda path: X),
    "safetensors": (
        safetensors.numpy.save({"a": X, "b": X}),
        ":a",
        lambda path: safetensors.numpy.load_file(path)["a"],
    ),
}


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) if rng.random() < 0.5 else 80)
        word = rng.choice(WORDS) if rng.random() < 0.6 else rng.randbytes(1)
        content[at : at + (len(word) if rng.random() < 0.85 else rng.randrange(4))] = word
    return content


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMATS)
def test_damaged_files(name):
    content, member, reference = FORMATS[name]
    rng, agreed, refused = random.Random(name), 0, 0
    for index in range(ROUNDS):
        path = Path(str(index))
        path.write_bytes(mutated(content, rng))
        try:
            got = load(f"{path}{member}")
        except InputError as error:
            assert error.hint and error.place
            refused += 1
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                want = reference(path)
        except Exception:  # the libraries refuse some harmless variations
            continue
        assert_same(got, want.view(got.dtype) if want.dtype.kind == "V" else want)
        agreed += 1
    assert agreed > 10 and refused > 100


def test_spellings():
    np.save("x.npy", X)
    np.savez("x.npz", a=X, b=X)
    X.tofile("raw")
    words = [
        "x.npy",
        "x.npz",
        "raw",
        ".safetensors",
        ":",
        ":a",
        "@",
        "@f32",
        "@f32:24",
        "@int32",
        "x",
        "2",
        "0",
        "²",
        " ",
    ]
    words += ["\0", "\n", "\udcff", "\ud800", "9" * 5000, ",", "(", "=", "*", "raw/"]
    rng, opened = random.Random(0), 0
    for _ in range(2 * ROUNDS):
        spelling = "".join([rng.choice(words[:4]), *rng.choices(words, k=rng.randint(0, 3))])
        try:
            assert load(spelling).tobytes() == X.tobytes()
            opened += 1
        except InputError as error:
            assert error.hint
        try:
            Destination.parse(spelling).validate(dtypes.F32, (2,))
        except InputError as error:
            assert error.hint
    assert opened > 50
