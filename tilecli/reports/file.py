"""A report file: refused before any work if it cannot be written, and never written over an array."""

import os

from tilecli import files
from tilecli.errors import InputError
from tilecli.files.atomic import Target
from tilecli.files.formats import sniff
from tilecli.files.inputs import open_source
from tilecli.reports.formats import BY_SUFFIX
from tilecli.reports.records import Outcome


class Report:
    def __init__(self, path: str) -> None:
        self.path, self._is_refused = path, False
        suffix = "." + path.rpartition(".")[2].lower()
        if suffix not in BY_SUFFIX:
            message = "a report's suffix names its format, and this one names none"
            raise InputError(message, "end it with .json, .csv, .md or .xml (JUnit)", path)
        self._render = BY_SUFFIX[suffix]
        self._check()

    def _check(self) -> None:
        target = Target(self.path)
        if target.old and not target.is_stream and os.access(self.path, os.R_OK) and sniff(open_source(self.path)):
            raise InputError("it holds an array, which the report would replace", "give it another name", self.path)

    def guard(self, path: str) -> None:
        """Refuses a path that a job reads or writes, if it is this file. Then no report is written."""
        if files.same_file(path, self.path):
            self._is_refused = True
            message = f"the report would replace `{path}`, which is an operand or an output"
            raise InputError(message, "give the report another name", self.path)

    def write(self, outcome: Outcome) -> None:
        if not self._is_refused:
            self._check()
            files.write_file(self.path, self._render(outcome).encode())
