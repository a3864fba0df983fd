"""An expression's text: its syntax tree, its limits, and errors that point into it."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilecli.errors import InputError
from tilecli.reports.text import printable, width
from tilecli_kernels import ir

MOST_BYTES, MOST_LEVELS, MOST_NODES = 64 << 10, 200, 2000
# The characters of a long line that an excerpt shows on each side of a place.
_CONTEXT = 50
_TOO_DEEP = f"the expression has more than {MOST_LEVELS} levels or {MOST_NODES:,} nodes"
_SPLIT_IT = "compute it in several jobs"


def _indented_by_loops(lines: Sequence[str]) -> Iterator[str]:
    """Keeps the indentation of loops' bodies alone. The rest comes with text from YAML or a triple-quoted string."""
    header: int | None = None  # the indentation of the outermost open loop
    brackets = 0
    for line in lines:
        text, code = line.strip(), line.partition("#")[0].strip()
        indentation = len(line[: len(line) - len(line.lstrip())].expandtabs())
        if code and not brackets and (header is None or indentation <= header):
            header = indentation if re.match(r"for\b", code) else None
        brackets += sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))
        yield text if header is None else " " * (indentation - header) + text


def _counted_children(node: ast.AST) -> list[ast.AST]:
    """Returns a node's children, without the name of a function that it calls."""
    called = getattr(node, "func", None)
    return [child for child in ast.iter_child_nodes(node) if not (isinstance(child, ast.Name) and child is called)]


def _names(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


class Source:
    def __init__(self, text: str) -> None:
        if len(text.encode(errors="replace")) > MOST_BYTES:
            raise InputError(f"the expression is longer than {MOST_BYTES >> 10} KiB", _SPLIT_IT)
        self._lines = list(_indented_by_loops(re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))))
        self._node_count = 0

    def statements(self) -> list[ast.stmt]:
        for number, line in enumerate(self._lines, 1):
            if found := re.search("[\0\ud800-\udfff]", line):
                raise self._error("this character is not text", None, number, *found.span())
        try:
            with warnings.catch_warnings(action="ignore"):
                statements = ast.parse("\n".join(self._lines)).body
        except (RecursionError, MemoryError):
            raise InputError(_TOO_DEEP, _SPLIT_IT) from None
        except SyntaxError as error:
            message = _TOO_DEEP if "too many nested" in error.msg else error.msg.partition(";")[0]
            number = min(error.lineno or 1, len(self._lines))
            start = min((error.offset or MOST_BYTES) - 1, len(self._lines[number - 1]))
            hint = "an expression has Python's syntax, with `;` or new lines between statements"
            raise self._error(message, hint, number, start, start + 1) from None
        if not statements:
            raise InputError("the expression is empty", "write one like 'a*x + y'")
        self._check_size(statements)
        return statements

    def _check_size(self, statements: list[ast.stmt]) -> None:
        """A run such as `a + b + c` is one level, however long."""
        pending: list[tuple[ast.AST, int]] = [(statement, 0) for statement in statements]
        count = 0
        while pending:
            node, level = pending.pop()
            count += isinstance(node, ast.expr)
            if isinstance(node, ast.expr) and (level > MOST_LEVELS or count > MOST_NODES):
                limit = f"{MOST_LEVELS} levels" if level > MOST_LEVELS else f"{MOST_NODES:,} nodes"
                with self.at(node):
                    raise InputError(f"the expression has more than {limit}", _SPLIT_IT)
            for child in _counted_children(node):
                in_run = isinstance(node, ast.BinOp) and isinstance(child, ast.BinOp) and child is node.left
                pending.append((child, level + (isinstance(child, ast.expr) and not in_run)))
        self._node_count = count

    def require_no_lost_line(self, block: Sequence[ast.stmt], saved: Sequence[str], *, is_last: bool = True) -> None:
        """Refuses a sum that is broken before a sign, of which one line or the other would go unused."""
        for previous, statement in zip([None, *block], block, strict=False):
            is_result = is_last and statement is block[-1]
            if isinstance(statement, ast.For):
                self.require_no_lost_line(statement.body, saved, is_last=is_result)
            elif previous and self._starts_with_a_sign(statement):
                uses_previous = _names(previous, ast.Store) & {*_names(statement, ast.Load), *saved}
                if not (is_result and (uses_previous or isinstance(previous, ast.For))):
                    hint = "put brackets round a value that goes on over several lines"
                    with self.at(statement):
                        raise InputError("this line is a statement of its own, and continues no other", hint)

    def _starts_with_a_sign(self, statement: ast.stmt) -> bool:
        line = self._lines[statement.lineno - 1]
        return not line[: statement.col_offset].strip() and line.lstrip().startswith(("+", "-"))

    def charge_loop(self, body: Sequence[ast.stmt], turns: int) -> None:
        """Counts the nodes that unrolling a loop adds, and refuses it before any turn if they pass the limit."""
        nodes: list[ast.AST] = ir.postorder(body, _counted_children)
        size = max(sum(isinstance(node, ast.expr) for node in nodes), 1)
        self._node_count += size * max(turns - 1, 0)
        if self._node_count > MOST_NODES:
            raise InputError(f"unrolled, this loop gives the expression more than {MOST_NODES:,} nodes", _SPLIT_IT)

    def text_of(self, node: ast.expr) -> str:
        """Returns the text of a node that lies on one line."""
        return self._lines[node.lineno - 1].encode()[node.col_offset : node.end_col_offset].decode()

    @contextmanager
    def at(self, node: ast.expr | ast.stmt | ast.keyword) -> Iterator[None]:
        """Gives this node's place to the errors that have none yet."""
        try:
            yield
        except InputError as error:
            if error.excerpt:
                raise
            line = self._lines[node.lineno - 1].encode()  # a node's columns count bytes
            end = node.end_col_offset if node.end_lineno == node.lineno else len(line)
            span = len(line[: node.col_offset].decode()), len(line[:end].decode())
            raise self._error(str(error), error.hint, node.lineno, *span) from None

    def _error(self, message: str, hint: str | None, number: int, start: int, end: int) -> InputError:
        line, end = self._lines[number - 1], min(end, start + 2 * _CONTEXT)
        before = "..." * (start > _CONTEXT) + printable(line[max(start - _CONTEXT, 0) : start])
        marked = printable(line[start:end])
        after = printable(line[end : end + _CONTEXT]) + "..." * (len(line) > end + _CONTEXT)
        error = InputError(message, hint, f"expression:{number}:{start + 1}")
        error.excerpt = before + marked + after, " " * width(before) + "^" * max(width(marked), 1)
        return error
