"""Reads and writes the header of a .safetensors file.

The library's own NumPy loader fails on fp8, and its writer needs the whole array in memory.
"""

import json
import math
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import starmap
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple

from tilecli.errors import RAISE_THE_LIMIT, InputError, is_out_of_memory
from tilecli.files.layout import DAMAGED, Layout, NamedArray, brief, checked_shape, require_size
from tilecli.files.sources import ByteSource, Cursor
from tilecli.files.storage import FileStorage
from tilecli.views import Shape
from tilecli_kernels import dtypes

MAX_HEADER = 100_000_000
METADATA = "__metadata__"
_CODES = {
    dtypes.E2M1: "F4",
    dtypes.E2M3: "F6_E2M3",
    dtypes.E3M2: "F6_E3M2",
    **{dtype: f"F8_{dtype.name.upper()}" for dtype in dtypes.ALL if dtype.is_inexact and dtype.code_bits == 8},
    dtypes.BF16: "BF16",
    **{dtype: f"F{8 * dtype.size}" for dtype in (dtypes.F16, dtypes.F32, dtypes.F64)},
    **{dtype: f"{dtype.kind[0].upper()}{8 * dtype.size}" for dtype in dtypes.ALL if dtype.kind in ("int", "uint")},
    dtypes.BOOL: "BOOL",
    dtypes.C64: "C64",
}
_BY_CODE = {code: dtype for dtype, code in _CODES.items()}
_INT = frozenset({int})
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class Entry(NamedTuple):
    """What the header says of one member that is about to be written."""

    name: str
    code: str
    shape: Shape
    nbytes: int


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
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            message = f"its header of {length:,} bytes is too large to read in this memory"
            raise InputError(message, RAISE_THE_LIMIT) from None
        self.metadata = self._entries.pop(METADATA, None)
        covered = 0
        for begin, end in sorted(starmap(_span, self._entries.items())):
            if begin != covered:
                raise InputError("its members overlap or leave gaps", DAMAGED)
            covered = end
        require_size(covered, source.size() - self._start)

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def locate(self, name: str) -> tuple[Layout, int, int]:
        """Returns a member's layout, and the position and the size of its data."""
        entry = self._entries[name]
        shape, (begin, end) = entry.get("shape"), entry["data_offsets"]
        # The cache would take 1.0 and true for 1. It does the other checks, once for each shape.
        is_whole = type(shape) is list and _INT.issuperset(map(type, shape))
        layout = _layout(entry["dtype"], tuple(shape) if is_whole else checked_shape(shape, 0), end - begin)
        return layout, self._start + begin, end - begin

    def open(self, source: ByteSource, name: str) -> tuple[Layout, FileStorage]:
        layout, start, _ = self.locate(name)
        return layout, storage_at(source, start, layout.stored_type)


@lru_cache(1024)
def _layout(code: str, shape: Shape, nbytes: int) -> Layout:
    """The cache also makes the many members of one type and shape share one object."""
    dtype = _BY_CODE.get(code)
    width, bits = (dtype.size, _PACKED_BITS.get(code, 0)) if dtype else (0, 0)
    layout = Layout(dtype, width, checked_shape(shape, width), stored_type=code, packed_bits=bits).fitted_to(nbytes)
    if math.prod(shape) * bits % 8:
        raise InputError(f"its {math.prod(shape):,} elements of {bits} bits do not fill whole bytes", DAMAGED)
    if layout.nbytes != nbytes and not layout.refusal:
        raise InputError(f"its shape and type take {layout.nbytes:,} bytes, and it has {nbytes:,}", DAMAGED)
    return layout


def storage_at(source: ByteSource, start: int, code: str) -> FileStorage:
    """Returns the storage of a member of the type that `code` names, whose data begins at byte `start`."""
    if code not in _PACKED_BITS:
        return FileStorage(source, start)
    from tilecli.files.packing import PackedStorage

    return PackedStorage(source, start, _PACKED_BITS[code])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError
    return entries


def _span(name: str, entry: Any) -> tuple[int, int]:
    try:  # a `match` takes five times as long, and a model may have very many members
        begin, end = entry["data_offsets"]
        if isinstance(entry["dtype"], str) and isinstance(begin, int) and isinstance(end, int) and begin <= end:
            return begin, end
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"its member `{brief(name)}` has no proper type and offsets", DAMAGED)


def entry_for(array: NamedArray) -> Entry:
    """Returns an array's entry in a header, or refuses an array that the format cannot hold."""
    name, dtype, shape = array
    if dtype not in _CODES:
        raise InputError(f"safetensors has no {dtype.numpy_name} type", "write a .npy or .npz file")
    if name == METADATA:
        raise InputError(f"safetensors reserves the name `{METADATA}`", "choose another name")
    code, count = _CODES[dtype], math.prod(shape)
    bits = _PACKED_BITS.get(code, 8 * dtype.size)
    if count * bits % 8:
        message = f"safetensors packs {dtype.name}, and the {count:,} elements of `{name}` do not fill whole bytes"
        raise InputError(message, "write a .npy or .npz file, which has a byte for each element")
    return Entry(name, code, shape, count * bits // 8)


def header(entries: Iterable[Entry], metadata: object = None) -> bytes:
    """Returns the header of a file whose members follow it in this order."""
    fields = [f'"{METADATA}":{json.dumps(metadata, separators=(",", ":"))}'] if metadata else []
    end = 0
    for name, code, shape, nbytes in entries:
        begin, end = end, end + nbytes
        fields.append(
            f'{encode_basestring_ascii(name)}:{{{_type_and_shape(code, shape)},"data_offsets":[{begin},{end}]}}'
        )
    text = "{" + ",".join(fields) + "}"
    text += " " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise InputError(f"its header would take {len(text):,} bytes, and the limit is 100 MB", "write a folder")
    return len(text).to_bytes(8, "little") + text.encode()


@lru_cache(1024)
def _type_and_shape(code: str, shape: Shape) -> str:
    return json.dumps({"dtype": code, "shape": shape}, separators=(",", ":"))[1:-1]
