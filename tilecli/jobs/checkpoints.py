"""Plans an operation on whole checkpoints, from headers alone: which members it runs on, and what the result holds."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilecli.checkpoints import config, scales
from tilecli.checkpoints.reading import Checkpoint, Member, as_checkpoint
from tilecli.checkpoints.selection import Patterns, require_no_patterns, require_same_names
from tilecli.checkpoints.writing import Content, Result, Rewrite, result_at
from tilecli.declaration.command import Command
from tilecli.errors import InputError, TileError
from tilecli.files import CheckpointError
from tilecli.files.layout import NamedArray
from tilecli.jobs.requests import Opener, Request, make_request, map_operands
from tilecli.views import Shape, View
from tilecli_kernels import ir
from tilecli_kernels.dtypes import DType
from tilecli_kernels.operators import OPERATORS

# These options show or write something of one array.
_FOR_ONE_ARRAY = ("save", "explain", "print", "judge")
_FOR_THE_WHOLE = ("output", "include", "exclude")
_POSITIONLESS = frozenset({*OPERATORS, "input", "scalar", "cast", "typed"})


class MemberPlan(NamedTuple):
    """What the operation makes of members of some types and shapes."""

    dtype: DType
    shape: Shape
    flops: float
    # The bytes that it reads and writes.
    nbytes: int
    # Members that share this value can be laid end to end and computed as one vector. None if they cannot.
    joins: Hashable


class CheckpointJob:
    """An operation, some of whose operands are checkpoints. The constructor raises all that headers can show."""

    def __init__(self, command: Command, arguments: Mapping[str, Any], opener: Opener, folder: str) -> None:
        self._command = command
        self._arguments = {name: value for name, value in arguments.items() if name not in _FOR_THE_WHOLE}
        self.operands: dict[Hashable, Checkpoint | View] = {}
        map_operands(command, arguments, lambda operand: self._open(operand, opener))
        self.checkpoints = [each for each in self.operands.values() if isinstance(each, Checkpoint)]
        patterns = Patterns(arguments.get("include", ()), arguments.get("exclude", ()))
        if not self.checkpoints:
            require_no_patterns(patterns)
        first = self.checkpoints[0]
        _refuse_options(arguments, first)
        for checkpoint in self.checkpoints[1:]:  # its scales would otherwise be reported as names that the first lacks
            scales.require_unquantised(checkpoint, patterns.select(checkpoint.members))
        selected = _selected(first, patterns)
        scales.require_unquantised(first, selected)
        require_same_names(self.checkpoints, patterns)
        self._plans: dict[Hashable, MemberPlan] = {}
        self.plans = {name: self._plan(name) for name in selected}
        contents = {shard: [*map(self._content, shard.members)] for shard in first.shards}
        new_config = self._config(contents.values())
        self.result: Result = result_at(arguments.get("output"), folder, Rewrite(first, contents, new_config))

    def _open(self, operand: Any, opener: Opener) -> None:
        if isinstance(operand, float | complex) or _key(operand) in self.operands:
            return
        try:
            view = opener(operand)
        except CheckpointError as error:
            checkpoint = as_checkpoint(error)
            assert checkpoint
            self.operands[_key(operand)] = checkpoint.whole()
        else:
            self.operands[_key(operand)] = as_checkpoint(view) or view

    @property
    def main_type(self) -> DType:
        """The type of most of the members that are computed."""
        return Counter(plan.dtype for plan in self.plans.values()).most_common(1)[0][0]

    def members(self, name: str) -> list[Member]:
        """Returns each checkpoint's member of this name."""
        return [checkpoint.members[name] for checkpoint in self.checkpoints]

    def request(self, views: Sequence[View]) -> Request:
        """Returns the request in which each checkpoint is replaced by one of these views."""
        remaining = iter(views)
        opened = {key: each if isinstance(each, View) else next(remaining) for key, each in self.operands.items()}
        return make_request(self._command, self._arguments, lambda operand: opened[_key(operand)])

    def named(self, error: TileError, name: str) -> TileError:
        """Returns the error with the member at fault as its place, unless it names that already."""
        if not (error.place or "").endswith(f":{name}"):
            member = f"{self.checkpoints[0].path}:{name}"
            error.place = f"{member}: {error.place}" if error.place else member
        return error

    def _plan(self, name: str) -> MemberPlan:
        layouts = tuple([checkpoint.members[name].layout for checkpoint in self.checkpoints])
        if plan := self._plans.get(layouts):
            return plan
        try:
            request = self.request([member.view() for member in self.members(name)])
        except InputError as error:
            if "--exclude" not in (error.hint or "") and self._plans:
                error.hint = f"{error.hint}; or leave" if error.hint else "leave"
                error.hint += " such members out with --include or --exclude"
            raise self.named(error, name) from None
        root = request.root
        is_dense = all(layout.is_dense for layout in layouts)
        shapes = [each.shape for each in self.operands.values() if isinstance(each, View)]
        fits = is_dense and not any(shapes) and all(layout.shape == root.shape for layout in layouts)
        can_join = fits and 0 not in root.shape and is_elementwise(request) and not request.settings.check
        joins = (root.dtype, *(layout.dtype for layout in layouts)) if can_join else None
        nbytes = sum(view.nbytes for view in (*request.arrays, View.dense(None, root.dtype, root.shape)))
        plan = self._plans[layouts] = MemberPlan(root.dtype, root.shape, request.plan.flops, nbytes, joins)
        return plan

    def _content(self, member: Member) -> Content:
        plan = self.plans.get(member.name)
        return NamedArray(member.name, plan.dtype, plan.shape) if plan else member

    def _config(self, contents: Iterable[Sequence[Content]]) -> config.Config | None:
        """Returns the config after a cast, if most of the model now has the type that was computed."""
        first, dtype = self.checkpoints[0], self.main_type
        is_cast = self._arguments.get("dtype") or dtype != config.main_type(first.members.values())
        if not is_cast or dtype != config.main_type(each for shard in contents for each in shard):
            return None
        old = config.read_config(first)
        new = old and config.with_type(old, dtype)
        return None if new == old else new


def is_elementwise(request: Request) -> bool:
    """Tells whether each element of the result depends only on the operands' elements at its place, and on scalars."""
    return all(
        node.op in _POSITIONLESS or (node.op == "view" and not node.args[0].shape)
        for node in ir.in_order([request.root])
    )


def _key(operand: Any) -> Hashable:
    return operand if isinstance(operand, str) else id(operand)


def _refuse_options(arguments: Mapping[str, Any], first: Checkpoint) -> None:
    if arguments.get("in_place"):
        hint = f"to replace a checkpoint, name it as the result too: -o {first.path}"
        raise InputError("it replaces a .npy file, not a checkpoint", hint, "--in-place")
    for option in filter(arguments.get, _FOR_ONE_ARRAY):
        hint = f"name one member, as in `{first.path}:{next(iter(first.members), 'NAME')}`"
        raise InputError(f"it is for one array, and {first.path} is a checkpoint", hint, f"--{option}")


def _selected(checkpoint: Checkpoint, patterns: Patterns) -> list[str]:
    """Returns the members to run on. Those that may be floats but cannot be read are among them, to be refused."""

    def may_be_float(member: Member) -> bool:
        if member.dtype:
            return member.dtype.is_inexact
        return member.layout.stored_type.lower().startswith(("v", "f", "bf", "c"))

    floats = [member.name for member in checkpoint.members.values() if may_be_float(member)]
    if not floats:
        scales.require_unquantised(checkpoint, patterns.select(checkpoint.members))
    patterns.require_matches(checkpoint.members, floats, "floating-point member")
    return patterns.select(floats)
