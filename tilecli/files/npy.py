"""Reads and writes the header of a .npy file.

NumPy's own reader takes 100 ms to import, and rejects the fp8 files that ml_dtypes writes.
"""

import ast
import re
from collections.abc import Callable
from functools import lru_cache

from tilecli.errors import InputError
from tilecli.files.layout import DAMAGED, Layout, checked_shape
from tilecli.views import Shape
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

MAGIC = b"\x93NUMPY"
MAX_HEADER = 1 << 20
# Padding aside, no array of numbers has a header this long.
_MAX_WORDING = 2048
_ALIGNMENT = 64
_KIND_CODES = {"float": "f", "complex": "c", "int": "i", "uint": "u", "bool": "b"}
_BY_CODE = {f"{_KIND_CODES[dtype.kind]}{dtype.size}": dtype for dtype in dtypes.ALL}
_BY_CODE |= {"f1": dtypes.E5M2, "f2": dtypes.F16, "V2": dtypes.BF16}
# C's letters, where their size is the same on every platform.
_LETTERS = zip("efdFD?bhiqBHIQ", "f2 f4 f8 c8 c16 b1 i1 i2 i4 i8 u1 u2 u4 u8".split(), strict=True)  # noqa: SIM905
_BY_CODE |= {letter: _BY_CODE[code] for letter, code in _LETTERS}
_TEXT = ("it holds text, not numbers", "if the text spells numbers, save `.astype(float)` of it")
_RECORDS = ("it holds records, not plain numbers", "save one field: `numpy.save(path, array['name'])`")
_REFUSALS = {
    "O": ("it holds Python objects (a pickle), which tilecli never loads", "save a plain array of numbers"),
    "U": _TEXT,
    "S": _TEXT,
    "a": _TEXT,
}
# What some writers put around a value. NumPy 2 itself does, when a shape is made of its own integers.
_WRAPPED = re.compile(
    r"""(?:\b(?:np|numpy)\.)?\b(?:u?int(?:8|16|32|64|p|c|_)?|u?long(?:long)?|str_|dtype|array|Size)
    \(\ ?(\d+|'[^']*'|\[[\d, ]*\])(?:,\ ?dtype=\w+)?\ ?\)""",
    re.VERBOSE,
)
_TRUTH = re.compile(r"(?<=:) ?(?:(?:np|numpy)\.)?(true|false)_?(?= ?[,}])", re.IGNORECASE)


def read_header(read: Callable[[int], bytes]) -> tuple[Layout, int]:
    """Reads a header from the start of a stream, and returns the layout and the header's length."""

    def exactly(count: int) -> bytes:
        data = read(count)
        if len(data) < count:
            raise InputError("it is cut short inside its header", "check that it was written or copied to the end")
        return data

    magic = read(len(MAGIC))
    if not magic or not MAGIC.startswith(magic):
        raise InputError("it is not a .npy array", "save it with `numpy.save`")
    major, minor = exactly(2)
    if major not in (1, 2, 3) or minor:
        raise InputError(f"its format version is {major}.{minor}", "tilecli reads versions 1.0, 2.0 and 3.0")
    length_bytes = 2 if major == 1 else 4
    length = int.from_bytes(exactly(length_bytes), "little")
    if length > MAX_HEADER:
        raise InputError(f"its header claims {length:,} bytes, and the limit is 1 MiB", DAMAGED)
    text = exactly(length).decode("utf-8" if major == 3 else "latin-1", "replace")
    text = " ".join(text.strip(" \t\r\n\0").split())
    if len(text) > _MAX_WORDING:  # parsing takes some 500 bytes of memory for each byte
        has_records = re.search(r"descr.: ?\[", text)
        raise InputError(*_RECORDS) if has_records else InputError("its header describes no array", DAMAGED)
    return _parse(text), len(MAGIC) + 2 + length_bytes + length


@lru_cache(256)
def _parse(text: str) -> Layout:
    # Python 2 wrote sizes as `2L`. Escapes occur only in the field names of records, and a bad one prints a warning.
    text = re.sub(r"(?<=\d)L(?=\s*[,)])", "", text).replace("\\", "/").replace("torch.Size", "Size")
    text = _TRUTH.sub(lambda found: found[1].title(), _WRAPPED.sub(r"\1", text))
    try:
        fields = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        fields = None
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise InputError("its header is not a dictionary of `descr`, `fortran_order` and `shape`", DAMAGED)
    fortran, shape = fields["fortran_order"], fields["shape"]
    if not isinstance(fortran, int) or fortran not in (0, 1):
        raise InputError("its `fortran_order` is neither True nor False", DAMAGED)
    element = _element(fields["descr"])
    shape = (shape,) if isinstance(shape, int) else shape  # `(6)`, from a writer that forgot the comma
    return element._replace(shape=checked_shape(shape, element.width), fortran=bool(fortran))


def _element(descr: object) -> Layout:
    """Returns the layout of a 0-d array of the type that a header's `descr` names."""
    match descr:
        case str() if descr:
            return _plain_element(descr)
        case [("", str(inner))] if inner:  # as `dtype.descr` spells a plain type
            return _plain_element(inner)
        case [(str(name), str(inner))] if name in dtypes.BY_NAME:
            named, element = dtypes.BY_NAME[name], _plain_element(inner)
            if element.width == named.size and (element.dtype == named or element.stored_type.startswith(("V", "u"))):
                return element._replace(dtype=named, stored_type=name)
    if isinstance(descr, list):
        return Layout(None, 0, (), stored_type="records", refusal=_RECORDS)
    raise InputError("its `descr` does not name a type", DAMAGED)


def _plain_element(descr: str) -> Layout:
    code = descr[1:] if descr.startswith(("<", ">", "|", "=")) else descr
    # NumPy counts bytes, so its `f16` is a long double.
    dtype = None if code == "f16" else _BY_CODE.get(code) or dtypes.BY_NAME.get(code)
    sized = re.fullmatch(r"[A-Za-z]([0-9]{1,9})(\[\w+\])?", code)
    width = dtype.size if dtype else int(sized[1]) if sized else 0
    refusal = _REFUSALS.get(code[:1]) if sized or len(code) == 1 else None
    return Layout(dtype, width, (), swapped=descr.startswith(">") and width != 1, stored_type=code, refusal=refusal)


@lru_cache(256)
def header(dtype: DType, shape: Shape) -> bytes:
    """Returns the header of a little-endian array in C order."""
    if dtype.is_inexact and dtype.size == 1:
        descr = f"[('{dtype.numpy_name}', '|V1')]"
    else:
        code = "V" if dtype == dtypes.BF16 else _KIND_CODES[dtype.kind]
        descr = f"'{'|' if dtype.size == 1 else '<'}{code}{dtype.size}'"
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {tuple(map(int, shape))}, }}"
    text += " " * (-(len(MAGIC) + 4 + len(text) + 1) % _ALIGNMENT) + "\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()
