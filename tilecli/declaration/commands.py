"""Every command, and where it is declared. A module is imported only when one of its commands is used."""

from functools import cache
from importlib import import_module

from tilecli.declaration.command import Command
from tilecli.errors import InputError, suggestion

_DECLARED_AT = {
    **{name: f"operations.arithmetic:{name}" for name in ("add", "sub", "mul", "div")},
    "min": "operations.arithmetic:minimum",
    "max": "operations.arithmetic:maximum",
    **{name: f"operations.arithmetic:{name}" for name in ("axpby", "fma", "cast")},
    **{name: f"operations.layout:{name}" for name in ("tril", "triu", "transpose")},
    "reduce": "operations.reduce:reduce",
    "eval": "operations.evaluate:evaluate",
    "gen": "operations.generate:gen",
    **{name: f"operations.matrix:{name}" for name in ("trmm", "trsm", "symm", "hemm", "gemm")},
    **{name: f"operations.matrix:{name}" for name in ("syrk", "herk", "syr2k", "her2k")},
    "bench": "tools.bench.command:bench",
    "run": "tools.run:run",
    "info": "tools.inspection.info:info",
    "compare": "tools.inspection.compare:compare",
    "smoke": "tools.smoke.command:smoke",
    "backends": "tools.backends:backends",
}

NAMES = tuple(_DECLARED_AT)


@cache
def find(name: str) -> Command:
    if name not in _DECLARED_AT:
        raise InputError(f"there is no command `{name}`", suggestion(name, NAMES))
    module, _, attribute = _DECLARED_AT[name].partition(":")
    function = getattr(import_module(f"tilecli.{module}"), attribute)
    return Command(name, function, **function.declared)
