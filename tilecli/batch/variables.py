"""A batch's top-level `vars`, and the `--set NAME=VALUE` words that override them."""

import re
from collections.abc import Sequence
from typing import Any

from tilecli.batch import templates
from tilecli.batch.document import MOST_CHARACTERS, Keys, Value, option_name, shortened
from tilecli.errors import InputError, suggestion

NAME = "[A-Za-z_][A-Za-z0-9_-]*"
_EXAMPLE = "write it like vars: {n: 512, types: [f16, bf16]}"


def resolved(path: str, line: int, declared: Value, words: Sequence[str]) -> tuple[dict[str, Any], dict[str, set[str]]]:
    """Returns each variable's text, or list of texts, and the variables that it is made from.

    `declared` is what stands under `vars`, at that line.
    """
    if declared and not isinstance(declared, Keys):
        raise InputError("`vars` must be a mapping of names to values", _EXAMPLE, f"{path}:{line}")
    keys = declared if isinstance(declared, Keys) else Keys()
    overrides = _overrides(words, keys)
    variables: dict[str, Any] = {}
    made_from: dict[str, set[str]] = {}
    room = MOST_CHARACTERS
    for key, value in keys.items():
        name, texts = option_name(key), list[str]()
        try:
            if not re.fullmatch(NAME, key) or name in variables:
                raise InputError("it is repeated, or cannot stand in a template", "use letters, digits and `_`")
            if name in overrides:
                text = overrides[name]
                variables[name] = [item.strip() for item in text.split(",")] if isinstance(value, list) else text
                continue
            if not value:
                raise InputError("it has no value", f"give one here, or with --set {key}=VALUE")
            made_from[name] = templates.names_in(value)
            if same := templates.named_list(value, variables):
                variables[name] = same
                continue
            for item in value if isinstance(value, list) else [value]:
                if not isinstance(item, str):
                    raise InputError("it takes one piece of text, or a list of them", 'put quotes round braces: "{n}"')
                texts.append(templates.filled(item, variables))
                if (room := room - len(texts[-1])) < 0:
                    raise InputError("the variables have more than the limit of 256 MiB of text", "shorten them")
        except InputError as error:
            message = shortened(f"variable `{key}`: {error.message}")
            raise InputError(message, shortened(error.hint or ""), f"{path}:{keys.lines[key]}") from None
        variables[name] = texts if isinstance(value, list) else texts[0]
    return variables, made_from


def _overrides(words: Sequence[str], declared: Keys) -> dict[str, str]:
    overrides: dict[str, str] = {}
    names = set(map(option_name, declared))
    for word in words:
        key, _, value = (part.strip() for part in word.partition("="))
        if not (key and value):
            raise InputError(f"`{word}` is not NAME=VALUE", "write it like --set n=511", "--set")
        if option_name(key) not in names:
            hint = suggestion(key, declared) if declared else f"declare it in the batch first: vars: {{{key}: {value}}}"
            raise InputError(f"the batch has no variable `{key}`", shortened(hint), "--set")
        if option_name(key) in overrides:
            raise InputError(f"`{key}` is set twice", "give it once", "--set")
        overrides[option_name(key)] = value
    return overrides
