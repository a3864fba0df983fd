"""The manual's examples run as they stand: each page's in order, in a folder that holds only configs/."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its examples build a package, which tests/backends/test_plugins.py does.
PLUGIN_GUIDE = ROOT / "docs" / "backends.md"


def examples(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != PLUGIN_GUIDE], ids=lambda page: page.name
)
def test_examples_run(cli, page):
    shutil.copytree(ROOT / "configs", "configs")
    names = {}
    for language, text in examples(page):
        if language == "python":
            exec(text, names)
        elif language == "sh":
            for words in (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()):
                if words[:1] == ["tilecli"]:
                    cli.run(*words[1:])
        elif named := re.match(r"# (\S+\.yaml)\n", text):
            Path(named[1]).write_text(text)


def test_the_guide_lists_the_modules_that_backends_may_import():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    allowed = {rule.removeprefix("** -> ") for contract in contracts for rule in contract.get("ignored_imports", ())}
    assert (
        set(re.findall(r"`(tilecli\.[\w.*]+)`", PLUGIN_GUIDE.read_text().partition("### Public modules")[2])) == allowed
    )


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):#]+)[^):]*\)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
