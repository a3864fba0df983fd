"""A right answer never fails --check or --judge, whatever the operation, types and data, unless it overflows."""

import os

import numpy as np
import pytest

import tilecli
from expression_support import used_by
from support import REALS, TYPES, any_bits, normal
from tilecli.errors import CheckError, InputError

# A longer search is TILECLI_TEST_ROUNDS=1000.
ROUNDS = range(int(os.environ.get("TILECLI_TEST_ROUNDS", "1")))
SCALARS = [1, -1, 0.75, -3, 0, 1e-3, 1e20, 1e-30, np.inf]


class Chance:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def sometimes(self, **options):
        return {name: value for name, value in options.items() if self.rng.random() < 0.3}

    def extent(self):
        return self.pick(0, 1, 1, 2, 3, 7, 16, 17, 33, 40, 65, 70, 130)

    def scalar(self, name="f32"):
        return self.pick(*SCALARS, *[0.5 - 2j] * 3 * (name[0] == "c"))

    def values(self, shape, name):
        kind = self.pick("normal", "normal", "edge", "bits", "scaled", "spotted")
        if kind == "edge":
            return tilecli.gen(shape, dtype=name, dist="edge", seed=self.rng.integers(1 << 30), backend="cpu")
        if kind == "bits":
            return any_bits(self.rng, shape, name)
        values = normal(self.rng, shape, "c128" if name[0] == "c" else "f64")
        if kind == "scaled":
            reach = {"e4m3": 8, "e5m2": 15, "f16": 15, "f64": 1000, "c128": 1000}.get(name, 125)
            values *= 2.0 ** (self.rng.integers(-reach, reach) + self.rng.integers(-20, 20, shape))
        if kind == "spotted" and values.size:
            values.flat[self.rng.integers(values.size, size=2)] = self.pick(np.inf, -np.inf, np.nan, 0, 1e-40)
        return values.astype(TYPES[name])

    def array(self, shape, name):
        values = self.values(shape, name)
        layout = self.pick("c", "c", "fortran", "strided", "swapped")
        if layout == "swapped" and name in ("f16", "f32", "f64", "c64", "c128"):
            return values.astype(values.dtype.newbyteorder())
        if layout == "strided" and shape:
            return np.repeat(values, 2, axis=-1)[..., ::-2]
        return np.array(values, order="F" if layout == "fortran" else "C")

    def common(self, *names):
        wanted = self.pick("c64", "c128") if any(name[0] == "c" for name in names) else self.pick(*TYPES)
        return self.sometimes(dtype=wanted, saturate=True, memory="256K")


def may_overflow(values):
    sizes = [abs(np.asarray(value).astype("c16")) for value in values if np.asarray(value).dtype.kind in "fcV"]
    return any(((size > 1e4) & (size < np.inf) | (size < 1e-4) & (size > 0)).any() for size in sizes)


def passes(operation, *operands, **options):
    """The result, unless the operands are refused for a reason that random ones may well give."""
    try:
        function = getattr(tilecli, operation)
        result = function(*operands, check=True, **options)
        # tilecli keeps a chain's matrices in their own types, which another kernel would have to declare.
        arrays = [value for value in options.values() if isinstance(value, np.ndarray)]
        if operation != "evaluate" or len({array.real.dtype.itemsize for array in (*arrays, result)} - {4}) == 0:
            function(*operands, judge=result, **options)
        return result
    except InputError as error:
        if not any(cause in error.message for cause in ("singular", "complex", "no values")):
            raise
    except CheckError as error:
        if "could be judged" in error.message or "zeros would pass" in error.message:
            return None
        if "overflowed" in str(error.hint) and may_overflow([*operands, *options.values()]):
            return None
        given = {name: getattr(value, "dtype", value) for name, value in [*enumerate(operands), *options.items()]}
        pytest.fail(f"{operation} {given}: {error}")
    return None


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize("operation", ["add", "sub", "mul", "div", "min", "max", "axpby", "fma", "cast", "triu"])
def test_elementwise(operation, round):
    chance = Chance([round, *operation.encode()])
    for _ in range(4):
        shape = chance.pick((), (chance.extent(),), *[(*chance.pick((), (3,)), chance.extent(), chance.extent())] * 4)
        shape = (5, 9) if operation == "triu" and len(shape) < 2 else shape
        names = [chance.pick(*TYPES) for _ in range(3)]
        x = chance.array(shape, names[0])
        y, z = (
            chance.pick(chance.array(tuple(chance.pick(n, n, 1) for n in shape), name), chance.array(shape, name), 0.1)
            for name in names[1:]
        )
        y = chance.pick(y, y, y, chance.rng.integers(-100, 100, shape).astype(chance.pick("i1", "u2", "i8", "?")))
        options = chance.common(*names)
        if operation == "axpby":
            factors = {"alpha": chance.scalar(names[0]), "beta": chance.scalar(names[1])}
            passes(operation, x, y, **factors, **chance.sometimes(mask=chance.array(shape, "f64")), **options)
        elif operation == "triu":
            passes(operation, x, k=chance.pick(-2, 0, 5), fill=chance.scalar(), **options)
        elif operation == "cast":
            passes(operation, x, **{"dtype": chance.pick(*TYPES)} | options)
        else:
            passes(operation, x, y, *[z][: operation == "fma" or chance.pick(0, 1)], **options)


def _matrix_case(chance, operation):
    name = chance.pick(*TYPES)
    batch, m, n = chance.pick((), (), (2,)), chance.extent(), chance.extent()

    def array(*shape):
        return chance.array((*chance.pick(batch, batch, ()), *shape), chance.pick(name, name, name, *REALS[2:5]))

    options = chance.sometimes(alpha=chance.scalar(name if operation != "herk" else "f32")) | chance.common(name)
    uplo = chance.pick("lower", "upper")
    if operation == "gemm":
        k, trans_a, trans_b = chance.extent(), chance.pick(*"ntc"), chance.pick(*"ntc")
        operands = [array(*(m, k)[:: 1 if trans_a == "n" else -1]), array(*(k, n)[:: 1 if trans_b == "n" else -1])]
        options, result = options | {"trans_a": trans_a, "trans_b": trans_b}, (m, n)
    elif operation.endswith("k"):
        trans = chance.pick("n", "c" if operation[0] == "h" else "t")
        operands = [array(*(m, n)[:: 1 if trans == "n" else -1]) for _ in range(1 + ("2" in operation))]
        if chance.pick(True, False):
            return operands, options | {"trans": trans}
        options, result = options | {"trans": trans, "uplo": uplo}, (m, m)
    else:
        side = chance.pick("left", "right")
        result = chance.pick((m,), *[(m, n) if side == "left" else (n, m)] * 4)
        operands = [array(m, m), array(*result) if len(result) == 2 else chance.array(result, name)]
        options |= {"side": side, "uplo": uplo}
    if operation[0] == "t":
        diag = chance.pick("non-unit", "non-unit", "unit", "zero" if operation == "trmm" else "unit")
        return operands, options | {"trans": chance.pick(*"ntc"), "diag": diag}
    if chance.pick(True, False):
        options["beta"] = chance.scalar("f32" if operation in ("herk", "her2k") else name)
        operands.append(chance.array(result, name))
    return operands, options


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize("operation", ["trmm", "trsm", "symm", "hemm", "syrk", "herk", "syr2k", "her2k", "gemm"])
def test_matrices(operation, round):
    chance = Chance([round, *operation.encode()])
    for _ in range(4):
        operands, options = _matrix_case(chance, operation)
        passes(operation, *operands, **options)


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize("name", TYPES)
def test_gen(name, round):
    chance = Chance([round, *name.encode()])
    dist, structure, order = chance.pick("normal", "uniform", "grid", "edge"), chance.pick(None, "l", "u", "spd"), 67
    passes("gen", (2, order, order), dtype=name, dist=dist, structure=structure, seed=chance.pick(0, 2**64 - 1, round))


_UNARY = "-({}) abs({}) sqrt({}) rsqrt({}) exp({}) exp2({}) log({}) log2({}) tanh({}) sigmoid({}) relu({}) ({})**2"
_CASTS = "e4m3({}) e5m2({}) f16({}) bf16({}) f32({}) f64({}) tril({}+x) transpose({}+x) conj({}) real({}) imag({})"
_BINARY = "({}+{}) ({}-{}) ({}*{}) ({}/{}) min({},{}) max({},{}) fma({},{},x) where({}<{},x,y) where({}==y,{},x)"
_CHOICES = "where(isnan({}),y,{}) where(isfinite({})&(x>=y),{},2) where(~({}<=x)|(y!=0),0.5,{}) where({},{},y)"
_MATRICES = "(({}+x)@({}+y)) trmm({}+x,{}+y,uplo='l') trsm({}+x,{}+y,uplo='u',diag='unit') (syrk({}+x)*{})"


def _expression(chance, depth):
    if not depth:
        return chance.pick("x", "x", "y", "y", "0.5", "-3", "row", "col", "per_row(v)", "per_col(v)")
    kind = chance.pick("sum", "prod", "mean", "min", "max", "absmax")
    whole = {"min": "amin", "max": "amax"}.get(kind, kind)
    reductions = f"row_{kind}({{}}+x) col_{kind}({{}}*y) (block_{kind}({{}}+x,4,7)+y) {whole}({{}}+y)"
    form = chance.pick(*chance.pick(*[_UNARY, _BINARY, reductions] * 3, _CASTS, _CASTS, _CHOICES, _MATRICES).split())
    return form.format(*(_expression(chance, chance.rng.integers(depth // 2, depth)) for _ in range(2)))


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize("name", TYPES)
def test_expressions(name, round):
    chance = Chance([round, 1, *name.encode()])
    for _ in range(4):
        order = chance.pick(1, 5, 33, 70)
        x, y = chance.array((order, order), name), chance.array((order, order), chance.pick(name, *REALS))
        text = f"{_expression(chance, chance.pick(1, 2, 3, 4))} + 0 * imag(real(x))"
        arrays = used_by(text, {"x": x, "y": y, "v": chance.array((order,), name)})
        passes("evaluate", text, **arrays, **chance.common(name))


@pytest.mark.parametrize("round", ROUNDS)
@pytest.mark.parametrize("kind", ["sum", "prod", "mean", "min", "max", "absmax"])
def test_reductions(kind, round):
    chance = Chance([round, *kind.encode()])
    passes("reduce", kind, np.array(2.5))
    for _ in range(4):
        name, shape = chance.pick(*TYPES), (*chance.pick((), (3,)), chance.extent(), chance.pick(chance.extent(), 3000))
        passes("reduce", kind, chance.array(shape, name), by=chance.pick(None, "row", "col"), **chance.common(name))


def test_a_remainder_by_a_computed_zero_is_nan():
    assert np.isnan(tilecli.evaluate("x % tanh(x)", x=np.float32([0, 1, 2]), check=True, backend="cpu")[0])
