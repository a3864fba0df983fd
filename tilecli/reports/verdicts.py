"""Words the verdicts of --judge, --check and `compare`, each with its figure."""

import math
from collections.abc import Mapping
from typing import Any

from tilecli.reports.records import Record


def _share(share: float) -> str:
    return "<1%" if share < 0.01 else f"{share:.0%}"


def _compared(details: Mapping[str, Any]) -> str:
    """Returns the figure that a comparison's rule is about."""
    rule = str(details.get("rule"))
    if "Frobenius" in rule:
        return f"error {details.get('frobenius_rounded', details['frobenius']):.2g}"
    return f"{details['max_ulps']:.4g} ULP" if "ULP" in rule or "equal" in rule else f"error {details['max_error']:.2g}"


def verdict(record: Record) -> str:
    """Returns a table's cell for a job whose whole purpose is a verdict, or that failed its check. Else it is empty."""
    details = record.details
    found = details.get("judge", details.get("check", {}) if record.status == "failed" else None)
    if record.status not in ("ok", "failed"):
        return ""
    if record.op == "compare" and "frobenius" in details:
        return f"{record.status}, {_compared(details)}"
    if not found:
        return ""
    if record.status == "failed":
        return f"failed, {found['wrong']:,} wrong" if found.get("wrong") else "failed"
    return "ok, exact" if found["exact"] else f"ok, {_share(found.get('share', 0))} of allowed"


def sentence(record: Record) -> str:
    """Says how a lone job passed."""
    found = record.details.get("judge") or record.details["check"]
    figure = (
        f": no error exceeds {max(math.ceil(100 * found['share']), 1)}% of its allowance" if "share" in found else ""
    )
    if "judge" in record.details:
        return "GOT is exactly right" if found["exact"] else f"a right kernel could have given GOT{figure}"
    if found["exact"]:
        return "the result matches the reference bit for bit"
    return f"the result agrees with the reference{figure}"
