"""Binds a call's arguments, and reads those that are not arrays: indices, axes, extents and flags."""

import ast
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilecli.compiler.graph import Node
from tilecli.errors import InputError
from tilecli.expressions.vocabulary import FUNCTIONS, number_of
from tilecli.files.indexing import Index
from tilecli_kernels import ir

# Gives the node of a part of the syntax tree that has been read.
Values = Callable[[ast.expr], Node]

_ADVICE = {
    **{name: f"; a{name}(x) and a{name}(x, axis=0) reduce" for name in ("min", "max")},
    "norm": " for the 2-norm; sum(abs(x)) and absmax(x) give a vector's others",
}
_PYTORCH_NAMES = {"dim": "axis", "keepdim": "keepdims", "correction": "ddof"}


def _items(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Slice):
        return [each for each in (node.lower, node.upper, node.step) if each]
    return node.elts if isinstance(node, ast.Tuple | ast.List) else []


def _is_word(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and (node.value is None or node.value is ... or isinstance(node.value, bool))


def numbers_in(given: Sequence[ast.expr]) -> list[ast.expr]:
    """Returns what must be computed in these arguments: all but brackets, colons, `...`, None, True and False."""
    nodes = ir.postorder(given, _items)
    return [node for node in nodes if not (isinstance(node, ast.Tuple | ast.List | ast.Slice) or _is_word(node))]


def _option(node: ast.expr | None, values: Values) -> Any:
    """Returns an argument as Python would have it. One that is not made of plain numbers stays a node."""
    match node:
        case None:
            return None
        case ast.Tuple(items) | ast.List(items):
            return tuple(_option(each, values) for each in items)
        case ast.Slice(start, stop, step):
            return slice(*(_option(each, values) for each in (start, stop, step)))
        case ast.Constant(word) if _is_word(node):
            return word
    number = number_of(values(node))
    if isinstance(number, float) and number.is_integer():
        return int(number)
    return values(node) if number is None else number


def index_of(node: ast.expr, values: Values) -> Index:
    entries = node.elts if isinstance(node, ast.Tuple) else [node]
    index = tuple(_option(each, values) for each in entries)
    for entry in index:
        numbers = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,)
        if entry is not ... and any(each is not None and type(each) is not int for each in numbers):
            hint = "choose by a condition with where(...), and join several parts with concat(...)"
            raise InputError("an index is made of whole numbers, slices, `...` and `None`", hint)
    return index


def bound(name: str, args: Sequence[Any], named: Mapping[str, Any]) -> inspect.BoundArguments:
    """Returns a call's arguments in the order of the function's parameters."""
    signature = inspect.signature(FUNCTIONS[name].build)
    parameters = list(signature.parameters.values())[FUNCTIONS[name].works_on == "frame" :]
    try:
        arguments = signature.replace(parameters=parameters).bind(*args, **named)
    except TypeError as error:
        words = ("..." if p.kind == p.VAR_POSITIONAL else p.name + "=" * (p.kind == p.KEYWORD_ONLY) for p in parameters)
        usage = f"write {name}({', '.join(words)}){_ADVICE.get(name, '')}"
        raise InputError(f"`{name}`: {error}", usage) from None
    arguments.apply_defaults()
    return arguments


def bound_with_options(name: str, call: ast.Call, values: Values) -> inspect.BoundArguments:
    """Does the same for a function that works on axes. As in NumPy, the arrays of `concat` may be in brackets."""
    arrays, others = call.args[:1], call.args[1:]
    if name == "concat":
        is_listed = bool(arrays and _items(arrays[0]))
        arrays, others = (_items(arrays[0]), others) if is_listed else (call.args, [])
    keywords = [(_PYTORCH_NAMES.get(each.arg or "", each.arg or "**"), each.value) for each in call.keywords]
    if name == "concat" and len(others) == 1:
        keywords.append(("axis", others.pop()))
    if len(dict(keywords)) < len(keywords):
        raise InputError(f"`{name}` is given one option twice")
    if numbers_in(arrays) != arrays or (name == "concat" and others) or not arrays:
        raise InputError(f"`{name}` takes an array first", f"write {name}(x, ...)")
    named = {key: _option(value, values) for key, value in keywords}
    return bound(name, [*map(values, arrays), *(_option(each, values) for each in others)], named)
