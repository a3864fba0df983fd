"""Finds the characters that a word processor or a web page puts in place of YAML's own, which look the same."""

import re
import unicodedata

from tilecli.errors import InputError

_SPACES = r"\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000"
_INVISIBLE = r"\u00ad\u200b\u2060\ufeff"
# Names in some scripts need these between their letters, so they are suspect only at the ends of a value.
_JOINERS = r"\u200c-\u200f\u202a-\u202e\u2066-\u2069"
_QUOTES = r"\u2018-\u201f"
_DASHES = r"\u2010-\u2015\u2022\u2212"
_FULL_WIDTH = r"\uff01-\uff5e"
_BLANK = _SPACES + _INVISIBLE + _JOINERS
_CURES = {
    _SPACES: "type a plain space in its place",
    _INVISIBLE + _JOINERS: "delete it",
    _QUOTES: "type plain quotes, \" or ', in its place",
    _DASHES: "type a plain `-` in its place",
    _FULL_WIDTH: "type the ASCII character in its place",
}
# These patterns are compiled only for a file that is not ASCII.
_ANY = f"[{''.join(_CURES)}]"
# Where the character would have been syntax, had it been the plain one.
_IN_A_VALUE = (
    rf"[{_INVISIBLE}]|^[{_BLANK}{_QUOTES}]|[{_BLANK}]$|(?:(?<=:)|(?<=^-))[{_BLANK}]|[{_BLANK}](?=#)|^[{_DASHES}](?=\s)"
)
_IN_A_LINE = rf"[{_BLANK}{_QUOTES}{_FULL_WIDTH}]|^[{_DASHES}]"
_QUOTED_OR_COMMENT = r""""[^"]*"|'[^']*'|(?:^|[ \t])#.*"""


def _first(pattern: str, text: str) -> str | None:
    found = None if text.isascii() else re.search(pattern, text)
    return found[0] if found else None


def in_value(text: str) -> str | None:
    """Finds a character that makes an unquoted value read otherwise than it looks."""
    return _first(_IN_A_VALUE, text)


def in_line(line: str) -> str | None:
    """Finds a character that may be why a line is not YAML."""
    return None if line.isascii() else _first(_IN_A_LINE, re.sub(_QUOTED_OR_COMMENT, "", line).strip(" \t"))


def _described(character: str) -> tuple[str, str]:
    cure = next(cure for characters, cure in _CURES.items() if re.match(f"[{characters}]", character))
    return f"{unicodedata.name(character).lower()} (U+{ord(character):04X})", cure


def refusal(character: str, place: str) -> InputError:
    name, cure = _described(character)
    hint = f"{cure}; if it belongs to a name, put plain quotes round that"
    return InputError(f"this line has a pasted character: {name}", hint, place)


def hint_for(message: str, hint: str | None) -> str | None:
    """Returns an error's hint, which first names any such character in the text that the message quotes."""
    character = _first(_ANY, message)
    if character is None:
        return hint
    name, cure = _described(character)
    return f"it has a pasted character, {name}: {cure}" + (f"; else, {hint}" if hint else "")
