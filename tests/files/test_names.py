"""Names of files and jobs stay text wherever they are shown."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

NAMES = ["a b [red]c[1]", "=1+1@f32:2", "a|b`<i>&\"'", "a\x1b[2J\x07\r\nb\u202e", ":smile:"]


def is_harmless(text):
    return all(character.isprintable() for character in text.replace("\n", ""))


@pytest.mark.parametrize("name", [*NAMES, "\udcff"], ids=ascii)
def test_a_file_name_in_a_table_and_an_error(cli, name):
    np.save(f"{name}.npy", np.ones(2))
    output = cli.json("mul", f"{name}.npy", 2, "-o", f"{name}.out")["output"]
    assert output == f"{name}.out".encode(errors="backslashreplace").decode()
    assert np.load(f"{name}.out").tolist() == [2, 2]
    for shown in (cli.run("info", f"{name}.npy").out, cli.refuses("mul", f"{name}.npy@e4m3", 2)):
        assert is_harmless(shown)
        assert name in shown or not name.isprintable()


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_job_name_in_the_table_and_every_report(cli, name):
    np.save("x.npy", np.ones(2))
    Path("batch.yaml").write_text(json.dumps({"jobs": [{"name": name, "op": "mul", "inputs": ["x.npy", 2]}]}))
    for suffix in ("json", "csv", "md", "xml"):
        table = cli.run("run", "batch.yaml", "--report", f"report.{suffix}").out
    markdown = Path("report.md").read_text()
    with open("report.csv", newline="", encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    case = ElementTree.parse("report.xml").find(".//testcase").get("name")
    assert json.loads(Path("report.json").read_text())["jobs"][0]["name"] == name
    assert all(map(is_harmless, [table, markdown, case, *row.values()]))
    assert not any(cell.startswith(("=", "@")) for cell in row.values())
    assert "<i>" not in markdown.replace("\\<", "")
    assert len({line.replace("\\|", "").count("|") for line in markdown.splitlines() if line.startswith("|")}) == 1
    if name.isprintable():
        assert name in table and name in case and name in row["name"]
