"""Walks an expression's syntax tree, and builds its graph."""

import ast
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli.declaration import commands
from tilecli.declaration.command import Command, parameters_of
from tilecli.declaration.parameter_types import REAL, SCALAR, ParameterType, parse_scalar
from tilecli.errors import InputError, nearest, suggestion
from tilecli.expressions import axes, layout, options, vocabulary
from tilecli.expressions.reductions import STATISTICS
from tilecli.expressions.source import Source
from tilecli.expressions.terms import Place, Term, Terms
from tilecli.expressions.vocabulary import FUNCTIONS, Function, logical, ordered
from tilecli_kernels import dtypes, ir

_AND = Function(partial(logical, "and"))
_OPERATORS: dict[type[ast.AST], Function] = {
    ast.Add: Function(vocabulary.add),
    ast.Sub: Function(vocabulary.subtract),
    ast.Mult: Function(partial(graph.apply, "mul")),
    ast.Div: Function(partial(graph.apply, "div")),
    ast.Mod: Function(partial(graph.apply, "mod")),
    ast.Pow: Function(vocabulary.power),
    ast.USub: Function(vocabulary.negate),
    ast.UAdd: Function(lambda x: x),
    ast.BitAnd: _AND,
    ast.BitOr: Function(partial(logical, "or")),
    ast.Invert: Function(partial(logical, "not")),
    ast.Lt: Function(partial(ordered, "lt")),
    ast.LtE: Function(partial(ordered, "le")),
    ast.Gt: Function(lambda a, b: ordered("lt", b, a)),
    ast.GtE: Function(lambda a, b: ordered("le", b, a)),
    ast.Eq: Function(vocabulary.equal),
    ast.NotEq: Function(lambda a, b: graph.apply("not", vocabulary.equal(a, b))),
}
_INDICES = {"row": Function(vocabulary.row, "frame"), "col": Function(vocabulary.col, "frame")}
_CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
_BRACKETS = "use & | and ~, with comparisons in brackets: (x > 0) & (y < 1)"
# What to write instead of Python that expressions lack.
_INSTEAD: dict[type[ast.AST], str] = {
    ast.BitXor: "a power is written **",
    ast.FloorDiv: "write floor(a / b)",
    **dict.fromkeys((ast.LShift, ast.RShift), "the operators are + - * / % ** @ & | ~"),
    ast.BoolOp: _BRACKETS,
    ast.Not: _BRACKETS,
    ast.IfExp: "use where(condition, a, b)",
    ast.Attribute: "call functions by their bare names, as in sum(x) or reshape(x, -1); only .T and .mT follow a dot",
    ast.Subscript: "change some elements with where, row and col: x = where(row < 2, 0, x)",
}
_ATTRIBUTES = {"T": Function(axes.reversed_axes, "arrays"), "mT": Function(layout.transpose, "arrays")}
# These functions of NumPy and PyTorch are spelt nearly as one of ours, and mean something else.
_NO_SLIPS = ("asin", "sort", "cond", "selu", "relu6", "isnat", "perm", "blackman")
_OTHER_NAMES = {
    "minimum": "min",
    "maximum": "max",
    "clamp": "clip",
    "matmul": "gemm",
    "ln": "log",
    "rint": "round",
    "cat": "concat",
    "concatenate": "concat",
    "diagonal": "diag",
    "swish": "silu",
}


def read_several(text: str, given: Mapping[str, Node], saved: Sequence[str]) -> tuple[list[Node], set[str]]:
    """Returns the last statement's value, then each saved name's last value, and the operands that they use."""
    return _Reader(Source(text), given).results(saved)


def names_in(text: str) -> set[str]:
    """Returns every name that an expression mentions."""
    nodes = (node for statement in Source(text).statements() for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _unsupported(node: ast.AST, what: str) -> InputError:
    return InputError(f"{what} is not part of expressions", _INSTEAD.get(type(node)))


class _Reader:
    def __init__(self, source: Source, given: Mapping[str, Node]) -> None:
        self._source, self._terms = source, Terms(source, list(given.values()))
        self._names: dict[str, Term] = dict(given)
        self._values: dict[ast.expr, Term] = {}
        self._given = given
        # The operands that each name's value uses, and those that the current statement has used so far.
        self._sources = {name: {name} for name in given}
        self._used: set[str] = set()
        # The operands that give the counts of loops.
        self._counts: set[str] = set()

    def results(self, saved: Sequence[str]) -> tuple[list[Node], set[str]]:
        statements = self._source.statements()
        self._source.require_no_lost_line(statements, saved)
        last = self._block(statements)
        if last is None:
            raise InputError("the expression ends in a loop that never runs", "name the result on a line after it")
        for name in saved:
            if name not in self._names:
                raise InputError(f"the expression gives no value to `{name}`", suggestion(name, self._names), "--save")
        roots = [self._terms.settled(term) for term in (last, *(self._names[name] for name in saved))]
        used = self._used.union(self._counts, *(self._sources[name] for name in saved))
        # An operand whose rows and columns are counted is used for its shape.
        counted = [name for name, x in self._given.items() if x.shape == self._terms.counted]
        return roots, used if used.intersection(counted) else used.union(counted[:1])

    def _block(self, statements: Sequence[ast.stmt]) -> Term | None:
        """Reads the statements in order, and returns the last one's value."""
        last = None
        for statement in statements:
            self._used = set()
            with self._source.at(statement):
                last = self._loop(statement) if isinstance(statement, ast.For) else self._statement(statement)
        return last

    def _loop(self, loop: ast.For) -> Term | None:
        """Unrolls a loop by reading its body once for each turn."""
        match loop:
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [given], []), body, []):
                count = vocabulary.whole(self._terms.settled(self._evaluate(given)), "a loop's count")
            case _:
                raise InputError("this loop is not part of expressions", "write it as `for _ in range(N):`")
        self._counts |= self._used
        self._source.charge_loop(body, count)
        last = None
        for turn in range(count):
            self._names[name], self._sources[name] = self._terms.number(turn), set()
            last = self._block(body)
        return last

    def _statement(self, statement: ast.stmt) -> Term:
        targets: Sequence[ast.expr]
        match statement:
            case ast.Expr(value):
                targets, term = [], self._evaluate(value)
            case ast.Assign(targets, value):
                term = self._evaluate(value)
            case ast.AugAssign(ast.Name() as target, op, value):
                targets, term = [target], self._operate(op, [self._evaluate(target), self._evaluate(value)], statement)
            case _:
                raise InputError(
                    "this statement is not part of expressions", "write NAME = VALUE, a value or a `for` loop"
                )
        for each in targets:
            if not isinstance(each, ast.Name):
                with self._source.at(each):
                    raise InputError("only a name can be given a value", _INSTEAD.get(type(each)))
            self._names[each.id], self._sources[each.id] = term, self._used
        return term

    def _evaluate(self, root: ast.expr) -> Term:
        for node in ir.postorder([root], self._operands):
            with self._source.at(node):
                self._values[node] = self._value(node)
        return self._values[root]

    def _operands(self, node: ast.expr) -> list[ast.expr]:
        match node:
            case ast.BinOp(left, _, right):
                return [left, right]
            case ast.UnaryOp(_, operand):
                return [operand]
            case ast.Compare(left, _, others):
                return [left, *others]
            case ast.Subscript(array, index):
                return [array, *options.numbers_in([index])]
            case ast.Attribute(array, name) if name in _ATTRIBUTES:
                return [array]
            case ast.Call(ast.Name(name), args, keywords) if name in FUNCTIONS:
                given = [*args, *(keyword.value for keyword in keywords)]
                return options.numbers_in(given) if FUNCTIONS[name].works_on == "axes" else given
            case ast.Call(ast.Name(name), args) if name in commands.MATRIX_OPERATIONS:
                return args
        return []

    def _value(self, node: ast.expr) -> Term:
        operands = [self._values[operand] for operand in self._operands(node)]
        match node:
            case ast.Constant(int() | float() | complex() as value) if not isinstance(value, bool):
                digits = self._source.text_of(node).replace("_", "")
                return self._terms.number(parse_scalar(value if type(value) is int else digits))
            case ast.Constant():
                raise InputError("this is not a number", "give an array as NAME=FILE, and use its name")
            case ast.Attribute(attr="npy" | "npz" | "safetensors"):
                raise InputError("a file cannot be named here", "give it after the expression: eval '2 * x' x=x.npy")
            case ast.Attribute(attr=name) if name in _ATTRIBUTES:
                return self._terms.call(_ATTRIBUTES[name], operands, node)
            case ast.Subscript(array, entries):
                x, index = self._settled(array), options.index_of(entries, self._settled)
                return self._terms.once((x, repr(index)), lambda: axes.indexed(x, index))
            case ast.Name(name):
                return self._named(name, node)
            case ast.BinOp(op=op) | ast.UnaryOp(op=op):
                return self._operate(op, operands, node)
            case ast.Compare():
                return self._compare(node, operands)
            case ast.Call(ast.Name(name)) if name in commands.MATRIX_OPERATIONS:
                return self._matrix(commands.find(name), operands, node.keywords)
            case ast.Call(ast.Name(name) as called):
                with self._source.at(called):
                    function = _function(name)
                if function.works_on == "axes":
                    bound = options.bound_with_options(name, node, self._settled)
                    key = (
                        name,
                        *(each if isinstance(each, Node) else repr(each) for each in (*bound.args, bound.kwargs)),
                    )
                    return self._terms.once(key, lambda: function.build(*bound.args, **bound.kwargs))
                count = len(node.args)
                named = {keyword.arg or "**": x for keyword, x in zip(node.keywords, operands[count:], strict=True)}
                return self._terms.call(function, options.bound(name, operands[:count], named).args, node)
        raise _unsupported(getattr(node, "func", node), "this")

    def _settled(self, node: ast.expr) -> Node:
        return self._terms.settled(self._values[node])

    def _named(self, name: str, place: Place) -> Term:
        if name in self._names:
            self._used |= self._sources[name]
            return self._names[name]
        if name in _CONSTANTS:
            return self._terms.number(_CONSTANTS[name])
        if name in _INDICES:
            return self._terms.call(_INDICES[name], [], place)
        if name in FUNCTIONS or name in commands.MATRIX_OPERATIONS:
            raise InputError(f"`{name}` is a function", f"call it, as in {name}(x)")
        meant = nearest(name, [*self._names, *_CONSTANTS, *_INDICES])
        raise InputError(f"`{name}` is not defined", f"did you mean `{meant}`?" if meant else f"give it as {name}=FILE")

    def _operate(self, op: ast.AST, operands: list[Term], place: Place) -> Term:
        if isinstance(op, ast.MatMult):
            return self._matrix(commands.find("gemm"), operands, [])
        if type(op) not in _OPERATORS:
            raise _unsupported(op, "this operator")
        return self._terms.call(_OPERATORS[type(op)], operands, place)

    def _compare(self, node: ast.Compare, operands: list[Term]) -> Term:
        """A chain such as `0 < x < 1` holds where each link does."""
        for side in self._operands(node):
            # In Python's syntax, `a < b & c < d` compares with `b & c`.
            if isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr):
                joined = [self._settled(each) for each in (side.left, side.right)]
                if len(operands) > 2 or any(each.dtype != dtypes.BOOL for each in joined):
                    raise InputError("& and | bind more tightly than a comparison", _BRACKETS)
        result, *others = (self._operate(op, operands[n : n + 2], node) for n, op in enumerate(node.ops))
        for other in others:
            result = self._terms.call(_AND, [result, other], node)
        return result

    def _matrix(self, command: Command, operands: list[Term], keywords: Sequence[ast.keyword]) -> Node:
        """Builds a call of a matrix function, whose options are those of its command."""
        declared = {parameter.name: parameter for parameter in parameters_of(command.function)}
        named: dict[str, Any] = {}
        for keyword in keywords:
            with self._source.at(keyword):
                if keyword.arg not in declared:
                    message = f"`{command.name}` has no option `{keyword.arg or '**'}`"
                    raise InputError(message, suggestion(keyword.arg or "", declared))
                named[keyword.arg] = self._option(declared[keyword.arg].type, keyword.value)
        arguments = command.bind([self._terms.settled(operand) for operand in operands], named)
        key = command.name, *((name, x if isinstance(x, Node) else repr(x)) for name, x in arguments.items())
        return self._terms.once(key, lambda: command.call(arguments))

    def _option(self, declared: ParameterType, value: ast.expr) -> Any:
        if declared.is_operand:
            return self._terms.settled(self._evaluate(value))
        if isinstance(value, ast.Constant) and isinstance(value.value, str):
            return declared.parse(value.value)
        if declared not in (SCALAR, REAL):  # a choice needs no quotes, which are awkward in a shell
            return declared.parse(self._source.text_of(value).replace(" ", ""))
        node = self._terms.settled(self._evaluate(value))
        number = node.attribute if node.op == "scalar" else vocabulary.number_of(node)
        if number is None:
            raise InputError("this option takes a number", "multiply by an array outside the call")
        return number


def _function(name: str) -> Function:
    if name not in FUNCTIONS:
        valid = [*FUNCTIONS, *commands.MATRIX_OPERATIONS]
        hint = suggestion("" if name in _NO_SLIPS else _OTHER_NAMES.get(name, name), valid)
        lines, _, kind = name.partition("_")
        if lines in _INDICES and kind in STATISTICS:
            hint = f"write {kind}(x, axis={-1 if lines == 'row' else -2}, keepdims=True)"
        raise InputError(f"there is no function `{name}`", hint)
    return FUNCTIONS[name]
