"""The `info` command: the layout, range and special values of arrays."""
