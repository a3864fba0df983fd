"""Exact, fast tile arithmetic on arrays and files."""

__version__ = "0.1.0"
