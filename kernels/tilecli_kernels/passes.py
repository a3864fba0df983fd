"""Splits a kernel with reductions into passes along each row. A pass needs only the reductions of earlier ones."""

from functools import cache
from typing import NamedTuple

from tilecli_kernels import ir
from tilecli_kernels.folds import Fold, Parts
from tilecli_kernels.ir import Value
from tilecli_kernels.kernel import Kernel

# A value that took fewer instructions than this is computed again rather than cached for a later pass.
_WORTH_CACHING = 8


class Pass(NamedTuple):
    """A pass is one loop along a row."""

    reductions: tuple[Fold, ...]
    # The output ports that it writes for each element.
    writes: tuple[int, ...]
    # What it needs: input ports that vary along the row, values that do not, and values that earlier passes cached.
    reads: tuple[int, ...]
    uniform: Parts
    reused: Parts
    # The values that it caches for later passes.
    caches: Parts = ()

    def roots(self, kernel: Kernel) -> list[Value]:
        """Returns all that the pass computes for an element: what it caches, what it reduces and what it writes."""
        terms = (term for each in self.reductions for term in each.terms)
        return [*self.caches, *terms, *(part for port in self.writes for part in results_of(kernel, port))]


class Schedule(NamedTuple):
    passes: tuple[Pass, ...]
    # The ports with one element for each row.
    row_inputs: tuple[int, ...]
    row_outputs: tuple[int, ...]

    @property
    def reductions(self) -> tuple[Fold, ...]:
        return tuple(reduction for each in self.passes for reduction in each.reductions)

    @property
    def cached(self) -> Parts:
        return tuple(value for each in self.passes for value in each.caches)


@cache
def schedule(kernel: Kernel, varies: tuple[bool, ...], *, caching: bool) -> Schedule:
    """`varies` tells which ports vary along a row. Without `caching`, each pass starts from the inputs."""
    values = ir.in_order(kernel.roots)
    level, cost = dict[Value, int](), dict[Value, int]()  # only values that vary have a cost
    for value in values:
        level[value] = max((level[arg] for arg in value.args), default=0) + (value.op == "fold")
        below = [cost[arg] for arg in value.args if arg in cost]
        if value.op == "input" and varies[value.attribute.port]:
            cost[value] = 0
        elif below and value.op != "fold":
            cost[value] = max(below) + (_WORTH_CACHING if value.op in ("call", "div", "sqrt") else 1)
    computed: dict[Value, int] = {}

    def plan_pass(index: int, writes: list[int]) -> Pass:
        reductions = tuple(dict.fromkeys(Fold.behind(v) for v in values if v.op == "fold" and level[v] == index + 1))
        roots = Pass(reductions, tuple(writes), (), (), ()).roots(kernel)

        def is_cached(value: Value) -> bool:
            return caching and value in computed and cost[value] >= _WORTH_CACHING and value.type.is_float

        needed = ir.postorder(roots, lambda value: value.args if value in cost and not is_cached(value) else ())
        reads = tuple(dict.fromkeys(v.attribute.port for v in needed if v in cost and v.op == "input"))
        uniform = tuple(v for v in needed if v not in cost and v.op != "constant")
        reused = tuple(filter(is_cached, needed))
        computed.update({v: index for v in needed if v in cost and v not in computed})
        return Pass(reductions, tuple(writes), reads, uniform, reused)

    outputs = range(len(kernel.inputs), len(kernel.ports))
    flag_ports = [port for port in outputs if kernel.ports[port].role == "alarm"]
    flags = {port: value for port in flag_ports for value in results_of(kernel, port) if value in cost}
    # What varies along a row is written by the first pass that has the reductions it needs.
    varying = [*flags, *(port for port in outputs if varies[port] and port not in flag_ports)]
    ready = {port: max(level[part] for part in results_of(kernel, port)) for port in varying}
    writes = [[port for port in varying if ready[port] == index] for index in range(max(level.values()) + 1)]
    passes = [plan_pass(index, ports) for index, ports in enumerate(writes if writes[-1] else writes[:-1])]
    cached = dict.fromkeys(value for each in passes for value in each.reused)
    return Schedule(
        tuple(each._replace(caches=tuple(v for v in cached if computed[v] == n)) for n, each in enumerate(passes)),
        tuple(port for port in range(len(kernel.inputs)) if not varies[port]),
        tuple(port for port in outputs if port not in flags and (port in flag_ports or not varies[port])),
    )


def results_of(kernel: Kernel, port: int) -> Parts:
    return kernel.results[port - len(kernel.inputs)]
