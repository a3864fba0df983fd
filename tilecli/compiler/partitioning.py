"""Decides which nodes are stored. What lies between stored nodes is a partition, and becomes one kernel."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tilecli.compiler.fusion import Placed, whole
from tilecli.compiler.graph import Node
from tilecli.views import Shape
from tilecli_kernels import ir, products

# Longer rows are reduced in pieces, apart from the maps around them.
LONGEST_FUSED_ROW = 1 << 18
_MOST_REDUCTIONS = _MOST_OUTPUTS = 8
# A node that more kernels than this would each compute is stored instead.
_MOST_REPEATS = 4
# These keep a kernel's arguments under the 4 KiB that GPUs allow, and its compile time in seconds.
_MOST_WEIGHT = 480
_WEIGHTS = {**dict.fromkeys(("input", "position", "part", "reshape", "concat"), 6), "div": 3} | dict.fromkeys(
    ("exp", "exp2", "log", "log2", "tanh", "sigmoid"), 8
)
# Each of these is a step of its own, between stored operands and a stored result.
APART = ("routine", "part", "reshape", "concat")
_NOT_ELEMENTWISE = ("reduce", "spread", *APART)
# From this size, a launch of its own costs less than recomputing a column's statistic for each element.
_WORTH_A_LAUNCH = 1 << 20


@dataclass(eq=False)
class Partition:
    # What it stores: one elementwise node, several of the job's outputs, or reductions that share a pass.
    nodes: list[Node]
    # Its index space, and the side of the blocks along each axis that has them.
    shape: Shape
    blocks: dict[int, int] = field(default_factory=dict)
    fused_reductions: int = 0

    @property
    def writes(self) -> list[Placed]:
        """Returns its nodes, placed in its index space. An output with an axis fewer has one value for each row."""
        return [Placed(node, whole(node).axes + (None,) * (len(self.shape) - len(node.shape))) for node in self.nodes]

    @property
    def can_write(self) -> bool:
        """Tells whether one kernel can write all its nodes. Only one that reduces rows writes a value for each row."""
        return bool(self.fused_reductions) or all(node.shape == self.nodes[0].shape for node in self.nodes)

    def takes_row(self, placed: Placed) -> bool:
        """Tells whether this partition's kernel can compute a reduction along its own rows."""
        *outer, length = placed.node.args[0].shape
        return (
            self.nodes[0].op != "reduce"
            and self.fused_reductions < _MOST_REDUCTIONS
            and placed.axes[-1:] == (None,)
            and self.shape[-1] in (1, length)
            and math.prod(self.shape[:-1]) == math.prod(outer)
        )

    def takes_blocks(self, placed: Placed) -> bool:
        return all(self.blocks.get(axis, side) == side for axis, side in placed.compact.blocks)


def is_row_reduction(node: Node) -> bool:
    if node.op != "reduce" or not node.shape:
        return False
    *outer, last = node.attribute.box
    longest = products.LONGEST if node.attribute.kind == "prod" else LONGEST_FUSED_ROW
    return last is None and set(outer) <= {1} and 1 < node.args[0].shape[-1] <= longest


def cut(
    roots: Sequence[Node], operands: Mapping[Node, tuple[Placed, ...]], *, fuse: bool, rows: bool
) -> dict[Node, Partition]:
    """Returns the partition that computes each stored node. `operands` holds what each node that is `APART` reads.

    No node may use a root, so roots can share a kernel without making a cycle.
    """
    nodes = ir.postorder(roots, lambda node: [p.node for p in operands[node]] if node in operands else node.args)
    is_light = len(nodes) * max(_WEIGHTS.values()) <= _MOST_WEIGHT
    if fuse and is_light and len(roots) == 1 and not any(node.op in _NOT_ELEMENTWISE for node in nodes):
        return {roots[0]: Partition([*roots], roots[0].shape)}
    # A routine rounds to its output's type itself.
    fusible = [root for root in roots if fuse and root.args[0].op != "routine"]
    partitions = _cut(nodes, roots, _sharing(fusible, with_rows=rows), operands, fuse, rows)
    if all(partitions[root].can_write for root in roots):
        return partitions
    return _cut(nodes, roots, _sharing(fusible, with_rows=False), operands, fuse, rows)


def cut_below(wanted: Sequence[Node], operands: Mapping[Node, tuple[Placed, ...]]) -> dict[Node, Partition]:
    """Returns the partitions that store these reductions and `APART` nodes, for a kernel planned elsewhere."""
    nodes = ir.postorder(wanted, lambda node: [p.node for p in operands[node]] if node in operands else node.args)
    return _cut(nodes, wanted, {}, operands, fuse=True, rows=True)


def fits_one_kernel(nodes: Sequence[Node]) -> bool:
    return sum(_WEIGHTS.get(node.op, 1) for node in nodes) <= _MOST_WEIGHT


def _sharing(roots: Sequence[Node], *, with_rows: bool) -> dict[Node, Partition]:
    """Groups outputs of one shape into one pass, and `with_rows` also those with one value for each of its rows."""
    partitions: dict[Node, Partition] = {}

    def takes(partition: Partition, root: Node) -> bool:
        outer = partition.shape[:-1]
        shapes = (partition.shape, *(((*outer, 1), outer) if with_rows and partition.shape else ()))
        nodes = [*partition.nodes, root]
        weight = sum(_WEIGHTS.get(node.op, 1) for node in ir.in_order(nodes)) + len(nodes) * _WEIGHTS["input"]
        return root.shape in shapes and len(nodes) <= _MOST_OUTPUTS and weight <= _MOST_WEIGHT

    for root in sorted(roots, key=lambda root: -math.prod(root.shape)):
        partitions[root] = next((each for each in partitions.values() if takes(each, root)), Partition([], root.shape))
        partitions[root].nodes.append(root)
    return partitions


def _cut(
    nodes: list[Node],
    roots: Collection[Node],
    of_roots: Mapping[Node, Partition],
    operands: Mapping[Node, tuple[Placed, ...]],
    fuse: bool,
    rows: bool,
) -> dict[Node, Partition]:
    rows = rows and fuse and not any(node.op == "spread" for node in nodes)
    depths, summaries = _depths(ir.in_order(nodes)), _summaries(nodes)
    wanted = {*roots, *_too_heavy(nodes), *(placed.node for reads in operands.values() for placed in reads)}
    wanted |= {whole(node.args[0]).source.node for node in nodes if node.op == "spread"}
    partitions: dict[Node, Partition] = {}
    shared: dict[object, Partition] = {}
    users: dict[Node, dict[tuple[Partition, Placed], None]] = defaultdict(dict)

    def fits(node: Node) -> bool:
        """Tells whether every kernel that needs a node can compute it, so that it need not be stored."""
        if node in wanted or not fuse or len(users[node]) > _MOST_REPEATS:
            return False
        if node.op == "reduce":
            return rows and is_row_reduction(node) and all(each.takes_row(placed) for each, placed in users[node])
        if node.op == "spread":
            alone = len({each for each, _ in users[node]}) == len(users[node])
            return alone and all(each.takes_blocks(placed) for each, placed in users[node])
        largest = max(math.prod(each.shape) for each, _ in users[node])
        return node not in summaries or largest < max(16 * math.prod(node.shape), _WORTH_A_LAUNCH)

    def own_partition(node: Node) -> Partition:
        if node.op != "reduce":
            return of_roots.get(node) or Partition([node], node.shape)
        shape, box = node.args[0].shape, node.attribute.box
        # Products are cut into shorter segments, which would change the order of a sum beside them.
        key = (shape, box, depths[node], node.attribute.kind == "prod") if fuse else node
        if key not in shared or len(shared[key].nodes) == _MOST_REDUCTIONS:
            shared[key] = Partition([], shape, {axis: side for axis, side in enumerate(box) if side and side > 1})
        shared[key].nodes.append(node)
        return shared[key]

    for node in reversed(nodes):  # so each node comes after all that use it
        if node.op in ("view", "input", "scalar", "position", *APART):
            continue
        if not fits(node):
            own = partitions[node] = own_partition(node)
            users[node] = {(own, own.writes[own.nodes.index(node)]): None}
        for partition, placed in users[node]:
            if node.op == "spread":
                partition.blocks.update(placed.compact.blocks)
                continue
            if node.op == "reduce" and node not in partitions:
                partition.shape = (*partition.shape[:-1], node.args[0].shape[-1])
                partition.fused_reductions += 1
            for operand in [whole(node.args[0])] if partition.nodes[0].op == "reduce" == node.op else placed.operands:
                users[operand.source.node][partition, operand.source] = None
    return partitions


def _depths(nodes: list[Node]) -> dict[Node, int]:
    """Returns how many nested reductions lie below each node. Reductions of one depth do not need each other."""
    depths: dict[Node, int] = defaultdict(int)
    for node in nodes:
        depths[node] = max((depths[arg] + (arg.op == "reduce") for arg in node.args), default=0)
    return depths


def _summaries(nodes: list[Node]) -> set[Node]:
    """Returns the nodes that are computed from reductions, none of them along rows."""
    by_rows, others = set[Node](), set[Node]()
    for node in nodes:
        if node.op == "reduce":
            (by_rows if is_row_reduction(node) else others).add(node)
        for found in () if node.op in ("reduce", *APART) else (by_rows, others):
            found.update([node] if found.intersection(node.args) else [])
    return others - by_rows


def _too_heavy(nodes: list[Node]) -> set[Node]:
    """Nodes to store so that no kernel outgrows the limit."""
    heavy, below = set[Node](), dict[Node, dict[Node, int]]()

    def weights(node: Node) -> dict[Node, int]:
        inside = (item for arg in node.args if node.op not in APART for item in below.get(arg, {}).items())
        return {node: _WEIGHTS.get(node.op, 1), **dict(inside)}

    for node in nodes:
        below[node] = weights(node)
        if sum(below[node].values()) > _MOST_WEIGHT:
            for arg in node.args:
                if (source := whole(arg).source.node).op not in ("input", "scalar", "position"):
                    heavy.add(source)
                    below[arg] = below[source] = {source: _WEIGHTS["input"]}
            below[node] = weights(node)
    return heavy
