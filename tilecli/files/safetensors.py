"""Reads and writes the header of a .safetensors file.

The library's own NumPy loader fails on fp8, and its writer needs the whole array in memory.
"""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any

from tilecli.errors import InputError
from tilecli.files.layout import DAMAGED, Layout, NamedArray, brief, checked_shape, require_size
from tilecli.files.sources import ByteSource, Cursor
from tilecli.files.storage import FileStorage
from tilecli_kernels import dtypes

MAX_HEADER = 100_000_000
METADATA = "__metadata__"
_CODES = {
    dtypes.E4M3: "F8_E4M3",
    dtypes.E5M2: "F8_E5M2",
    dtypes.BF16: "BF16",
    dtypes.BOOL: "BOOL",
    **{dtype: f"F{8 * dtype.size}" for dtype in (dtypes.F16, dtypes.F32, dtypes.F64)},
    **{dtype: f"{dtype.kind[0].upper()}{8 * dtype.size}" for dtype in dtypes.ALL if dtype.kind in ("int", "uint")},
    dtypes.C64: "C64",
}
_BY_CODE = {code: dtype for dtype, code in _CODES.items()}


class Index:
    """The header of a .safetensors file."""

    def __init__(self, source: ByteSource) -> None:
        file = Cursor(source)
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER:
            raise InputError(f"its header claims {length:,} bytes, and the limit is 100 MB", DAMAGED)
        self.nbytes, self._start = length, 8 + length
        if self._start > source.size():
            raise InputError("it is cut short inside its header", "check that it was written or copied to the end")
        try:
            self._entries: dict[str, Any] = json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError):
            raise InputError("its header is not JSON with each name once", DAMAGED) from None
        except MemoryError:
            raise InputError(f"its header of {length:,} bytes is too large to read in this memory", DAMAGED) from None
        self.metadata = self._entries.pop(METADATA, None)
        covered = 0
        for begin, end in sorted(_span(name, entry) for name, entry in self._entries.items()):
            if begin != covered:
                raise InputError("its members overlap or leave gaps", DAMAGED)
            covered = end
        require_size(covered, source.size() - self._start)

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def open(self, source: ByteSource, name: str) -> tuple[Layout, FileStorage]:
        entry = self._entries[name]
        code, (begin, end) = entry["dtype"], entry["data_offsets"]
        dtype = _BY_CODE.get(code)
        width = dtype.size if dtype else 0
        layout = Layout(dtype, width, checked_shape(entry.get("shape"), width), stored_type=code).fitted_to(end - begin)
        if layout.nbytes != end - begin and not layout.refusal:
            raise InputError(f"its shape and type take {layout.nbytes:,} bytes, and it has {end - begin:,}", DAMAGED)
        return layout, FileStorage(source, self._start + begin)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError
    return entries


def _span(name: str, entry: object) -> tuple[int, int]:
    match entry:
        case {"dtype": str(), "data_offsets": [int(begin), int(end)]} if begin <= end:
            return begin, end
    raise InputError(f"its member `{brief(name)}` has no proper type and offsets", DAMAGED)


def header(arrays: Sequence[NamedArray], metadata: object = None) -> bytes:
    """Returns the header of a file whose members follow it in this order."""
    entries: dict[str, object] = {METADATA: metadata} if metadata else {}
    end = 0
    for name, dtype, shape in arrays:
        if dtype not in _CODES:
            raise InputError(f"safetensors has no {dtype.numpy_name} type", "write a .npy or .npz file")
        if name == METADATA:
            raise InputError(f"safetensors reserves the name `{METADATA}`", "choose another name")
        begin, end = end, end + math.prod(shape) * dtype.size
        entries[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [begin, end]}
    text = json.dumps(entries, separators=(",", ":"))
    text += " " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text.encode()
