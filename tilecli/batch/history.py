"""Compares the versions that a batch's jobs would write with those that its files hold.

Each result has a signature: a digest of its job's options and of its operands' signatures, back to the stamps of the
files that the batch starts from. A job is up to date if its output holds a version with that signature.
"""

import os
from collections.abc import Collection
from functools import cached_property

import tilecli
from tilecli.batch.journal import Journal
from tilecli.batch.state import (
    FIRST_RELEASE,
    UNKNOWN_SWEEP,
    Ledger,
    State,
    Version,
    checksum_of,
    digest,
    next_run,
    stamp,
)
from tilecli.batch.tasks import File, Task, with_producers
from tilecli.errors import InputError

# An in-place job is the same job wherever it runs.
_HOW_IT_RUNS = frozenset({"backend", "device", "memory", "check", "explain", "print", "allow_overflow"})


class History:
    """What earlier runs left in the files of the tasks in `scope`. The `forced` tasks run whatever that is."""

    def __init__(self, tasks: list[Task], scope: Collection[Task], forced: Collection[Task], state: State) -> None:
        self._state = state
        # The version that each task would write, and the version that each written file holds, if it is known.
        self.planned: dict[Task, Version] = {}
        self.found: dict[File, Version] = {}
        written = [task.writes for task in tasks if task.writes and task.writes.writers[0] is task]
        self._ledgers = {file: state.ledger(file.real_path, file.spelling) for file in written}
        # The batch cannot make these files again, as their new contents come from their old.
        self.changed_in_place = {file for file in written if file.is_input and _derives_from(file.writers[0], file)}
        # Nor can it redo these tasks once it has finished, as it replaces what they read.
        needing = _need_replaced_inputs(tasks)
        self._unrepeatable = {task for task in needing if task.writes and task.writes not in self.changed_in_place}
        self._unrepeatable_verdicts = {task for task in needing if task.is_verdict}
        self._origins: dict[File, str] = {}
        self._unrecorded_inputs: list[tuple[Ledger, str]] = []
        self._option_digests: dict[Task, str] = {}

        relevant = {read.file for task in scope for read in task.reads} | {task.writes for task in scope}
        to_find = [file for file in written if file in relevant and file.writers[0] not in forced]
        restarted = [file for file in written if file.is_input and file.writers[0] in forced and file.writers[0].result]
        self._runs = state.latest_runs(may_be_lost=not any(file.is_input for file in to_find))
        self._new_runs = dict.fromkeys((self._ledgers[file].name for file in restarted), next_run(self._runs))
        self._runs |= self._new_runs
        for file in to_find:
            self._find(file)
        self._recognise_inputs([task for task in self._unrepeatable if task in scope])
        for task in tasks:
            self.planned[task] = self._version(task)
        for task in tasks:
            if task.passed_over and task in scope:
                self._require_own_output(task)

    def _find(self, file: File) -> None:
        ledger = self._ledgers[file]
        found = ledger.current(versions := ledger.versions(may_be_lost=not file.is_input))
        if not found and file in self.changed_in_place:
            _require_no_changed_shard(file, [each for each in versions if each.run >= self._runs.get(ledger.name, 0)])
        if not found and file.is_input:
            found = self._found_under_another_path(file)
        if found and not (file.is_input and found.run < self._runs.get(ledger.name, 0)):
            self.found[file] = found

    @cached_property
    def _strays(self) -> dict[str, dict[str, list[tuple[Ledger, Version]]]]:
        """The versions that replaced inputs at paths that the batch no longer has, by size and then by checksum."""
        claimed = {path for ledger in self._ledgers.values() for path in (ledger.path, ledger.former_path)}
        strays: dict[str, dict[str, list[tuple[Ledger, Version]]]] = {}
        for ledger in self._state.stray_ledgers(claimed):
            for version in ledger.versions(may_be_lost=True):
                if version.origin and version.run >= self._runs.get(ledger.name, 0):
                    of_size = strays.setdefault(version.checksum.partition(":")[0], {})
                    of_size.setdefault(version.checksum, []).insert(0, (ledger, version))
        return strays

    def _found_under_another_path(self, file: File) -> Version | None:
        """Recognises a file by its contents, after a link or a folder on the way to it has changed."""
        of_size = self._strays.get(str(os.path.getsize(file.real_path))) if os.path.isfile(file.real_path) else None
        if os.path.isdir(file.real_path):  # a model's checksum does not begin with a size
            of_size = {key: same[key] for key, same in self._strays.items() if key in same}
        first, doubt = file.writers[0], None
        holds = f"`{first.output}` holds what an in-place job left"
        for ledger, version in of_size.get(checksum_of(file.real_path), []) if of_size else []:
            folder, is_same_job = os.path.dirname(ledger.path), self._has_same_options(file, version)
            if folder == self._state.folder and (is_same_job or not (file in self.changed_in_place or version.options)):
                return version
            if folder == self._state.folder and file in self.changed_in_place:
                hint = f"if this is that file, give it its old path again; if not, remove {ledger.path}"
                doubt = InputError(f"{holds} under another name, so the job may have been applied", hint, first.place)
            elif is_same_job:
                hint = f"if this is that batch, move {folder} to {self._state.folder}; if not, run without --resume"
                doubt = InputError(f"{holds} in a batch of another name or folder", hint, first.place)
        if doubt:
            raise doubt
        return None

    def _has_same_options(self, file: File, version: Version) -> bool:
        writers = file.writers[: version.writes]
        return version.options in (_chained_options(writers, ignored)[-1] for ignored in _IGNORED_OPTIONS)

    def _recognise_inputs(self, unrepeatable: list[Task]) -> None:
        """Gives these tasks' other inputs the stamps that they had when last used, if their contents are the same."""
        reads = (read for task in with_producers(unrepeatable) for read in task.reads)
        for file in {read.file for read in reads if not read.file.writers}:
            ledger = self._state.ledger(file.real_path, file.spelling, prefix="input-")
            if found := ledger.current(ledger.versions(may_be_lost=True)):
                self._origins[file] = found.origin
            elif os.path.isfile(file.real_path):
                self._unrecorded_inputs.append((ledger, self._origin(file)))

    def _origin(self, file: File) -> str:
        if file not in self._origins:
            found = self.found.get(file)
            self._origins[file] = (found and found.origin) or stamp(file.real_path)
        return self._origins[file]

    def _options(self, task: Task, file: File) -> str:
        """Returns the digest of the options of the in-place jobs on this file, up to this task."""
        if task not in self._option_digests:
            chains = [_chained_options(file.writers, ignored) for ignored in _IGNORED_OPTIONS]
            found = self.found.get(file)
            chain = next((each for each in chains if found and found.options in each), chains[0])
            self._option_digests.update(zip(file.writers, chain, strict=True))
        return self._option_digests[task]

    def _version(self, task: Task) -> Version:
        file = task.writes
        before = next((self.planned[each] for each in task.producers if file and each.writes is file), None)
        inputs = digest(
            [self._origin(read.file) for read in task.reads if read.version == 0],
            [self.planned[producer].signature for producer in task.producers],
            os.urandom(16) if task.streams else None,
        )
        options = sorted(option for option in task.job.arguments.items() if option[0] != "allow_overflow")
        # Stored signatures begin with the first release's number, whichever release wrote them.
        signature = digest(FIRST_RELEASE, task.job.command, options, inputs)
        sweep = file.writers[0].sweep if file else ""
        version = Version(before.writes + 1 if before else 1, signature, sweep=sweep, release=tilecli.__version__)
        if not (file and file.is_input):
            return version
        origin, found = self._origin(file), self.found.get(file)
        run = found.run if found else self._runs.get(self._ledgers[file].name, 0)
        if file not in self.changed_in_place:
            return version._replace(origin=origin, run=run)
        lasting, inputs = self._options(task, file), digest(before and before.inputs, inputs)
        return version._replace(
            signature=digest(origin, lasting), origin=origin, options=lasting, inputs=inputs, run=run
        )

    def _require_own_output(self, task: Task) -> None:
        """`each` has passed over this task's output, which is right only if it is still what the same sweep wrote."""
        assert task.writes
        ledger, writers = self._ledgers[task.writes], task.writes.writers
        found = ledger.current(ledger.versions(may_be_lost=True))
        if found and found.sweep == UNKNOWN_SWEEP:
            is_own = any(found.signature == self.planned[writer].signature for writer in writers)
        else:
            is_own = found is not None and found.sweep == task.sweep
        if not is_own:
            raise replaces_a_match(task.passed_over, task.place)

    def count_done(self, file: File) -> int:
        """Counts the writers of a file that are up to date."""
        found = self.found.get(file)
        if found is None:
            return 0
        last = file.writers[min(found.writes, len(file.writers)) - 1]
        if found.signature == self.planned[last].signature:
            can_be_redone = not (file.is_input or file.writers[0] in self._unrepeatable)
            return 0 if can_be_redone and found.release != tilecli.__version__ else found.writes
        if file in self.changed_in_place and (found.options or found.writes > 1):
            message = f"`{last.output}` was changed in place by an earlier version of this batch's jobs"
            hint = (
                "give those jobs their earlier options, or put the original file back; "
                "without --resume, they are applied again to the file as it is"
            )
            raise InputError(message, hint, last.place)
        return 0

    def journal(self, task: Task) -> Journal:
        assert task.writes
        version = self.planned[task]
        destroys_input = task.writes.is_input or version.writes > 1
        needs_checksum = destroys_input or task.is_own_match or task in self._unrepeatable
        return Journal(self._ledgers[task.writes], version, destroys_input, needs_checksum, task.last_output)

    def _verdicts(self, task: Task, *, passed: bool) -> Ledger:
        job = digest(task.job.command, sorted(task.job.arguments.items()))
        return self._state.ledger(job, "", prefix="passed-" if passed else "failed-")

    def note_verdict(self, task: Task, passed: bool) -> None:
        """Keeps a verdict on an input that the batch goes on to replace."""
        if task in self._unrepeatable_verdicts:
            self._verdicts(task, passed=passed).note([self.planned[task]])

    def had_verdict(self, task: Task, *, passed: bool) -> bool:
        """Tells whether such a verdict was kept for this task, on the same operands."""
        if task not in self._unrepeatable_verdicts:
            return False
        kept = self._verdicts(task, passed=passed).versions(may_be_lost=True)
        return any(each.signature == self.planned[task].signature for each in kept)

    def begin_run(self) -> None:
        """Stores what a later --resume must know of this run even if no job finishes."""
        if self._new_runs:
            self._state.store_runs(self._runs)
        for ledger, origin in self._unrecorded_inputs:
            ledger.note([Version(1, "", origin, stamp=origin, checksum=checksum_of(ledger.output))])


# The second set lets --saturate be added after an overflow, although it also reaches jobs that have been applied.
_IGNORED_OPTIONS = (_HOW_IT_RUNS, _HOW_IT_RUNS | {"saturate"})


def _chained_options(writers: list[Task], ignored: Collection[str]) -> list[str]:
    """Returns, for each of a file's writers, a digest of its options and those of the writers before it."""
    digests: list[str] = []
    for writer in writers:
        options = sorted(option for option in writer.job.arguments.items() if option[0] not in ignored)
        digests.append(digest(digests[-1] if digests else None, writer.job.command, options))
    return digests


def _require_no_changed_shard(file: File, versions: list[Version]) -> None:
    """A model that is not as a job left it counts as a new input, unless some of its shards still are."""
    changed = {shard for version in versions for shard in version.changed_shards.split()}
    if changed and os.path.isdir(file.real_path) and changed.intersection(checksum_of(file.real_path).split()):
        first = file.writers[0]
        message = f"some shards of `{first.output}` hold what its job left, and others do not"
        raise InputError(message, "put all the original shards back", first.place)


def _derives_from(task: Task, file: File) -> bool:
    def reads_it(each: Task) -> bool:
        return any(read.file is file for read in each.reads)

    return reads_it(task) or any(map(reads_it, with_producers([task])))


def _need_replaced_inputs(tasks: list[Task]) -> set[Task]:
    """Finds the tasks that read an input that the batch replaces, directly or through other results."""
    needing = set[Task]()
    for task in tasks:
        reads_one = any(file.is_input and version < len(file.writers) for file, version in task.reads)
        if reads_one or any(producer in needing and not producer.writes for producer in task.producers):
            needing.add(task)
    return needing


def replaces_a_match(match: str, place: str) -> InputError:
    message = f"`each` matches `{match}`, which the job for another file would replace"
    hint = "write to another folder, or narrow the pattern; if that file is only an old result, remove it"
    return InputError(message, hint, place)
