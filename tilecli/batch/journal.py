"""Writes a job's ledger around the moment at which its result replaces the file.

Most ledgers are written after the result. A job that destroys an input cannot be redone, so its version is stored
before the result is renamed into place, with the result's checksum, beside the versions before it. Whenever a kill
comes, the file's own bytes then tell which of them it holds.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilecli.batch.state import Ledger, Version, checksum, checksum_of, stamp
from tilecli.errors import InputError, TileError
from tilecli.files.failures import disk_errors
from tilecli.views import View

# Below this size, reading a file for its checksum is quicker than storing its stamp.
_STAMPED_FROM = 1 << 20
# A file that is restored from part-way through a chain of in-place jobs is recognised this many jobs back.
_MOST_EARLIER_VERSIONS = 32


@dataclass
class Journal:
    """Records one job's version of its output, in whichever process runs the job."""

    ledger: Ledger
    version: Version
    destroys_input: bool
    # Whether the result must be recognised in a copy of the project.
    needs_checksum: bool
    # The index, among the job's outputs, of the last one in this file.
    last_output: int

    def _stored(self) -> list[Version]:
        """Returns the versions that come from the same original file in the same run."""
        stored = self.ledger.versions(may_be_lost=True)  # --resume has already refused a ledger that it cannot read
        return [each for each in stored if (each.origin, each.run) == (self.version.origin, self.version.run)]

    def is_applied(self) -> bool:
        """Tells whether another attempt came first: on a worker that died, or one that outlived an earlier run."""
        if not self.destroys_input:
            return False
        own, stored = self.version, self._stored()
        signatures = [each.signature for each in stored]
        if own.signature not in signatures:
            return False
        since = stored[signatures.index(own.signature) :]
        return self.ledger.current(since if own.options else since[:1]) is not None

    def before_commit(self, files: Sequence[View | str | None]) -> None:
        if not (self.needs_checksum and (result := files[self.last_output])):
            return
        if self.is_applied():
            raise InputError("another run has just applied this job", "run one at a time", self.ledger.output)
        with disk_errors("write it", self.ledger.output):
            self.version = self.version._replace(checksum=self._checksum(result))
            if self.destroys_input and isinstance(result, str) and os.path.isdir(self.ledger.output):
                changed = set(self.version.checksum.split()).difference(checksum_of(self.ledger.output).split())
                self.version = self.version._replace(changed_shards=" ".join(sorted(changed)))
        if self.destroys_input:
            self._store()
        else:
            replaced = self.ledger.current(self.ledger.versions(may_be_lost=True))
            self.ledger.note([replaced, self.version] if replaced else [self.version])

    def _checksum(self, result: View | str) -> str:
        if isinstance(result, str):
            return checksum_of(result)
        result.memory.finish()  # an archive's last bytes count too
        if self.destroys_input:
            os.fsync(result.memory.source.descriptor())
        return checksum(result.memory.source.descriptor())

    def after_commit(self) -> None:
        self.version = self.version._replace(stamp=stamp(self.ledger.output))
        if not self.destroys_input:
            self.ledger.note([self.version])
            return
        with suppress(TileError, OSError):
            if os.path.isdir(self.ledger.output) or os.path.getsize(self.ledger.output) > _STAMPED_FROM:
                self._store()

    def _store(self) -> None:
        earlier = [each for each in self._stored() if each.writes < self.version.writes]
        self.ledger.store([*earlier[-_MOST_EARLIER_VERSIONS:], self.version])
