"""A C translation unit: scalar programs as statements, and the helper functions that they and the skeletons call."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.gpu.dialects import Dialect
from tilecli_kernels.ir import Routine, Type, Value
from tilecli_kernels.kernel import Port

VECTOR_BYTES = 16

_TYPEDEFS = """\
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef short i16;
typedef int i32;
typedef float f32;
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
"""
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_INFIX |= {"eq": "==", "ne": "!="}
_PRIMITIVES = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    "lt": "{signed}{0} < {signed}{1}",
    "le": "{signed}{0} <= {signed}{1}",
    "sar": "{signed}{0} >> {1}",
    "neg": "-({0})",
    "abs": "fabs({0})",
    "sqrt": "sqrt({0})",
    "fma": "fma({0}, {1}, {2})",
    "select": "{0} ? {1} : {2}",
    "convert": "({result}){signed}{0}",
    "extend": "{0}",
    "bitcast": "{reinterpret}({0})",
}
_OFFSETS = {"GLOBAL": "i64", "LOCAL": "int"}
_REINTERPRET = {ir.F32: "as_float", ir.F64: "as_double", ir.I32: "as_uint", ir.I64: "as_ulong"}


class Source(NamedTuple):
    """A source holds one kernel function, which takes buffers and then a struct of its other arguments by value."""

    name: str
    text: str
    threads: int
    # The bytes of `extern __shared__` memory that it uses; CUDA only.
    dynamic_shared: int = 0


def c_type(type: Type) -> str:
    """Integers are unsigned, so that they wrap."""
    return type.name if type.is_float or type == ir.BOOL else f"u{type.bits}"


def value_type(dtype: DType) -> str:
    return c_type(codecs.carrier(dtype))


def block(head: str, body: Iterable[str]) -> str:
    lines = (f"    {line}" for statement in body for line in statement.splitlines())
    return "\n".join([f"{head} {{", *lines, "}"])


def unrolled(variable: str, count: int, body: Iterable[str]) -> str:
    return block(f"UNROLL for (int {variable} = 0; {variable} < {count}; {variable}++)", body)


def _literal(value: Value) -> str:
    bits = f"{value.attribute:#x}{'ul' if value.type.bits == 64 else 'u'}"
    if not value.type.is_float:
        return f"(u64){bits}" if value.type == ir.I64 else bits
    number = ir.constant_number(value)
    if not math.isfinite(number):
        return f"{_REINTERPRET[value.type]}({bits})"
    return f"{number!r}{'f' if value.type == ir.F32 else ''}"


class Unit:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._definitions: dict[str, str] = {}

    def define(self, name: str, text: str) -> str:
        """Adds a definition after those made so far, once."""
        self._definitions.setdefault(name, text)
        return name

    def function(self, result: str, name: str, parameters: Iterable[str], body: Iterable[str]) -> str:
        return self.define(name, block(f"DEVICE {result} {name}({', '.join(parameters)})", body))

    def source(self, name: str, threads: int, parameters: Iterable[str], body: Iterable[str], head: str = "") -> Source:
        kernel = block(f"{head or f'KERNEL({threads})'} void {name}({', '.join(parameters)})", body)
        return Source(name, self.text(kernel), threads)

    def text(self, *rest: str) -> str:
        return "\n\n".join([self.dialect.prelude + _TYPEDEFS, *self._definitions.values(), *rest]) + "\n"

    def statements(self, roots: Sequence[Value], known: Mapping[Value, str]) -> tuple[list[str], list[str]]:
        """Returns one named temporary for each node that is not known, and the names of the roots."""
        names, lines = dict(known), list[str]()
        for value in ir.postorder(roots, lambda each: () if each in known else each.args):
            if value.op == "constant":
                names[value] = _literal(value)
            elif value not in names:
                expression = self._expression(value, [names[arg] for arg in value.args])
                names[value] = f"t{len(lines)}"
                lines.append(f"const {c_type(value.type)} {names[value]} = {expression};")
        return lines, [names[root] for root in roots]

    def assign(self, targets: Sequence[str], values: Sequence[Value], known: Mapping[Value, str]) -> list[str]:
        lines, results = self.statements(values, known)
        return [*lines, *(f"{target} = {result};" for target, result in zip(targets, results, strict=True))]

    def _expression(self, value: Value, args: list[str]) -> str:
        if value.op == "call":
            return f"{self.routine(value.attribute)}({', '.join(args)})"
        given = value.args[0].type
        if value.type == ir.BOOL and value.op == "xor":
            return f"{args[0]} != {args[1]}"
        return _PRIMITIVES[value.op].format(
            *args,
            signed="" if given.is_float else f"({given.name})",
            result=value.type.name,
            reinterpret=_REINTERPRET.get(value.type),
        )

    def routine(self, routine: Routine) -> str:
        if routine.name in self._definitions:
            return routine.name
        names = {parameter: f"a{index}" for index, parameter in enumerate(routine.parameters)}
        body = self._branching(routine, names) if routine.is_rare else self._replacement(routine.name)
        if body is None:
            lines, (result,) = self.statements([routine.result], names)
            body = [*lines, f"return {result};"]
        parameters = (f"{c_type(parameter.type)} {name}" for parameter, name in names.items())
        return self.function(c_type(routine.result.type), routine.name, parameters, body)

    def _branching(self, routine: Routine, names: Mapping[Value, str]) -> list[str]:
        """Returns the body of a rare routine, whose long path becomes a function of its own."""
        name, given = f"{routine.name}_path", routine.parameters[2:]
        lines, (result,) = self.statements([routine.result.args[1]], names)
        parameters = ", ".join(f"{c_type(each.type)} {names[each]}" for each in given)
        head = f"{self.dialect.out_of_line} {c_type(routine.result.type)} {name}({parameters})"
        self.define(name, block(head, [*lines, f"return {result};"]))
        return [f"if (a0) return {name}({', '.join(names[each] for each in given)});", "return a1;"]

    def _replacement(self, name: str) -> list[str] | None:
        direction, _, type_name = name.partition("_")
        dtype = dtypes.BY_NAME.get(type_name)
        if dtype and dtype in self.dialect.word_codecs and direction == "decode":
            return ["f32 v[4];", f"{self._unpack(dtype)}(a0, v);", "return v[0];"]
        if dtype and dtype in self.dialect.word_codecs and direction == "encode":
            return ["const f32 v[4] = {a0, 0.0f, 0.0f, 0.0f};", f"return (u16){self._pack(dtype)}(v);"]
        return [self.dialect.routines[name]] if name in self.dialect.routines else None

    def _unpack(self, dtype: DType) -> str:
        return self.function(
            "void", f"unpack_{dtype.name}", ["u32 word", "f32* v"], [self.dialect.word_codecs[dtype][0]]
        )

    def _pack(self, dtype: DType) -> str:
        return self.function("u32", f"pack_{dtype.name}", ["const f32* v"], [self.dialect.word_codecs[dtype][1]])

    def vector(self, dtype: DType, lanes: int) -> str:
        """Defines the type of `lanes` stored elements. They move in aligned accesses of up to 16 bytes."""
        size = lanes * dtype.size
        access, count = _accesses(size)
        members = [f"{access} access[{count}];", f"u{dtype.part_bits} part[{lanes * dtype.parts}];"]
        members += [f"u32 word[{size // 4}];"] * (size >= 4)
        name = f"{dtype.name}x{lanes}"
        return self.define(name, f"{block('typedef union', members)} {name};")

    def load(self, dtype: DType, lanes: int, space: str = "GLOBAL") -> str:
        """Defines `vector load(base, element offset)`, and returns its name."""
        vector = self.vector(dtype, lanes)
        access, count = _accesses(lanes * dtype.size)
        copy = unrolled("n", count, [f"raw.access[n] = (({space} const {access}*)(base + at * {dtype.size}))[n];"])
        parameters = [f"{space} const u8* base", f"{_OFFSETS[space]} at"]
        name = f"load_{space.lower()}_{vector}"
        return self.function(vector, name, parameters, [f"{vector} raw;", copy, "return raw;"])

    def load_shifted(self, dtype: DType, lanes: int) -> str:
        """Defines a `load` for narrow elements that start anywhere. It reads up to a word past the vector."""
        vector, count = self.vector(dtype, lanes), lanes * dtype.size // 4
        body = [
            f"{vector} raw;",
            f"base += at * {dtype.size};",
            "const u32 past = (u32)(u64)base % 4;",
            "GLOBAL const u32* words = (GLOBAL const u32*)(base - past);",
            unrolled("n", count, ["raw.word[n] = ((u64)words[n + 1] << 32 | words[n]) >> 8 * past;"]),
            "return raw;",
        ]
        return self.function(vector, f"load_shifted_{vector}", ["GLOBAL const u8* base", "i64 at"], body)

    def join(self, dtype: DType, lanes: int) -> str:
        """Defines `vector join(single elements)`, and returns its name."""
        vector, single = self.vector(dtype, lanes), self.vector(dtype, 1)
        fill = unrolled("n", lanes * dtype.parts, [f"raw.part[n] = each[n / {dtype.parts}].part[n % {dtype.parts}];"])
        # Left to itself, the compiler assembles narrow parts with 64-bit shifts.
        if dtype.size < 4 <= lanes * dtype.size:
            count = 4 // dtype.size
            terms = (f"each[{count} * n + {k}].part[0] * {1 << 8 * dtype.size * k}u" for k in range(count))
            fill = unrolled("n", lanes // count, [f"raw.word[n] = {' + '.join(terms)};"])
        return self.function(
            vector, f"join_{vector}", [f"const {single}* each"], [f"{vector} raw;", fill, "return raw;"]
        )

    def decode(self, port: Port, lanes: int) -> str:
        """Defines `void decode(vector, values)`. A complex element is two neighbouring values."""
        dtype, vector = port.dtype, self.vector(port.dtype, lanes)
        if self._by_words(dtype, lanes) and not port.swapped:
            body = unrolled(
                "n",
                lanes * dtype.size // 4,
                [f"{self._unpack(dtype.part)}(raw.word[n], v + {32 // dtype.part_bits} * n);"],
            )
        else:
            raw = ir.node("parameter", codecs.raw_type(dtype), (), 0)
            lines, (value,) = self.statements([codecs.decode(raw, dtype, swapped=port.swapped)], {raw: "raw.part[n]"})
            body = unrolled("n", lanes * dtype.parts, [*lines, f"v[n] = {value};"])
        name = f"decode_{'swapped_' * port.swapped}{vector}"
        return self.function("void", name, [f"{vector} raw", f"{value_type(dtype)}* v"], [body])

    def read(self, port: Port, lanes: int, base: str, at: str, values: str) -> str:
        """Returns a statement that loads and decodes."""
        return f"{self.decode(port, lanes)}({self.load(port.dtype, lanes)}({base}, {at}), {values});"

    def store(self, dtype: DType, lanes: int, space: str = "GLOBAL") -> str:
        """Defines `void store(base, element offset, values)`, which rounds and encodes them."""
        vector = self.vector(dtype, lanes)
        if self._by_words(dtype, lanes):
            fill = unrolled(
                "n",
                lanes * dtype.size // 4,
                [f"raw.word[n] = {self._pack(dtype.part)}(v + {32 // dtype.part_bits} * n);"],
            )
        else:
            value = ir.node("parameter", codecs.carrier(dtype), (), 0)
            lines, (raw,) = self.statements([codecs.encode(value, dtype)], {value: "v[n]"})
            fill = unrolled("n", lanes * dtype.parts, [*lines, f"raw.part[n] = {raw};"])
        access, count = _accesses(lanes * dtype.size)
        copy = unrolled("n", count, [f"(({space} {access}*)(base + at * {dtype.size}))[n] = raw.access[n];"])
        parameters = [f"{space} u8* base", f"{_OFFSETS[space]} at", f"const {value_type(dtype)}* v"]
        return self.function("void", f"store_{space.lower()}_{vector}", parameters, [f"{vector} raw;", fill, copy])

    def _by_words(self, dtype: DType, lanes: int) -> bool:
        return dtype.part in self.dialect.word_codecs and lanes * dtype.size >= 4


def _accesses(size: int) -> tuple[str, int]:
    width = min(size, VECTOR_BYTES)
    return {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}[width], size // width
