"""The command line. `app` is its Typer app."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilecli.cli.typer_app import app as app


def __getattr__(name: str) -> object:
    """Builds the app on first use, as importing Typer takes longer than a small job does."""
    if name != "app":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    from tilecli.cli.typer_app import app

    return app
