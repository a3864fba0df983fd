"""A batch file as text, lists and mappings that know their lines.

Scalars stay text, for each parameter's type to parse as it would on the command line. So `0x3` is a shape, `N` is a
letter and `1e-3` is a number, whatever a YAML version would make of them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import yaml

from tilecli.batch import pasted
from tilecli.errors import InputError

MOST_BYTES = 16 << 20
MOST_LEVELS = 32
MOST_NODES = 1_000_000
MOST_CHARACTERS = 256 << 20
_LONGEST_MESSAGE = 600
_STANDARD_TAGS = {None, "!"} | {f"tag:yaml.org,2002:{t}" for t in ("str", "int", "float", "bool", "null", "seq", "map")}
_NULLS = ("~", "null", "Null", "NULL")
_SPECIAL_FLOAT = re.compile(r"([+-]?)\.(inf|nan)", re.IGNORECASE)
_TOO_DEEP = (f"it is nested deeper than the limit, {MOST_LEVELS} levels", "flatten it")
_TOO_MANY = (
    f"with its aliases expanded it has more than the limit of {MOST_NODES:,} nodes",
    "use `matrix` or `each`, or split it",
)
_QUOTE_IT = 'put quotes round a value with braces, an index, `: ` or a leading `*`, as in "out/{stem}.npy"'


class Items(list["Value"]):
    """A YAML sequence, with the line of each item."""

    lines: list[int]


class Keys(dict[str, "Value"]):
    """A YAML mapping, with the line of each key."""

    lines: dict[str, int]


Value: TypeAlias = str | Items | Keys | None


class _Measured(NamedTuple):
    """A value, and the size that it would have with its aliases expanded. They stay shared, so a bomb costs nothing."""

    value: Value
    line: int
    nodes: int = 1
    levels: int = 0
    characters: int = 0


def load(path: str) -> Value:
    """Reads a YAML file, within the limits above. Every refusal names the line."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", "name a batch file in YAML", path) from None
    if len(data) > MOST_BYTES:
        raise InputError("it is larger than the limit, 16 MiB", "use `matrix` or `each`, or split it", path)
    composer = _Composer(path, data)
    try:
        if len(data) > MOST_NODES:
            _count_nodes(path, data)
        return composer.document()
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        place = f"{path}:{error.problem_mark.line + 1}"
        if "nesting depth" in str(error.problem):  # libyaml's scanner runs ahead, and may meet its own limit first
            raise InputError(*_TOO_DEEP, place) from None
        lines = _lines(data)[: error.problem_mark.line + 1]
        # The parser may meet the trouble some lines after its cause.
        for number, text in enumerate(lines[composer.line - 1 :], composer.line):
            if character := pasted.in_line(text):
                raise pasted.refusal(character, f"{path}:{number}") from None
        opened = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        has_tab = "\t" in lines[-1]
        hint = "indent with spaces, not tabs" if has_tab else f"check the indentation and brackets, and {_QUOTE_IT}"
        hint = "remove the lines of Markdown's code fence, ```" if lines[-1].lstrip().startswith("```") else hint
        raise InputError(f"bad YAML: {error.problem}{opened}", hint, place) from None
    except yaml.reader.ReaderError as error:
        line = len(_lines(data[: error.position]))
        raise InputError(f"it is not text: {error.reason}", "save the batch file as UTF-8", f"{path}:{line}") from None


def _lines(data: bytes) -> list[str]:
    """Returns the file's lines as YAML counts them, for an error message."""
    return re.split("\r\n|[\r\n\x85\u2028\u2029]", data.decode(json.detect_encoding(data), "replace"))


def _events(data: bytes) -> Iterator[Any]:
    return iter(yaml.CBaseLoader(data).get_event, None)


def _count_nodes(path: str, data: bytes) -> None:
    """Refuses a file of too many nodes, in a quarter of the time that building them takes."""
    nodes = depth = 0
    for event in _events(data):
        if isinstance(event, yaml.NodeEvent):
            nodes, depth = nodes + 1, depth + isinstance(event, yaml.CollectionStartEvent)
            if nodes > MOST_NODES or depth > MOST_LEVELS:
                refusal = _TOO_MANY if nodes > MOST_NODES else _TOO_DEEP
                raise InputError(*refusal, f"{path}:{event.start_mark.line + 1}")  # type: ignore[union-attr]
        else:
            depth -= isinstance(event, yaml.CollectionEndEvent)


class _Composer:
    """Builds values from the parser's events, and counts them against the limits."""

    def __init__(self, path: str, data: bytes) -> None:
        self._path, self._data, self._events = path, data, _events(data)
        # The line on which the latest node starts.
        self.line = 1
        self._anchors: dict[str, _Measured] = {}
        self._nodes = self._characters = 0

    def _error(self, line: int, message: str, hint: str) -> InputError:
        return InputError(shortened(message), hint, f"{self._path}:{line}")

    def document(self) -> Value:
        root: Value = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                found = self._node(next(self._events), 0)
                if root and found.value:
                    raise self._error(found.line, "a second YAML document starts here", "remove the `---` above it")
                root = root or found.value
        return root

    def _node(self, event: Any, depth: int) -> _Measured:
        line = self.line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"no anchor `&{event.anchor}` is complete before this alias", _QUOTE_IT)
            found = self._anchors[event.anchor or ""]._replace(line=line)
            self._count(found.nodes, depth + found.levels, line, found.characters)
            return found
        if event.tag not in _STANDARD_TAGS:
            raise self._error(line, f"the tag `{event.tag}` is not allowed", "a batch file holds plain data; remove it")
        if isinstance(event, yaml.ScalarEvent):
            if not event.style and (character := pasted.in_value(event.value)):
                lines = enumerate(_lines(self._data)[line - 1 :], line)
                raise pasted.refusal(character, f"{self._path}:{next(n for n, text in lines if character in text)}")
            self._count(1, depth, line, len(event.value))
            found = _Measured(_scalar(event), line, characters=len(event.value))
        else:
            nodes, characters = self._nodes, self._characters
            self._count(1, depth + 1, line)
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            value = self._keys(children) if isinstance(event, yaml.MappingStartEvent) else _items(children)
            levels = 1 + max((child.levels for child in children), default=0)
            found = _Measured(value, line, self._nodes - nodes, levels, self._characters - characters)
        if event.anchor:
            self._anchors[event.anchor] = found
        return found

    def _count(self, nodes: int, levels: int, line: int, characters: int = 0) -> None:
        self._nodes += nodes
        self._characters += characters
        if self._characters > MOST_CHARACTERS:
            raise self._error(
                line, "with its aliases expanded it has more than the limit of 256 MiB of text", "split it"
            )
        if levels > MOST_LEVELS:
            raise self._error(line, *_TOO_DEEP)
        if self._nodes > MOST_NODES:
            raise self._error(line, *_TOO_MANY)

    def _keys(self, children: list[_Measured]) -> Keys:
        keys = Keys()
        keys.lines = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._error(key.line, "a key must be text", _QUOTE_IT)
            if key.value in keys:
                message = f"the key `{key.value}` is repeated; it is also on line {keys.lines[key.value]}"
                raise self._error(key.line, message, "keep one of them; each job starts with `- `")
            keys[key.value], keys.lines[key.value] = value.value, key.line
        if "<<" in keys:
            merged, line = keys.pop("<<"), keys.lines.pop("<<")
            given = set(map(option_name, keys))
            for mapping in merged if isinstance(merged, Items) else [merged]:
                if not isinstance(mapping, Keys):
                    raise self._error(line, "`<<` merges a mapping, or a list of them", "write `<<: *anchor`")
                for name, inherited in mapping.items():
                    if option_name(name) not in given:
                        keys[name], keys.lines[name] = inherited, mapping.lines[name]
                given.update(map(option_name, mapping))
        return keys


def shortened(message: str) -> str:
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}…"


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif value:
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)


def option_name(key: str) -> str:
    return key.replace("-", "_")


def _items(children: list[_Measured]) -> Items:
    items = Items(child.value for child in children)
    items.lines = [child.line for child in children]
    return items


def _scalar(event: yaml.ScalarEvent) -> str | None:
    if event.style or (event.tag or "").endswith("str"):
        return event.value
    if special := _SPECIAL_FLOAT.fullmatch(event.value):
        return special[1] + special[2]
    return None if event.value in _NULLS else event.value
