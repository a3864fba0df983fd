"""Puts before a matrix kernel's C what depends on the types: numbers, and loads and stores that convert."""

import struct
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import resources
from typing import NamedTuple

from tilecli_kernels import arithmetic, codecs, ir
from tilecli_kernels.arithmetic import Number, from_parts, parts
from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.gpu.unit import Source, Unit, unrolled, value_type
from tilecli_kernels.kernel import Port, stored_parts

# `Matrix` and, by whether the working type is wide, `Epilogue` of numbers.cu.
MATRIX = struct.Struct("4q5i4x")
EPILOGUE = {False: struct.Struct("3i4x4f"), True: struct.Struct("3i4x4d")}
UPPERS = {name: code for code, name in enumerate(["product", "unused", "zeros", "addend", "mirrored"])}
# The `reach` of a general matrix.
EVERYWHERE = 1 << 30


class Layout(NamedTuple):
    """How a factor lies in memory. It is `k_major` if the terms of a sum are adjacent.

    It can be copied `abs(run)` elements at a time; `run` is negative where those lie backwards.
    """

    k_major: bool
    run: int
    conjugated: bool = False

    def constants(self, name: str) -> dict[str, object]:
        return {f"{name}_{field.upper()}": value for field, value in self._asdict().items()}


def braced(items: Iterable[object]) -> str:
    """Returns a C initialiser."""
    return f"{{{', '.join(map(str, items))}}}"


@cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


class Template(Unit):
    """A kernel's C under construction, which sees `Real`, `Number`, `number(re, im)` and `quotient(a, b)`."""

    def __init__(self, dialect: Dialect, working: DType, **constants: object) -> None:
        super().__init__(dialect)
        self.working, self.precision = working, codecs.carrier(working)
        self.macros(PARTS=working.parts, LARGEST_PIVOT="0x1p1000" if working.is_wide else "0x1p110f", **constants)
        pair = f"struct __attribute__((aligned({working.size}))) {{ Real re, im; }}"
        self.define("Real", f"typedef {self.precision.name} Real;")
        self.define("Number", f"typedef {pair if working.is_complex else 'Real'} Number;")
        built = ["const Number z = {re, im};", "return z;"] if working.is_complex else ["return re;"]
        self.function("Number", "number", ["Real re", "Real im"], built)
        (a, a_names), (b, b_names) = self._parameter("a"), self._parameter("b")
        lines_of_quotient, quotient = self.statements(parts(arithmetic.div(a, b)), a_names | b_names)
        self.function("Number", "quotient", ["Number a", "Number b"], [*lines_of_quotient, self._returned(quotient)])

    def macros(self, **constants: object) -> None:
        for name, value in constants.items():
            self.define(name, f"#define {name} {int(value) if isinstance(value, bool) else value}")

    def _parameter(self, name: str) -> tuple[Number, dict[ir.Value, str]]:
        spelt = [f"{name}.re", f"{name}.im"] if self.working.is_complex else [name]
        names = {ir.node("parameter", self.precision, (), text): text for text in spelt}
        return from_parts(*names), names

    @staticmethod
    def _returned(given: list[str]) -> str:
        return f"return number({given[0]}, {given[1] if len(given) == 2 else 0});"

    def reads(self, ports: Mapping[str, Port | None]) -> None:
        """Defines `Number get(PORT_NAME, base, offset)`. A port of None is of the working type, and never cached."""
        cases: list[str] = []
        for name, port in ports.items():
            dtype = self.working if port is None else port.dtype
            if port is None:
                lines = [f"volatile GLOBAL const Real* v = (volatile GLOBAL const Real*)base + at * {dtype.parts};"]
            else:
                lines = [f"{value_type(dtype)} v[{dtype.parts}];", self.read(port, 1, "base", "at", "v")]
            value = self._returned([f"v[{part}]" for part in range(dtype.parts)])
            cases.append(
                f"{f'if (port == PORT_{name}) ' * (len(cases) < len(ports) - 1)}{{ {' '.join(lines)} {value} }}"
            )
        self.define("ports", f"enum {{ {', '.join(f'PORT_{name}' for name in ports)} }};")
        self.function("Number", "get", ["int port", "GLOBAL const u8* base", "i64 at"], cases)

    def writes(self, dtype: DType, *, saturate: bool = False, run: int = 0) -> None:
        """Defines `put(base, offset, Number)`, which rounds once, and `put_run` for `run` aligned neighbours."""
        value, names = self._parameter("value")
        lines, stored = self.statements(stored_parts(value, dtype, saturate=saturate), names)
        lines += [f"v[{dtype.parts} * n + {part}] = {each};" for part, each in enumerate(stored)]

        def storing(count: int, element: str) -> list[str]:
            each = unrolled("n", count, [f"const Number value = {element};", *lines])
            return [f"{value_type(dtype)} v[{count * dtype.parts}];", each, f"{self.store(dtype, count)}(base, at, v);"]

        self.function("void", "put", ["GLOBAL u8* base", "i64 at", "Number given"], storing(1, "given"))
        if run:
            parameters = ["GLOBAL u8* base", "i64 at", "const Number* given"]
            self.function("void", "put_run", parameters, storing(run, "given[n]"))

    def completed(self, name: str, threads: int, *files: str) -> Source:
        """Returns the source, followed by numbers.cu and these files, the last of which holds the kernel."""
        return Source(name, self.text(*map(_text, ("numbers.cu", *files))), threads)
