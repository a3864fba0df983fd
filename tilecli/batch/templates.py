"""`{name}` in a job's values. Only names are substituted, and what they insert is not parsed again."""

import os
import re
from collections.abc import Mapping
from typing import Any

from tilecli.batch.document import option_name, texts_in
from tilecli.declaration.parameter_types import is_number
from tilecli.errors import InputError, suggestion

# What `each` offers for a file.
FILE_NAMES = ("file", "stem", "parent")
_MOST_INSERTED = 64 << 10
# So many characters on each side of a template show what it stands between.
_CONTEXT = 80
_FIELD = re.compile(r"\{\{|\}\}|\{ *([A-Za-z_][^{}]*)\}")


def as_text(value: Any) -> str:
    """A sweep's value as it goes into names and paths; a list is taken for a shape."""
    if isinstance(value, list | dict):
        return "x".join(map(as_text, value.values() if isinstance(value, dict) else value))
    return "null" if value is None else str(value)


def names_in(value: Any) -> set[str]:
    """Returns the names that the templates in a value use."""
    return {option_name(name.rstrip()) for text in texts_in(value) for name in _FIELD.findall(text) if name}


def named_list(value: Any, variables: Mapping[str, Any]) -> list[Any] | None:
    """Returns the list that a value stands for, if the value is that list's template and nothing else."""
    field = _FIELD.fullmatch(value) if isinstance(value, str) else None
    found = variables.get(option_name(field[1].rstrip())) if field and field[1] else None
    return found if isinstance(found, list) else None


def _as_term(value: Any, before: str, after: str) -> str:
    """Spells a value for its place in an expression, so that the operators around it take it whole."""
    if isinstance(value, list):
        return f"({', '.join(map(as_text, value))}{',' * (len(value) == 1)})"
    text = as_text(value)
    is_operand = not (re.match(r"[\w.)\]]", before.rstrip()[-1:]) or re.match(r"[\w.]", after))
    binds_loosely = re.search(r"[^eE][+-]", text) or (text.startswith("-") and after.lstrip().startswith("**"))
    return f"({text})" if is_operand and binds_loosely and is_number(text) else text


def filled(value: Any, variables: Mapping[str, Any], *, is_path: bool = False, is_expression: bool = False) -> Any:
    """Returns the value with its templates filled in. In a path, what is inserted stays a file's name."""
    if isinstance(value, list):
        return [filled(each, variables, is_path=is_path) for each in value]
    if isinstance(value, dict):
        return {key: filled(each, variables, is_path=is_path) for key, each in value.items()}
    if is_path and value and value.startswith("~/"):  # as the shell would; else a folder called ~ would be made
        return os.path.join(os.path.expanduser("~"), filled(value[2:], variables))
    if value is None or not ("{" in value or "}" in value):
        return value

    room = _MOST_INSERTED

    def inserted(field: re.Match[str]) -> str:
        nonlocal room
        if not field[1]:
            return field[0][0]
        name = option_name(field[1].rstrip())
        if name not in variables:
            hint = (
                suggestion(name, variables)
                if variables
                else "`vars`, `matrix` and `each` give names; `{{` is a plain brace"
            )
            raise InputError(f"there is nothing to put in `{field[0]}`", hint)
        start, end = field.span()
        around = value[max(start - _CONTEXT, 0) : start], value[end : end + _CONTEXT]
        text = _as_term(variables[name], *around) if is_expression else as_text(variables[name])
        room -= len(text)
        if room < 0:
            raise InputError("its templates insert more than the limit of 64 KiB", "shorten the sweep's values")
        if is_path and around[0][-1:] in ("", "="):
            is_whole_file = name in FILE_NAMES and end == len(value)
            if text.startswith("$") or (is_whole_file and (text == "-" or is_number(text))):
                return f"./{text}"  # a file, although it looks like a result, a stream or a number
        return text

    return _FIELD.sub(inserted, value)
