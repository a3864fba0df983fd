"""The jobs as they are written: their keys sorted out, before sweeps are expanded."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from tilecli.batch import pasted, templates, variables
from tilecli.batch.document import Items, Keys, Value, option_name, shortened
from tilecli.declaration import commands
from tilecli.declaration.command import Command
from tilecli.errors import InputError, TileError, suggestion

MOST_JOBS = 100_000
# The keys of a job that are not its command's.
JOB_KEYS = ("op", "name", "inputs", "matrix", "each")
_TOP_KEYS = ("vars", "defaults", "jobs")
_EXAMPLE = "a job is like `- {op: add, inputs: [x.npy, 1], output: y.npy}`"


class Located(NamedTuple):
    """A value of the batch file, and its line."""

    value: Any
    line: int


class Entry(NamedTuple):
    """One item of `jobs`, which a sweep turns into several jobs."""

    line: int
    keys: dict[str, Located]
    matrix: dict[str, Located]
    each: Located | None

    @property
    def sweep_size(self) -> int:
        """The number of combinations in the matrix, or any number past the limit on jobs if there are more."""
        return reduce(lambda size, given: min(size * len(given.value), MOST_JOBS + 1), self.matrix.values(), 1)


class BatchFile(NamedTuple):
    """A batch as it is written, which also places errors at its lines."""

    path: str
    variables: dict[str, Any]
    # The names that each variable's own templates use.
    made_from: dict[str, set[str]]
    defaults: dict[str, Located]
    entries: list[Entry]

    def error(self, line: int, message: str, hint: str | None) -> InputError:
        return InputError(shortened(message), pasted.hint_for(message, hint and shortened(hint)), f"{self.path}:{line}")

    def placed(self, error: TileError, line: int, subject: str) -> TileError:
        """Moves an error to a line of this file. It stays the same object, with its exit code and excerpt."""
        error.hint = pasted.hint_for(str(error), error.hint and shortened(error.hint))
        error.message = shortened(f"{subject}: {error}")
        error.place = f"{self.path}:{line}"
        return error

    def limit_jobs(self, count: int, line: int) -> None:
        if count > MOST_JOBS:
            message = f"with its sweeps expanded it has more than the limit of {MOST_JOBS:,} jobs"
            raise self.error(line, message, "narrow the sweep, or split the batch")


def job_commands() -> Iterable[Command]:
    return (commands.find(name) for name in commands.NAMES if name != "run")


def read(path: str, root: Value, overrides: Sequence[str]) -> BatchFile:
    """Sorts out the document at `root`. `overrides` are the words given to --set."""
    batch = BatchFile(path, {}, {}, {}, [])
    if not isinstance(root, Keys):
        raise batch.error(1, "a batch file is a mapping with a list under `jobs:`", _EXAMPLE)
    for key in root:
        if key not in _TOP_KEYS and not key.startswith("x-"):
            hint = f"{suggestion(key, _TOP_KEYS)} (a key that only holds anchors starts with `x-`)"
            raise batch.error(root.lines[key], f"a batch file has no key `{key}`", hint)
    values, made_from = variables.resolved(path, root.lines.get("vars", 1), root.get("vars"), overrides)
    batch = batch._replace(variables=values, made_from=made_from)
    jobs = root.get("jobs")
    if not isinstance(jobs, Items) or not jobs:
        raise batch.error(root.lines.get("jobs", 1), "`jobs` must be a list of at least one job", _EXAMPLE)
    batch.limit_jobs(len(jobs), jobs.lines[min(len(jobs) - 1, MOST_JOBS)])
    count = 0
    for job, line in zip(jobs, jobs.lines, strict=True):
        batch.entries.append(_entry(batch, job, line))
        count += batch.entries[-1].sweep_size
        batch.limit_jobs(count, line)
    if root.get("defaults"):
        batch.defaults.update(_options(batch, root["defaults"], root.lines["defaults"], "`defaults`"))
        _check_defaults(batch)
    return batch


def _options(batch: BatchFile, keys: Value, line: int, subject: str) -> dict[str, Located]:
    if not isinstance(keys, Keys):
        hint = _EXAMPLE if subject == "a job" else "write `key: value`, with a plain space after the colon"
        raise batch.error(line, f"{subject} must be a mapping of keys to values", hint)
    options: dict[str, Located] = {}
    for key, value in keys.items():
        if option_name(key) in options:
            raise batch.error(keys.lines[key], f"the key `{key}` is repeated, with `-` and with `_`", "keep one")
        if value == "" and key != "inputs":
            hint = "give one that is not empty, or remove the key"
            if not option_name(key).isidentifier():  # inside braces, a comma starts the next key
                hint = 'put quotes round a value that has a comma, as in axis: "0,1"'
            raise batch.error(keys.lines[key], f"`{key}` has no value", hint)
        options[option_name(key)] = Located(value, keys.lines[key])
    return options


def _entry(batch: BatchFile, job: Value, line: int) -> Entry:
    keys = _options(batch, job, line, "a job")
    each, sweep = keys.pop("each", None), keys.pop("matrix", None)
    if each and not (each.value and isinstance(each.value, str)):
        raise batch.error(each.line, "`each` takes one pattern", 'write it like each: "shards/*.npy"')
    if sweep and not (sweep.value and isinstance(sweep.value, Keys)):
        raise batch.error(sweep.line, "this `matrix` selects nothing", "write it like matrix: {dtype: [f16, bf16]}")
    each, matrix = each and _with_variables(batch, "each", each), {}
    for name, (values, at) in (_options(batch, *sweep, "`matrix`") if sweep else {}).items():
        if values in ([], None):
            raise batch.error(at, f"the `matrix` selects nothing, as `{name}` has no values", "list at least one")
        if name in keys and name not in templates.names_in([given.value for given in keys.values()]):
            raise batch.error(at, f"`{name}` is both a key of the job and in its `matrix`", "keep one of them")
        if each and name in templates.FILE_NAMES:
            raise batch.error(at, f"`each` gives `{name}`, so the `matrix` cannot", "use another name")
        values = _with_variables(batch, name, Located(values, at)).value
        matrix[name] = Located(values if isinstance(values, list) else [values], at)
    if "op" not in keys and "op" not in matrix:
        slip = next((key for key in keys if key.lower() == "op"), None)
        raise batch.error(line, "this job has no `op`", f"write `{slip}` in small letters" if slip else _EXAMPLE)
    return Entry(line, keys, matrix, each)


def _with_variables(batch: BatchFile, key: str, given: Located) -> Located:
    """Fills `vars` into a pattern or a matrix's values. In a batch without `vars`, their braces are plain text."""
    if not batch.variables:
        return given
    if key != "each" and (values := templates.named_list(given.value, batch.variables)):
        return given._replace(value=values)
    try:
        return given._replace(value=templates.filled(given.value, batch.variables))
    except InputError as error:
        raise batch.placed(error, given.line, key) from None


def _check_defaults(batch: BatchFile) -> None:
    """A default that reaches no job must still be some command's option."""
    used = {str(entry.keys["op"].value).lower() for entry in batch.entries if "op" in entry.keys} & {*commands.NAMES}
    known = _option_names(map(commands.find, used - {"run"}))
    for name, given in batch.defaults.items():
        if name not in known and name not in (known := _option_names(job_commands())):
            hint = "give it in each job" if name in JOB_KEYS else suggestion(name, known)
            raise batch.error(given.line, f"`defaults` has `{name}`, which is no command's option", hint)


def _option_names(among: Iterable[Command]) -> Mapping[str, None]:
    return dict.fromkeys(name for command in among for name in command.parameters)
