"""Writes one LLVM function: instructions, loops, and scalar programs over vectors of any width."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

from tilecli_kernels import codecs, dtypes, ir
from tilecli_kernels.ir import Type, Value


class Processor(NamedTuple):
    # Without the instructions, LLVM would convert f16 by calling helpers that a JIT may not find.
    converts_f16: bool


_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une", "neg": "fneg"}
_INTEGER = {"shr": "lshr", "sar": "ashr", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "fma": "fma", "bswap": "bswap"}
CACHE_LINE = 64
BYTE = Type("i8", 8)
_HALF = Type("f16", 16, is_float=True)


def _decode_f16(raw: Value) -> Value:
    return ir.node("bitcast", _HALF, (raw,)).to(ir.F32)


def rounded_to_f16(x: Value) -> Value:
    """Returns the bits that the processor's instruction gives, in which a NaN may have any sign and payload."""
    return ir.node("bitcast", ir.I16, (x.to(_HALF),))


def _encode_f16(x: Value) -> Value:
    bits = rounded_to_f16(x)
    return ir.select((bits & 0x7FFF) > 0x7C00, codecs.quiet_nan(dtypes.F16), bits)


def _swap_bytes(raw: Value) -> Value:
    return ir.node("bswap", raw.type, (raw,))


_EVERYWHERE: dict[str, Callable[..., Value]] = {f"swap_bytes_i{bits}": _swap_bytes for bits in (16, 32, 64)}
_WITH_F16 = _EVERYWHERE | {"decode_f16": _decode_f16, "encode_f16": _encode_f16}


def scalar_type(type: Type) -> str:
    return {16: "half", 32: "float", 64: "double"}[type.bits] if type.is_float else f"i{type.bits}"


def vector_type(type: Type, width: int) -> str:
    return f"<{width} x {scalar_type(type)}>"


def _literal(value: Value) -> str:
    text = str(value.attribute)
    if value.type.is_float:
        text = "0x" + struct.pack(">d", ir.constant_number(value)).hex()
    return f"splat ({scalar_type(value.type)} {text})"


def _conversion(source: Type, target: Type) -> str:
    widens = target.bits > source.bits
    if source.is_float and target.is_float:
        return "fpext" if widens else "fptrunc"
    if source.is_float or target.is_float:
        return "fptosi" if source.is_float else "sitofp"
    return "sext" if widens else "trunc"


class Builder:
    """Operands are LLVM text: a register or a literal. Indices are i64."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._replacements = _WITH_F16 if processor.converts_f16 else _EVERYWHERE
        self._lines: list[str] = []
        self._slots: list[str] = []
        self._declarations: dict[str, None] = {}
        self._block = "entry"

    def module(self, parameters: str) -> str:
        """Returns the whole text, whose function is named `kernel`."""
        head = f"define void @kernel({parameters}) nounwind {{"
        return "\n".join([head, "entry:", *self._slots, *self._lines, "  ret void", "}", *self._declarations, ""])

    def emit(self, instruction: str) -> str:
        name = f"%t{len(self._lines)}"
        self._lines.append(f"  {name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def index(self, op: str, a: str | int, b: str | int) -> str:
        if op in ("smin", "smax"):
            return self.intrinsic("i64", f"{op}.i64", ("i64", a), ("i64", b))
        return self.emit(f"{op} i64 {a}, {b}")

    def product(self, factors: Sequence[str]) -> str:
        return reduce(partial(self.index, "mul"), factors, "1")

    def pieces(self, whole: str, part: str | int) -> str:
        """Returns the quotient, rounded up."""
        return self.index("udiv", self.index("add", whole, self.index("sub", part, 1)), part)

    def variable(self, initial: int) -> str:
        """Returns a pointer to an index on the stack."""
        slot = self.stack(ir.I64, 1)
        self.do(f"store i64 {initial}, ptr {slot}")
        return slot

    def intrinsic(self, result: str, name: str, *args: tuple[str, str | int]) -> str:
        self._declarations[f"declare {result} @llvm.{name}({', '.join(type for type, _ in args)})"] = None
        return self.emit(f"call {result} @llvm.{name}({', '.join(f'{type} {arg}' for type, arg in args)})")

    def prefetch(self, pointer: str) -> None:
        self._declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        self.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")

    def shuffle(self, vector: str, a: str, b: str, picks: Sequence[int]) -> str:
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        return self.emit(f"shufflevector {vector} {a}, {vector} {b}, <{len(picks)} x i32> <{mask}>")

    def splat(self, single: str, type: Type, width: int) -> str:
        """Returns a vector of one element, repeated."""
        return single if width == 1 else self.shuffle(vector_type(type, 1), single, "poison", [0] * width)

    def stack(self, type: Type, count: str | int) -> str:
        """Room of a fixed size is taken once, even if it is asked for in a loop."""
        instruction = f"alloca {scalar_type(type)}, i64 {count}, align 64"
        if isinstance(count, str):
            return self.emit(instruction)
        self._slots.append(f"  %slot{len(self._slots)} = {instruction}")
        return f"%slot{len(self._slots) - 1}"

    def load(self, array: str, index: str | int, type: Type, width: int) -> str:
        pointer = self.emit(f"getelementptr {scalar_type(type)}, ptr {array}, i64 {index}")
        return self.emit(f"load {vector_type(type, width)}, ptr {pointer}, align 1")

    def store(self, array: str, index: str | int, type: Type, width: int, vector: str) -> None:
        pointer = self.emit(f"getelementptr {scalar_type(type)}, ptr {array}, i64 {index}")
        self.do(f"store {vector_type(type, width)} {vector}, ptr {pointer}, align 1")

    def _begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    @contextmanager
    def loop(self, start: str | int, stop: str | int, step: int = 1) -> Iterator[str]:
        """Yields the counter of `for (i = start; i < stop; i += step)`."""
        with self.carrying_loop(start, stop, step, (), ()) as (counter, _):
            yield counter

    @contextmanager
    def carrying_loop(
        self, start: str | int, stop: str | int, step: int, types: Sequence[str], initial: Sequence[str]
    ) -> Iterator[tuple[str, list[str]]]:
        """Also yields a list of values. The body puts their next ones in it, and afterwards it holds their last."""
        label, before = f"loop{len(self._lines)}", self._block

        def merged() -> list[str]:
            pairs = enumerate(zip(types, initial, strict=True))
            return [
                self.emit(f"phi {t} [{first}, %{before}], [%{label}.{n}, %{label}.latch]") for n, (t, first) in pairs
            ]

        self.do(f"br i1 {self.index('icmp slt', start, stop)}, label %{label}, label %{label}.end")
        self._begin(label)
        counter = self.emit(f"phi i64 [{start}, %{before}], [%{label}.next, %{label}.latch]")
        carried = merged()
        yield counter, carried
        self.do(f"br label %{label}.latch")
        self._begin(f"{label}.latch")
        for n, (type, value) in enumerate(zip(types, carried, strict=True)):
            self.do(f"%{label}.{n} = bitcast {type} {value} to {type}")
        self.do(f"%{label}.next = add i64 {counter}, {step}")
        self.do(f"br i1 {self.index('icmp slt', f'%{label}.next', stop)}, label %{label}, label %{label}.end")
        self._begin(f"{label}.end")
        carried[:] = merged()

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label = f"when{len(self._lines)}"
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end")
        self._begin(label)
        yield
        self.do(f"br label %{label}.end")
        self._begin(f"{label}.end")

    def evaluate(self, roots: Sequence[Value], known: Mapping[Value, str], width: int) -> list[str]:
        """Computes the roots on vectors, with routines inlined."""
        names = dict(known)
        for value in ir.postorder(roots, lambda each: () if each in known else each.args):
            if value not in names:
                names[value] = self._primitive(value, [names[arg] for arg in value.args], width)
        return [names[root] for root in roots]

    def _branching(self, routine: ir.Routine, args: list[str], width: int) -> str:
        """Evaluates a rare routine only if some lane needs it."""
        condition, usual, *_ = args
        needed = self.intrinsic("i1", f"vector.reduce.or.v{width}i1", (vector_type(ir.BOOL, width), condition))
        skipping = self._block
        with self.when(needed):
            (rare,) = self.evaluate([routine.result], dict(zip(routine.parameters, args, strict=True)), width)
            computing = self._block
        return self.emit(
            f"phi {vector_type(routine.result.type, width)} [{usual}, %{skipping}], [{rare}, %{computing}]"
        )

    def _primitive(self, value: Value, args: list[str], width: int) -> str:
        op, result = value.op, vector_type(value.type, width)
        if op == "constant":
            return _literal(value)
        if op == "call" and value.attribute.is_rare:
            return self._branching(value.attribute, args, width)
        if op == "call":
            name, parameters, body = value.attribute
            body = self._replacements[name](*parameters) if name in self._replacements else body
            return self.evaluate([body], dict(zip(parameters, args, strict=True)), width)[0]
        given = value.args[0].type
        operand = vector_type(given, width)
        if op == "select":
            return self.emit(f"select {operand} {args[0]}, {result} {args[1]}, {result} {args[2]}")
        if op in ("convert", "extend", "bitcast"):
            instruction = {"extend": "zext", "bitcast": "bitcast"}.get(op) or _conversion(given, value.type)
            return self.emit(f"{instruction} {operand} {args[0]} to {result}")
        if op in _INTRINSICS:
            name = f"{_INTRINSICS[op]}.v{width}{given.name}"
            return self.intrinsic(result, name, *((operand, arg) for arg in args))
        instruction = _FLOAT[op] if given.is_float else _INTEGER.get(op, op)
        return self.emit(f"{instruction} {operand} {', '.join(args)}")
