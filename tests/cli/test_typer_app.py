"""Help, usage errors and completion, and that the app runs the same job as the way round it."""

import os
import pty
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tilecli
from tilecli.cli import app, running, typer_app
from tilecli.cli.examples import EXAMPLES
from tilecli.cli.invocation import well_formed
from tilecli.declaration import commands
from tilecli.declaration.parameter_types import FLAG
from tilecli.expressions.vocabulary import FUNCTIONS


def words_in(page):
    return set(re.findall(r"[\w-]+", page))


@pytest.fixture(autouse=True)
def _plain_help_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("typer.rich_utils.FORCE_TERMINAL", False)


def test_the_app_runs_a_job_and_gives_its_exit_code():
    np.save("x.npy", np.float32([8]))
    assert CliRunner().invoke(app, ["eval", "-log2(x) - y", "x=x.npy", "y=-0.5", "-o", "z.npy"]).exit_code == 0
    assert np.load("z.npy") == -2.5
    assert CliRunner().invoke(app, ["compare", "z.npy", "-2"]).exit_code == 1


def test_the_overview_lists_every_command(cli):
    assert set(commands.NAMES) <= words_in(cli.run("--help").out) == words_in(cli.run(code=2).out)
    assert cli.run("--version").out == f"tilecli {tilecli.__version__}\n"


@pytest.mark.parametrize("name", commands.NAMES)
def test_help_has_every_option_choice_and_example_whole(cli, name):
    page, command = cli.run(name, "-h").out, commands.find(name)
    assert f"Usage: {command.usage}" in page and "…" not in page
    for parameter in command.parameters.values():
        assert {parameter.spelling, *parameter.type.choices} <= words_in(page)
    assert EXAMPLES[name] and all(f"tilecli {words}" in page for words in EXAMPLES[name].values())


def test_help_lists_every_function_of_expressions(cli):
    assert {*FUNCTIONS, *commands.MATRIX_OPERATIONS} <= words_in(cli.run("eval", "--help").out)


def test_help_wins_over_a_mistake(cli):
    assert "Usage: tilecli add" in cli.run("add", "--wrong", "--help").out


@pytest.mark.parametrize("words", [words for each in EXAMPLES.values() for words in each.values()])
def test_an_example_runs(cli, rng, words):
    x = rng.standard_normal((8, 8), np.float32)
    for name in ("x", "y", "a", "b", "c", "got", "want"):
        np.save(name, x)
    np.save("l", np.tril(x))
    np.save("spd", x @ x.T + np.eye(8))
    np.save("bias", x[0])
    np.save("w", np.tile(x, 4))
    np.savez("small", weight_packed=np.ones((8, 16), "u1"), weight_scale=np.full((8, 1), 127, "u1"))
    Path("jobs.yaml").write_text("jobs: [{op: add, inputs: [x.npy, 1], output: z.npy}]")
    assert cli.run(*shlex.split(words)).out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--verison"], "did you mean `--version`?"),
        (["-q", "add", "1", "2"], "go after its name"),
        (["[/]"], "there is no command `[/]`"),
        (["add", "--[red]"], "no option --[red]"),
    ],
)
def test_a_usage_error_is_two_plain_lines_in_a_log(cli, words, said):
    printed = cli.run(*words, code=2)
    assert re.fullmatch("error: .*\nhint: .*\n", printed.err) and said in printed.err and not printed.out


def test_a_usage_error_shows_the_usage_in_a_terminal():
    screen, terminal = pty.openpty()
    words = [sys.executable, "-m", "tilecli", "axpby", "1", "--alpha", "[/]\x07"]
    assert subprocess.run(words, stderr=terminal, env=os.environ | {"TERM": "dumb"}).returncode == 2
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert "Usage: tilecli axpby X [Y]" in shown and "`[/]\\x07` is not a number" in shown


def completed(shell, line, **more):
    asking = {
        "_TILECLI_COMPLETE": f"complete_{shell}",
        "COMP_WORDS": f"tilecli {line}",
        "COMP_CWORD": str(len(line.split(" "))),
        "_TYPER_COMPLETE_ARGS": f"tilecli {line}",
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
    }
    return CliRunner().invoke(app, [], env=asking | more, prog_name="tilecli")


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(
    ("line", "offered", "not_offered"),
    [
        ("trs", "trsm", "trmm"),
        ("trsm a.npy --up", "--uplo", "--side"),
        ("trsm --uplo l", "lower", "upper"),
        ("reduce a", "absmax", "sum"),
        ("eval -log(x) --dtype b", "bf16", "f32"),
        ("bench add --dtype f32,b", "f32,bf16", "f64"),
        ("eval -log(x) x=we", "x=weights.npy", "other"),
    ],
)
def test_completion(shell, line, offered, not_offered):
    Path("weights.npy").touch(), Path("other.npy").touch()
    out = completed(shell, line).stdout
    assert offered in out and not_offered not in out


@pytest.mark.parametrize("line", ["add ", "add x.npy -1 -o ", "reduce sum "])
def test_completion_leaves_files_to_the_shell(line):
    assert completed("bash", line).stdout.strip() == ""
    assert completed("zsh", line).stdout.strip() == "_files"
    assert completed("fish", line, _TYPER_COMPLETE_FISH_ACTION="is-args").exit_code == 1


def random_line(chance):
    """Returns a command line that is often well formed, with words that parsers tend to read differently."""
    odd = ["x.npy", "-1e-3", "-log(x)", "-inf", "-", "a b", "x=-2", "2", "8x8", "64M", "-oq", "-k1", "é", "--", ""]
    command = commands.find(chance.choice(commands.NAMES))
    operands, pieces = [], [["-q"], ["--json"], ["--report", "r.md"], ["--report=r.xml"], ["-h"], ["--version"]]
    for parameter in command.parameters.values():
        value = chance.choice(parameter.type.choices or odd)
        if parameter.positional:
            operands += [[value]] * (chance.randrange(3) if parameter.variadic else 1)
        elif parameter.type is FLAG:
            pieces.append([parameter.spelling + chance.choice(["", "=no"])])
        else:
            pieces += [[parameter.short or parameter.spelling, value], [f"{parameter.spelling}={value}"]]
    for piece in chance.choices([*pieces, ["--"]], k=chance.randrange(4)):
        operands.insert(chance.randrange(len(operands) + 1), piece)
    return [command.name, *(word for piece in operands for word in piece)]


def test_a_line_gives_the_same_job_with_and_without_typer(monkeypatch):
    chance, jobs = random.Random(16), 0
    for _ in range(600):
        words, ran = random_line(chance), []
        monkeypatch.setattr(running, "run", lambda invocation, ran=ran: ran.append(invocation) or 0)
        typer_app.run(words)
        direct = well_formed(words)
        assert [each for each in ran if not isinstance(each.job, Exception)] == [direct] * bool(direct), words
        jobs += bool(direct)
    assert jobs > 150
