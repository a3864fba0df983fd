"""What the tests of generated expressions share."""

import numpy as np

from tilecli import host
from tilecli.compiler import graph
from tilecli.errors import InputError
from tilecli.expressions.reader import read_several


def used_by(text, operands):
    """Returns those of the operands that an expression uses, as it refuses the others."""

    def node(index, operand):
        if not isinstance(operand, np.ndarray):
            return graph.scalar(operand)
        return graph.array(index, host.from_numpy(operand).dtype, operand.shape)

    nodes = {name: node(index, operand) for index, (name, operand) in enumerate(operands.items())}
    try:
        _, used = read_several(text, nodes, ())
    except InputError:  # the call under test raises it again
        return operands
    return {name: operand for name, operand in operands.items() if name in used}
