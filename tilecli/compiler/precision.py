"""The working precision of each node: the job's, except that a condition has its own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tilecli.compiler.graph import LAYOUTS, Node, is_condition, values_under, works_in_f64
from tilecli.compiler.whole_numbers import mark_exact
from tilecli_kernels import ir
from tilecli_kernels.operators import OPERATORS

# A node, and whether the job or condition that it serves works in f64.
_Use = tuple[Node, bool]
_STORED_ALIKE = ("input", "scalar", "position", "view", "part", "reshape", "concat", "routine", "cast")


def _condition_works_in_f64(condition: Node) -> bool:
    """Only a condition's own operands decide. Without a floating-point array it is f64, as such a node's type is."""
    nodes = values_under(condition)
    inputs = [node for node in nodes if node.op == "input"]
    if any(node.dtype.is_wide for node in inputs):
        return True
    if any(node.op in ("input", "cast") and node.dtype.is_inexact for node in nodes):
        return False
    # Short integers that are only compared with whole numbers give the same answers in f32, which is faster.
    operands = [node for node in nodes if node is not condition or not is_condition(node)]
    is_plain = all(node.op in ("input", *LAYOUTS) or (node.op == "scalar" and node.whole) for node in operands)
    return bool(operands) and not (is_plain and inputs)


def assign_precisions(roots: Sequence[Node]) -> list[Node]:
    """Returns the graph with each condition in its own precision, so that it has one value wherever it stands.

    The first root sets the job's precision, and another that needs f64 gets it without changing the first. A node that
    serves two precisions is computed in both.
    """
    roots = mark_exact(roots)
    wide_job = works_in_f64(roots[0])
    outputs = [(root, wide_job or works_in_f64(root)) for root in roots]
    # The reference takes each root for a job of its own, so the nodes must then say what they compute in.
    marks_all = any(works_in_f64(root) != wide_job for root in roots)
    own_precision = cache(_condition_works_in_f64)

    @cache
    def operands(use: _Use) -> list[_Use]:
        node, wide = use
        conditions = OPERATORS[node.op].conditions if node.op in OPERATORS else 0
        return [
            (arg, own_precision(arg) if index < conditions or is_condition(arg) else wide)
            for index, arg in enumerate(node.args)
        ]

    made: dict[_Use, Node] = {}
    for use in ir.postorder(outputs, operands):
        (node, wide), args = use, tuple(made[operand] for operand in operands(use))
        # Stored values are the same in either precision, but a cast holds a scalar in the working one first.
        computes = node.op not in _STORED_ALIKE or (node.op == "cast" and args[0].weak)
        if node.op == "concat" and args != node.args:  # no two may share a piece
            args = tuple(map(replace, args))
        if computes and (marks_all or wide != wide_job):
            made[use] = replace(node, args=args, works_wide=wide)
        else:
            made[use] = node if args == node.args else replace(node, args=args)
    return [made[use] for use in outputs]
