"""The types of value that parameters take. Each type parses text as it was typed, or the Python value itself."""

import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

from tilecli.backend.slots import Slot, example
from tilecli.errors import InputError, suggestion
from tilecli.views import MOST_AXES, Shape
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_PYTHON_TYPES: dict[type, str] = {int: "int64", float: "f64", complex: "c128"}
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class ParameterType(NamedTuple):
    """A parameter type says how a value is parsed, and how help, completion and the batch schema describe it."""

    # What stands for the value in help, such as FILE.
    metavar: str
    parse: Callable[[Any], Any]
    # What a batch file may hold for it, as JSON Schema.
    schema: Mapping[str, Any]
    is_operand: bool = False
    # Whether the option may be given several times. Its value is then a tuple.
    is_repeatable: bool = False

    @property
    def choices(self) -> tuple[str, ...]:
        """The values that help lists and completion offers."""
        return tuple(self.schema.get("examples", ()))


class Named(NamedTuple):
    """An operand that an expression refers to by name."""

    name: str
    operand: Any


_REAL = r"(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf(?:inity)?|nan)"
_NUMBER = re.compile(rf"(?P<real>[+-]?{_REAL})|(?P<both>[+-]?{_REAL}(?=[+-]))?(?P<imag>[+-]?{_REAL})j", re.IGNORECASE)


def rounded_whole(given: Any) -> int | None:
    """Returns the whole number that a real number or its text is, if it is one that f64 would round.

    Beyond the 64-bit integers, a number whose last digits an exponent leaves out, such as 1e30, is an ordinary float.
    """
    if not isinstance(given, numbers.Real):  # text, or a Decimal
        match = _NUMBER.fullmatch(str(given)) if isinstance(given, str | numbers.Number) else None
        if not (match and match["real"] and 2**53 <= abs(float(match[0])) < math.inf):
            return None
        from decimal import Decimal

        given = Decimal(match[0])
        if given.as_tuple().exponent > 0 and abs(float(given)) >= 2**64:
            return None
    try:
        whole = int(given)
        return whole if given == whole and float(whole) != whole else None
    except (OverflowError, ValueError):  # NaN, or beyond f64's range
        return None


def spells_float(given: Any) -> bool:
    """Tells whether a number has an exponent, and just the digits with which its nearest f64 is printed."""
    from decimal import Decimal

    return "e" in str(given).lower() and Decimal(str(given)) == Decimal(repr(float(given)))


def _refuse_if_rounded(given: Any, nearest: float) -> None:
    if abs(nearest) >= 2**53 and (whole := rounded_whole(given)) and not spells_float(given):
        hint = f"if that is near enough, write it as {nearest!r}"
        raise InputError(f"the whole number {whole} would become {int(nearest)}, even in f64", hint)


def _real_from_text(text: str) -> float:
    value = float(text)
    digits = text.lower().partition("e")[0]
    if (math.isinf(value) or value == 0) and re.search("[1-9]", digits):
        raise InputError(f"the scalar {text} would become {value!r}, even in f64")
    _refuse_if_rounded(text, value)
    return value


def _real_from_object(given: Any) -> float:
    """Converts a Python number, which as an int, a Fraction or a long double may lie beyond f64's range."""
    try:
        value = float(given)
    except OverflowError:
        value = math.inf if given > 0 else -math.inf
    if (math.isinf(value) or value == 0) and value != given:
        raise InputError(f"a scalar would become {value!r}, even in f64")
    if abs(value) >= 2**53:
        _refuse_if_rounded(given, value)
    return value


@cache
def is_array_type(cls: type) -> bool:
    """Tells arrays from NumPy's scalars, which have strides too, but are numbers or text."""
    return (hasattr(cls, "strides") or hasattr(cls, "__dlpack__")) and not issubclass(cls, numbers.Number | str)


def is_number(text: str) -> bool:
    """Tells whether an operand of this spelling is a number rather than a file."""
    return _match_number(text) is not None


def _match_number(text: str) -> re.Match[str] | None:
    return _NUMBER.fullmatch(text[1:-1] if text.startswith("(") and text.endswith("j)") else text)


def _number(given: Any) -> complex | None:
    if type(given) in (float, int):  # the abstract types below are slow to test for
        return _real_from_object(given)
    if isinstance(given, str):
        if not (match := _match_number(given)):
            return None
        if match["real"]:
            return _real_from_text(match["real"])
        return complex(_real_from_text(match["both"] or "0"), _real_from_text(match["imag"]))
    if isinstance(given, numbers.Real):
        return _real_from_object(given)
    if isinstance(given, numbers.Complex):
        return complex(_real_from_object(given.real), _real_from_object(given.imag))
    return _number(str(given)) if isinstance(given, numbers.Number) else None  # a Decimal


def parse_scalar(given: Any) -> Any:
    """Returns a float or a complex number. An expression may pass on a slot for one."""
    if isinstance(given, Slot):
        return given
    number = _number(given.item() if getattr(given, "ndim", None) == 0 else given)
    if number is None:
        raise InputError(f"`{given}` is not a number", "write it like 2, -1.5, 1e-3, -inf or 1+2j")
    return number


def parse_real(given: Any) -> float:
    number: float = parse_scalar(given)
    if isinstance(example(number), complex):
        raise InputError(f"`{example(given)}` is not a real number")
    return number


def parse_operand(given: Any) -> Any:
    """Returns a number, or else the array or its spelling as it was given."""
    cls: type = type(given)
    number = None if is_array_type(cls) else _number(given)
    return given if number is None else number


def parse_integer(given: Any) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,30}", str(given)):
        raise InputError(f"`{given}` is not a whole number")
    return int(given)


def parse_shape(given: Any) -> Shape:
    extents = given if isinstance(given, list | tuple) else re.split(r"\s*[xX\N{MULTIPLICATION SIGN}]\s*", str(given))
    if len(extents) > MOST_AXES or not all(re.fullmatch("[0-9]{1,18}", str(extent)) for extent in extents):
        raise InputError(f"`{given}` is not a shape", f"write up to {MOST_AXES} extents like 512x512")
    return tuple(map(int, extents))


def parse_size(given: Any) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([KMGT])i?)?B?", str(given), re.IGNORECASE)
    if not match or not float(match[1]):
        raise InputError(f"`{given}` is not a size", "write it like 512M or 8G")
    size = math.ceil(float(match[1]) * 1024.0 ** " KMGT".index((match[2] or " ").upper()))
    if size < 4096:  # a job would crawl
        raise InputError(f"`{given}` means {size:,} bytes, and the least is 4K", "give a unit, as in 512M or 8G")
    return size


def parse_flag(given: Any) -> bool:
    if str(given).lower() not in _FLAGS:
        raise InputError(f"`{given}` is neither true nor false")
    return _FLAGS[str(given).lower()]


def parse_text(given: Any) -> str:
    if isinstance(given, list | dict) or getattr(given, "ndim", None) or given == "":
        raise InputError("it takes one piece of text, which is not empty")
    return str(given)


def choice(*names: str, **aliases: str) -> ParameterType:
    """Makes the type that takes one of these names, in any letter case, or an alias of one."""
    spellings = {name: name for name in names} | aliases

    def parse(given: Any) -> str:
        spelling = str(given).lower().replace("_", "-")
        if spelling not in spellings:
            raise InputError(f"`{given}` is not one of {', '.join(names)}", suggestion(spelling, names))
        return spellings[spelling]

    return ParameterType("|".join(names), parse, {"type": "string", "examples": list(names)})


def dtype_among(allowed: Collection[DType], role: str) -> ParameterType:
    """Makes the type of an option that names one of these element types. A refusal says that it is not `role`."""
    names = [dtype.name for dtype in allowed]

    def parse(given: Any) -> DType:
        given = _PYTHON_TYPES.get(given, given) if isinstance(given, type) else given
        name = str(getattr(given, "name", getattr(given, "__name__", given))).lower()
        # Other libraries' types print as `torch.bfloat16` does.
        dtype = dtypes.BY_NAME.get(name if isinstance(given, str) else name.rpartition(".")[2])
        if dtype is None or dtype not in allowed:
            raise InputError(f"`{name}` is not {role}", f"choose from {', '.join(names)}")
        return dtype

    return ParameterType("TYPE", parse, {"type": "string", "examples": names})


def several(item_type: ParameterType) -> ParameterType:
    """Makes the type that takes a list of values, or text with commas between them. Repeats count once."""

    def parse(given: Any) -> tuple[Any, ...]:
        items = given if isinstance(given, list | tuple) else [item.strip() for item in str(given).split(",")]
        if not items:
            raise InputError("the list is empty")
        return tuple(dict.fromkeys(map(item_type.parse, items)))

    examples = {"examples": list(item_type.choices)} if item_type.choices else {}
    return ParameterType(f"{item_type.metavar},...", parse, {"type": ["string", "array"], **examples})


def repeatable(item_type: ParameterType) -> ParameterType:
    """Makes the type of an option that may be given several times. A batch or Python gives one value, or a list."""

    def parse(given: Any) -> tuple[Any, ...]:
        return tuple(map(item_type.parse, given if isinstance(given, list | tuple) else [given]))

    own = item_type.schema["type"]
    schema = {"type": [*([own] if isinstance(own, str) else own), "array"], "items": dict(item_type.schema)}
    return item_type._replace(parse=parse, schema={**item_type.schema, **schema}, is_repeatable=True)


_NUMERIC = {"type": ["number", "string"]}
OPERAND = ParameterType("FILE", parse_operand, _NUMERIC, is_operand=True)
SCALAR = ParameterType("NUMBER", parse_scalar, _NUMERIC)
REAL = ParameterType("NUMBER", parse_real, _NUMERIC)
INTEGER = ParameterType("N", parse_integer, {"type": ["integer", "string"]})
SHAPE = ParameterType("SHAPE", parse_shape, {"type": ["integer", "string", "array"]})
SIZE = ParameterType("SIZE", parse_size, {"type": ["integer", "string"]})
DTYPE = dtype_among(dtypes.RESULTS, "a result type")
FLAG = ParameterType("", parse_flag, {"type": "boolean"})
TEXT = ParameterType("TEXT", parse_text, {"type": ["string", "integer"]})
PATH = ParameterType("PATH", parse_text, {"type": "string"})
