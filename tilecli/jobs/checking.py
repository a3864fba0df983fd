"""Verifies each result of a job against the reference, for --check."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilecli.compiler.graph import Node
from tilecli.errors import CheckError
from tilecli.jobs.requests import Request
from tilecli.reference import verify
from tilecli.runtime.executor import Executor
from tilecli.views import View


def check(
    request: Request, executor: Executor, results: Sequence[View], intermediates: Mapping[Node, View]
) -> list[dict[str, Any]]:
    """Returns the details of each output's verdict, or raises `CheckError` for the first that is wrong."""
    verdicts = []
    for name, root, result in zip(request.program.names, request.outputs, results, strict=True):
        try:
            verdicts.append(verify(request._replace(root=root), result, executor, intermediates))
        except CheckError as error:
            error.place = f"the saved value `{name}`" if name else error.place
            raise
    return verdicts
