"""Arithmetic on integers runs in floating point, which rounds whole numbers from 2^53 on.

That is right for a floating-point result. It is not where the last digit decides: in a remainder, a rounded quotient, a
comparison or an integer result. Such arithmetic is marked, and its kernels refuse a value that may have been rounded.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import inf, prod
from operator import or_
from typing import Any

from tilecli.backend import slots
from tilecli.compiler import graph
from tilecli.compiler.graph import Node
from tilecli_kernels import ir
from tilecli_kernels.ir import Value
from tilecli_kernels.operators import OPERATORS

_ROUNDING = ("add", "sub", "mul", "fma", "fma_for_narrowing", "routine")
_SELECTING = ("neg", "abs", "min", "max", "where")
_TO_WHOLE = ("round", "floor", "ceil", "trunc")
_COMPARING = ("eq", "lt", "le")


def _values(node: Node) -> Sequence[Node]:
    """Returns the operands that are not conditions."""
    return node.args[OPERATORS[node.op].conditions :] if node.op in OPERATORS else node.args


def _rounds(node: Node) -> bool:
    return node.op in _ROUNDING or (node.op == "reduce" and node.attribute.kind in ("sum", "prod"))


def _is_whole(node: Node, whole: set[Node]) -> bool:
    """Tells whether integer arithmetic would give the node, given the earlier nodes of which that is so."""
    if node.whole or not node.dtype.is_inexact:
        return True
    if node.asked or not node.args:
        return False
    if node.op in _TO_WHOLE and node.args[0].op == "div":
        return whole.issuperset(node.args[0].args)
    keeps = node.op not in OPERATORS or node.op in (*_ROUNDING, *_SELECTING, *_TO_WHOLE, "mod", "sign")
    return keeps and whole.issuperset(_values(node))


def mark_exact(roots: Sequence[Node]) -> list[Node]:
    """Returns the graph with `exact_operands` set wherever a rounded whole number would give a wrong answer."""
    nodes = ir.postorder(roots, lambda node: node.args)
    whole, rounded = set[Node](), set[Node]()
    for node in nodes:
        if _is_whole(node, whole):
            whole.add(node)
            moves = node.op in _SELECTING or (node.op not in OPERATORS and node.dtype.is_inexact)
            if _rounds(node) or (moves and not rounded.isdisjoint(_values(node))):
                rounded.add(node)
    if not rounded:
        return list(roots)

    # The nodes whose operands must be exact, and those operands.
    checking, exact = set[Node](), set[Node]()
    for node in reversed(nodes):
        if node.op in _COMPARING or (node.op == "cast" and node.dtype.is_integer):
            is_deciding = whole.issuperset(node.args)
        else:
            is_deciding = node.op in ("mod", *_TO_WHOLE) and node in whole
        if is_deciding or (node in exact and node.dtype.is_inexact):
            checking.add(node)
            exact.update(_values(node))

    made: dict[Node, Node] = {}
    for node in nodes:
        computes = _rounds(node) or (node.op in OPERATORS and node.op not in _SELECTING)
        args, checks = tuple(made[arg] for arg in node.args), computes and node in checking
        checked = tuple(index for index, arg in enumerate(node.args) if arg in rounded) if checks else ()
        made[node] = replace(node, args=args, exact_operands=checked) if checked or args != node.args else node
        if node in exact and _may_cancel(node):
            made[node] = _with_bounded_partial_sums(made[node])
    return [made[root] for root in roots]


def _may_cancel(node: Node) -> bool:
    """Tells whether the node is a sum that may be small although a partial sum was too large to be exact."""
    if node.op == "routine":
        return _product_may_cancel(node)
    if node.op != "reduce" or node.attribute.kind != "sum":
        return False
    (terms,) = node.args
    return terms.dtype.is_inexact or (terms.dtype.lowest < 0 and terms.dtype.largest * prod(terms.shape) >= 2**53)


def _product_may_cancel(node: Node) -> bool:
    """Tells whether a routine is a matrix product whose operands' types leave room for a partial sum of 2^53."""
    if node.dtype.is_complex or not getattr(node.attribute, "is_sum_of_products", False):
        return False
    types = [(arg.args[0] if arg.op == "cast" else arg).dtype for arg in node.args]
    largest = max(inf if dtype.is_inexact else max(dtype.largest, -dtype.lowest) for dtype in types)
    unsigned = _with_unsigned_scalars(node.attribute)
    # syr2k has two products for each index of K.
    terms = 2 * max(node.args[0].shape)
    return bool(unsigned.alpha * terms * largest**2 + unsigned.beta * largest >= 2**53)


def _with_unsigned_scalars(product: Any) -> Any:
    """A small alpha counts as 1, because it may be applied only after the sum."""
    alpha, beta = (abs(slots.pinned(scalar)) for scalar in (product.alpha, product.beta))
    return replace(product, alpha=alpha and max(alpha, 1), beta=beta)


def _with_bounded_partial_sums(total: Node) -> Node:
    """The sum of the magnitudes bounds every partial sum. `min` checks it as its operand, and gives the total."""
    work = _with_unsigned_scalars(total.attribute) if total.op == "routine" else total.attribute
    bound = replace(total, args=tuple(graph.apply("abs", arg) for arg in total.args), attribute=work)
    return replace(total, op="min", args=(total, bound), attribute=None, exact_operands=(1,))


def may_be_wrong(node: Node, operands: Sequence[Value]) -> Value:
    """Returns whether rounding may have changed the value of a node that has `exact_operands`."""
    limit = 2.0 ** (53 if operands[0].type == ir.F64 else 24)
    is_large = reduce(or_, [abs(operands[index]) >= limit for index in node.exact_operands])
    # Rounding keeps the order of two numbers, unless it makes them equal.
    return is_large & operands[0].equals(operands[1]) if node.op in _COMPARING else is_large
