"""The `backends` command."""

from typing import TYPE_CHECKING, Any

from tilecli.backend import registry
from tilecli.backend.protocol import DeviceInfo
from tilecli.declaration.command import tool
from tilecli.errors import DeviceError
from tilecli.jobs.running import Session
from tilecli.reports.records import Outcome
from tilecli.reports.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType


@tool()
def backends(session: Session) -> Outcome:
    """List each backend and its devices, or why it cannot start and how to mend that."""
    found = [describe(name) for name in sorted(registry.plugins())]
    return Outcome([], display=lambda: _table(found), document=found)


def describe(name: str) -> dict[str, Any]:
    """Starts a backend's devices, and returns what `backends --json` says of it."""
    try:
        devices = [_describe_device(info) for info in registry.devices(name)]
    except DeviceError as error:
        return {"name": name, "available": False, "devices": [], "problem": error.message, "hint": error.hint}
    return {"name": name, "available": any(each["available"] for each in devices), "devices": devices}


def _describe_device(info: DeviceInfo) -> dict[str, Any]:
    described = {"number": info.number, "name": info.name, "gpu": info.is_gpu, "memory": info.memory}
    try:
        registry.open_device(info)
    except DeviceError as error:
        return described | {"available": False, "problem": error.message, "hint": error.hint}
    return described | {"available": True}


def _table(found: list[dict[str, Any]]) -> "RenderableType":
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table("backend", "device", "memory", "state", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for backend in found:
        for each in backend["devices"] or [backend]:
            device = (
                [f"{each['number']}: {each['name']}", f"{each['memory'] / 2**30:.0f} GiB"]
                if "number" in each
                else ["", ""]
            )
            state = Text("ready", style="green") if each["available"] else Text(printable(each["problem"]), style="red")
            if each.get("hint"):
                state.append(f"\nhint: {printable(each['hint'])}", style="default")
            table.add_row(*(Text(printable(cell)) for cell in (backend["name"], *device)), state)
    return table
