"""Exact, fast tile arithmetic and triangular BLAS on arrays and files."""

from importlib import import_module
from importlib.machinery import PathFinder

__version__ = "0.1.0"

import_module("tilecli.system.forks")  # it must be watching before the first lazy import begins


def __getattr__(name: str) -> object:
    """The Python API, which `__init__.pyi` spells out. It loads on first use, so the command does not pay for it."""
    if PathFinder.find_spec(name, __path__):  # `from tilecli import submodule` asks here first
        return import_module(f"tilecli.{name}")
    import_module("tilecli.system.libraries").obey_limits()
    globals()[name] = found = import_module("tilecli.api.functions").public(name)
    return found


def __dir__() -> list[str]:
    return [*import_module("tilecli.api.functions").public_names(), "__version__"]
