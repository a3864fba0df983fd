"""A case of a sweep is one operation at one shape and type, on operands that are generated on the device."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilecli.declaration import commands
from tilecli.declaration.parameter_types import Named
from tilecli.declaration.splitting import split
from tilecli.errors import DeviceMemoryError, InputError
from tilecli.host import HostBuffer
from tilecli.jobs.requests import Request, make_request
from tilecli.jobs.running import execute
from tilecli.runtime.executor import Executor
from tilecli.views import Shape, View
from tilecli_kernels import dtypes
from tilecli_kernels.dtypes import DType

_ARRAYS = dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "axpby", "syr2k", "her2k"), 2)
_ARRAYS |= dict.fromkeys(("cast", "tril", "triu", "transpose", "reduce", "syrk", "herk"), 1)
_ARRAYS |= {"fma": 3, "gen": 0, "eval": 3}
# These take a square A before their one array.
_SQUARE_FIRST = ("trmm", "trsm", "symm", "hemm", "gemm")
_NOT_IN_A_SWEEP = {
    "output",
    "save",
    "judge",
    "in_place",
    "backend",
    "device",
    "mask",
    "per_row",
    "per_col",
    "per_block",
}
_USUAL_WORDS = {"reduce": ["sum"], "eval": ["e = exp(x - row_max(x)); e / row_sum(e)"]}
_USUAL_OPTIONS: dict[str, dict[str, Any]] = {"axpby": {"alpha": 0.7, "beta": -1.3}, "reduce": {"by": "row"}}
_USUAL_OPTIONS |= {op: {"uplo": "lower"} for op in _SQUARE_FIRST[:-1]}


class Operand(NamedTuple):
    """These are the arguments with which `gen` makes one operand."""

    shape: Shape
    dtype: DType
    seed: int
    structure: str | None = None


class Case(NamedTuple):
    op: str
    shape: Shape
    dtype: DType
    # More of the operation's own command line.
    options: str = ""

    @property
    def label(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape))} {self.dtype.name} {self.options}".strip()

    def flops(self) -> float:
        """The count needs no data, but raises what a run would raise about the case's options, types and shapes."""
        return self._without_data().plan.flops

    def nbytes(self) -> int:
        """The operands and the result together take this many bytes."""
        request = self._without_data()
        return sum(view.nbytes for view in (*request.arrays, View.dense(None, request.root.dtype, request.root.shape)))

    def prepare(self, executor: Executor) -> tuple[Request, View]:
        """The operands and the result's buffer are made on the device. The request that is returned has --check."""
        if (needed := self.nbytes()) > executor.budget:  # the host would grant it, and then kill the process
            message = f"{self.label} needs {needed:,} bytes on the device, which has room for {executor.budget:,}"
            raise DeviceMemoryError(message, "use a smaller --shape")
        request = self._request(lambda operand: generate(executor, operand))
        result = executor.device.empty(request.root.dtype, request.root.shape)
        return request._replace(settings=replace(request.settings, check=True)), result

    def _without_data(self) -> Request:
        return self._request(lambda each: View.dense(HostBuffer.allocate(0), each.dtype, each.shape))

    def _request(self, opener: Callable[[Operand], View]) -> Request:
        command = commands.find(self.op)
        try:
            words, named = split(self.op, shlex.split(self.options), command.parameters.values())
        except ValueError as error:
            raise InputError(str(error), getattr(error, "hint", None), "--options") from error
        for name in named.keys() & _NOT_IN_A_SWEEP:
            raise InputError(f"{command.parameters[name].spelling} does not apply to a sweep", place="--options")
        named = _USUAL_OPTIONS.get(self.op, {}) | ({"dtype": self.dtype} if self.op in ("cast", "gen") else {}) | named
        words = words or _USUAL_WORDS.get(self.op, [])
        if words and self.op not in _USUAL_WORDS:
            raise InputError(f"`{words[0]}` is not an option of `{self.op}`", place="--options")
        return make_request(
            command, command.bind([*words, *self._operands(words, named)], named), opener, watches=False
        )

    def _operands(self, words: Sequence[str], named: dict[str, Any]) -> list[Any]:
        if self.op == "gen":
            return [self.shape]
        dtype = self.dtype
        if self.op == "cast":
            dtype = dtypes.BF16 if dtype == dtypes.F32 else dtypes.F32
        arrays = [Operand(self.shape, dtype, seed) for seed in range(_ARRAYS.get(self.op, 1))]
        if self.op == "eval":
            used = "".join(char if char.isalnum() or char == "_" else " " for char in words[0]).split()
            return [Named(name, array) for name, array in zip("xyz", arrays, strict=True) if name in used]
        if self.op in commands.FACTORING_OPERATIONS:
            return self._definite(named)
        if self.op not in _SQUARE_FIRST:
            return arrays
        square = self._square(-1 if named.get("side", "l").lower().startswith("r") else -2)
        triangle = "upper" if named.get("uplo", "l").lower().startswith("u") else "lower"
        return [Operand(square, dtype, 1, triangle if self.op == "trsm" else None), *arrays]

    def _definite(self, named: dict[str, Any]) -> list[Operand]:
        """Returns a positive definite A, or a triangle with --factor, and then any B."""
        a = Operand(self._square(-2), self.dtype, 1, "lower" if named.get("factor") else "spd")
        return [a, Operand(self.shape, self.dtype, 0)] if self.op == "solve" else [a]

    def _square(self, axis: int) -> Shape:
        """Returns the shape of the square matrices whose order is this extent of the case's shape."""
        if len(self.shape) < 2:
            raise InputError(f"`{self.op}` needs a shape with rows and columns", "write it like 4096x4096", "--shape")
        return (*self.shape[:-2], self.shape[axis], self.shape[axis])


def generate(executor: Executor, operand: Operand) -> View:
    gen = commands.find("gen")
    request = make_request(gen, gen.bind([], operand._asdict()), lambda view: view)
    array = executor.device.empty(operand.dtype, operand.shape)
    execute(request, executor, array)
    return array
