"""The Typer app, built from the declarations. It runs any command, and gives help, usage errors and completion."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, NoReturn

import typer
from rich.markup import escape
from typer.core import TyperCommand, TyperGroup

import tilecli
from tilecli.cli import help, running, terminal
from tilecli.cli.completion import completer
from tilecli.cli.invocation import Presentation, parse
from tilecli.declaration import commands
from tilecli.declaration.command import REQUIRED, Command, Parameter, parameters_of
from tilecli.declaration.parameter_types import FLAG
from tilecli.errors import InputError, TileError, suggestion
from tilecli.reports.records import Record
from tilecli.reports.text import printable

_WORDS = "tilecli.words"
_FIRST_STEPS = {
    "Make an array, and scale it into bf16": "gen 512x512 -o x.npy\ntilecli mul x.npy 0.5 --dtype bf16 -o y.npy",
    "See a command's options and examples": "trsm --help",
}


def _without_flag_types(parameters: list[Any]) -> list[Any]:
    """Keeps `<bool>` out of the help of the flags that Typer adds, where it would look like a value to give."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Group(TyperGroup):
    """The root command. It suggests only plausible slips, where Typer would suggest any name that is alike."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flag_types(super().get_params(ctx))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if not ctx.resilient_parsing and args[0] not in self.commands:
            if args[0].startswith("-"):
                own = [spelling for option in self.get_params(ctx) for spelling in option.opts]
                hint = f"{suggestion(args[0], own)} (a command's options go after its name)"
                _refuse(ctx, InputError(f"`tilecli` has no option {args[0]}", hint))
            _refuse(ctx, InputError(f"there is no command `{args[0]}`", suggestion(args[0], commands.NAMES)))
        return super().resolve_command(ctx, args)


class _Command(TyperCommand):
    """A command that keeps its words for tilecli's splitter, as Typer's parser reads `-log(x)` as `-l -o 'g(x)'`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # completion only counts the operands, so any word may stand for one with a dash
            options = {spelling for option in self.get_params(ctx) for spelling in option.opts}
            return super().parse_args(ctx, [w if w in options or w[:2] == "--" else w.lstrip("-") for w in args])
        ctx.meta[_WORDS] = args
        return []

    def get_help_option(self, ctx: Any) -> Any:
        option: Any = super().get_help_option(ctx)
        option.rich_help_panel = help.REPORTING
        return _without_flag_types([option])[0]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return commands.find(str(self.name)).usage.split()[2:]


def _refuse(ctx: typer.Context, error: TileError) -> NoReturn:
    """Reports a usage error: in Typer's panel to a person, and to a log in the plain lines that every error has."""
    if sys.stderr.isatty():
        has_hint = error.hint and not error.hint.startswith("usage: ")  # Typer shows the usage itself
        ctx.fail(printable(str(error)) + (f"\nhint: {printable(error.hint or '')}" if has_hint else ""))
    terminal.show_errors([Record(ctx.info_name or "").fail(error)])
    raise typer.Exit(error.exit_code)


def _callback(command: Command) -> Callable[..., None]:
    """Makes the function that runs a command, with the signature from which Typer takes help and completion."""

    def callback(ctx: typer.Context, **_: Any) -> None:
        words = ctx.meta[_WORDS]
        try:
            invocation = parse(command, words)
        except TileError as error:
            if not set(words) & set(ctx.help_option_names):
                _refuse(ctx, error)
            _show_help(ctx)
        presentation = invocation.presentation
        if presentation.help:
            _show_help(ctx)
        if isinstance(invocation.job, InputError) and not (presentation.json or presentation.report):
            _refuse(ctx, invocation.job)
        try:
            raise typer.Exit(running.run(invocation))
        except KeyboardInterrupt:  # Typer would exit without a word
            terminal.say("interrupted")
            raise

    declared = [*command.parameters.values(), *(p for p in parameters_of(Presentation) if p.name != "help")]
    context = inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [context, *(_typer_parameter(command, parameter) for parameter in declared)]
    vars(callback)["__signature__"] = inspect.Signature(parameters)
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return callback


def _show_help(ctx: typer.Context) -> NoReturn:
    typer.echo(ctx.get_help())
    raise typer.Exit


def _typer_parameter(command: Command, parameter: Parameter) -> inspect.Parameter:
    shared: dict[str, Any] = {
        "help": escape(help.meaning(parameter)),
        "rich_help_panel": help.panel(command, parameter),
        "show_default": False,
        "autocompletion": completer(parameter),
    }
    annotation: Any = bool if parameter.type is FLAG else str
    if parameter.positional:
        annotation = _text_type(help.metavar(parameter).lower().removesuffix(",..."))
        default = ... if parameter.default is REQUIRED else None
        info = typer.Argument(default, metavar=parameter.spelling, parser=annotation, **shared)
    else:
        spellings = filter(None, (parameter.spelling, parameter.short))
        info = typer.Option(None, *spellings, metavar=help.metavar(parameter), **shared)
    if parameter.variadic or parameter.type.is_repeatable:
        annotation = list[annotation]
    return inspect.Parameter(parameter.name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=annotation)


@cache
def _text_type(name: str) -> type:
    """Makes a `str` of another name, as Typer's help calls an operand by the name of its type."""
    return type(name, (str,), {})


def _show_version(is_given: bool, ctx: typer.Context) -> None:
    if is_given and not ctx.resilient_parsing:
        typer.echo(f"tilecli {tilecli.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declares the options that stand before any command."""


def _build() -> typer.Typer:
    built = typer.Typer(
        name="tilecli",
        cls=_Group,
        callback=_root,
        help=tilecli.__doc__,
        epilog=help.examples(_FIRST_STEPS),
        subcommand_metavar="COMMAND [OPERANDS] [OPTIONS]",
        options_metavar="",
        no_args_is_help=True,
        rich_markup_mode="rich",
        context_settings={"help_option_names": ["--help", "-h"], "ignore_unknown_options": True},
    )
    for title, names in commands.GROUPS.items():
        for command in map(commands.find, names):
            register = built.command(
                command.name,
                cls=_Command,
                help=help.description(command),
                epilog=help.epilog(command),
                rich_help_panel=title,
            )
            register(_callback(command))
    return built


app = _build()
_root_command = cache(lambda: typer.main.get_command(app))


def run(words: Sequence[str]) -> int:
    """Runs the app on one command line, and returns its exit code."""
    try:
        _root_command().main(list(words), prog_name="tilecli")
    except SystemExit as ending:
        # Typer exits 1 if the reader of a help page leaves early, but 1 means that a check has failed.
        return 0 if isinstance(ending.__context__, BrokenPipeError) else int(ending.code or 0)
    except OSError as error:
        raise terminal.failure_of(sys.stdout, error) from error
    return 0
