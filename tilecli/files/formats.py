"""Tells formats apart by their first bytes, as a file's suffix may be wrong or missing."""

import re
from typing import Literal

from tilecli.errors import InputError
from tilecli.files import npy
from tilecli.files.sources import Cursor, Source

Format = Literal["npy", "npz", "safetensors"]
_SAVE = "load it in Python and write it with `numpy.save`"
_FOREIGN = (
    (rb"\x80[\x02-\x05]", "a Python pickle, which tilecli never loads", _SAVE),
    (rb"\x1f\x8b|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd", "compressed", "unpack it, or pipe it in as the operand `-`"),
    (rb"\x89HDF", "an HDF5 file", "read it with h5py and write it with `numpy.save`"),
    (rb"MATLAB \d", "a MATLAB file", "read it with `scipy.io.loadmat` and write it with `numpy.save`"),
    (rb"%%MatrixMarket", "a Matrix Market file", "read it with `scipy.io.mmread` and write it with `numpy.save`"),
    (rb"GGUF", "a GGUF model", "use the model's .safetensors files"),
    (rb"version https://git-lfs", "a Git LFS pointer, not the data", "fetch the data with `git lfs pull`"),
    (
        rb"(\xef\xbb\xbf)?(\xef\xbf\xbd|\xc2\x93|\xe2\x80\x9c|\?)NUMPY|\xff\xfe..N\0U\0M\0P\0Y",
        "a .npy file that was spoilt by being handled as text",
        "copy or write it again in binary mode",
    ),
    (
        rb"\xff\xfe|\xfe\xff|[^\0-\x08\x0e-\x1f]+\Z",
        "text, such as a CSV file, and not a .npy array",
        "read it with `numpy.loadtxt` and write it with `numpy.save`",
    ),
)


def sniff(source: Source) -> Format | None:
    head = Cursor(source).read(16)
    if head and npy.MAGIC.startswith(head[: len(npy.MAGIC)]):
        return "npy"
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return "npz"
    return "safetensors" if head[5:8] == b"\0\0\0" and head[8:].lstrip().startswith(b"{") else None


def refusal(source: Source) -> InputError:
    """Says what a file of no known format seems to be."""
    head = Cursor(source).read(256)
    if not head:
        return InputError("it is empty", "check that the program that writes it has finished")
    for pattern, what, hint in _FOREIGN:
        if re.match(pattern, head, re.DOTALL):
            return InputError(f"it is {what}", hint)
    hint = "if it is a raw dump, give its type and shape after its name: `dump.bin@f32:128x256`"
    return InputError("it is not a .npy, .npz or .safetensors file", hint)
