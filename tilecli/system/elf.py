"""Loads a cached kernel without LLVM, whose start takes longer than a small job and 160 MiB of address space.

LLVM's x86-64 objects for a JIT use the large code model, in which every reference is a plain 64-bit address. So linking
one is copying its sections and filling those addresses in. Any other object is left to LLVM.
"""

import ctypes
import mmap
import struct
from typing import NamedTuple

# The fields are those of the System V ABI: a 64-bit little-endian file, for x86-64.
_MAGIC, _EM_X86_64 = b"\x7fELF\2\1", 62
_SHT_PROGBITS, _SHT_SYMTAB, _SHT_RELA = 1, 2, 4
_SHF_WRITE, _SHF_ALLOC = 1, 2
_R_X86_64_64 = 1
_HEADER, _SECTION = struct.Struct("<18xH20xQ12xH"), struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL, _RELOCATION, _ADDRESS = struct.Struct("<I2xHQ8x"), struct.Struct("<QIIq"), struct.Struct("<Q")

_process = ctypes.CDLL(None)


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    # The section with a symbol table's names, and the section that a table of relocations applies to.
    link: int
    info: int
    alignment: int


def link(object_file: bytes, name: str) -> tuple[int, object] | None:
    """Returns the address of one of the object's functions and what keeps that valid, or None if it needs LLVM."""
    machine, table, count = _HEADER.unpack_from(object_file)
    if not object_file.startswith(_MAGIC) or machine != _EM_X86_64:
        return None
    sections = [_Section(*_SECTION.unpack_from(object_file, table + n * _SECTION.size)) for n in range(count)]
    contents = [object_file[section.offset : section.offset + section.size] for section in sections]
    if any(section.flags & _SHF_WRITE for section in sections):
        return None

    image, starts = bytearray(), dict[int, int]()
    for index, section in enumerate(sections):
        if section.type == _SHT_PROGBITS and section.flags & _SHF_ALLOC:  # code and constants, but no unwind tables
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[index] = len(image)
            image += contents[index]
    pages = mmap.mmap(-1, len(image), flags=mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(pages))

    symbol_table = next(index for index, section in enumerate(sections) if section.type == _SHT_SYMTAB)
    strings, names, addresses = contents[sections[symbol_table].link], list[str](), list[int | None]()
    for name_at, index, value in _SYMBOL.iter_unpack(contents[symbol_table]):
        names.append(strings[name_at : strings.index(0, name_at)].decode())
        addresses.append(base + starts[index] + value if index in starts else None)

    for section, content in zip(sections, contents, strict=True):
        if section.type == _SHT_RELA and section.info in starts:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(content):
                address = addresses[symbol] or _in_process(names[symbol])
                if kind != _R_X86_64_64 or address is None:
                    return None
                _ADDRESS.pack_into(image, starts[section.info] + offset, address + addend)
    pages[:] = image
    entry = addresses[names.index(name)]
    refused = _process.mprotect(ctypes.c_void_p(base), ctypes.c_size_t(len(image)), mmap.PROT_READ | mmap.PROT_EXEC)
    return None if refused or entry is None else (entry, pages)


def _in_process(name: str) -> int | None:
    """Returns the address of a function of the C library, such as `memset`."""
    return ctypes.cast(_process[name], ctypes.c_void_p).value if hasattr(_process, name) else None
