"""The Python door: each operation as a function on arrays."""
