"""The manual's examples run as they stand: each page's in order, in a folder that holds only configs/ and a model."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its examples build a package, which tests/backends/test_plugins.py does.
PLUGIN_GUIDE = ROOT / "docs" / "backends.md"
MODEL = "SmolLM2-135M-Instruct"
EXIT_CODES = {"error: --judge": 1, "failed:": 1, "error:": 2}


def examples(page):
    return re.findall(r"^```(sh|console|python|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def write_model(folder):
    """A model of one layer stands in for the one that a reader would download."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    save_file({"model.layers.0.mlp.up_proj.weight": np.eye(64, dtype="f4")}, folder / "model.safetensors")


def replay(cli, transcript):
    """Runs each `$ tilecli` line. What is shown must be printed, unless it has timings or the model's figures."""
    for command, shown in re.findall(r"^\$ tilecli (.*)\n((?:[^$\n].*\n|\n)*)", transcript, re.MULTILINE):
        code = next((code for start, code in EXIT_CODES.items() if shown.startswith(start)), 0)
        printed = cli.run(*shlex.split(command, comments=True), code=code)
        if "total ms" in shown or (shown and MODEL in command):
            assert printed.out
            continue
        for part in re.split(r"^ *\.\.\.$", shown, flags=re.MULTILINE):
            assert " ".join(part.split()) in " ".join((printed.out + printed.err).split())


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != PLUGIN_GUIDE], ids=lambda page: page.name
)
def test_examples_run(cli, page):
    shutil.copytree(ROOT / "configs", "configs", ignore=shutil.ignore_patterns("out", ".*.state"))
    write_model(Path(MODEL))
    names = {}
    for language, text in examples(page):
        if language == "python":
            exec(text, names)
        elif language == "console":
            replay(cli, text)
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


def test_the_architecture_page_lists_every_folder():
    folders = {f"{path.parent.name}/" for path in (ROOT / "tilecli").glob("*/__init__.py")}
    table = (ROOT / "docs" / "architecture.md").read_text().partition("| Folder |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+/)`", table)) == folders


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_their_anchors_lead_somewhere():
    links = [
        (page.name, page.parent / path if path else page, anchor)
        for page in (*PAGES, ROOT / "CHANGELOG.md")
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(page))
    ]
    assert links
    assert [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []
