"""Records as JSON, CSV, Markdown and JUnit XML. In each, users' text stays text."""

import io
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import tilecli
from tilecli.backend import registry
from tilecli.reports import table
from tilecli.reports.records import Outcome, Record
from tilecli.reports.text import printable
from tilecli.system.clock import STAGES

_LIBRARIES = ("llvmlite", "numpy", "ml_dtypes", "scipy", "distributed")
_JUNIT_FACTS = ("backend", "device", "dtype", "shape", "output", "place", "worker")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def versions() -> dict[str, str]:
    """Returns the versions of tilecli, Python, and the libraries that this process has used."""
    import llvmlite  # noqa: F401  # a kernel from the cache has not loaded it

    loaded = {
        name: getattr(sys.modules.get(name), "__version__", None) for name in (*_LIBRARIES, *registry.used_libraries())
    }
    own = {"tilecli": tilecli.__version__, "python": sys.version.split()[0]}
    return own | {name: str(version) for name, version in loaded.items() if version}


def _strict(value: Any) -> Any:
    """JSON has no NaN, no infinity and no undecodable bytes, so these become text."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if isinstance(value, dict):
        return {_strict(key): _strict(each) for key, each in value.items()}
    return [_strict(each) for each in value] if isinstance(value, list | tuple) else value


def as_json(outcome: Outcome) -> str:
    document, used = outcome.document, versions() | outcome.versions
    if document is None and outcome.seconds is None:
        document = vars(outcome.records[0]) | {"versions": used}
    elif document is None:
        records = [vars(record) for record in outcome.records]
        document = {"jobs": records, "seconds": outcome.seconds, "exit_code": outcome.exit_code, "versions": used}
    text = io.StringIO()  # `dumps` would keep a list of all its pieces
    json.dump(_strict(document), text, indent=2, allow_nan=False)
    return text.getvalue() + "\n"


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(_strict(value)) if isinstance(value, list | tuple) else _strict(value)


def _spreadsheet_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return "'" + text if text.lstrip().startswith(tuple("=+-@")) else text  # else it would be run as a formula


def as_csv(outcome: Outcome) -> str:
    import csv
    import io

    shared = {"versions": versions() | outcome.versions}
    rows = [
        dict(_flattened(vars(r) | {"seconds": dict.fromkeys(STAGES, 0.0) | r.seconds} | shared))
        for r in outcome.records
    ]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet that splits at semicolons finds no formula inside it either.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(_spreadsheet_cell, cells) for cells in (columns, *(map(row.get, columns) for row in rows))
    )
    return text.getvalue()


def _markdown_text(text: str) -> str:
    marks = r"[\\`*_\[\]<>&|~$#@!]|:(?=[/a-z0-9+])|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )"
    return re.sub(marks, lambda mark: _ENTITIES.get(mark[0], "\\" + mark[0]), printable(text).strip(), flags=re.I)


_SHOWN_ELSEWHERE = ("check", "judge", "map", "plan", "samples")


def _problem(record: Record) -> list[str]:
    hint = [f"hint: {record.hint}"] if record.hint else []
    return [printable(line) for line in (record.message or "", *(record.excerpt or "").splitlines(), *hint)]


def _markdown_details(record: Record) -> Iterator[str]:
    """Yields a tool's figures as a list item, with a list below it for each of its lists."""

    def said(facts: Mapping[str, Any]) -> str:
        return ", ".join(f"{name} {value}" for name, value in _flattened(facts) if value is not None)

    details = {name: value for name, value in record.details.items() if name not in _SHOWN_ELSEWHERE}
    lists = {name: v for name, v in details.items() if isinstance(v, list) and all(isinstance(i, dict) for i in v)}
    figures = said({name: value for name, value in details.items() if name not in lists})
    if figures or lists:
        yield f"- {_markdown_text(f'{record.label}: {figures}')}"
    for name, items in lists.items():
        yield from [f"  - {_markdown_text(name)}"] * bool(items)
        yield from (f"    - {_markdown_text(said(item))}" for item in items)


def as_markdown(outcome: Outcome) -> str:
    grid = table.timing_grid(outcome.records)
    statuses = ["status", *(record.status for record in outcome.records), ""]
    rows = [[row[0], status, *row[1:]] for row, status in zip((grid.headings, *grid.rows), statuses, strict=False)]
    lines = [f"| {' | '.join(map(_markdown_text, row))} |" for row in rows]
    lines.insert(1, "|" + " --- |" * (grid.left + 1) + " ---: |" * (len(grid.headings) - grid.left))
    used = ", ".join(f"{name} {version}" for name, version in (versions() | outcome.versions).items())
    lines += [
        "",
        *(f"- {_markdown_text(note)}" for note in (table.summary(outcome), *table.notes(outcome), used) if note),
    ]
    for record in outcome.records:
        lines += _markdown_details(record)
    for record in outcome.records:
        if record.exit_code:
            # An indented block is shown as it is, and nothing inside it can end it.
            lines += ["", f"### {record.status}: {_markdown_text(record.label)}", ""]
            lines += [f"    {line}" for line in _problem(record)]
    return "\n".join(lines) + "\n"


def as_junit(outcome: Outcome) -> str:
    """The report keeps to junit-10.xsd, the schema of Jenkins' xUnit plugin, which allows a case no properties."""
    from datetime import UTC, datetime, timedelta
    from xml.etree import ElementTree

    def element(parent: ElementTree.Element, tag: str, attributes: Mapping[str, object]) -> ElementTree.Element:
        given = {name: printable(str(value)) for name, value in attributes.items() if value is not None}
        return ElementTree.SubElement(parent, tag, given)

    records = outcome.records
    count = Counter(record.status for record in records)
    totals = {"name": "tilecli", "tests": len(records), "failures": count["failed"], "errors": count["error"]}
    seconds = outcome.seconds or sum(record.seconds["total"] for record in records)
    totals["time"] = f"{seconds:.3f}"
    root = ElementTree.Element("testsuites", {name: str(value) for name, value in totals.items()})
    began = (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat(timespec="seconds")
    where_and_when = {"hostname": os.uname().nodename, "timestamp": began}
    suite = element(root, "testsuite", totals | {"skipped": count["skipped"]} | where_and_when)
    properties = element(suite, "properties", {})
    for library, version in (versions() | outcome.versions).items():
        element(properties, "property", {"name": library, "value": version})
    seen = Counter[tuple[str, str]]()
    for record in records:
        group = ".".join(filter(None, ("tilecli", record.op, record.backend)))
        seen[group, record.label] += 1  # CI servers merge cases that share a name
        name = record.label if seen[group, record.label] == 1 else f"{record.label} #{seen[group, record.label]}"
        case = element(suite, "testcase", {"classname": group, "name": name, "time": f"{record.seconds['total']:.6f}"})
        if record.status != "ok":
            tag = "failure" if record.status == "failed" else record.status
            element(case, tag, {"message": record.message}).text = "\n".join(_problem(record))
        facts = _flattened({fact: getattr(record, fact) for fact in _JUNIT_FACTS} | record.details)
        if lines := [printable(f"{name}={value}") for name, value in facts if value is not None]:
            element(case, "system-out", {}).text = "\n".join(lines)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


BY_SUFFIX = {".json": as_json, ".csv": as_csv, ".md": as_markdown, ".xml": as_junit}
