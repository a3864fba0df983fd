"""Users' text and figures, as a terminal should show them."""

import math


def printable(text: str) -> str:
    """With control characters and undecodable bytes escaped."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def duration(seconds: float) -> str:
    unit, scale = next((u, s) for u, s in (("s", 1.0), ("ms", 1e3), ("µs", 1e6)) if seconds * s >= 1 or u == "µs")
    return f"{three_digits(seconds * scale)} {unit}"


def three_digits(number: float) -> str:
    return f"{number:,.{max(0, 2 - math.floor(math.log10(number))) if number > 0 else 0}f}"
