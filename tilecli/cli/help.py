"""The texts of the help pages, which come from the declarations. Typer lays them out."""

import re

from rich.markup import escape

from tilecli.cli.examples import EXAMPLES
from tilecli.cli.invocation import Presentation
from tilecli.declaration import commands
from tilecli.declaration.command import REQUIRED, Command, Parameter, parameters_of
from tilecli.declaration.parameter_types import FLAG

REPORTING = "Reporting"
# The panel of each option that many commands share. A command's own options come first, under "Options".
_PANELS = {
    **dict.fromkeys(("output", "print", "in_place", "dtype", "saturate", "allow_overflow"), "Result"),
    **dict.fromkeys(("check", "judge", "intermediates", "plot"), "Checking"),
    **dict.fromkeys(("backend", "device", "memory"), "Device"),
    **{parameter.name: REPORTING for parameter in parameters_of(Presentation)},
}
# A longer list of choices would squeeze every option's help, so it goes into its own option's.
_WIDEST_METAVAR = 12


def panel(command: Command, parameter: Parameter) -> str | None:
    """Returns the heading under which help lists a parameter."""
    if parameter.positional:
        return "Operands"
    title = _PANELS.get(parameter.name)
    return None if title == "Result" and not command.is_operation else title


def metavar(parameter: Parameter) -> str:
    """Returns the word that stands for a parameter's value."""
    is_choice = parameter.type.choices and "|" in parameter.type.metavar
    if is_choice and (parameter.positional or len(parameter.type.metavar) > _WIDEST_METAVAR):
        return "CHOICE"
    return parameter.type.metavar


def meaning(parameter: Parameter) -> str:
    """Returns a parameter's help, with its choices unless they are shown already, and its default."""
    sentences, choices = [parameter.help], parameter.type.choices
    if not set(choices) <= set(re.findall(r"[\w-]+", f"{parameter.help} {metavar(parameter)}")):
        sentences.append(f"Choices: {', '.join(choices)}.")
    if parameter.default not in (None, REQUIRED, ()) and parameter.type is not FLAG:
        sentences.append(f"Default: {parameter.default}.")
    if parameter.type.is_repeatable:
        sentences.append("May be repeated.")
    return " ".join(sentences)


def description(command: Command) -> str:
    """Returns the text at the top of a command's page, as rich markup."""
    paragraphs = [paragraph.replace("\n", " ") for paragraph in command.description.split("\n\n")]
    if command.replaces:
        paragraphs.append(f"--in-place replaces {command.replaces.upper()}.")
    return escape("\n\n".join(paragraphs))


def epilog(command: Command) -> str:
    """Returns the text at the foot of a command's page, as rich markup."""
    sections = [_expression_functions()] if command.name == "eval" else []
    return "\n\n".join([*sections, examples(EXAMPLES.get(command.name, {}))])


def examples(lines: dict[str, str]) -> str:
    """Returns a section of examples, as rich markup."""
    shown = [f"[dim]# {escape(purpose)}[/]\ntilecli {escape(words)}" for purpose, words in lines.items()]
    return "\n".join([f"[bold]Example{'s' * (len(shown) > 1)}[/]", *shown]) if shown else ""


def _expression_functions() -> str:
    from tilecli.expressions.vocabulary import FUNCTIONS
    from tilecli_kernels.dtypes import BY_NAME

    groups: dict[str, list[str]] = {"Functions": [], "Rows, columns and blocks": [], "Casts": []}
    for name in FUNCTIONS:
        is_partial = name.startswith(("row_", "col_", "block_", "per_"))
        groups["Casts" if name in BY_NAME else "Rows, columns and blocks" if is_partial else "Functions"].append(name)
    groups["Matrices"] = ["a @ b", *commands.MATRIX_OPERATIONS]
    return "\n\n".join(f"[bold]{title}[/]\n{', '.join(names)}" for title, names in groups.items())
