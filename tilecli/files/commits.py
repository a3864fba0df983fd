"""Puts finished drafts in place: all of them, or none."""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from tilecli.errors import DiskError
from tilecli.files import locks
from tilecli.files.atomic import Draft, FileDraft, temporary_path
from tilecli.files.failures import disk_error, disk_errors

# A name that is taken at each try, yet free afterwards, is another of the drafts' own on a disk that ignores case.
_MOST_TRIES = 5


class _NameTakenError(DiskError):
    """Another writer made a file at a path that was free when the locks were taken."""


def commit(drafts: Sequence[Draft], check: Callable[[], None]) -> None:
    """Delivers the drafts. If one fails, or a signal comes before the last is in place, the earlier ones are undone.

    `check` may refuse the commit by raising. No other writer can replace a file between it and the renames.
    A stream cannot be taken back, so there may be only one, and it goes last.
    """
    files = [draft for draft in drafts if isinstance(draft, FileDraft)]
    stream = next((draft for draft in drafts if not isinstance(draft, FileDraft)), None)
    for tries_left in reversed(range(_MOST_TRIES)):
        with locks.locked(draft.target.real_path for draft in files) as existing:
            check()
            try:
                return _deliver(files, existing, stream)
            except _NameTakenError:
                if not tries_left:
                    raise
    return None


def _deliver(files: Sequence[FileDraft], existing: set[str], stream: Draft | None) -> None:
    """New files go first, because only they can find their name taken, and undoing them leaves their drafts whole."""
    renames = [_Rename(draft, draft.target.real_path in existing) for draft in files]
    renames.sort(key=lambda rename: rename.replaces)
    last = None if stream else renames[-1]
    with ExitStack() as new_locks:
        try:
            for rename in renames:
                with disk_errors("write it", rename.draft.target.path):
                    if rename is not last:  # no other run may build on a result that can still be undone
                        locks.lock_new_file(rename.draft.source.descriptor(), new_locks)
                    rename.apply(may_be_undone=rename is not last)
            if stream:
                stream.deliver()
        except BaseException:
            if not (last and last.is_in_place()):
                _undo_all(renames)
            raise
        finally:
            for rename in renames:
                rename.remove_backup()


def _undo_all(renames: Sequence["_Rename"]) -> None:
    failures = []
    for rename in reversed(renames):
        try:
            rename.undo()
        except DiskError as failure:
            failures.append(failure)
    if failures:
        raise failures[0]


class _Rename:
    """The move of one draft to its path, and what it takes to undo that."""

    def __init__(self, draft: FileDraft, replaces: bool) -> None:
        self.draft, self.replaces, self._path = draft, replaces, draft.target.real_path
        self._backup: str | None = None

    def apply(self, may_be_undone: bool) -> None:
        if self.replaces or may_be_undone:  # a file that has lost its last name cannot be given another
            self.draft.take_name()
        self.draft.make_folders()
        if not self.replaces:
            self._create()
            return
        if may_be_undone:
            self._backup = temporary_path(self.draft.target.folder)
            try:
                os.link(self._path, self._backup)
            except OSError:
                if os.path.isdir(self._path):
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR)) from None
                os.rename(self._path, self._backup)  # this disk has no hard links
        os.replace(self.draft.temporary, self._path)

    def _create(self) -> None:
        """A link fails where a rename would replace a file that another writer has just made."""
        try:
            self.draft.link(self._path)
        except FileExistsError:
            message, hint = "cannot write it: another file took its name", "give each result a name of its own"
            raise _NameTakenError(message, hint, self.draft.target.path) from None
        except OSError:  # this disk has no hard links
            self.draft.take_name()
            os.replace(self.draft.temporary, self._path)

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._path), os.fstat(self.draft.source.descriptor()))
        except OSError:
            return False

    def undo(self) -> None:
        """It goes by what is on the disk, since a signal may have cut `apply` short anywhere."""
        backup, self._backup = self._backup, None
        try:
            if backup and os.path.lexists(backup):
                os.replace(backup, self._path)
                self._backup = backup  # a rename between two links to one file leaves both
            elif not self.replaces and self.is_in_place():
                os.unlink(self._path)
        except OSError as error:
            hint = f"its old content is in {backup}; move that back" if backup else "remove it"
            raise disk_error(error, "undo the writing of it", self.draft.target.path, hint) from error
        self.draft.remove_new_folders()

    def remove_backup(self) -> None:
        if self._backup:
            with suppress(OSError):
                os.unlink(self._backup)
