"""Puts a job before the reference: its own results for --check, and another program's for --judge."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilecli.compiler.graph import Node
from tilecli.errors import CheckError, InputError
from tilecli.jobs.requests import Request
from tilecli.reference import judging
from tilecli.runtime.executor import Executor
from tilecli.views import View


def subject_of(request: Request, root: Node) -> judging.Subject:
    return judging.Subject(root, request.arrays, request.plan.scalars, request.settings.saturate)


def check(
    request: Request, executor: Executor, results: Sequence[View], intermediates: Mapping[Node, View]
) -> list[dict[str, Any]]:
    """Returns the details of each output's verdict, or raises `CheckError` for the first that is wrong."""
    verdicts = []
    for name, root, result in zip(request.program.names, request.outputs, results, strict=True):
        try:
            subject = subject_of(request, root)
            verdicts.append(judging.verify(subject, result, executor, intermediates, plot=request.settings.plot))
        except CheckError as error:
            error.place = f"the saved value `{name}`" if name else error.place
            raise
    return verdicts


def judge(request: Request, executor: Executor, got: View) -> dict[str, Any]:
    """Returns the details of GOT's verdict, or raises `CheckError`."""
    settings = request.settings
    if settings.dtype not in (None, got.dtype):
        message = f"GOT is {got.dtype.name}, and --dtype says {settings.dtype.name}"
        raise InputError(message, f"save GOT as {settings.dtype.name}, or else leave --dtype out", "--judge")
    return judging.judge(subject_of(request, request.root), got, executor, settings.intermediates, settings.plot)
