"""Keys that let one maximum find where an extreme lies: an f32 value's rank above its index, in the bits of an f64."""

from tilecli_kernels.ir import F32, F64, I32, I64, Type, Value, at_least, routine, select

INDEX_BITS = 30
_LAST = (1 << INDEX_BITS) - 1


def key(x: Value, index: Value, *, of_least: bool) -> Value:
    """Returns a positive number that is greatest for NaN, then for the extreme value, and then for the least index."""
    value = _narrowed(x, F32)
    return search_key(0.0 - value if of_least else value + 0.0, _narrowed(index, I32))  # both zeros become +0


def _narrowed(x: Value, type: Type) -> Value:
    return x.args[0] if x.op == "convert" and x.args[0].type == type else x.to(type)


@routine
def search_key(x: Value, index: Value) -> Value:
    rank = select(x.is_nan, -1, x.bits ^ (x.bits.shift_right_signed(31) | 1 << 31))
    return (rank.to_unsigned(I64) << INDEX_BITS | (index ^ _LAST).to_unsigned(I64)).as_float


@routine
def greater_key(a: Value, b: Value) -> Value:
    """Keys order as their bits do."""
    return at_least(a.bits, b.bits).as_float


def is_key(x: Value) -> bool:
    return x.op == "call" and x.attribute.name == "search_key_f32"


def index_in(key: Value) -> Value:
    return (~key.bits & _LAST).to(F64)
