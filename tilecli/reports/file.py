"""Writes report files. One that cannot be written is refused before any work, and none replaces an array."""

import glob
import os
import re
from collections.abc import Sequence

from tilecli import files
from tilecli.errors import InputError
from tilecli.files.atomic import Target
from tilecli.files.formats import sniff
from tilecli.files.inputs import open_source
from tilecli.files.spelling import looks_like_a_model
from tilecli.reports.formats import BY_SUFFIX
from tilecli.reports.records import Outcome

# A job that names a model reads or copies these, without naming them.
_OF_A_MODEL = re.compile(
    r"""((generation|tokenizer|adapter|\w*processor)_)?config\.json|.*\.safetensors\.index\.json|README\.md
    |(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|modules)\.json""",
    re.VERBOSE,
)


class Reports:
    """The report files of one command."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths: list[str] = []
        self._is_refused = False
        for path in dict.fromkeys(paths):
            if _suffix(path) not in BY_SUFFIX:
                message = "a report's suffix names its format, and this one names none"
                raise InputError(message, "end it with .json, .csv, .md or .xml (JUnit)", path)
            check_replaceable(path)
            for other in self.paths:
                if files.same_file(path, other):
                    raise InputError(f"it is the same file as the report `{other}`", "give it another name", path)
            self.paths.append(path)

    def guard(self, path: str) -> None:
        """Refuses a path that a job reads or writes, if it is a report's.

        Then no report is written, as the job stops before the others have been compared with all of its files.
        """
        for report in self.paths:
            if files.same_file(path, report):
                self._is_refused = True
                message = f"the report would replace `{path}`, which is an operand or an output"
                raise InputError(message, "give the report another name", report)

    def write(self, path: str, outcome: Outcome) -> None:
        """Writes one of the reports, whole or not at all."""
        if not self._is_refused:
            check_replaceable(path)
            files.write_file(path, BY_SUFFIX[_suffix(path)](outcome).encode())


def _suffix(path: str) -> str:
    return "." + path.rpartition(".")[2].lower()


def _holds_a_model(folder: str) -> bool:
    return looks_like_a_model(folder) and bool(glob.glob("*.safetensors", root_dir=folder or None))


def check_replaceable(path: str, what: str = "report") -> None:
    """Refuses a path that cannot be written, that holds an array, or that is part of a model."""
    target = Target(path)
    folder, name = os.path.split(target.path)
    if target.old and _OF_A_MODEL.fullmatch(name) and _holds_a_model(folder):
        raise InputError(f"it is one of a model's files, which the {what} would replace", "give it another name", path)
    if target.old and not target.is_stream and os.access(path, os.R_OK) and sniff(open_source(path)):
        raise InputError(f"it holds an array, which the {what} would replace", "give it another name", path)
