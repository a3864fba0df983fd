import csv
import json
import math
import os
import socket
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

import tilecli
from support import table_lines
from tilecli.jobs import running
from tilecli.reports import formats
from tilecli.reports.records import Outcome, Record
from tilecli.reports.text import printable

X = np.ones((2, 3), "f4")
ODD_TEXTS = [
    *("a b", "[red]x[/red]", "[/]", "a|b\\|c", "<b>&amp;</b>", "]]>", "*a* _b_ `c` ~~d~~", "![a](b)", "www.a.org"),
    *("=cmd|' /C calc'!A0", "+1", "-2", "@SUM(1)", " =1", "a;=1", 'a",=1', "# a", "1. a", "名前"),
    *("a\nb", "\x1b[2J", "\0\x07\r\t", "\udcff", "\ufffe\u202e"),
]


def strict(text):
    return json.loads(text.encode(), parse_constant=pytest.fail)


def statuses(path):
    text = Path(path).read_text()
    if path.endswith(".json"):
        return [record["status"] for record in strict(text).get("jobs") or [strict(text)]]
    if path.endswith(".csv"):
        return [row["status"] for row in csv.DictReader(text.splitlines())]
    if path.endswith(".md"):
        return [cell for line in text.splitlines()[2:] if line[:1] == "|" and (cell := line.split("|")[2].strip())]
    words = {"failure": "failed", "error": "error", "skipped": "skipped"}
    cases = ElementTree.fromstring(text).iter("testcase")
    return [next((words[child.tag] for child in case if child.tag in words), "ok") for case in cases]


@pytest.fixture(params=["r.json", "r.csv", "r.md", "r.xml"])
def report(request):
    return f"reports/{request.param}"


def test_a_report_has_the_versions_and_the_device(cli, report):
    record = cli.json("add", X, 1, "--report", report)
    assert statuses(report) == ["ok"]
    assert tilecli.__version__ in Path(report).read_text() and record["device"] in Path(report).read_text()


@pytest.mark.parametrize("words", [("add", "gone.npy", 1), ("axpby", X, "--alpha", "x"), ("run", "gone.yaml")])
def test_a_failure_is_reported(cli, report, words):
    cli.run(*words, "--report", report, code=2)
    assert statuses(report) == ["error"]


def test_a_command_without_records_is_reported(cli, report):
    cli.run("backends", "--report", report)
    assert "cpu" in Path(report).read_text()


def test_an_interruption_is_reported(batch, report, monkeypatch):
    def interrupt_second(request, *rest, execute=running.execute):
        if request.destination.path.endswith("b.npy"):
            raise KeyboardInterrupt
        return execute(request, *rest)

    monkeypatch.setattr(running, "execute", interrupt_second)
    batch.jobs(*(f"op: add, inputs: [x.npy, 1], output: {name}.npy" for name in "abc"))
    assert batch.cli.run("run", batch.path, "--keep-going", "--report", report, code=130).err == "interrupted\n"
    assert statuses(report) == ["ok", "error", "skipped"] and not batch.has("b.npy")
    batch.cli.run("add", X, 1, "-o", "b.npy", "--report", report, code=130)
    assert statuses(report) == ["error"]


@pytest.mark.parametrize("path", ["r.txt", "r", "folder.json", "in2.npy/r.json", "array.json"])
def test_a_bad_report_path_is_refused_before_any_work(cli, path):
    os.mkdir("folder.json")
    os.rename(cli.file(X), "array.json")
    assert path in cli.refuses("add", X, 1, "--report", path)
    assert tilecli.load("array.json").shape == X.shape


@pytest.mark.parametrize(
    "words",
    [
        ("add", "dump.csv@uint8:4", 1),
        ("add", "gone.npy", "dump.csv@uint8:4"),
        ("axpby", X, X, "--mask", "link@uint8:4", "--alpha", "wrong"),
        ("add", X, 1, "-o", "./link"),
        ("run", "dump.csv"),
        ("run", "b.yaml"),
    ],
)
def test_a_report_never_replaces_an_operand_or_an_output(cli, words):
    Path("dump.csv").write_text("data")
    Path("b.yaml").write_text("jobs: [{op: add, inputs: [gone.npy, 1]}, {op: add, inputs: ['link@uint8:4', 1]}]")
    os.symlink("dump.csv", "link")
    assert "error" in cli.run(*words, "--report", "dump.csv", code=2).err
    assert Path("dump.csv").read_text() == "data"


def test_a_report_may_not_be_a_future_output(batch):
    assert "batch.yaml:2" in batch.jobs("op: gen, shape: 2, output: r.json").refusal("--report", "work/r.json")


def odd_outcome(text):
    return Outcome([Record("add", text, "error", "cpu", text, output=text, message=text, exit_code=2)], seconds=1.0)


@pytest.mark.parametrize("text", ODD_TEXTS, ids=ascii)
def test_users_text_stays_text(text):
    outcome, shown = odd_outcome(text), printable(text)
    assert strict(formats.as_json(outcome))["jobs"][0]["name"] == text.replace("\udcff", "\\udcff")
    case = ElementTree.fromstring(formats.as_junit(outcome).encode()).find("*/testcase")
    assert case.get("name") == case.find("error").text == shown
    lines = formats.as_csv(outcome).encode().decode().splitlines()
    [row] = csv.DictReader(lines)
    assert row["name"].removeprefix("'") == shown
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row.values())
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(formats.as_markdown(outcome))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    assert shown.strip() in ["".join(child.content for child in children) for children in inline]
    assert all(line.isprintable() for line in table_lines(outcome, 80))
    assert table_lines(outcome, 80)[2].startswith(shown)


def test_json_is_strict():
    record = Record("compare", details={"worst": [math.inf, {"at": math.nan}], "least": np.float64("-inf")})
    assert strict(formats.as_json(Outcome([record])))["details"] == {"worst": ["inf", {"at": "nan"}], "least": "-inf"}


def test_junit_cases_have_distinct_names():
    root = ElementTree.fromstring(formats.as_junit(Outcome([Record("add"), Record("add", status="failed")])))
    assert [case.get("name") for case in root.iter("testcase")] == ["add", "add #2"]
    assert (root[0].get("tests"), root[0].get("failures")) == ("2", "1")


# What Jenkins' xUnit plugin allows each element: its children, the attributes that it needs, and its other attributes.
JUNIT = {
    "testsuites": ("testsuite", "", "name time tests failures errors"),
    "testsuite": ("properties testcase", "name tests failures errors", "time skipped timestamp hostname"),
    "properties": ("property", "", ""),
    "property": ("", "name value", ""),
    "testcase": ("skipped error failure system-out", "name", "time classname"),
    **dict.fromkeys(("skipped", "error", "failure"), ("", "", "type message")),
    "system-out": ("", "", ""),
}


def test_junit_keeps_to_jenkins_schema_and_says_where_and_when(batch):
    began = datetime.now(UTC).replace(microsecond=0)
    batch.jobs("op: add, inputs: [x.npy, 1], check: true", "op: compare, inputs: [x.npy, y.npy]", "op: gen, shape: 1")
    record = batch.run("--report", "r.xml", code=1)[0]
    root = ElementTree.parse("r.xml").getroot()
    for element in root.iter():
        children, needed, others = (set(names.split()) for names in JUNIT[element.tag])
        assert {child.tag for child in element} <= children and needed <= set(element.attrib) <= needed | others
    assert root[0].get("hostname") == socket.gethostname()
    assert began <= datetime.fromisoformat(root[0].get("timestamp")) <= datetime.now(UTC)
    facts = dict(line.split("=", 1) for line in root.find("*/testcase/system-out").text.splitlines())
    expected = {"device": record["device"], "shape": "[3, 4]", "place": "work/batch.yaml:2", "check.exact": "True"}
    assert facts.items() >= expected.items()


def test_markdown_lists_a_comparisons_histogram_and_worst_elements(cli):
    cli.run("compare", np.float32([1, 2]), np.float32([1, 3]), "--report", "r.md", code=1)
    lines = Path("r.md").read_text().replace("\\", "").splitlines()
    assert lines[lines.index("  - histogram") + 1] == "    - from 0, to 0, count 1"
    assert lines[lines.index("  - worst") + 1].startswith("    - index [1], got 2.0, got_bits 0x40000000, want 3.0")
