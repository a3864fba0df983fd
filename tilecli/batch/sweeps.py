"""From an entry to its jobs: `matrix` and `each` expanded, defaults applied, and values parsed."""

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilecli.batch import templates
from tilecli.batch.document import Items, Keys, option_name
from tilecli.batch.entries import JOB_KEYS, MOST_JOBS, BatchFile, Entry, Located
from tilecli.declaration import commands
from tilecli.declaration.command import Command, Parameter
from tilecli.declaration.parameter_types import INTEGER, OPERAND, PATH, SCALAR, Named
from tilecli.errors import InputError, TileError, suggestion
from tilecli.jobs.requests import READ_PATH
from tilecli.jobs.running import Job

_LONGEST_IN_A_LABEL = 100
# YAML's other integers. They are numbers only where a number is due, as `0x3` is also a shape.
_OTHER_BASE = re.compile("0x[0-9a-fA-F]{1,256}|0o[0-7]{1,256}")
_NUMERIC = (INTEGER.metavar, SCALAR.metavar)
# Ways to say one thing, which cannot be combined.
_RIVALS = (({"output"}, {"in_place"}), ({"ulp"}, {"rtol", "atol"}, {"norm"}, {"preset"}))


class ExpandedJob(NamedTuple):
    """One job of an entry, with its values parsed, and the lines to blame for them."""

    job: Job
    line: int
    # What `$name` and --only call it; the jobs of a sweep may share it.
    name: str | None
    # The file that `each` gave it, if any.
    file: str
    # The lines of its keys and of its operands.
    lines: Mapping[str, int]

    @property
    def subject(self) -> str:
        return f"job `{self.job.name or self.job.command}`"

    def placed(self, batch: BatchFile, error: TileError, culprit: str | None = None) -> TileError:
        """Places the error at the line of the operand, or of the option that it names, in the batch's spelling."""
        for parameter in commands.find(self.job.command).parameters.values():
            if error.place == parameter.spelling:
                culprit = error.place = parameter.name
        if named := re.fullmatch(r"give it as (\w+)=FILE", error.hint or ""):
            error.hint = f"list it as in `inputs: {{{named[1]}: FILE}}`, or with `$name` for a job's result"
        error.hint = error.hint or f"see `tilecli {self.job.command} --help`"
        return batch.placed(error, self.lines.get(culprit or "", self.line), self.subject)


def _pattern(each: Located) -> str:
    pattern: str = os.path.expanduser(each.value if ".." in each.value else os.path.normpath(each.value))
    return pattern


def existing_files(each: Located, folder: str) -> set[str]:
    """Returns the files that match the pattern, or enough of them to pass the limit."""
    paths = glob.iglob(_pattern(each), root_dir=folder or None, recursive=True)
    return set(itertools.islice((p for p in paths if not os.path.isdir(os.path.join(folder, p))), MOST_JOBS + 1))


def matching_files(
    batch: BatchFile, each: Located, folder: str, existing: set[str], planned: Iterable[str]
) -> list[str]:
    """Returns the files that `each` selects: those that exist, and those that earlier jobs will write."""
    found = existing | {os.path.normpath(path) for path in planned if matches(each, path)}
    if not found:
        hint = f"the pattern is relative to the batch file's folder, {os.path.abspath(folder)}"
        raise batch.error(each.line, f"`each` selects nothing: no file matches `{each.value}`", hint)
    return sorted(found)


def matches(each: Located, path: str) -> bool:
    """Tells whether `glob` would find this path, were the file there."""
    parts, pattern = os.path.normpath(path).split("/"), _pattern(each).split("/")
    reached = {0}
    for piece in pattern:
        if not reached:
            break
        visible = [at for at, part in enumerate(parts) if part and (piece.startswith(".") or not part.startswith("."))]
        if piece == "**":
            for at in visible:
                reached |= {at + 1} if at in reached else set()
        else:
            reached = {
                at + 1
                for at in reached
                if at < len(parts) and (piece == parts[at] or (at in visible and fnmatch.fnmatchcase(parts[at], piece)))
            }
    return len(parts) in reached


def expand(
    batch: BatchFile, entry: Entry, files: Sequence[str], flags: Mapping[str, Any], folder: str
) -> Iterator[ExpandedJob]:
    """Yields an entry's job for each file and each combination of its matrix. `flags` are the options of `run`."""
    common = batch.defaults | {name: Located(value, entry.line) for name, value in flags.items()}
    mentioned = templates.names_in([given.value for given in (common | entry.keys).values()]) if entry.matrix else set()
    if entry.matrix.keys() & batch.variables.keys():
        _require_no_stale_variable(batch, entry, mentioned)
    for file in files or [""]:
        for values in itertools.product(*(values for values, _ in entry.matrix.values())):
            variables = dict(zip(entry.matrix, values, strict=True))
            if file:
                parent, base = os.path.split(file)
                variables = {"file": file, "stem": os.path.splitext(base)[0], "parent": parent or "."} | variables
            yield _Expander(batch, entry, batch.variables | variables, mentioned).job(common, file, folder)


def _require_no_stale_variable(batch: BatchFile, entry: Entry, mentioned: set[str]) -> None:
    """A variable is filled in once, so it would not follow a sweep over one that it is made from."""
    pending, seen = sorted(mentioned - entry.matrix.keys()), set[str]()
    while pending:
        sources = batch.made_from.get(name := pending.pop(), set()) - seen
        if swept := min(sources & entry.matrix.keys(), default=None):
            message = f"the variable `{name}` is made from `{swept}` under `vars`, and would not follow this `matrix`"
            raise batch.error(entry.matrix[swept].line, message, f"use `{{{swept}}}` in the job itself")
        seen |= sources
        pending += sorted(sources)


class _Expander(NamedTuple):
    """Fills an entry's templates with one combination of its sweep's values."""

    batch: BatchFile
    entry: Entry
    variables: dict[str, Any]
    # The names that the entry's templates use.
    mentioned: set[str]

    def _value(self, key: str, given: Located, *, is_path: bool = False) -> Any:
        if key in self.entry.matrix and key not in self.entry.keys:
            return self.variables[key]
        takes_text = key in ("op", "name", "expr") or (is_path and key != "inputs")
        if not takes_text and (values := templates.named_list(given.value, self.variables)):
            return values
        try:
            return templates.filled(given.value, self.variables, is_path=is_path, is_expression=key == "expr")
        except InputError as error:
            raise self.batch.placed(error, given.line, key) from None

    def _text(self, key: str) -> str | None:
        given = self.entry.keys.get(key) or self.entry.matrix.get(key)
        value = given and self._value(key, given)
        if given and not (value and isinstance(value, str)):
            raise self.batch.error(given.line, f"`{key}` takes one piece of text", "to sweep over it, use `matrix`")
        return value if given else None

    def _command(self) -> Command:
        op, line = (self._text("op") or "").strip(), (self.entry.keys.get("op") or self.entry.matrix["op"]).line
        if op.lower() == "run":
            raise self.batch.error(line, "a batch cannot run another", "list its jobs in this one")
        if op.lower() not in commands.NAMES:
            raise self.batch.error(line, f"there is no command `{op}`", suggestion(op.lower(), commands.NAMES))
        return commands.find(op.lower())

    def _label(self, op: str, name: str | None, file: str) -> str | None:
        """Returns the job's name in the table, with those of its sweep's values that the name does not show."""
        shown = {"op", "name", *templates.names_in(self.entry.keys["name"].value if "name" in self.entry.keys else "")}
        values = [file] if file and not shown & {"file", "stem"} else []
        texts = (templates.as_text(self.variables[key]) for key in self.entry.matrix if key not in shown)
        values += [text if len(text) <= _LONGEST_IN_A_LABEL else f"{text[:_LONGEST_IN_A_LABEL]}…" for text in texts]
        return f"{name or op}[{','.join(values)}]" if values else name

    def job(self, common: Mapping[str, Located], file: str, folder: str) -> ExpandedJob:
        command, name, own = self._command(), self._text("name"), self.entry.matrix | self.entry.keys
        job = Job(command.name, {}, self._label(command.name, name, file), folder)
        lines: dict[str, int] = {}
        expanded = ExpandedJob(job, self.entry.line, name, file, lines)
        valid = [*command.parameters, *JOB_KEYS]
        for key, given in own.items():
            if key not in valid and (key in self.entry.keys or key not in self.mentioned):
                is_shown = key in ("json", "quiet", "report")
                hint = f"give --{key} to `tilecli run`" if is_shown else suggestion(key, valid)
                raise self.batch.error(given.line, f"{expanded.subject} has no option `{key}`", hint)
        named = {}
        for key, given in (_reaching(common, command, own) | own).items():
            parameter = command.parameters.get(key)
            if parameter or key == "inputs":
                is_path = (
                    key == "save" or not parameter or parameter.type.is_operand or parameter.type in (PATH, READ_PATH)
                )
                if parameter and parameter.type == PATH and "${" in str(given.value):
                    hint = 'a template has no `$` and single braces, as in "out/{stem}.npy"'
                    raise self.batch.error(given.line, f"`{key}` has a variable in another tool's spelling", hint)
                named[key], lines[key] = self._value(key, given, is_path=is_path), given.line
                if is_path:
                    lines |= _operand_lines(named[key], given)
        try:
            return expanded._replace(job=job._replace(arguments=_bound(command, named)))
        except TileError as error:
            parameter = next((p for p in command.parameters.values() if p.spelling == error.place), None)
            if parameter and isinstance(named.get(parameter.name), list) and _takes_one(parameter):
                error.hint = f"to run the job for each value, write matrix: {{{parameter.name}: [...]}}"
            elif (error.hint or "").startswith("usage: "):
                error.hint = f"`inputs` lists its operands, as on the command line; {error.hint}"
            raise expanded.placed(self.batch, error) from None


def _takes_one(parameter: Parameter) -> bool:
    return not parameter.variadic and "array" not in parameter.type.schema.get("type", ())


def _reaching(common: Mapping[str, Located], command: Command, own: Mapping[str, Located]) -> dict[str, Located]:
    """Returns the defaults that the command has, but for those which the job's own keys say in another way."""
    overridden = {name for name, parameter in command.parameters.items() if parameter.positional and "inputs" in own}
    for choices in _RIVALS:
        if any(choice & own.keys() for choice in choices):
            overridden.update(*(choice for choice in choices if not choice & own.keys()))
    return {key: given for key, given in common.items() if key in command.parameters and key not in overridden}


def _operand_lines(value: Any, given: Located) -> dict[str, int]:
    if isinstance(given.value, Keys) and isinstance(value, dict):
        pairs = zip(value.values(), map(given.value.lines.__getitem__, value), strict=True)
    elif isinstance(given.value, Items) and isinstance(value, list):
        pairs = zip(value, itertools.chain(given.value.lines, itertools.repeat(given.line)), strict=False)
    else:
        pairs = zip([value], [given.line], strict=True)
    return {operand: line for operand, line in pairs if isinstance(operand, str)}


def _bound(command: Command, named: dict[str, Any]) -> dict[str, Any]:
    inputs = named.pop("inputs", None) or []
    if isinstance(inputs, dict) and set(map(option_name, inputs)) <= _operand_names(command) - named.keys():
        named, inputs = named | {option_name(key): operand for key, operand in inputs.items()}, []
    positional = list(inputs.values()) if isinstance(inputs, dict) else inputs if isinstance(inputs, list) else [inputs]
    operands = list(positional) if any(p.type.is_operand and p.positional for p in command.parameters.values()) else []
    for key, value in named.items():
        parameter = command.parameters[key]
        if parameter.type.metavar in _NUMERIC and isinstance(value, str) and _OTHER_BASE.fullmatch(value):
            named[key] = str(int(value, 0))
        if parameter.variadic and value is not None and not isinstance(value, list):
            named[key] = [value]
        if parameter.type.is_operand and value is not None:
            operands += named[key] if parameter.variadic else [value]
    for operand in operands:
        if not (operand and isinstance(operand, str)):
            hint = 'list files, numbers and results, with quotes round braces: [x.npy, 2, $a, "{file}"]'
            raise InputError("an operand must be one piece of text", hint)
    if isinstance(inputs, dict):
        if not any(p.variadic and p.type.is_operand and p.type is not OPERAND for p in command.parameters.values()):
            raise InputError(f"`{command.name}` takes its `inputs` as a list", f"usage: {command.usage}")
        positional = [Named(*pair) for pair in inputs.items()]
    return command.bind(positional, named)


def _operand_names(command: Command) -> set[str]:
    return {name for name, p in command.parameters.items() if p.type.is_operand and not p.variadic}
