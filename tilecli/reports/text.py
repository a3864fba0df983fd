"""Formats users' text and figures as a terminal should show them."""

import math
import unicodedata


def printable(text: str) -> str:
    """Returns the text with its control characters and undecodable bytes escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def width(text: str) -> int:
    """Counts the terminal cells that printable text takes."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char))


def duration(seconds: float) -> str:
    """Formats a time in seconds, milliseconds or microseconds, whichever suits it."""
    unit, scale = next((u, s) for u, s in (("s", 1.0), ("ms", 1e3), ("µs", 1e6)) if seconds * s >= 1 or u == "µs")
    return f"{three_digits(seconds * scale)} {unit}"


def three_digits(number: float, most_decimals: int = 20) -> str:
    """Formats a number with three significant digits, or all those before the point."""
    decimals = max(0, 2 - math.floor(math.log10(number))) if number > 0 else 0
    return f"{number:,.{min(decimals, most_decimals)}f}"


def counted(count: int, noun: str) -> str:
    """Joins a count and its noun, as in `1 job` and `1,000 jobs`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
