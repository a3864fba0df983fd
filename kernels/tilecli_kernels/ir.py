"""Scalar programs as graphs of primitives. Running a Python function on `Value`s records what it computes.

Floats round to nearest even, with subnormals. Integers wrap, and compare and convert as signed.
"""

import struct
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple, Protocol, Self, TypeVar


class Type(NamedTuple):
    name: str
    bits: int
    is_float: bool = False


BOOL = Type("bool", 1)
I16 = Type("i16", 16)
I32 = Type("i32", 32)
I64 = Type("i64", 64)
F32 = Type("f32", 32, is_float=True)
F64 = Type("f64", 64, is_float=True)


def _binary(op: str, result: Type | None = None, *, reflected: bool = False) -> "Callable[[Value, Operand], Value]":
    def method(self: "Value", other: "Operand") -> "Value":
        args = (self, self.lift(other))
        return node(op, result or self.type, args[::-1] if reflected else args)

    return method


class Value:
    """One primitive applied to earlier values. Equal computations are one object, so shared terms are computed once."""

    __slots__ = ("args", "attribute", "op", "type")

    def __init__(self, op: str, type: Type, args: "tuple[Value, ...]", attribute: Any) -> None:
        self.op, self.type, self.args, self.attribute = op, type, args, attribute

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__, shift_right_signed = _binary("shl"), _binary("shr"), _binary("sar")
    __lt__, __gt__ = _binary("lt", BOOL), _binary("lt", BOOL, reflected=True)
    __le__, __ge__ = _binary("le", BOOL), _binary("le", BOOL, reflected=True)
    equals, differs = _binary("eq", BOOL), _binary("ne", BOOL)

    def __neg__(self) -> "Value":
        return node("neg", self.type, (self,)) if self.type.is_float else 0 - self

    def __abs__(self) -> "Value":
        return node("abs", self.type, (self,))

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is traced; use select()")

    def lift(self, other: "Operand") -> "Value":
        if not isinstance(other, Value):
            return constant(other, self.type)
        if other.type != self.type:
            raise TypeError(f"{self.type.name} does not combine with {other.type.name}")
        return other

    def to(self, type: Type) -> "Value":
        """Returns the same number in another type. A float that becomes an integer must be whole and in range."""
        if self.type == BOOL != type:
            return select(self, constant(1, type), 0)
        return self if type == self.type else node("convert", type, (self,))

    def to_unsigned(self, type: Type) -> "Value":
        """Returns the integer widened with zeros."""
        return self if type == self.type else node("extend", type, (self,))

    @property
    def bits(self) -> "Value":
        return node("bitcast", I32 if self.type == F32 else I64, (self,))

    @property
    def as_float(self) -> "Value":
        return node("bitcast", F32 if self.type == I32 else F64, (self,))

    @property
    def is_nan(self) -> "Value":
        return self.differs(self)


Operand = Value | float


@cache
def node(op: str, type: Type, args: tuple[Value, ...] = (), attribute: Hashable = None) -> Value:
    return Value(op, type, args, attribute)


def constant(number: float, type: Type) -> Value:
    """Returns a literal. It is kept as bits, which tell -0 from 0."""
    if type.is_float:
        number = int.from_bytes(struct.pack("<f" if type == F32 else "<d", number), "little")
    return node("constant", type, (), int(number) % (1 << type.bits))


def constant_number(value: Value) -> float:
    """Returns the number that a float literal stands for."""
    number: float = struct.unpack(
        "<f" if value.type == F32 else "<d", value.attribute.to_bytes(8, "little")[: value.type.bits // 8]
    )[0]
    return number


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    typed = chosen if isinstance(chosen, Value) else otherwise
    if not isinstance(typed, Value):
        raise TypeError("one branch of a select must have a type")
    return node("select", typed.type, (condition, typed.lift(chosen), typed.lift(otherwise)))


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return node("fma", a.type, (a, a.lift(b), a.lift(c)))


def sqrt(x: Value) -> Value:
    return node("sqrt", x.type, (x,))


def at_most(x: Value, limit: Operand) -> Value:
    """Returns the smaller of the two, or `x` if either is NaN."""
    return select(x > limit, limit, x)


def at_least(x: Value, limit: Operand) -> Value:
    """Returns the larger of the two, or `x` if either is NaN."""
    return select(x < limit, limit, x)


class Routine(NamedTuple):
    """A named function of primitives. A target that has an equal instruction replaces it by name."""

    name: str
    parameters: tuple[Value, ...]
    result: Value

    @property
    def is_rare(self) -> bool:
        """Whether it returns its second parameter unless its first is true, which seldom happens."""
        return self.name.startswith("rarely_")


@cache
def _traced(name: str, function: Callable[..., Value], types: tuple[Type, ...]) -> Routine:
    parameters = tuple(node("parameter", type, (), index) for index, type in enumerate(types))
    return Routine(name, parameters, function(*parameters))


def call(name: str, function: Callable[..., Value], *args: Value) -> Value:
    called = _traced(name, function, tuple(arg.type for arg in args))
    return node("call", called.result.type, args, called)


def routine(function: Callable[..., Value]) -> Callable[..., Value]:
    """Makes a function a `Routine` named after it and its first argument's type, as `minimum_f32`."""

    @wraps(function)
    def traced(*args: Value) -> Value:
        return call(f"{function.__name__}_{args[0].type.name}", function, *args)

    return traced


@cache
def _choosing(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda condition, usual, *args: select(condition, function(*args), usual)


def rarely(condition: Value, function: Callable[..., Value], args: Sequence[Value], usual: Value) -> Value:
    """Is `function(*args)` where the condition holds, and `usual` elsewhere.

    It is a call like any other, but a target may branch round the function, as the routine `is_rare`.
    """
    return call(f"rarely_{function.__name__}_{usual.type.name}", _choosing(function), condition, usual, *args)


class _HasArgs(Protocol):
    @property
    def args(self) -> Sequence[Self]: ...


Vertex = TypeVar("Vertex")
Linked = TypeVar("Linked", bound=_HasArgs)


def postorder(roots: Iterable[Vertex], children: Callable[[Vertex], Sequence[Vertex]]) -> list[Vertex]:
    """Lists each vertex once, after its children. It does not recurse, as expressions may be deep."""
    ordered: list[Vertex] = []
    seen: set[Vertex] = set()
    # The vertices from a root down to the current one, and what is left of each level's siblings.
    path: list[Vertex] = []
    pending = [iter(roots)]
    while pending:
        for vertex in pending[-1]:
            if vertex not in seen:
                seen.add(vertex)
                if below := children(vertex):
                    path.append(vertex)
                    pending.append(iter(below))
                    break
                ordered.append(vertex)
        else:
            pending.pop()
            if path:
                ordered.append(path.pop())
    return ordered


def in_order(roots: Iterable[Linked]) -> list[Linked]:
    """Lists everything that the roots depend on, and the roots, in an order fit to compute them."""
    return postorder(roots, lambda vertex: vertex.args)


def substituted(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> tuple[Value, ...]:
    """Returns the roots computed with other values in the place of some of their leaves."""
    made = dict(replacements)
    for value in in_order(roots):
        if value not in made:
            made[value] = node(value.op, value.type, tuple(made[arg] for arg in value.args), value.attribute)
    return tuple(made[root] for root in roots)
