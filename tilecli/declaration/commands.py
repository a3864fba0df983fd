"""The one list of commands, and where each is declared. A module is imported only when its command is used."""

from functools import cache
from importlib import import_module

from tilecli.declaration.command import Command
from tilecli.declaration.parameter_types import ParameterType
from tilecli.errors import InputError, suggestion

_ELEMENTWISE = {
    **{name: f"operations.arithmetic:{name}" for name in ("add", "sub", "mul", "div")},
    "min": "operations.arithmetic:minimum",
    "max": "operations.arithmetic:maximum",
    **{name: f"operations.arithmetic:{name}" for name in ("axpby", "fma", "cast")},
}
_WHOLE_ARRAY = {
    **{name: f"operations.layout:{name}" for name in ("tril", "triu", "transpose")},
    "reduce": "operations.reduce:reduce",
    "eval": "operations.evaluate:evaluate",
    "gen": "operations.generate:gen",
}
FACTORING_OPERATIONS = ("cholesky", "solve", "inverse")
_MATRIX = {
    name: f"operations.matrix:{name}"
    for name in ("trmm", "trsm", "symm", "hemm", "gemm", "syrk", "herk", "syr2k", "her2k")
} | {name: f"operations.factoring:{name}" for name in FACTORING_OPERATIONS}
_QUANTIZING = {name: f"tools.quantize.command:{name}" for name in ("quantize", "dequantize")}
_TOOLS = {
    "bench": "tools.bench.command:bench",
    "run": "tools.run:run",
    "info": "tools.info.command:info",
    "compare": "tools.compare.command:compare",
    "smoke": "tools.smoke.command:smoke",
    "backends": "tools.backends:backends",
}

_DECLARED_AT = _ELEMENTWISE | _WHOLE_ARRAY | _MATRIX | _QUANTIZING | _TOOLS

NAMES = tuple(_DECLARED_AT)
# An operation computes an array, and has a Python function. The matrix operations are functions in expressions too.
OPERATIONS = (*_ELEMENTWISE, *_WHOLE_ARRAY, *_MATRIX)
MATRIX_OPERATIONS = tuple(_MATRIX)
# The headings under which help lists the commands.
GROUPS = {
    "Elementwise arithmetic": tuple(_ELEMENTWISE),
    "Arrays and expressions": tuple(_WHOLE_ARRAY),
    "Matrices": MATRIX_OPERATIONS,
    "Block-scaled formats": tuple(_QUANTIZING),
    "Tools": tuple(_TOOLS),
}


def _parse_operation(given: object) -> str:
    if str(given).lower() not in OPERATIONS:
        raise InputError(f"`{given}` is not an operation", suggestion(str(given), OPERATIONS))
    return str(given).lower()


# The type of a tool's parameter that names an operation.
OPERATION = ParameterType("OPERATION", _parse_operation, {"type": "string", "examples": list(OPERATIONS)})


@cache
def find(name: str) -> Command:
    """Returns the command of this name, importing the module that declares it."""
    if name not in _DECLARED_AT:
        raise InputError(f"there is no command `{name}`", suggestion(name, NAMES))
    module, _, attribute = _DECLARED_AT[name].partition(":")
    function = getattr(import_module(f"tilecli.{module}"), attribute)
    return Command(name, function, **function.declared)
